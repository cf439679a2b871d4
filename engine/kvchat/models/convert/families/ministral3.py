"""Ministral 3: Mistral with YaRN, and queries that grow past the trained context."""

from dataclasses import replace

from kvchat.models.convert.architecture import Architecture, Layer
from kvchat.models.convert.config import Config, UnsupportedError
from kvchat.models.convert.families import llama

DEFAULTS = llama.DEFAULTS | {
    "head_dim": 128,
    "max_position_embeddings": 262_144,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
}


def describe(config: Config) -> Architecture:
    parameters = llama.rope_parameters(config)
    try:
        growth = parameters.pop("llama_4_scaling_beta")
        trained = parameters["original_max_position_embeddings"]
    except KeyError as key:
        raise UnsupportedError(f"RoPE parameters without {key}") from None
    layer = Layer(llama.rope(config, parameters), llama.window(config))
    decoder = llama.decoder(config, [layer] * config["num_hidden_layers"])
    return replace(decoder, query_growth=(growth, trained))
