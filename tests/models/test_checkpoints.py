"""Checkpoints as fine-tuners have them: each gives the right model, or a refusal."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from kvchat import Engine, SetupError
from support.commands import invoke
from support.tiny import edit_json

QUERY = "model.layers.1.self_attn.q_proj"


def logits(folder):
    with Engine(folder, precision="fp32") as engine:
        return engine.runtime.open(64).feed(list(range(100, 120)))


def changed(source, folder, change=lambda tensors: tensors, **config):
    file = shutil.copytree(source, folder) / "model.safetensors"
    save_file(change({name: tensor.copy() for name, tensor in load_file(file).items()}), file)
    edit_json(folder / "config.json", lambda values: values.update(config))
    return folder


def factors(rank=4):
    random = np.random.default_rng(1)
    return [random.normal(0, 0.3, shape).astype(np.float32) for shape in ((rank, 64), (64, rank))]


def adapter(folder, base, tensors=None, **config):
    folder.mkdir()
    down, up = factors()
    tensors = tensors or {f"{QUERY}.lora_A.weight": down, f"{QUERY}.lora_B.weight": up}
    named = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    save_file(named, folder / "adapter_model.safetensors")
    usual = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": 4, "lora_alpha": 6}
    (folder / "adapter_config.json").write_text(json.dumps(usual | config), encoding="utf-8")
    return folder


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "base_model.model."])
def test_a_wrappers_prefix_changes_nothing(tiny, tmp_path, prefix):
    folder = changed(tiny(), tmp_path / "m", lambda old: {prefix + k: v for k, v in old.items()})
    assert np.array_equal(logits(folder), logits(tiny()))


@pytest.mark.parametrize("stale", [{"vocab_size": 49152}, {"sliding_window": 8}])
def test_a_stale_key_changes_nothing(tiny, tmp_path, stale):
    assert np.array_equal(logits(changed(tiny(), tmp_path / "m", **stale)), logits(tiny()))


@pytest.mark.parametrize(("outer", "family"), [("gemma3", "gemma3_text"), ("mistral3", "mistral")])
def test_the_text_model_is_taken_from_one_that_also_reads_images(tiny, tmp_path, outer, family):
    def nested(tensors):
        tower = {"vision_tower.weight": np.ones(3, np.float32)}
        return tower | {f"language_model.{name}": tensor for name, tensor in tensors.items()}

    folder = changed(tiny(family), tmp_path / "m", nested)
    inner = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(
        json.dumps({"model_type": outer, "text_config": inner}), "utf-8"
    )
    assert np.array_equal(logits(folder), logits(tiny(family)))
    layer = QUERY.replace("model.", "model.language_model.")
    trained = {
        f"{layer}.lora_{side}.default.weight": x for side, x in zip("AB", factors(), strict=True)
    }
    merged = logits(adapter(tmp_path / "lora", folder, trained))
    assert np.array_equal(merged, logits(adapter(tmp_path / "plain", tiny(family))))


@pytest.mark.parametrize(
    ("change", "config", "named"),
    [
        (lambda old: {k: v for k, v in old.items() if k != "lm_head.weight"}, {}, "lacks.*lm_head"),
        (lambda old: old | {f"{QUERY}.lora_A.default.weight": factors()[0]}, {}, "unmerged LoRA"),
        (lambda old: old | {"model.extra.weight": factors()[0]}, {}, "model.extra"),
        (lambda old: old, {"num_hidden_layers": "2"}, "malformed"),
        (lambda old: old, {"attention_bias": True}, "lacks.*bias"),
        (lambda old: old, {"intermediate_size": 64}, "where its config means"),
        (lambda old: old, {"architectures": ["LlamaModel"]}, "LlamaModel, which can't chat"),
        (lambda old: old, {"quantization_config": {"quant_method": "fp8"}}, "already quantised"),
    ],
)
def test_what_would_write_nonsense_is_refused(tiny, tmp_path, change, config, named):
    with pytest.raises(SetupError, match=named):
        Engine(changed(tiny(), tmp_path / "m", change, **config))


@pytest.mark.parametrize(
    ("config", "scale"),
    [({}, 6 / 4), ({"use_rslora": True}, 6 / 2), ({"alpha_pattern": {"q_proj": 2}}, 2 / 4)],
)
def test_a_lora_folder_is_merged_into_its_base(tiny, tmp_path, config, scale):
    down, up = factors()
    name = f"{QUERY}.weight"
    merged = changed(
        tiny(), tmp_path / "m", lambda old: old | {name: old[name] + scale * up @ down}
    )
    seen = logits(adapter(tmp_path / "lora", tiny(), **config))
    assert np.allclose(seen, logits(merged), atol=1e-4)
    assert not np.allclose(seen, logits(tiny()), atol=0.01)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"tensors": {f"{QUERY}.lora_B.weight": factors()[1]}}, "doesn't fit"),
        ({"tensors": {f"{QUERY}.lora_C.weight": factors()[1]}}, "doesn't fit"),
        ({"base_model_name_or_path": "smollm3"}, "neither a folder nor a hub id"),
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"base_model_name_or_path": "/no/such/base"}, "adapter for /no/such/base"),
        ({"tensors": {f"{QUERY}.lora_A.weight": factors()[0]}}, "doesn't fit"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(tiny, tmp_path, options, named):
    with pytest.raises(SetupError, match=named):
        Engine(adapter(tmp_path / "lora", tiny(), **options))


@pytest.mark.parametrize(
    ("files", "named"),
    [
        (["config.json", "pytorch_model.bin"], "pickle.*save_pretrained"),
        (["model-Q4_0.GGUF"], "GGUF"),
        (["config.json", "modules.json", "config_sentence_transformers.json"], "embedding model"),
    ],
)
def test_another_kind_of_folder_is_named_for_what_it_is(tmp_path, files, named):
    for name in files:
        (tmp_path / name).write_bytes(b"{}")
    with pytest.raises(SetupError, match=named):
        Engine(tmp_path)


def test_a_short_name_or_the_end_of_an_installed_one_names_a_model(tiny, tmp_path):
    from kvchat.models.catalogue import full_name

    Engine(shutil.copytree(tiny(), tmp_path / "my-Poet-v2")).close()
    assert full_name("poet-V2") == str((tmp_path / "my-Poet-v2").resolve())
    assert full_name("SmolLM3") == full_name("smollm3-3b") == "HuggingFaceTB/SmolLM3-3B"
    with pytest.raises(SetupError, match="smollm3"):
        Engine("smolm3")
    listing = invoke("models").stdout
    assert "my-Poet-v2" in listing and "tools, thinking" in listing
    assert "Removed" in invoke("models", "--remove", "poet-v2").stdout
