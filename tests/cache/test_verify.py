from dataclasses import replace

import pytest

from kvchat import Chat
from kvchat.runtime.oga.pool import PooledSequence

PLACE = 20
FAULTS = {
    "wrong": lambda tokens: [*tokens[:PLACE], 777, *tokens[PLACE + 1 :]],
    "lost": lambda tokens: [*tokens[:PLACE], *tokens[PLACE + 1 :], tokens[-1]],
    "doubled": lambda tokens: [*tokens[:PLACE], *tokens[PLACE - 1 : -1]],
}


@pytest.mark.parametrize(("exact", "rule"), [(True, "bits"), (False, "kv")])
def test_a_sound_cache_passes(engine, exact, rule):
    chat = Chat(engine, exact=exact, max_tokens=40, verify=True)
    for question in ("Tell me about rivers.", "And lakes?"):
        check = chat.ask(question).verification
        assert (check.rule, check.first_bad_position) == (rule, None)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("fault", FAULTS)
def test_one_planted_token_is_found_at_its_position(engine, monkeypatch, fault, exact):
    chat = Chat(engine, exact=exact, max_tokens=4)
    run = PooledSequence._run

    def faulty(sequence, feed):
        tokens = feed.tokens if sequence.tokens else FAULTS[fault](feed.tokens)
        return run(sequence, replace(feed, tokens=tokens))

    with monkeypatch.context() as patch:
        patch.setattr(PooledSequence, "_run", faulty)
        chat.ask("Tell me about rivers.")
    assert chat.ask("And lakes?", verify=True).verification.first_bad_position == PLACE
