"""Qwen2 and 2.5: Llama with biases on queries, keys and values, and a window in late layers."""

from dataclasses import replace

from kvchat.models.convert.architecture import Architecture, Layer
from kvchat.models.convert.config import Config
from kvchat.models.convert.families import llama

DEFAULTS = llama.DEFAULTS | {
    "max_position_embeddings": 32_768,
    "max_window_layers": 28,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
}


def describe(config: Config) -> Architecture:
    decoder = llama.decoder(config, layers(config))
    return replace(decoder, biased=frozenset({"query", "key", "value"}))


def layers(config: Config) -> list[Layer]:
    rope, window = llama.rope(config), llama.window(config)
    if not config.get("use_sliding_window"):
        window = None
    first = config.get("max_window_layers") or 0
    late = [index >= first for index in range(config["num_hidden_layers"])]
    return [
        Layer(rope, window if slides else None) for slides in llama.sliding_layers(config, late)
    ]
