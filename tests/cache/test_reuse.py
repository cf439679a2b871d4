import gc
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from kvchat import Chat, Done, Engine, Message, Progress, Regex
from support import templates
from support.scripted import ScriptedEngine
from support.tiny import edit_json


def exact_chat(engine, system="Be brief."):
    return Chat(engine, system, exact=True, max_tokens=12)


def test_a_new_chat_learns_nothing_from_another(engine):
    exact_chat(engine).ask("The crate is labelled ZORVIK.")
    warm = exact_chat(engine).ask("What is the crate labelled?")
    cold = exact_chat(engine).ask("What is the crate labelled?", cache=False)
    assert warm.reused_tokens > 0 == cold.reused_tokens
    assert (warm.prompt_ids, warm.completion_ids) == (cold.prompt_ids, cold.completion_ids)


def test_repeats_and_retries_answer_as_a_cold_run(engine):
    digits = Regex("[0-9]{3}")
    cold = exact_chat(engine).ask("Pick a number.", cache=False)
    cold_digits = exact_chat(engine).ask("Pick a number.", output=digits, cache=False)
    chat = exact_chat(engine)
    assert chat.ask("Pick a number.").text == cold.text
    again = chat.retry()
    assert (again.text, again.prefilled_tokens) == (cold.text, 1)
    assert chat.retry(output=digits).text == cold_digits.text
    assert chat.retry().text == cold_digits.text
    assert chat.retry(output=None).text == cold.text


def test_a_follow_up_prefills_only_what_is_new(engine):
    chat = exact_chat(engine)
    first, second = chat.ask("Name a colour."), chat.ask("Another.")
    assert (first.cache, second.cache) == ("cold", "extend")
    assert second.reused_tokens == first.prompt_tokens + first.completion_tokens - 1


def test_a_reply_that_encodes_differently_still_keeps_the_prefix(scripted):
    chat = Chat(scripted(["sun", "flow", "er", " oil"]))
    first, second = chat.ask("Name a plant."), chat.ask("Why?")
    assert first.prompt_tokens <= second.reused_tokens < first.prompt_tokens + 3
    assert "encodes to other tokens" in second.cache_reason


def test_an_edit_names_the_message_and_the_text(scripted):
    chat = Chat(scripted("One.", "Two."), "Be brief.")
    chat.ask("I like green tea.")
    chat.ask("And you?")
    chat.messages[0] = Message("user", "I like black tea.")
    reply = chat.ask("Well?")
    assert reply.cache == "rewind"
    assert "message 2 (user) changed" in reply.cache_reason
    assert "' green tea." in reply.cache_reason
    assert "' black tea." in reply.cache_reason


def test_switching_chats_restores_and_shares_the_system_prompt(scripted):
    engine = scripted(*["Yes."] * 3)
    first, second = (Chat(engine, "Follow the rules. " * 100) for _ in range(2))
    asked = first.ask("Apples?")
    alone = engine.cache_state().memory_tokens
    second.ask("Pears?")
    assert engine.cache_state().memory_tokens < alone + 64 + 20
    back = first.ask("Sure?")
    assert (back.cache, back.cache_reason) == ("restore", "the rest is new")
    assert back.reused_tokens > asked.prompt_tokens
    assert engine.cache_state().warm_chats.keys() == {first.id, second.id}


def test_the_least_recently_used_chat_is_evicted_and_says_so(tiny):
    with Engine(tiny(), precision="fp32", memory_cache=512 * 500, disk_cache=0) as engine:
        chats = [Chat(engine, f"{name} " * 200, max_tokens=1) for name in ("red", "blue", "green")]
        for chat in (chats[0], chats[1], chats[0], chats[2]):
            chat.ask("Hi")
        assert chats[0].ask("Hi").reused_ratio > 0.9
        assert "evicted" in chats[1].ask("Hi").cache_reason


def test_cancelling_a_long_prefill_stops_within_a_chunk_and_the_chat_goes_on(scripted):
    chat = Chat(scripted("never", "ok"), chunk_size=256)
    for event in chat.stream("word " * 3000):
        if isinstance(event, Progress) and event.done == 512:
            chat.cancel()
    assert isinstance(event, Done)
    assert (event.reply.finish, event.reply.prefilled_tokens) == ("cancelled", 512)
    assert chat.ask("Say ok").text == "ok"


@pytest.mark.parametrize("ids", [[2, 0], [0, 2], 0])
def test_any_end_token_closes_the_reply_once(tiny, tmp_path, ids):
    folder = shutil.copytree(tiny(**templates.GEMMA), tmp_path / "model")
    edit_json(folder / "generation_config.json", lambda config: config.update(eos_token_id=ids))
    replies = [["One", 0, "x"], "Two<|im_end|>x", "Three<end_of_turn>x", ""]
    with ScriptedEngine(folder, replies) as engine:
        chat = Chat(engine)
        assert [chat.ask("Go").text for _ in replies] == ["One", "Two", "Three", ""]
        assert engine.prompts[-1].count("<end_of_turn>") == 7
        assert "<|" not in engine.prompts[-1]


def test_memory_levels_off_over_many_chats(tiny):
    with Engine(tiny(), memory_cache=2**20, disk_cache=0) as engine:

        def after(numbers):
            for number in numbers:
                Chat(engine).ask(f"Chat {number}. " * 60, max_tokens=2)
            gc.collect()
            return psutil.Process().memory_info().rss

        settled = after(range(100))
        # Kept whole, these two hundred would take 40 MB.
        assert after(range(100, 300)) - settled < 10 * 2**20


def test_threads_take_turns(engine):
    questions = ["Name a fruit.", "Name a river.", "Name a metal."]
    expected = {question: exact_chat(engine).ask(question).text for question in questions}
    got = {}
    threads = [
        threading.Thread(target=lambda q=question: got.update({q: exact_chat(engine).ask(q).text}))
        for question in questions
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert got == expected


def test_the_cache_can_be_looked_at_in_mid_reply_and_a_waiting_turn_cancelled(scripted):
    engine = scripted("one two three")
    running, waiting = Chat(engine).stream("First"), Chat(engine)
    next(running)
    assert engine.cache_state().memory_tokens == 0
    queued = waiting.stream("Second")
    waiting.cancel()
    with ThreadPoolExecutor() as other_thread:
        assert other_thread.submit(list, queued).result()[-1].reply.finish == "cancelled"
    assert list(running)[-1].reply.text == "one two three"


def test_a_sampled_turn_reuses_what_a_greedy_one_computed_but_not_the_reverse(engine):
    chat = Chat(engine, max_tokens=4)
    greedy = chat.ask("Name a colour.", temperature=0)
    sampled = chat.ask("Another.", temperature=1)
    again = chat.ask("A third.", temperature=0)
    assert [reply.exact for reply in (greedy, sampled, again)] == [True, False, True]
    assert sampled.reused_tokens >= greedy.prompt_tokens
    assert again.reused_tokens < sampled.prompt_tokens


def test_greedy_replies_repeat_where_the_runtime_cannot_be_exact(tiny):
    with Engine(tiny(), recipe="hf-cpu") as engine:
        chat = Chat(engine, temperature=0, max_tokens=30, cache=False)
        first, *others = [chat.fork().ask("one two " * 20) for _ in range(4)]
    assert first.exact is False
    assert {(one.completion_ids, one.passes) for one in others} == {
        (first.completion_ids, first.passes)
    }


def test_what_is_kept_of_old_requests_is_bounded_and_closing_frees_the_model(tiny):
    engine = Engine(tiny(), precision="fp32")
    for number in range(20):
        thought = Message("assistant", "A.", reasoning=str(number) * 4_000_000)
        Chat(engine, messages=[Message("user", f"Q{number}"), thought], max_tokens=1).ask("And?")
    kept = [turn.request.messages[1].reasoning for turn in engine.model.history().explainer.turns]
    assert 0 < sum(map(len, kept)) <= 16 * 2**20
    runtime = weakref.ref(engine.runtime)
    engine.close()
    gc.collect()
    assert runtime() is None
