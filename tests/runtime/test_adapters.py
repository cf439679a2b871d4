"""Real LoRA adapters on a tiny model, against transformers with the weights merged."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch

from kvchat import Chat, Engine, InputError, KvchatError, Settings
from kvchat.bench.passes import Benchmark, Plan
from support.tiny import agrees, make_ready, reference

HIDDEN, INNER, RANK = 64, 128, 4


def matrices(seed):
    random = np.random.default_rng(seed)
    shapes = {"lora_A": (INNER, RANK), "lora_B": (RANK, HIDDEN)}
    return {name: random.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}


def save_adapter(path, weights):
    adapter = onnxruntime.AdapterFormat()
    to_value = onnxruntime.OrtValue.ortvalue_from_numpy
    adapter.set_parameters({name: to_value(matrix) for name, matrix in weights.items()})
    adapter.export_adapter(str(path))
    return path


def merged(checkpoint, seed):
    model, weights = reference(checkpoint), matrices(seed)
    change = torch.from_numpy(weights["lora_A"] @ weights["lora_B"]).T
    model.model.layers[0].mlp.down_proj.weight.data += change
    return model


@pytest.fixture
def adaptable(tiny, tmp_path):
    """As Olive makes it: the LoRA matrices are inputs, whose defaults have rank 0."""
    folder = make_ready(tiny(), tmp_path / "model")
    model = ir.load(folder / "model.onnx")
    graph = model.graph
    down = next(node for node in graph if "layers.0/mlp/down_proj" in node.name)
    branch, users, added = down.inputs[0], down.outputs[0].uses(), []
    for name, shape in (("lora_A", (INNER, "rank")), ("lora_B", ("rank", HIDDEN))):
        empty = np.zeros([0 if size == "rank" else size for size in shape], np.float32)
        matrix = ir.val(name, ir.DataType.FLOAT, ir.Shape(shape))
        matrix.const_value = ir.tensor(empty, name=name)
        graph.inputs.append(matrix)
        graph.register_initializer(matrix)
        added.append(ir.node("MatMul", [branch, matrix]))
        branch = added[-1].outputs[0]
    added.append(ir.node("Add", [down.outputs[0], branch]))
    graph.insert_after(down, added)
    for node, index in users:
        node.replace_input_with(index, added[-1].outputs[0])
    ir.save(model, folder / "model.onnx")
    save_adapter(folder / "pirate.onnx_adapter", matrices(1))
    return folder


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

    with Engine(adaptable, threads=1) as engine:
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
