"""Whatever is done to the cache, an exact reply is a cold run's, and so is every bit of its KV."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvchat import Chat, Done, Engine, Message, Progress, Text
from support import SMALL

WORDS = ["sun", "flower", "42", "東京", "lamp,", "the", "crate", "\n", "Ada", "ZORVIK", "is"]


def words(rng):
    return " ".join(rng.choices(WORDS, k=rng.choice([1, 3, 20, 70])))


def cancelled_turn(chat, rng):
    wait = rng.randrange(5)
    for event in chat.stream(words(rng), chunk_size=8):
        if isinstance(event, Progress | Text) and (wait := wait - 1) < 0:
            chat.cancel()


def disturb(rng, chats, engine):
    """Do something at random, and return the chat that goes on."""
    chat = rng.choice(chats)
    move = rng.choice(["append", "append", "edit", "retry", "cancel", "fork", "new", "restart"])
    if move == "edit" and chat.messages:
        index = rng.randrange(len(chat.messages))
        chat.messages[index] = Message(chat.messages[index].role, words(rng))
    elif move == "retry" and chat.messages:
        chat.retry()
    elif move == "cancel":
        cancelled_turn(chat, rng)
    elif move in ("fork", "new"):
        chats.append(chat := chat.fork())
        chat.messages = chat.messages if move == "fork" else []
    elif move == "restart":
        engine.reopen_cache()
    return chat


def play(model, seed, turns, folder, **options):
    rng = random.Random(seed)
    kinds = set()
    with (
        Engine(model, cache_folder=folder, **options) as warm,
        Engine(model, precision=warm.options.precision, disk_cache=0) as cold,
    ):
        chats = [Chat(warm, "Be brief. " * 20, exact=True, max_tokens=6, window=700)]
        for _ in range(turns):
            chat = disturb(rng, chats, warm)
            twin = chat.fork()
            twin.engine = cold
            question = words(rng)
            sampling = {"temperature": rng.choice([0, 1]), "seed": rng.randrange(99)}
            size = rng.choice([1, 2, 7, 64, 256]) if len(question) < 30 else rng.choice([33, 256])
            got = chat.ask(question, chunk_size=size, verify=True, **sampling)
            expected = twin.ask(question, cache=False, draft=False, **sampling)
            assert (got.prompt_ids, got.completion_ids) == (
                expected.prompt_ids,
                expected.completion_ids,
            )
            assert (got.verification.rule, got.verification.ok) == ("bits", True)
            state = warm.cache_state()
            assert state.memory_bytes <= state.memory_budget
            kinds.add(got.cache)
    return kinds


@pytest.mark.parametrize("precision", ["int8", "int4", "fp32"])
def test_warm_equals_cold(tiny, tmp_path, precision):
    kinds = play(tiny("qwen3"), precision, 50, tmp_path, precision=precision)
    assert kinds >= {"rewind", "restore", "disk"}


@pytest.mark.parametrize("disk", [0, 150_000])
def test_warm_equals_cold_under_a_tiny_budget(tiny, tmp_path, disk):
    play(tiny(), disk, 50, tmp_path, memory_cache=80_000, disk_cache=disk)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.kv")) <= disk


SCHEMA = {"properties": {"n": {"type": "integer"}, "ok": {"type": "boolean"}}, "required": ["n"]}


def interleaved(rng, streams):
    """Read the streams an event at a time, in a random order."""
    replies, unfinished = {}, dict(enumerate(streams))
    while unfinished:
        index = rng.choice(list(unfinished))
        if isinstance(event := next(unfinished[index]), Done):
            replies[index] = event.reply
            del unfinished[index]
    return [replies[index] for index in sorted(replies)]


@pytest.mark.parametrize(("precision", "memory"), [("int8", 2**26), ("fp32", 80_000)])
def test_up_to_four_requests_in_flight_each_get_the_cold_reply(tiny, tmp_path, precision, memory):
    rng, model, feeds = random.Random(memory), tiny("qwen3"), set()
    with (
        Engine(model, precision=precision, cache_folder=tmp_path, memory_cache=memory) as warm,
        Engine(model, precision=precision, disk_cache=0) as cold,
        ThreadPoolExecutor(4) as pool,
    ):
        run = warm.runtime.run
        warm.runtime.run = lambda planned: feeds.add(len(planned)) or run(planned)
        chats = [Chat(warm, "Be brief. " * 20, exact=True, max_tokens=24, close=True, window=900)]
        for step in range(14):
            asking = [disturb(rng, chats, warm).fork() for _ in range(rng.choice([2, 3, 4, 4]))]
            streams, expected = [], []
            for index, chat in enumerate(asking):
                twin, question = chat.fork(), words(rng)
                twin.engine = cold
                options = {"output": SCHEMA if index < 2 else None, "seed": rng.randrange(99)}
                options["temperature"] = rng.choice([0, 1])
                expected.append(twin.ask(question, cache=False, draft=False, **options))
                streams.append(chat.stream(question, chunk_size=33, verify=True, **options))
            if step % 2:
                got = interleaved(rng, streams)
            else:
                got = [events[-1].reply for events in pool.map(list, streams)]
            assert [reply.completion_ids for reply in got] == [r.completion_ids for r in expected]
            assert all(reply.verification.ok for reply in got)
            chats += asking
    assert max(feeds) == 4


def test_requests_that_arrive_together_compute_their_shared_prefix_once(tiny):
    with Engine(tiny(), precision="fp32", disk_cache=0) as engine, ThreadPoolExecutor(4) as pool:
        chats = [Chat(engine, "Be brief. " * 100, max_tokens=20, min_tokens=20) for _ in range(4)]
        replies = list(pool.map(lambda chat: chat.ask(chat.id), chats))
    assert sorted(reply.reused_tokens > 300 for reply in replies) == [False, True, True, True]


def test_warm_equals_cold_on_a_real_model(tmp_path):
    assert play(SMALL, 1, 8, tmp_path) - {"cold"}
