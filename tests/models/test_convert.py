import os
import shutil

import numpy as np
import onnx_ir as ir
import pytest
from safetensors.numpy import load_file, save_file

from kvchat import Engine
from kvchat.models.control_names import BATCHED_GRAPH, SATURATING
from kvchat.models.convert.architecture import Architecture, UnsupportedError
from kvchat.models.convert.checkpoint import Checkpoint
from kvchat.models.source import download
from support import MEDIUM, ROOT, SMALL, oracle
from support.tiny import edit_json

IDS = np.random.default_rng(0).integers(20, 40_000, 80).tolist()
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def all_logits(model, ids, **options):
    """In two passes, so that the second reads what the first cached."""
    with Engine(model, **options) as engine:
        sequence, half = engine.runtime.open(1024), len(ids) // 2
        parts = (ids[:half], ids[half:])
        return np.concatenate([sequence.feed(part, rows=len(part)) for part in parts])


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": LLAMA3_ROPE, "shards": True}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}),
        ("llama", {"hidden_size": 72, "head_dim": 48, "intermediate_size": 100}),
        ("mistral", {}),
        ("qwen2", {}),
        ("qwen3", {}),
    ],
)
def test_each_family_gives_transformers_logits(tiny, family, changes):
    folder = tiny(family, **changes)
    expected = oracle.logits(folder, IDS)
    assert np.abs(all_logits(folder, IDS, precision="fp32") - expected).max() < 2e-3
    assert oracle.mean_kl(expected, all_logits(folder, IDS)) < 0.05


def test_smollm2_gives_transformers_logits_at_fp32():
    expected = oracle.logits(download(SMALL, lambda progress: None), IDS)
    assert np.abs(all_logits(SMALL, IDS, precision="fp32") - expected).max() < 5e-3


@pytest.fixture(scope="module")
def dialogue():
    folder = download(MEDIUM, lambda progress: None)
    licence = (ROOT / "LICENSE").read_text(encoding="utf-8")
    answer = (
        "It lets anyone use, change and sell the software, as long as the notice stays with it. "
        "The authors give no warranty, and can't be held liable if something goes wrong."
    )
    messages = [
        {"role": "user", "content": f"{licence}\n\nWhat does this allow?"},
        {"role": "assistant", "content": answer},
    ]
    ids = list(oracle.prompt_ids(folder, messages))
    return ids, oracle.logits(folder, ids)


@pytest.mark.parametrize(("precision", "limit"), [("int8", 0.005), ("int4", 0.15)])
def test_quantised_models_stay_close_to_fp32(dialogue, precision, limit):
    ids, expected = dialogue
    assert oracle.mean_kl(expected, all_logits(MEDIUM, ids, precision=precision)) < limit


def test_the_path_for_cpus_without_vnni_gives_the_same_logits(tiny, monkeypatch):
    signed = all_logits(tiny(), IDS)
    monkeypatch.setattr("kvchat.runtime.oga.runtime._saturates", lambda profile: True)
    assert np.allclose(all_logits(tiny(), IDS), signed, atol=1e-4)


def test_the_graph_for_such_cpus_keeps_each_weight_where_it_can_be_made_unsigned(tiny):
    graph = ir.load(Engine(tiny()).runtime.profile.folder / (SATURATING + BATCHED_GRAPH)).graph
    gemms = [node for node in graph.all_nodes() if node.op_type == "MatMulIntegerToFloat"]
    assert gemms
    assert all(gemm.inputs[1].name in gemm.graph.initializers for gemm in gemms)


def test_weights_that_gain_a_hard_link_still_load(tiny, tmp_path):
    folder = shutil.copytree(Engine(tiny()).runtime.profile.folder, tmp_path / "model")
    os.link(folder / "weights.bin", tmp_path / "backup.bin")
    assert np.array_equal(all_logits(folder, IDS), all_logits(tiny(), IDS))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, "yarn"),
        ({"partial_rotary_factor": 0.5}, "partial"),
        ({"model_type": "mistral", "sliding_window": 128}, "sliding"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"model_type": "granite"}, "granite"),
        ({"attention_bias": True}, "bias"),
    ],
)
def test_a_feature_that_is_not_implemented_is_never_converted(tiny, tmp_path, change, named):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    edit_json(folder / "config.json", lambda config: config.update(change))
    with pytest.raises(UnsupportedError, match=named):
        Architecture.of(Checkpoint(folder))


def test_a_tensor_that_would_go_unused_is_noticed(tiny, tmp_path):
    file = shutil.copytree(tiny(), tmp_path / "model") / "model.safetensors"
    tensors = {name: tensor.copy() for name, tensor in load_file(file).items()}
    save_file(tensors | {"model.layers.0.extra_norm.weight": np.ones(64, np.float32)}, file)
    with pytest.raises(UnsupportedError, match="extra_norm"):
        Architecture.of(Checkpoint(file.parent))
