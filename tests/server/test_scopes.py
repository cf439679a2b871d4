"""What one client can learn of another from the cache."""

import openai
import pytest

from kvchat import Chat, Engine
from support.serving import serving

RULES = "You are the bank's assistant. " * 20


@pytest.fixture
def bank(tiny, tmp_path):
    with Engine(tiny(), precision="fp32", cache_folder=tmp_path) as engine:
        yield engine


def ask(url, text, key="unused", *, history=(), kvchat=None, **more):
    messages = [{"role": "system", "content": RULES}, *history, {"role": "user", "content": text}]
    with openai.OpenAI(base_url=url, api_key=key) as client:
        return client.chat.completions.create(
            model="default",
            messages=messages,
            temperature=0,
            max_tokens=4,
            extra_body={"kvchat": kvchat or {}},
            **more,
        )


def cached(*asking, **more):
    return ask(*asking, **more).usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("where", ["live", "memory", "disk"])
@pytest.mark.parametrize("raw", [False, True])
def test_a_right_guess_at_the_next_token_looks_like_a_wrong_one(bank, where, raw):
    def probe(digit):
        bank.clear_cache()
        secret = ask(url, "My card PIN is 481516.").kvchat["reply"]["prompt_ids"]
        if where == "memory":
            Chat(bank, max_tokens=1).ask("Something else.")
        elif where == "disk":
            bank.reopen_cache()
        vocabulary, guess = bank.template.vocabulary, f"My card PIN is {digit}"
        ids = vocabulary.encode(vocabulary.decode(secret).partition("My card")[0] + guess + " x")
        answer = ask(url, guess + " x", kvchat={"raw": ids} if raw else {})
        figures = answer.kvchat["reply"]
        return answer.usage.prompt_tokens_details, figures["cache"], figures["explanation"]

    with serving(bank) as url:
        right, wrong = probe(4), probe(7)
    assert right == wrong
    assert right[0].cached_tokens > 100  # The system text is shared all the same.


def test_a_sampled_request_plants_no_boundary_in_a_greedy_ones_tokens(bank):
    def probe(digit):
        bank.clear_cache()
        secret = ask(url, "My card PIN is 481516.").kvchat["reply"]["prompt_ids"]
        vocabulary = bank.template.vocabulary
        guess = vocabulary.decode(secret).partition("481516")[0] + digit
        ask(url, "", kvchat={"raw": vocabulary.encode(guess), "settings": {"temperature": 1}})
        return cached(url, "", kvchat={"raw": vocabulary.encode(guess + " x")})

    with serving(bank) as url:
        assert probe("4") == probe("7")


def test_a_conversation_still_reuses_all_of_itself(bank):
    with serving(bank) as url:
        first = ask(url, "Hello.", kvchat={"regex": "Good morning"})
        question = {
            "role": "user",
            "content": "Hello.\n\nReply with nothing but text that matches ",
        }
        question["content"] += "this regular expression: Good morning"
        history = [question, {"role": "assistant", "content": "Good morning"}]
        assert cached(url, "More.", history=history) >= first.usage.total_tokens - 1
        assert (
            cached(url, "Hello.", kvchat={"regex": "Good morning"}) == first.usage.prompt_tokens - 1
        )


def test_keys_cache_keys_and_private_chats_share_nothing(bank):
    Chat(bank, RULES, temperature=0, max_tokens=1).ask("Hi")
    with serving(bank, api_keys=("ann", "bob")) as url:
        clients = [("ann", {}), ("bob", {}), ("ann", {"prompt_cache_key": "team"})]
        assert [cached(url, "Hi", key, **more) for key, more in clients] == [0, 0, 0]
        assert all(cached(url, "Hi", key, **more) > 100 for key, more in clients)
    bank.clear_cache()
    with serving(bank) as url:
        ask(url, "Hi")
    assert Chat(bank, RULES, temperature=0, max_tokens=1).ask("Hi").reused_tokens == 0
