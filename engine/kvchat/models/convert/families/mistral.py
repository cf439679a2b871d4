"""Mistral: Llama, with a sliding window in every layer."""

from kvchat.models.convert.architecture import Architecture, Layer
from kvchat.models.convert.config import Config
from kvchat.models.convert.families import llama

DEFAULTS = llama.DEFAULTS | {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "sliding_window": 4096,
}


def describe(config: Config) -> Architecture:
    rope, window = llama.rope(config), llama.window(config)
    sliding = llama.sliding_layers(config, [True] * config["num_hidden_layers"])
    return llama.decoder(config, [Layer(rope, window if slides else None) for slides in sliding])
