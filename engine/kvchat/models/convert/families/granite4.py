"""The dense Granite 4: Granite 3, in the config and the tensors of its hybrid sibling."""

from dataclasses import replace

from kvchat.models.convert.architecture import Architecture, Layer, Role
from kvchat.models.convert.config import Config
from kvchat.models.convert.families import granite, llama

DEFAULTS = granite.DEFAULTS | {"layer_types": ["mamba"], "num_local_experts": 8}
_MLP: dict[str, tuple[Role, ...]] = {
    "shared_mlp.input_linear": ("gate", "up"),
    "shared_mlp.output_linear": ("down",),
}


def describe(config: Config) -> Architecture:
    config.require("num_local_experts", 0)
    config.require("normalization_function", "rmsnorm", None)
    config.ignore("mamba_", "num_experts_per_tok")
    decoder = granite.describe(config)
    if config.get("position_embedding_type") != "rope":
        decoder = replace(decoder, layers=(Layer(rope=None),) * len(decoder.layers))
    tensors = llama.NORMS | llama.ATTENTION | _MLP
    return replace(decoder, intermediate=config["shared_intermediate_size"], tensors=tensors)
