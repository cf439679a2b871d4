"""Gemma 3's text model: norms after each block too, and five local layers to a global one."""

import math
from dataclasses import replace

from kvchat.models.convert.architecture import Architecture, Layer, Role
from kvchat.models.convert.config import Config
from kvchat.models.convert.families import llama

DEFAULTS = llama.DEFAULTS | {
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "rope_local_base_freq": 10_000.0,
    "rope_theta": 1_000_000.0,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "tie_word_embeddings": True,
}
_NORMS: dict[str, tuple[Role, ...]] = {
    "input_layernorm": ("attention_norm",),
    "post_attention_layernorm": ("attention_output_norm",),
    "pre_feedforward_layernorm": ("mlp_norm",),
    "post_feedforward_layernorm": ("mlp_output_norm",),
}


def describe(config: Config) -> Architecture:
    config.require("hidden_activation", "gelu_pytorch_tanh")
    config.ignore("_sliding_window_pattern")
    by_kind = config.get("rope_parameters") or {}
    near = {"rope_theta": config["rope_local_base_freq"], **by_kind.get("sliding_attention", {})}
    far = {"rope_theta": config["rope_theta"], **by_kind.get("full_attention", {})}
    local = Layer(llama.rope(config, near), llama.window(config))
    whole = Layer(llama.rope(config, far | (config.get("rope_scaling") or {})))
    pattern, count = config["sliding_window_pattern"], config["num_hidden_layers"]
    sliding = llama.sliding_layers(config, [(index + 1) % pattern > 0 for index in range(count)])
    return replace(
        llama.decoder(config, [local if slides else whole for slides in sliding]),
        tensors=_NORMS | llama.ATTENTION | llama.HEAD_NORMS | llama.MLP,
        activation="gelu",
        gain_offset=1,
        embedding_scale=math.sqrt(config["hidden_size"]),
        attention_scale=config["query_pre_attn_scalar"] ** -0.5,
    )
