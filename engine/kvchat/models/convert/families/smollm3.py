"""SmolLM3: Llama, with no RoPE in every fourth layer."""

from kvchat.models.convert.architecture import Architecture, Layer
from kvchat.models.convert.config import Config
from kvchat.models.convert.families import llama

DEFAULTS = llama.DEFAULTS | {
    "max_position_embeddings": 32_768,
    "no_rope_layer_interval": 4,
    "num_key_value_heads": 4,
    "rope_theta": 2_000_000.0,
    "tie_word_embeddings": True,
}


def describe(config: Config) -> Architecture:
    config.ignore("max_window_layers")
    rope, window = llama.rope(config), llama.window(config)
    interval, count = config["no_rope_layer_interval"], config["num_hidden_layers"]
    # In spite of its name, this list is true where a layer has RoPE.
    rotates = config.get("no_rope_layers") or [(index + 1) % interval for index in range(count)]
    uses_window = bool(config.get("use_sliding_window"))
    sliding = llama.sliding_layers(config, [uses_window and not one for one in rotates[:count]])
    layers = [
        Layer(rope if rotates[index] else None, window if sliding[index] else None)
        for index in range(count)
    ]
    return llama.decoder(config, layers)
