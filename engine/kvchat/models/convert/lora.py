"""Merges a PEFT LoRA folder into the checkpoint that it was trained on, as its tensors are read."""

import math
import re
from functools import partial
from pathlib import Path
from typing import Any

from kvchat.core.errors import SetupError
from kvchat.core.files import read_json
from kvchat.models.convert.checkpoint import EMBEDDING, HEAD, Checkpoint, Floats, Tensor, tensors_in
from kvchat.models.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS

_FACTOR = re.compile(r"(?P<layer>.+)\.lora_(?P<embedding>embedding_)?A(\.weight)?")
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "lora_bias",
    "fan_in_fan_out",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
)
# These starts change the base's own weights, which the adapter then relies on.
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def check_adapter(config: dict[str, Any], name: str) -> None:
    """Refuse what isn't plain LoRA."""
    start = str(config.get("init_lora_weights"))
    kinds = [key for key in _VARIANTS if config.get(key)]
    kinds += [start] if start.startswith(_CHANGING_THE_BASE) else []
    kinds += [config["peft_type"]] if config.get("peft_type", "LORA") != "LORA" else []
    if kinds:
        raise SetupError(
            f"{name} is an adapter with {kinds[0]}, and kvchat merges only plain LoRA. "
            "Merge it with PEFT's merge_and_unload, and save the result."
        )


def merge(checkpoint: Checkpoint, folder: Path) -> None:
    config, tensors = read_json(folder / ADAPTER_CONFIG), checkpoint.tensors
    trained = tensors_in(folder / ADAPTER_WEIGHTS)
    changes_a_table = any(name.startswith(("lm_head.", "model.embed_tokens.")) for name in trained)
    if changes_a_table and EMBEDDING in tensors and not config.get("ensure_weight_tying"):
        tensors.setdefault(HEAD, tensors[EMBEDDING])  # PEFT changes one without the other.
    # Any other tensor was trained whole, and takes the place of the base's.
    tensors |= {name: tensor for name, tensor in trained.items() if ".lora_" not in name}
    for factor in filter(None, map(_FACTOR.fullmatch, trained)):
        layer, is_table = factor["layer"], bool(factor["embedding"])
        down, up = trained[factor[0]], trained.get(re.sub(r"A(?=(\.weight)?$)", "B", factor[0]))
        base = tensors.get(f"{layer}.weight")
        shape = up and (up.shape[0], down.shape[1])
        if not (base and up and shape and base.shape == (shape[::-1] if is_table else shape)):
            raise SetupError(
                f"The adapter in {folder} doesn't fit {layer} of {checkpoint.folder}. "
                f"Check base_model_name_or_path in its {ADAPTER_CONFIG}."
            )
        read = partial(_merged, base, up, down, _scale(config, layer, down.shape[0]), is_table)
        tensors[f"{layer}.weight"] = Tensor(base.shape, read)


def _scale(config: dict[str, Any], layer: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    own = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", layer))
    alpha: float = next(own, config.get("lora_alpha", 8))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _merged(base: Tensor, up: Tensor, down: Tensor, scale: float, is_table: bool) -> Floats:
    weight, change = base.read(), (up.read() * scale) @ down.read()
    weight += change.T if is_table else change
    return weight
