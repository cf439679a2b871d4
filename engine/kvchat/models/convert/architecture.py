"""A decoder as data: all that the graph writer needs to know, whatever its family is called."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from kvchat.models.convert.rope import Rope

Role = Literal[
    "attention_norm",
    "query",
    "key",
    "value",
    "query_norm",
    "key_norm",
    "output",
    "attention_output_norm",
    "mlp_norm",
    "gate",
    "up",
    "down",
    "mlp_output_norm",
]
"""What a tensor of a layer does. A layer does without the norms that it has no tensor for."""


@dataclass(frozen=True)
class Layer:
    rope: Rope | None
    window: int | None = None
    """How many positions a token attends to, its own included. None is all."""


@dataclass(frozen=True)
class Architecture:
    layers: tuple[Layer, ...]
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    epsilon: float
    tied: bool
    """Whether the embedding may serve as the head."""
    tensors: Mapping[str, tuple[Role, ...]]
    """The name of each tensor within a layer, and the roles that are stacked in it."""
    biased: frozenset[Role] = frozenset()
    activation: Literal["silu", "gelu"] = "silu"
    gain_offset: float = 0
    """What is added to the stored gains of every norm."""
    embedding_scale: float = 1
    attention_scale: float | None = None
    """None is one over the root of the head size."""
    residual_scale: float = 1
    logits_scale: float = 1
    query_growth: tuple[float, int] | None = None
    """With (b, n), the query at position p is multiplied by 1 + b log(1 + p // n)."""

    @property
    def rope_switch(self) -> int | None:
        """The length past which every position is encoded differently."""
        return next((layer.rope.switch for layer in self.layers if layer.rope), None)

    @property
    def folds(self) -> bool:
        """Whether query heads may become steps. A window would count those steps as positions."""
        return self.heads > self.kv_heads and not any(layer.window for layer in self.layers)

    def has(self, role: Role) -> bool:
        return any(role in roles for roles in self.tensors.values())
