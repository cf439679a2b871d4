"""A feed's bits depend neither on how its tokens are divided nor on what shares its pass."""

import random

import numpy as np
import pytest

from kvchat import Engine, InputError, TurnError
from kvchat.runtime.base import Feed
from support import SMALL

SIZES = [1, 1, 1, 2, 3, 5, 11, 16, 17, 33, 129]


def check_random_passes(engine, lengths):
    runtime, rng = engine.runtime, random.Random(0)
    texts = [[rng.randrange(100, 40_000) for _ in range(length)] for length in lengths]
    alone = [runtime.open(4096).feed(text, min(len(text), 300), exact=True) for text in texts]
    sequences, shared = [runtime.open(4096) for _ in texts], set()
    while unfinished := [n for n, text in enumerate(texts) if sequences[n].tokens != text]:
        chosen = rng.sample(unfinished, rng.randint(1, len(unfinished)))
        feeds = []
        for n in chosen:
            tokens = texts[n][len(sequences[n].tokens) :][: rng.choice(SIZES)]
            feeds.append(Feed(sequences[n], tokens, rng.randint(1, min(len(tokens), 4)), True))
        for n, feed, logits in zip(chosen, feeds, runtime.run(feeds), strict=True):
            end = len(alone[n]) - (len(texts[n]) - len(sequences[n].tokens))
            if end >= feed.rows:
                assert np.array_equal(logits, alone[n][end - feed.rows : end])
            shared.add(sequences[n].last_pass_feeds)
    assert max(shared) >= 3 if runtime.abilities.batches else shared == {1}


@pytest.mark.parametrize("precision", ["int8", "int4", "fp32"])
@pytest.mark.parametrize("kv_heads", [1, 2, 4])
def test_random_mixes_give_each_sequence_its_own_bits(tiny, precision, kv_heads):
    with Engine(tiny("qwen3", num_key_value_heads=kv_heads), precision=precision) as engine:
        check_random_passes(engine, [40, 90, 300, 700, 2200])


def test_so_they_do_on_a_real_model():
    with Engine(SMALL) as engine:
        check_random_passes(engine, [30, 60, 60, 150])


def test_a_full_window_runs_beside_a_long_chunk(tiny):
    with Engine(tiny(max_position_embeddings=256), precision="fp32") as engine:
        full, other, alone = (engine.runtime.open(256) for _ in range(3))
        full.feed([7] * 254, exact=True)
        feeds = [Feed(full, [7], exact=True), Feed(other, [8] * 200, exact=True)]
        assert np.array_equal(engine.runtime.run(feeds)[0], alone.feed([7] * 255, exact=True))


def test_a_bad_token_fails_only_its_own_feed(tiny):
    with Engine(tiny()) as engine:
        good, bad, alone = (engine.runtime.open(256) for _ in range(3))
        outcomes = engine.runtime.run([Feed(good, [5, 6], exact=True), Feed(bad, [5, 10**6])])
        assert np.array_equal(outcomes[0], alone.feed([5, 6], exact=True))
        assert isinstance(outcomes[1], InputError)


def test_so_does_one_that_only_onnx_runtime_notices(tiny, monkeypatch):
    monkeypatch.setattr("kvchat.runtime.oga.pool.ids_to_feed", lambda tokens, *_: tokens)
    with Engine(tiny()) as engine:
        good, bad, alone = (engine.runtime.open(256) for _ in range(3))
        engine.runtime.run([Feed(good, [3, 4], exact=True), Feed(bad, [9, 9])])
        outcomes = engine.runtime.run([Feed(good, [5, 6], exact=True), Feed(bad, [5, 10**6])])
        assert np.array_equal(outcomes[0], alone.feed([3, 4, 5, 6], exact=True))
        assert isinstance(outcomes[1], TurnError)
