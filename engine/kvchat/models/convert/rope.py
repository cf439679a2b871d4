"""Rotary position embeddings, with the ways of stretching them to a longer context."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvchat.models.convert.checkpoint import Floats
from kvchat.models.convert.config import Config, UnsupportedError


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    amplitude: float = 1
    switch: int | None = None
    """In a sequence that is longer than this, every position has the `long_frequencies`."""
    long_frequencies: tuple[float, ...] = ()

    @classmethod
    def of(cls, parameters: dict[str, Any], head_size: int, context: int) -> "Rope":
        """From the `rope_parameters` of a config."""
        given = Config(parameters, {"original_max_position_embeddings": context})
        given.ignore("type", "max_position_embeddings", "original_max_position_embeddings")
        kind = given.get("rope_type") or parameters.get("type") or "default"
        size = int(head_size * (given.get("partial_rotary_factor") or 1))
        if kind not in _STRETCHES:
            raise UnsupportedError(f"{kind} RoPE")
        if size % 16:
            raise UnsupportedError(f"RoPE over {size} channels")
        exponents = np.arange(0, size, 2, dtype=np.float32) / size
        frequencies = (1 / np.float32(given["rope_theta"]) ** exponents).astype(np.float32)
        rope = _STRETCHES[kind](frequencies, given, context)
        for key, value in given.unread.items():
            if value is not None:
                raise UnsupportedError(f"{kind} RoPE with '{key}'")
        return rope

    def tables(self, context: int) -> tuple[Floats, Floats]:
        """Cosines and sines for each position, and then for each in a long sequence."""
        positions = np.arange(context, dtype=np.float32)  # In float32 throughout, as in training.
        sides = filter(None, (self.frequencies, self.long_frequencies))
        angles = np.concatenate([np.outer(positions, np.array(side, np.float32)) for side in sides])
        return np.cos(angles) * self.amplitude, np.sin(angles) * self.amplitude


def _plain(frequencies: Floats, given: Config, context: int) -> Rope:
    return Rope(tuple(frequencies))


def _linear(frequencies: Floats, given: Config, context: int) -> Rope:
    return Rope(tuple(frequencies / given["factor"]))


def _llama3(frequencies: Floats, given: Config, context: int) -> Rope:
    low, high = given["low_freq_factor"], given["high_freq_factor"]
    turns = given["original_max_position_embeddings"] * frequencies / math.tau
    return Rope(_blend(frequencies, (turns - low) / (high - low), given["factor"]))


def _yarn(frequencies: Floats, given: Config, context: int) -> Rope:
    trained = given["original_max_position_embeddings"]
    factor = given.get("factor") or context / trained

    def channel(turns: float) -> float:
        """The pair of channels that turns so often within the trained context."""
        return len(frequencies) * math.log(trained / (turns * math.tau), given["rope_theta"])

    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    fast, slow = channel(given.get("beta_fast") or 32), channel(given.get("beta_slow") or 1)
    if given.get("truncate") is not False:
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * len(frequencies) - 1)
    stretched = (np.arange(len(frequencies), dtype=np.float32) - fast) / (slow - fast or 0.001)
    weights = given.get("mscale"), given.get("mscale_all_dim")
    amplitude = growth(weights[0]) / growth(weights[1]) if all(weights) else growth(1)
    return Rope(
        _blend(frequencies, 1 - stretched, factor), given.get("attention_factor") or amplitude
    )


def _long(frequencies: Floats, given: Config, context: int) -> Rope:
    trained = given["original_max_position_embeddings"]
    factor = given.get("factor") or context / trained
    amplitude = given.get("attention_factor") or math.sqrt(1 + math.log(max(factor, 1), trained))
    short, long = (
        tuple(frequencies / np.array(given[key], np.float32))
        for key in ("short_factor", "long_factor")
    )
    return Rope(short, amplitude, trained, long) if trained < context else Rope(short, amplitude)


def _blend(frequencies: Floats, kept: Floats, factor: float) -> tuple[float, ...]:
    """Each is kept as far as `kept` says, and else slowed down by the factor."""
    kept = np.clip(kept, 0, 1)
    return tuple(frequencies * (kept + (1 - kept) / factor))


_STRETCHES = {
    "default": _plain,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _long,
}
