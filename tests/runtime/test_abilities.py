"""The paths of an NPU or GPU, run for real on the CPU by switching abilities off."""

import pytest

from kvchat import Chat, Engine, Regex
from support import SMALL
from support.tiny import agrees, edited_conversation, reference


@pytest.fixture
def without(tiny):
    return lambda ability, **options: Engine(
        tiny(), precision="fp32", threads=1, disable=ability, **options
    )


@pytest.mark.parametrize("ability", ["append", "rewind", "snapshots"])
def test_replies_are_right_and_replay_verifies_them(without, tiny, ability):
    with without(ability) as engine:
        replies = edited_conversation(engine, verify=True)
        guided = Chat(engine, temperature=0).ask("A?", output=Regex("code: [0-9]{3}"), verify=True)
    oracle = reference(tiny())
    assert all(agrees(oracle, reply) for reply in replies)
    checks = {(reply.verification.rule, reply.verification.ok) for reply in [*replies, guided]}
    assert checks == {("replay", True)}


@pytest.mark.parametrize(
    ("ability", "kinds", "reason"),
    [
        ("snapshots", ["cold", "extend", "extend", "rewind", "rewind"], "message 4 (user) changed"),
        ("rewind", ["cold", "extend", "extend", "cold", "cold"], "can't rewind"),
        ("append", ["cold"] * 5, "can't append"),
    ],
)
def test_appends_reuse_what_they_can_and_a_rebuild_says_why(ability, kinds, reason):
    with Engine(SMALL, threads=1, disable=ability) as engine:
        replies = edited_conversation(engine, window=256, max_tokens=2)
    assert [reply.cache for reply in replies[:5]] == kinds
    assert reason in replies[4].cache_reason


@pytest.mark.parametrize(("room", "warm"), [(2, True), (1, False)])
def test_a_few_chats_stay_live_within_the_budget(without, room, warm):
    sequence_bytes = 256 * 512
    with without("snapshots", memory_cache=room * sequence_bytes) as engine:
        assert engine.info.kv_bytes_per_token == 512
        chats = [Chat(engine, name, window=256, max_tokens=2) for name in "ABC"]
        firsts = [chat.ask("Tell me something about ships.") for chat in chats]
        seconds = [chat.ask("More?", verify=True) for chat in chats]
    reused = [
        two.reused_tokens >= one.prompt_tokens for one, two in zip(firsts, seconds, strict=True)
    ]
    assert reused == [warm] * 3
    assert all(reply.verification.ok for reply in seconds)


def test_a_retry_cuts_the_chats_own_sequence_however_long_the_reply(without):
    with without("snapshots") as engine:
        chat = Chat(engine, "Hi.", min_tokens=40, max_tokens=40)
        first = chat.ask("A?")
        assert chat.retry().reused_tokens == first.prompt_tokens - 1


@pytest.mark.parametrize("fault", ["wrong", "lost", "doubled"])
def test_replay_finds_a_token_that_the_device_got_wrong(without, monkeypatch, fault):
    with without("snapshots") as engine:
        chat = Chat(engine, max_tokens=2, temperature=0)
        first = chat.ask("One?")
        (sequence,) = engine.model.history().cache._live
        append = sequence._append

        def faulty(tokens, *, at):
            monkeypatch.undo()
            head = {"wrong": [99], "lost": [], "doubled": tokens[:1] * 2}[fault]
            append(head + tokens[1:], at=at)
            sequence._held = at + len(tokens)

        monkeypatch.setattr(sequence, "_append", faulty)
        check = chat.ask("Two?", verify=True).verification
    assert check.first_bad_position >= first.prompt_tokens


def test_stepping_through_an_end_token_loses_nothing(without):
    with without("append") as engine:
        stepped, whole = engine.runtime.open(64), engine.runtime.open(64)
        stepped.feed([5, 6])
        assert stepped.feed([7, 2, 8]) == pytest.approx(whole.feed([5, 6, 7, 2, 8]), abs=1e-4)
