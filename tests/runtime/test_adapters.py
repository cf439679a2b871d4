"""Real LoRA adapters on a tiny model, against transformers with the weights merged."""

import numpy as np
import pytest
import torch

from kvchat import Chat, Engine, InputError, KvchatError, Settings
from kvchat.bench.passes import Benchmark, Plan
from support.adapters import make_adaptable, matrices, save_adapter
from support.tiny import agrees, reference


def merged(checkpoint, seed):
    model, weights = reference(checkpoint), matrices(seed)
    change = torch.from_numpy(weights["lora_A"] @ weights["lora_B"]).T
    model.model.layers[0].mlp.down_proj.weight.data += change
    return model


@pytest.fixture
def adaptable(tiny, tmp_path):
    return make_adaptable(tiny(), tmp_path / "model")


@pytest.mark.parametrize("disable", [(), "snapshots"])
def test_adapters_switch_between_turns_and_never_share_kv(tiny, adaptable, tmp_path, disable):
    poet = save_adapter(tmp_path / "poet.onnx_adapter", matrices(2))
    oracles = {None: reference(tiny()), "pirate": merged(tiny(), 1), "poet": merged(tiny(), 2)}
    with Engine(adaptable, adapters=[poet], disable=disable, threads=1) as engine:
        replies = [
            (name, Chat(engine, adapter=name, temperature=0).ask("Hi?", max_tokens=4, verify=True))
            for name in [*oracles, *oracles]
        ]
    assert all(agrees(oracles[name], reply) and reply.verification.ok for name, reply in replies)
    assert len({reply.completion_ids for _, reply in replies}) == 3
    assert [reply.reused_tokens > 0 for _, reply in replies] == [False] * 3 + [True] * 3


def test_a_benchmarks_batch_runs_the_adapter(adaptable):
    def written(size, adapter):
        plan = Plan(size, 6, repetitions=1, warmup=0, settings=Settings(adapter=adapter))
        (benchmark := Benchmark(engine, plan, [5, 6, 7])).cold()
        return benchmark.generated

    with Engine(adaptable, threads=1, disable="snapshots") as engine:
        assert written(2, "pirate") == written(1, "pirate") != written(2, None)


def test_a_retrained_adapter_does_not_inherit_snapshots(adaptable, tmp_path):
    reused = []
    for seed in (2, 2, 3):
        file = save_adapter(tmp_path / "poet.onnx_adapter", matrices(seed))
        with Engine(adaptable, adapters=file, threads=1) as engine:
            reused.append(Chat(engine, adapter="poet").ask("Hi?", max_tokens=1).reused_tokens > 0)
    assert reused == [False, True, False]


def test_a_bad_adapter_is_an_error_and_the_engine_goes_on(adaptable, tmp_path):
    (adaptable / "torn.onnx_adapter").write_bytes(b"not an adapter")
    save_adapter(adaptable / "foreign.onnx_adapter", {"other": np.ones((2, 2), np.float32)})
    with pytest.raises(InputError, match="not an adapter"):
        Engine(adaptable, adapters=tmp_path / "gone.onnx_adapter")
    with Engine(adaptable, threads=1) as engine:
        chat = Chat(engine, max_tokens=1)
        for name, message in [("pirat", "'pirate'"), ("torn", "torn"), ("foreign", "other")]:
            with pytest.raises(KvchatError, match=message):
                chat.ask("Hi?", adapter=name)
        assert chat.ask("Hi?").completion_tokens == 1
