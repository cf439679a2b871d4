"""Phi-3 to Phi-4-mini: Mistral with stacked tensors, and often long RoPE."""

from dataclasses import replace

from kvchat.models.convert.architecture import Architecture, Layer, Role
from kvchat.models.convert.config import Config
from kvchat.models.convert.families import llama

DEFAULTS = llama.DEFAULTS | {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}
_STACKED: dict[str, tuple[Role, ...]] = {
    "self_attn.qkv_proj": ("query", "key", "value"),
    "self_attn.o_proj": ("output",),
    "mlp.gate_up_proj": ("gate", "up"),
    "mlp.down_proj": ("down",),
}


def describe(config: Config) -> Architecture:
    # Its checkpoints carry a copy of transformers' code, from before that had the family.
    config.drop("auto_map")
    parameters = llama.rope_parameters(config)
    if parameters.get("rope_type", parameters.get("type")) in ("su", "yarn"):  # its earlier names
        parameters["rope_type"] = "longrope"
    layer = Layer(llama.rope(config, parameters), llama.window(config))
    decoder = llama.decoder(config, [layer] * config["num_hidden_layers"])
    return replace(decoder, tensors=llama.NORMS | _STACKED)
