"""Merges a PEFT LoRA folder into the checkpoint that it was trained on, as its tensors are read."""

import math
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from kvchat.core.errors import SetupError
from kvchat.core.files import read_json
from kvchat.models.convert.checkpoint import EMBEDDING, HEAD, Checkpoint, Floats, Tensor, tensors_in
from kvchat.models.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS

_FACTOR = re.compile(
    r"(?P<layer>.+)\.lora_(?P<embedding>embedding_)?(?P<side>[AB])(\.default)?(\.weight)?"
)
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
    method = str(config.get("peft_type")).strip()
    kinds += [f"the peft_type '{method}'"] if method.upper() != "LORA" else []
    if kinds:
        raise SetupError(
            f"{name} is an adapter with {kinds[0]}, and kvchat merges only plain LoRA. "
            "Merge it with PEFT's merge_and_unload, and save the result."
        )


def merge(checkpoint: Checkpoint, folder: Path) -> None:
    """Every tensor of the adapter is used, or the adapter is refused."""
    config, tensors = read_json(folder / ADAPTER_CONFIG), checkpoint.tensors
    trained = tensors_in(folder / ADAPTER_WEIGHTS)
    if not trained:
        raise SetupError(f"The adapter in {folder} has no tensors. Save it again.")
    changes_a_table = any(name.startswith(("lm_head.", "model.embed_tokens.")) for name in trained)
    if changes_a_table and EMBEDDING in tensors and not config.get("ensure_weight_tying"):
        tensors.setdefault(HEAD, tensors[EMBEDDING])  # PEFT changes one without the other.
    factors: defaultdict[tuple[str, bool], dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in trained.items():
        if factor := _FACTOR.fullmatch(name):
            factors[factor["layer"], bool(factor["embedding"])][factor["side"]] = tensor
        elif name in tensors or name == HEAD:  # It was trained whole.
            tensors[name] = tensor
        else:
            raise _misfit(folder, name, checkpoint)
    for (layer, is_table), sides in factors.items():
        base, down, up = tensors.get(f"{layer}.weight"), sides.get("A"), sides.get("B")
        if not (base and down and up):
            raise _misfit(folder, layer, checkpoint)
        if (up.shape[0], down.shape[1]) != (base.shape[::-1] if is_table else base.shape):
            raise _misfit(folder, layer, checkpoint)
        read = partial(_merged, base, up, down, _scale(config, layer, down.shape[0]), is_table)
        tensors[f"{layer}.weight"] = Tensor(base.shape, read)


def _misfit(folder: Path, name: str, checkpoint: Checkpoint) -> SetupError:
    return SetupError(
        f"The adapter in {folder} doesn't fit {checkpoint.folder} at {name}. "
        f"Check base_model_name_or_path in its {ADAPTER_CONFIG}."
    )


def _scale(config: dict[str, Any], layer: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    own = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", layer))
    alpha: float = next(own, config.get("lora_alpha", 8))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _merged(base: Tensor, up: Tensor, down: Tensor, scale: float, is_table: bool) -> Floats:
    weight, change = base.read(), (up.read() * scale) @ down.read()
    weight += change.T if is_table else change
    return weight
