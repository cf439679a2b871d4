"""Llama, and the parts of it that other families build on."""

from typing import Any

from kvchat.models.convert.architecture import Architecture, Layer, Role
from kvchat.models.convert.config import Config, UnsupportedError
from kvchat.models.convert.rope import Rope

DEFAULTS = {
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
}
NORMS: dict[str, tuple[Role, ...]] = {
    "input_layernorm": ("attention_norm",),
    "post_attention_layernorm": ("mlp_norm",),
}
ATTENTION: dict[str, tuple[Role, ...]] = {
    "self_attn.q_proj": ("query",),
    "self_attn.k_proj": ("key",),
    "self_attn.v_proj": ("value",),
    "self_attn.o_proj": ("output",),
}
HEAD_NORMS: dict[str, tuple[Role, ...]] = {
    "self_attn.q_norm": ("query_norm",),
    "self_attn.k_norm": ("key_norm",),
}
MLP: dict[str, tuple[Role, ...]] = {
    "mlp.gate_proj": ("gate",),
    "mlp.up_proj": ("up",),
    "mlp.down_proj": ("down",),
}
_FULL_ATTENTION = ("full_attention", "attention")


def describe(config: Config) -> Architecture:
    # A model that was recast as a Llama keeps these, and transformers pays them no heed.
    config.ignore("sliding_window", "use_sliding_window", "max_window_layers")
    if set(config.get("layer_types") or ()) - set(_FULL_ATTENTION):
        raise UnsupportedError("layers other than full attention")
    return decoder(config, [Layer(rope(config))] * config["num_hidden_layers"])


def decoder(config: Config, layers: list[Layer]) -> Architecture:
    """Llama's arithmetic and tensors, with these layers."""
    config.require("hidden_act", "silu", "swish")
    if "AutoModelForCausalLM" in (config.get("auto_map") or ()):
        raise UnsupportedError("custom model code")
    biased: set[Role] = set()
    if config.get("attention_bias"):
        biased |= {"query", "key", "value", "output"}
    if config.get("mlp_bias"):
        biased |= {"gate", "up", "down"}
    return Architecture(
        layers=tuple(layers),
        hidden=config["hidden_size"],
        intermediate=config["intermediate_size"],
        heads=config["num_attention_heads"],
        kv_heads=config.get("num_key_value_heads") or config["num_attention_heads"],
        head_size=head_size(config),
        context=config["max_position_embeddings"],
        epsilon=config["rms_norm_eps"],
        tied=bool(config.get("tie_word_embeddings")),
        tensors=NORMS | ATTENTION | MLP,
        biased=frozenset(biased),
    )


def head_size(config: Config) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def rope_parameters(config: Config) -> dict[str, Any]:
    """Older configs have some of them at the top, and the others under another name."""
    older, newer = config.get("rope_scaling"), config.get("rope_parameters")
    parameters = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    parameters |= older or newer or {}
    if trained := config.get("original_max_position_embeddings"):
        parameters["original_max_position_embeddings"] = trained
    return parameters


def rope(config: Config, parameters: dict[str, Any] | None = None) -> Rope:
    """Of these parameters, or else of the config's own."""
    parameters = parameters or rope_parameters(config)
    return Rope.of(parameters, head_size(config), config["max_position_embeddings"])


def window(config: Config) -> int | None:
    """The sliding window, unless it is too wide ever to matter."""
    size = config.get("sliding_window")
    return size if size and size < config["max_position_embeddings"] else None


def sliding_layers(config: Config, usual: list[bool]) -> list[bool]:
    """Which layers have the sliding window: those that the config lists, or else the usual ones."""
    kinds = config.get("layer_types")
    if set(kinds or ()) - {"sliding_attention", *_FULL_ATTENTION}:
        raise UnsupportedError("layers other than attention")
    if not kinds:
        return usual
    if len(set(kinds)) == 1:  # Its length is often stale, in a model that was pruned or stacked.
        kinds = kinds[:1] * len(usual)
    return [kind == "sliding_attention" for kind in kinds]
