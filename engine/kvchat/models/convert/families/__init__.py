"""The families that kvchat converts itself. Each has `DEFAULTS` for its config, and `describe`."""

from typing import Any

from kvchat.core.errors import SetupError
from kvchat.models.convert.architecture import Architecture
from kvchat.models.convert.config import Config, UnsupportedError
from kvchat.models.convert.families import (
    gemma3,
    granite,
    granite4,
    llama,
    ministral3,
    mistral,
    phi3,
    qwen2,
    qwen3,
    smollm3,
)

FAMILIES = {
    "gemma3_text": gemma3,
    "granite": granite,
    "granitemoehybrid": granite4,
    "llama": llama,
    "ministral3": ministral3,
    "mistral": mistral,
    "phi3": phi3,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "smollm3": smollm3,
}
WITH_A_TEXT_MODEL = {"gemma3": "gemma3_text", "mistral3": "mistral", "idefics3": "llama"}
"""Models that also read images, each with the usual family of the text model inside it."""

# Configs carry many keys that mean nothing to a decoder. One with any of these words may.
_ARITHMETIC = frozenset(
    [
        "act",
        "activation",
        "alibi",
        "bias",
        "bidirectional",
        "clip",
        "experts",
        "layer",
        "multiplier",
        "norm",
        "norms",
        "quantization",
        "rope",
        "rotary",
        "scalar",
        "scale",
        "scaling",
        "sliding",
        "softcapping",
        "window",
    ]
)


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The config of the decoder, which may be inside that of a model that reads images."""
    if (family := WITH_A_TEXT_MODEL.get(config.get("model_type", ""))) is None:
        return config
    outer = {
        key: config[key] for key in ("quantization_config", "tie_word_embeddings") if key in config
    }
    return {"model_type": family, **config.get("text_config", {}), **outer}


def describe(values: dict[str, Any]) -> Architecture:
    """Raises UnsupportedError unless every key that may affect the arithmetic is accounted for."""
    try:
        return _describe(text_config(values))
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise SetupError(f"This model's config.json has a malformed value: {error}.") from None


def _describe(values: dict[str, Any]) -> Architecture:
    if (family := FAMILIES.get(values.get("model_type", ""))) is None:
        raise UnsupportedError(f"model type {values.get('model_type')}")
    config = Config(values, family.DEFAULTS)
    architecture: Architecture = family.describe(config)
    for key, value in config.unread.items():
        if value and not _ARITHMETIC.isdisjoint(key.split("_")):
            raise UnsupportedError(f"'{key}' in its config")
    if architecture.head_size % 16:
        raise UnsupportedError(f"a head size of {architecture.head_size}")
    return architecture
