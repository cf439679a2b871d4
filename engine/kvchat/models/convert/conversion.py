"""Fills a new folder with an OGA model, from a checkpoint or from somebody else's OGA model."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx_ir as ir

from kvchat.core.errors import SetupError
from kvchat.core.events import OnProgress, Progress
from kvchat.core.files import read_json
from kvchat.models import control_names as names
from kvchat.models.convert import builder, families, lora, smolvlm
from kvchat.models.convert.checkpoint import Checkpoint
from kvchat.models.convert.config import UnsupportedError
from kvchat.models.convert.graph.batching import batch_attention
from kvchat.models.convert.graph.controls import add_controls, lift_weights, select_before_head
from kvchat.models.convert.graph.decoder import DecoderWriter, kv_type
from kvchat.models.convert.graph.linear import saturation_probe
from kvchat.models.convert.weights import Weights
from kvchat.models.profile import Profile, optional_json
from kvchat.models.providers import Provider
from kvchat.models.source import GENAI_CONFIG
from kvchat.models.store import MANIFEST

_TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "config.json",
)
_CACHE_NAMES = {
    "inputs": {
        "past_key_names": "past_key_values.%d.key",
        "past_value_names": "past_key_values.%d.value",
    },
    "outputs": {"present_key_names": "present.%d.key", "present_value_names": "present.%d.value"},
}


def from_checkpoint(
    original: Path, adapter: Path | None, folder: Path, precision: str, on_progress: OnProgress
) -> str:
    """Convert safetensors, with any LoRA folder merged in, and return the precision they have."""
    checkpoint = _open_checkpoint(original)
    try:
        architecture = families.describe(checkpoint.config)
    except UnsupportedError as feature:
        precision = _build(original, adapter, folder, precision, "cpu", f"This model has {feature}")
        _derive_controlled_graph(folder)
        return precision

    _copy_text_files(original, folder)
    if adapter:
        lora.merge(checkpoint, adapter)
        if optional_json(adapter / "tokenizer_config.json").get("chat_template"):
            for outranking in folder.glob("chat_template.*"):
                outranking.unlink()
        _copy_text_files(adapter, folder)
    family = checkpoint.config["model_type"]
    text = checkpoint.text_model() if family in families.WITH_A_TEXT_MODEL else checkpoint
    weights, writer = Weights(text, architecture), DecoderWriter
    if family == smolvlm.FAMILY:
        smolvlm.write_encoder(checkpoint, folder)
        writer = smolvlm.TableDecoderWriter
    with (folder / "weights.bin").open("wb") as file:
        model = writer(weights, precision, file).write(
            lambda done, total: on_progress(Progress("convert", done, total))
        )
    _write_config(folder, _genai_config(weights, checkpoint.config))
    _save_graphs(model, folder, weights, precision)
    return precision


def for_accelerator(
    original: Path, adapter: Path | None, folder: Path, precision: str, provider: Provider
) -> str:
    """kvchat's own graph is made of CPU operators, so a GPU gets the builder's."""
    _open_checkpoint(original)
    reason = f"This model is to run on {provider.device}"
    precision = _build(original, adapter, folder, precision, provider.builds_as, reason)
    return f"{precision} for {provider.device}"


def runs_in_place(folder: Path, provider: str | None) -> bool:
    """Whether a copy of this OGA model would gain nothing."""
    config = (folder / GENAI_CONFIG).read_bytes()
    plain = config.lstrip().startswith(b"{") and b"\0" not in config  # OGA can't read a BOM.
    linked = any(file.is_symlink() for file in folder.iterdir())  # As in the hub's own cache.
    profile = Profile.read(folder).on(provider)
    return plain and not linked and (profile.controlled or not profile.controllable)


def adopt(original: Path, folder: Path) -> None:
    """Mirror an OGA model, so that the controls can be added without writing in its folder."""
    for file in original.rglob("*"):
        inner = file.relative_to(original)
        hidden = inner.parts[0].startswith(".")  # A clone's .git holds the weights once more.
        if file.is_file() and not hidden and file.name not in (GENAI_CONFIG, MANIFEST):
            (folder / inner).parent.mkdir(parents=True, exist_ok=True)
            try:
                # Not a symbolic link: ONNX Runtime refuses weights that lie outside the folder.
                os.link(file.resolve(), folder / inner)
            except OSError:
                shutil.copyfile(file, folder / inner)
    _write_config(folder, read_json(original / GENAI_CONFIG))
    _derive_controlled_graph(folder)


def _open_checkpoint(original: Path) -> Checkpoint:
    checkpoint = Checkpoint(original)
    if not (original / "tokenizer.json").exists():
        raise SetupError(f"{original} has no tokenizer.json. Copy it from the base model.")
    for file in filter(Path.exists, (original / name for name in _TEXT_FILES)):
        # Read now, so that a fault is reported in the user's file and not in our copy.
        if file.suffix == ".json":
            optional_json(file)
    return checkpoint


def _build(
    original: Path, adapter: Path | None, folder: Path, precision: str, target: str, reason: str
) -> str:
    if adapter:
        raise SetupError(
            f"{reason}, so kvchat can't merge the adapter in {adapter}. "
            "Merge it with PEFT's merge_and_unload, and save the result."
        )
    # The builder reads quantised tensors by itself, where transformers needs further packages.
    if "quantization_config" not in read_json(original / "config.json"):
        builder.save_reference(original, folder / names.REFERENCE, reason)
    precision = builder.build(original, folder, precision, target, reason)
    _copy_text_files(original, folder)
    return precision


def _save_graphs(model: ir.Model, folder: Path, weights: Weights, precision: str) -> None:
    traits = {
        "kv_type": kv_type(precision).name,
        "pairs_rows": precision == "int4",
        "folds": weights.architecture.folds,
    }
    (folder / names.TRAITS).write_text(json.dumps(traits), encoding="utf-8")
    ir.save(model, folder / names.PLAIN_GRAPH)
    if precision != "fp32":
        ir.save(saturation_probe(), folder / names.SATURATION_PROBE)
    _save_controlled(model, folder / names.CONTROLLED_GRAPH)
    model = ir.load(folder / names.PLAIN_GRAPH)
    batch_attention(model, weights.architecture)
    _save_controlled(model, folder / names.BATCHED_GRAPH)


def _derive_controlled_graph(folder: Path) -> None:
    profile = Profile.read(folder)
    if not profile.controllable or profile.controlled:
        return
    path = folder / profile.decoder["filename"]
    try:
        model = ir.load(path)
    except Exception as error:  # protobuf's own errors have no common base with OSError.
        raise SetupError(f"{path.name} is missing or damaged ({error}). Get it again.") from None
    # A graph of another shape still runs, only without snapshots and drafts.
    with suppress(UnsupportedError):
        select_before_head(model)
        _save_controlled(model, folder / names.CONTROLLED_GRAPH)


def _save_controlled(model: ir.Model, path: Path) -> None:
    profile = Profile.read(path.parent)
    inputs, outputs = (usual | profile.decoder.get(key, {}) for key, usual in _CACHE_NAMES.items())
    caches = [
        (inputs[f"past_{part}_names"] % layer, outputs[f"present_{part}_names"] % layer)
        for layer in range(profile.layers)
        for part in ("key", "value")
    ]
    add_controls(model, caches, profile)
    if path.with_name(names.SATURATION_PROBE).exists():
        # ONNX Runtime makes a weight unsigned only if it is in the same graph as its GEMM.
        ir.save(model, path.with_name(names.SATURATING + path.name))
    lift_weights(model)
    ir.save(model, path)


def _copy_text_files(original: Path, folder: Path) -> None:
    # Also over the builder's own copies: it rewrites the tokenizer, and can change its splitting.
    for name in _TEXT_FILES:
        if (original / name).exists():
            shutil.copyfile(original / name, folder / name)


def _write_config(folder: Path, config: Any) -> None:
    (folder / GENAI_CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")


def _genai_config(weights: Weights, config: dict[str, Any]) -> dict[str, Any]:
    shape = weights.architecture
    decoder = {
        "filename": names.PLAIN_GRAPH,
        "session_options": {"provider_options": []},
        "head_size": shape.head_size,
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "num_hidden_layers": len(shape.layers),
        "num_key_value_heads": shape.kv_heads,
    }
    model = {
        "type": "llama",  # OGA treats some families specially, and this graph needs none of that.
        "context_length": shape.context,
        "vocab_size": weights.vocabulary,
        "decoder": decoder | _CACHE_NAMES,
    }
    if config.get("eos_token_id") is not None:
        model["eos_token_id"] = config["eos_token_id"]
    return {"model": model, "search": {"past_present_share_buffer": True}}
