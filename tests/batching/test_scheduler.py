"""Requests join and leave between passes, and each gets the reply that it would get alone."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvchat import Chat, Done, Engine, Request, Settings, Started, Text, Worker

WORDS = ["sun", "flower", "42", "東京", "lamp,", "the", "crate", "\n", "Ada", "ZORVIK", "is"]
SCHEMA = {"properties": {"n": {"type": "integer"}, "ok": {"type": "boolean"}}, "required": ["n"]}


@pytest.fixture
def engine(tiny):
    with Engine(tiny(), disk_cache=0) as engine:
        if not engine.info.batches:
            pytest.skip("This ONNX Runtime can't batch.")
        yield engine


def watch(engine, look):
    """Call `look` with the feeds of each pass, after it has run."""
    run = engine.runtime.run

    def watched(feeds):
        outcomes = run(feeds)
        look(feeds)
        return outcomes

    engine.runtime.run = watched


def endless(engine, question="Go on.", tokens=3000, **options):
    """A stream that has begun."""
    stream = Chat(engine).stream(question, min_tokens=tokens, max_tokens=tokens, **options)
    next(event for event in stream if isinstance(event, Text))
    return stream


def reply_of(stream):
    return list(stream)[-1].reply


@pytest.mark.parametrize(
    ("precision", "memory_cache", "live_tokens"),
    [("int8", 2**26, 10**6), ("fp32", 80_000, 2048), ("int4", 0, 1536)],
)
def test_random_arrivals_cancels_forks_schemas_and_evictions_change_no_reply(
    tiny, tmp_path, monkeypatch, precision, memory_cache, live_tokens
):
    rng, model = random.Random(memory_cache), tiny("qwen3")
    options = {"memory_cache": memory_cache, "disk_cache": 200_000, "cache_folder": tmp_path}
    with (
        Engine(model, precision=precision, slots=6, **options) as warm,
        Engine(model, precision=precision, disk_cache=0) as cold,
    ):
        warm.runtime.pool.budget, widths, finishes = live_tokens, set(), []
        watch(warm, lambda feeds: widths.add(len(feeds)))
        idle = [Chat(warm, "Be brief. " * 20, exact=True, close=True, window=1200)]
        flying = {}
        while len(finishes) < 50:
            if not flying or (len(flying) < 8 and rng.random() < 0.08):
                chat = rng.choice(idle).fork()
                twin = chat.fork()
                twin.engine = cold
                question = " ".join(rng.choices(WORDS, k=rng.choice([1, 3, 20, 130])))
                asked = {"output": rng.choice([None, SCHEMA]), "max_tokens": rng.choice([12, 90])}
                asked |= {"seed": rng.randrange(99), "temperature": rng.choice([0, 1])}
                expected = twin.ask(question, cache=False, draft=False, **asked)
                stream = chat.stream(question, chunk_size=rng.choice([7, 33, 256]), **asked)
                flying[stream] = chat, expected
            stream = rng.choice(list(flying))
            chat, expected = flying[stream]
            if rng.random() < 0.005:
                chat.cancel()
            if isinstance(event := next(stream), Done):
                del flying[stream]
                got, whole = event.reply.completion_ids or (), expected.completion_ids
                finishes.append(event.reply.finish)
                assert got == (whole[: len(got)] if finishes[-1] == "cancelled" else whole)
                idle.append(chat)
        for stream in flying:
            stream.close()
    assert "cancelled" in finishes and max(widths) >= 3


def test_a_long_prompt_is_cut_so_that_a_stream_beside_it_goes_on(engine):
    passes = []
    stream = endless(engine)
    watch(engine, lambda feeds: passes.append(sorted(len(feed.tokens) for feed in feeds)))
    reader = threading.Thread(target=lambda: reply_of(stream))
    reader.start()
    memory, size = engine.model.history().cache.memory, engine.info.kv_bytes_per_token
    long = Chat(engine).stream("word " * 1000, max_tokens=1)
    events = [(event, memory.bytes // size) for event in long]
    stored = [tokens for event, tokens in events if getattr(event, "done", 0) >= 512]
    reply = events[-1][0].reply
    reader.join()
    shared = [sizes[-1] for sizes in passes if len(sizes) == 2]
    assert stored[0] >= 448  # Its snapshots were taken on the way, and not all at its end.
    assert sum(shared) >= reply.prefilled_tokens
    # The tiny model is 64 wide, so at 960 tokens each costs 16 times what the first did.
    assert max(shared) <= 80 and max(shared[-3:]) <= 32


def test_a_short_prompt_does_not_wait_for_a_long_one(engine):
    long = Chat(engine).stream("word " * 3500, max_tokens=1)
    next(event for event in long if isinstance(event, Started))
    assert Chat(engine).ask("Hi?", max_tokens=3).finish == "length"
    assert engine.cache_state().live_tokens < 2000
    assert reply_of(long).prompt_tokens > 3500


def test_a_long_chat_does_not_give_short_ones_its_capacity(engine):
    streams = [endless(engine, "word " * 3000, 500), *(endless(engine, tokens=400) for _ in "abcd")]
    assert engine.runtime.pool.allocated <= 4096 + 4 * 512
    assert [reply_of(stream).finish for stream in streams] == ["length"] * 5


def test_replies_that_outgrow_the_memory_wait_and_end_as_they_would_alone(engine):
    pool, lengths = engine.runtime.pool, {"min_tokens": 700, "max_tokens": 700, "temperature": 0}
    alone = [Chat(engine).ask(name, **lengths).completion_ids for name in "abcd"]
    pool.budget, allocated, widths = 2048, [], []
    watch(engine, lambda feeds: (allocated.append(pool.allocated), widths.append(len(feeds))))
    with ThreadPoolExecutor(4) as threads:
        replies = threads.map(lambda name: Chat(engine).ask(name, **lengths), "abcd")
        assert [reply.completion_ids for reply in replies] == alone
    assert max(allocated) <= 2048
    assert 2 in widths[widths.index(4) :]


def test_memory_stays_in_budget_over_a_thousand_requests_and_is_given_back(tiny):
    with Engine(tiny(), disk_cache=0, memory_cache=2**20) as engine:
        pool, allocated = engine.runtime.pool, []
        pool.budget = 12 * 1024
        watch(engine, lambda feeds: allocated.append(pool.allocated))

        def ask(number):
            return Chat(engine).ask(f"{number} " * (number % 90 + 1), max_tokens=3).finish

        with ThreadPoolExecutor(32) as threads:
            assert set(threads.map(ask, range(1000))) <= {"length", "stop"}
        assert max(allocated) <= pool.budget and pool.allocated <= 1024
        assert engine.cache_state().memory_bytes <= 2**20


def test_slots_limits_a_pass(tiny):
    with Engine(tiny(), slots=2, disk_cache=0) as engine, ThreadPoolExecutor(5) as threads:
        widths = set()
        watch(engine, lambda feeds: widths.add(len(feeds)))
        list(
            threads.map(lambda name: Chat(engine).ask(name, min_tokens=99, max_tokens=99), "abcde")
        )
    assert max(widths) == 2


def test_a_workers_threads_get_the_replies_that_they_would_alone(tiny):
    with Worker(tiny(), disk_cache=0) as worker, ThreadPoolExecutor(8) as threads:

        def ask(number):
            return Chat(worker).ask(f"Say {number}.", max_tokens=40, temperature=0).completion_ids

        assert list(threads.map(ask, range(8))) == list(map(ask, range(8)))


def test_an_idle_chat_gives_way_to_requests(engine):
    long, idle = endless(engine, "word " * 3000, 900), Chat(engine, "Other. " * 1200)
    idle.ask("Hi?", max_tokens=1)
    engine.runtime.pool.budget = 2 * 4096
    assert idle.ask("And?", max_tokens=1).reused_tokens > 2048
    assert engine.cache_state().live_tokens < 3100 + 2500  # The long reply has hardly gone on.
    long.close()


def test_a_generator_is_not_rebuilt_again_and_again_beside_an_idle_chat(engine, monkeypatch):
    pool, made = engine.runtime.pool, []
    stream, make = endless(engine, tokens=900), pool._new_slots
    Chat(engine).ask("Hi?", max_tokens=1)
    monkeypatch.setattr(pool, "_new_slots", lambda *shape: made.append(shape) or make(*shape))
    assert reply_of(stream).completion_tokens == 900
    assert len(made) == 1


def test_no_memory_for_a_newcomer_leaves_a_running_reply_whole(engine, monkeypatch):
    options = {"question": "word " * 100, "tokens": 60, "temperature": 0}
    alone = reply_of(endless(engine, **options)).completion_ids
    stream, pool = endless(engine, **options), engine.runtime.pool
    monkeypatch.setattr(pool, "_available", lambda: 0)
    assert Chat(engine).ask("word " * 100 + "more", max_tokens=1).finish == "length"
    assert reply_of(stream).completion_ids == alone


def test_a_guess_at_a_running_prompt_costs_the_same_whether_right_or_wrong(engine):
    def request(digits, **settings):
        ids = (*range(100, 170), *digits, 999)
        return Request(raw=ids, scope="shared", settings=Settings(**settings))

    victim = engine.generate(request(range(201, 208), min_tokens=900, max_tokens=900))
    next(event for event in victim if isinstance(event, Text))
    right = engine.generate(request(range(201, 207), max_tokens=9))
    assert next(event for event in right if isinstance(event, Started)).reused_tokens == 64
    assert engine.cache_state().memory_tokens == 64
    victim.close(), right.close()
