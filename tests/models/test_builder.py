"""Families that kvchat leaves to OGA's builder, against transformers."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir
import pytest
from safetensors.numpy import load_file, save_file

from kvchat import Chat, Engine, SetupError
from kvchat.core.options import EngineOptions
from kvchat.models.control_names import REFERENCE
from kvchat.models.convert import builder
from kvchat.models.convert.reference import prompt_ids
from kvchat.models.prepare import prepare
from kvchat.models.profile import Profile
from kvchat.runtime.agreement import check_agreement
from support import oracle
from support.tiny import (
    agrees,
    check_both_sides_of_the_switch,
    edited_conversation,
    make_ready,
    reference,
)

FAMILIES = ("gpt_oss", "lfm2")


@pytest.fixture(scope="module")
def built(tiny):
    """Two at a time, since each conversion spends seconds on importing torch."""
    jobs = {family: (tiny(family), EngineOptions(precision="fp32")) for family in FAMILIES}
    jobs["dml"] = (tiny(), EngineOptions(recipe="oga-igpu"))
    with ThreadPoolExecutor(2) as pool:
        made = {
            name: pool.submit(prepare, *job, lambda _: None, check_agreement)
            for name, job in jobs.items()
        }
    return lambda name: made[name].result()


@pytest.fixture
def load(built, tiny):
    def load(family):
        if family in builder.NEED_A_NEW_BUILDER and builder.is_old():
            pytest.skip("this OGA's builder can't convert it")
        return Engine(tiny(family), precision="fp32", threads=1, disk_cache=0)

    return load


@pytest.mark.parametrize("family", FAMILIES)
def test_edits_and_rewinds_give_what_transformers_gives_cold(load, tiny, family):
    with load(family) as engine:
        replies = edited_conversation(engine, verify=True, exact=True)
    oracle = reference(tiny(family))
    assert [agrees(oracle, reply) for reply in replies] == [True] * 6
    assert [reply.verification.ok for reply in replies] == [True] * 6
    assert replies[2].reused_tokens > 0 or family == "lfm2"


def test_a_model_with_a_sliding_window_gets_snapshots(load, tiny):
    with load("gpt_oss") as engine:
        first, second = (Chat(engine, name, max_tokens=3, temperature=0) for name in "AB")
        first.ask("A question that is longer than the sliding window?")
        second.ask("Something else.")
        back = first.ask("And now?")
    assert back.cache == "restore"
    assert agrees(reference(tiny("gpt_oss")), back)


def test_a_model_with_recurrent_state_rebuilds_and_says_why(load):
    with load("lfm2") as engine:
        retried = edited_conversation(engine)[3]
    assert (retried.cache, retried.reused_tokens) == ("cold", 0)
    assert "can't rewind" in retried.cache_reason


def test_a_ready_model_is_right_on_both_sides_of_long_ropes_switch(tiny, tmp_path):
    shutil.copy(tiny("phi3") / "config.json", make_ready(tiny("phi3"), tmp_path / "ready"))
    with Engine(tmp_path / "ready", threads=1) as engine:
        check_both_sides_of_the_switch(engine, tiny("phi3"))


def test_a_checkpoint_for_a_gpu_is_built_for_that_provider(built):
    stored = built("dml")
    profile = Profile.read(stored.folder)
    assert stored.precision == "int4 for DirectML"
    assert list(profile.providers) == ["dml"]
    assert not profile.controlled
    assert ir.load(stored.folder / "model.onnx").graph.outputs[0].dtype == ir.DataType.FLOAT16


def test_a_missing_tensor_is_not_left_at_random(tiny, tmp_path):
    file = shutil.copytree(tiny("lfm2"), tmp_path / "model") / "model.safetensors"
    save_file({k: v.copy() for k, v in load_file(file).items() if "q_proj" not in k}, file)
    with pytest.raises(SetupError, match=r"lacks the tensor .*q_proj"):
        Engine(file.parent, precision="fp32")


def test_a_conversion_that_disagrees_with_its_checkpoint_is_refused(built, tiny, tmp_path):
    folder = shutil.copytree(built("lfm2").folder, tmp_path / "model")
    ids = prompt_ids(folder)
    np.save(folder / REFERENCE, oracle.logits(tiny("lfm2"), ids))
    check_agreement(folder, "fp32")
    np.save(folder / REFERENCE, oracle.logits(tiny("lfm2"), ids[::-1]))
    with pytest.raises(SetupError, match="doesn't agree with the checkpoint"):
        check_agreement(folder, "int4")


def test_an_old_builder_is_not_trusted_with_gpt_oss(tiny, monkeypatch):
    monkeypatch.setattr(builder, "save_reference", lambda *_: None)
    monkeypatch.setattr(builder, "version", lambda name: "0.14.0")
    with pytest.raises(SetupError, match=r"needs OGA 0\.18"):
        Engine(tiny("gpt_oss"), precision="int4")


def test_without_torch_the_message_names_the_feature_and_the_extra(tiny, monkeypatch):
    monkeypatch.setattr(builder, "find_spec", lambda name: None)
    with pytest.raises(SetupError, match=r"model type lfm2.*'torch' extra"):
        Engine(tiny("lfm2"), precision="int4")


def test_an_old_builder_that_has_no_int8_is_not_given_int4_in_silence(tiny, monkeypatch):
    monkeypatch.setattr(builder, "save_reference", lambda *_: None)
    monkeypatch.setattr(builder, "_run", lambda *_: "argument -p: invalid choice: 'int8'")
    with pytest.raises(SetupError, match=r"can't convert to int8.*--precision int4"):
        Engine(tiny("lfm2"))
