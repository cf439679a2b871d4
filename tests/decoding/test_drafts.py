from itertools import islice, pairwise
from random import Random

import pytest

from kvchat import Chat, Engine, InputError
from kvchat.decoding.drafts.costs import PassCosts
from kvchat.decoding.drafts.draft_model import DraftModel
from kvchat.decoding.drafts.drafter import Drafter, DraftStats
from kvchat.decoding.drafts.lookup import Lookup
from support import MEDIUM, SMALL, templates

TEXT = (
    "The ferry leaves the north pier at nine, calls at both islands, and is back before dark. "
    "Bicycles travel free, but dogs need a ticket and must stay on the lower deck."
)


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_drafts_save_passes_and_change_nothing(engine, temperature):
    def ask(draft):
        chat = Chat(engine, seed=1, temperature=temperature, max_tokens=50, draft=draft)
        chat.add(f"Repeat this: {TEXT}", TEXT)
        return chat.ask(f"Repeat this: {TEXT}")

    drafted, plain = ask(True), ask(False)
    assert drafted.completion_ids == plain.completion_ids
    assert drafted.passes < plain.passes / 2


def test_a_string_that_copies_the_prompt_is_drafted_whatever_its_tokens(scripted):
    value = '"Marta Lindqvist Ferreira"'
    chat = Chat(scripted(*[f'{{"name": {value}}}'] * 2))
    schema = {"properties": {"name": {"type": "string"}}, "required": ["name"], "type": "object"}
    drafted = chat.ask(f"I am {value[1:-1]}.", output=schema)
    assert drafted.passes <= 3 < 8 <= chat.retry(output=schema, draft=False).passes


def test_a_draft_runs_through_forced_tokens_into_the_next_value(scripted):
    answer = '{"name": "Marta Lindqvist", "city": "Uppsala", "lamps": 125, "paid": true}'
    kinds = {"name": "string", "city": "string", "lamps": "integer", "paid": "boolean"}
    schema = {
        "type": "object",
        "properties": {key: {"type": kind} for key, kind in kinds.items()},
        "required": list(kinds),
    }
    order = "I am Marta Lindqvist of Uppsala, and paid for 125 lamps."
    chat = Chat(scripted(answer, answer))
    drafted, plain = chat.ask(order, output=schema), chat.retry(output=schema, draft=False)
    assert drafted.text == plain.text == answer
    assert drafted.passes <= 5 < 15 <= plain.passes


def test_a_copy_is_taken_up_again_after_a_changed_word(engine):
    vocabulary = engine.template.vocabulary
    prompt = vocabulary.encode(TEXT)
    lookup = Lookup(vocabulary, prompt)
    tokens = prompt + vocabulary.encode("The ferry leaves the north pier at eleven")
    guesses = islice(lookup.guess(tokens, guided=False), 4)
    assert vocabulary.decode(guess.token for guess in guesses) == ", calls at both"


def test_the_length_adapts_to_acceptance_and_to_cost(engine):
    vocabulary = engine.template.vocabulary
    prompt = list(range(100, 140))
    tokens = prompt + prompt[:10]

    def length_after(outcomes, cost):
        stats = DraftStats()
        for size in (1, 2, 1, 4, 1, 8, 1, 16) * 50:
            stats.record_pass(len(tokens), size, cost(size))
        for right in outcomes:
            drafter = Drafter(stats, Lookup(vocabulary, prompt))
            drafter.propose(tokens, 1, 100, None)
            drafter.propose([*tokens, 110 if right else 7], 1, 100, None)
        drafter = Drafter(stats, Lookup(vocabulary, prompt))
        return len(drafter.propose(tokens, 1, 100, None))

    def cheap(size):
        return 1 + size / 8

    assert length_after([True] * 100, cheap) >= 4
    assert length_after([False] * 200, cheap) == 0
    assert length_after([True] * 100, float) == 0


def test_a_longer_pass_never_seems_cheaper():
    costs, random = PassCosts(), Random(0)
    for _ in range(200):
        costs.record(100, random.randint(1, 80), random.random())
        curve = costs.relative(100)[1:]
        assert all(0 < shorter < longer for shorter, longer in pairwise(curve))


@pytest.mark.parametrize("size", [2, 8, 30])
def test_a_pass_that_stalls_does_not_put_an_end_to_drafts(engine, size):
    vocabulary, prompt = engine.template.vocabulary, list(range(100, 140))
    drafter = Drafter(DraftStats(), Lookup(vocabulary, prompt))
    for tokens, seconds in [(size, 5.0), (1, 0.01), (size, 5.0), (1, 0.01)]:
        drafter.stats.record_pass(50, tokens, seconds)
    assert len(drafter.propose(prompt + prompt[:10], 1, 100, None)) >= 4


def test_a_draft_model_saves_passes_and_changes_nothing():
    with Engine(MEDIUM, draft_model=SMALL) as engine:
        chat = Chat(engine, exact=True, max_tokens=40)
        drafted = chat.ask("Why is the sky blue?")
        plain = chat.retry(draft=False)
    assert drafted.completion_ids == plain.completion_ids
    assert drafted.passes < plain.passes * 0.7


def test_a_draft_model_reads_a_long_prompt_only_for_a_long_reply(engine):
    drafts = DraftModel(engine.runtime, 1024)
    tokens = list(range(1000, 1300))  # Nothing repeats, so no guess is looked up.
    guessed = []
    for token in range(2000, 2050):
        tokens.append(token)
        guessed.append(next(drafts.guess(tokens, []), None) is not None)
    assert not any(guessed[:20]) and all(guessed[40:])


def test_a_draft_model_with_another_tokenizer_is_refused(tiny):
    with pytest.raises(InputError, match="same tokenizer"):
        Engine(tiny(), draft_model=tiny(**templates.LLAMA))
