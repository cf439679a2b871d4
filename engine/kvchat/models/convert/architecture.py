"""The Llama-style decoders that kvchat converts itself, and the line where that ends."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvchat.models.convert.checkpoint import Checkpoint, Floats

# Each family's defaults for the keys that a config may leave out.
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "use_sliding_window": False},
    "qwen3": {"max_position_embeddings": 32768, "use_sliding_window": False, "head_dim": 128},
}


class UnsupportedError(Exception):
    """The checkpoint uses a feature that the converter doesn't implement."""


@dataclass(frozen=True)
class Architecture:
    family: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    epsilon: float
    rope: dict[str, Any]
    tied: bool

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Architecture":
        """Raises UnsupportedError unless every feature and tensor is accounted for."""
        family = checkpoint.config.get("model_type")
        if family not in _FAMILIES:
            raise UnsupportedError(f"model type {family}")
        config = _FAMILIES[family] | checkpoint.config
        rope = {"rope_theta": config.get("rope_theta", 10000.0)}
        rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
        rope.setdefault("rope_type", rope.get("type", "default"))
        try:
            heads = config["num_attention_heads"]
            found = cls(
                family=family,
                layers=config["num_hidden_layers"],
                hidden=config["hidden_size"],
                intermediate=config["intermediate_size"],
                heads=heads,
                kv_heads=config.get("num_key_value_heads") or heads,
                head_size=config.get("head_dim") or config["hidden_size"] // heads,
                vocabulary=config["vocab_size"],
                context=config["max_position_embeddings"],
                epsilon=config.get("rms_norm_eps", 1e-6),
                rope=rope,
                tied="lm_head.weight" not in checkpoint
                and config.get("tie_word_embeddings", False),
            )
        except KeyError as key:
            raise UnsupportedError(f"a config without {key}") from None
        found._check_features(config)
        found._check_tensors(checkpoint, config)
        return found

    def rotary_tables(self) -> tuple[Floats, Floats]:
        """Cosines and sines for each position, in float32 throughout as in training."""
        exponents = np.arange(0, self.head_size, 2, dtype=np.float32) / self.head_size
        frequencies = 1 / np.float32(self.rope["rope_theta"]) ** exponents
        if self.rope["rope_type"] == "linear":
            frequencies /= self.rope["factor"]
        elif self.rope["rope_type"] == "llama3":
            low, high = self.rope["low_freq_factor"], self.rope["high_freq_factor"]
            turns = self.rope["original_max_position_embeddings"] * frequencies / math.tau
            kept = np.clip((turns - low) / (high - low), 0, 1)
            frequencies *= kept + (1 - kept) / self.rope["factor"]
        angles = np.outer(np.arange(self.context, dtype=np.float32), frequencies)
        return np.cos(angles), np.sin(angles)

    def _check_features(self, config: dict[str, Any]) -> None:
        sliding = config.get("use_sliding_window", self.family == "mistral")
        partial = (config | self.rope).get("partial_rotary_factor") or 1
        features = {
            "a sliding window": sliding
            and (config.get("sliding_window") or math.inf) < self.context,
            "mixed layer types": set(config.get("layer_types") or ()) - {"full_attention"},
            f"{config.get('hidden_act')} activation": config.get("hidden_act", "silu") != "silu",
            f"{self.rope['rope_type']} RoPE": self.rope["rope_type"]
            not in ("default", "linear", "llama3"),
            "partial RoPE": partial != 1,
            "interleaved RoPE": config.get("rope_interleaved"),
            "quantised weights": config.get("quantization_config"),
            "custom model code": "AutoModelForCausalLM" in config.get("auto_map", ()),
            f"a head size of {self.head_size}": self.head_size % 16,
        }
        for feature, used in features.items():
            if used:
                raise UnsupportedError(feature)

    def _check_tensors(self, checkpoint: Checkpoint, config: dict[str, Any]) -> None:
        present = {
            name: shape for name, shape in checkpoint.shapes.items() if "rotary_emb" not in name
        }
        if odd := set(present.items()) ^ set(self._expected_shapes(config).items()):
            raise UnsupportedError(f"a tensor that is extra, missing or misshapen ({min(odd)[0]})")

    def _expected_shapes(self, config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        attention_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
        qkv_bias = attention_bias or self.family == "qwen2"
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (self.hidden,),
            "post_attention_layernorm.weight": (self.hidden,),
        }
        for name, outputs, inputs, bias in (
            ("self_attn.q_proj", queries, self.hidden, qkv_bias),
            ("self_attn.k_proj", keys, self.hidden, qkv_bias),
            ("self_attn.v_proj", keys, self.hidden, qkv_bias),
            ("self_attn.o_proj", self.hidden, queries, attention_bias),
            ("mlp.gate_proj", self.intermediate, self.hidden, mlp_bias),
            ("mlp.up_proj", self.intermediate, self.hidden, mlp_bias),
            ("mlp.down_proj", self.hidden, self.intermediate, mlp_bias),
        ):
            layer[f"{name}.weight"] = (outputs, inputs)
            if bias:
                layer[f"{name}.bias"] = (outputs,)
        if self.family == "qwen3":
            layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (self.head_size,)
        shapes = {
            f"model.layers.{index}.{name}": shape
            for index in range(self.layers)
            for name, shape in layer.items()
        }
        shapes["model.norm.weight"] = (self.hidden,)
        shapes["model.embed_tokens.weight"] = (self.vocabulary, self.hidden)
        if not self.tied:
            shapes["lm_head.weight"] = (self.vocabulary, self.hidden)
        return shapes
