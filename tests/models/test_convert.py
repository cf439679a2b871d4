import os
import shutil

import numpy as np
import onnx_ir as ir
import pytest

from kvchat import Engine
from kvchat.models.control_names import BATCHED_GRAPH, SATURATING
from kvchat.models.source import download
from support import MEDIUM, ROOT, SMALL, oracle

IDS = np.random.default_rng(0).integers(20, 40_000, 80).tolist()


def all_logits(model, ids, **options):
    """In two passes, so that the second reads what the first cached."""
    with Engine(model, **options) as engine:
        sequence, half = engine.runtime.open(1024), len(ids) // 2
        parts = (ids[:half], ids[half:])
        return np.concatenate([sequence.feed(part, rows=len(part)) for part in parts])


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


def test_int8_stays_close_to_fp32(dialogue):
    ids, expected = dialogue
    assert oracle.mean_kl(expected, all_logits(MEDIUM, ids)) < 0.005


def test_int4_is_closer_to_fp32_than_llama_cpps_q4_0(dialogue):
    ids, expected = dialogue
    theirs = oracle.logits(download(MEDIUM, lambda progress: None), ids, as_q4_0=True)
    ours = all_logits(MEDIUM, ids, precision="int4")
    assert oracle.mean_kl(expected, ours) < oracle.mean_kl(expected, theirs) < 0.5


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
