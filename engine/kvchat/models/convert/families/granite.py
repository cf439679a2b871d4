"""Granite 3: Llama with four multipliers."""

from dataclasses import replace

from kvchat.models.convert.architecture import Architecture
from kvchat.models.convert.config import Config
from kvchat.models.convert.families import llama

DEFAULTS = llama.DEFAULTS | {
    "attention_multiplier": 1.0,
    "embedding_multiplier": 1.0,
    "logits_scaling": 1.0,
    "residual_multiplier": 1.0,
}


def describe(config: Config) -> Architecture:
    return replace(
        llama.describe(config),
        embedding_scale=config["embedding_multiplier"],
        attention_scale=config["attention_multiplier"],
        residual_scale=config["residual_multiplier"],
        logits_scale=1 / config["logits_scaling"],
    )
