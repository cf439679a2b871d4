"""Changes to a layer that keep its result, and leave less of it to be lost in rounding."""

import math
from dataclasses import dataclass

import numpy as np

from kvchat.models.convert.checkpoint import Floats

_SLAB_ROWS = 4096


@dataclass
class Projection:
    """A linear layer. Changes are made in place, since a head can take gigabytes."""

    weight: Floats
    """[outputs, inputs]"""
    bias: Floats | None = None

    def input_sizes(self) -> Floats:
        sizes: Floats = np.sqrt(np.einsum("oi,oi->i", self.weight, self.weight))
        return sizes

    def output_sizes(self, inputs: Floats) -> Floats:
        """How large each output tends to be, given how large each input is."""
        sizes: Floats = np.sqrt(np.square(self.weight) @ np.square(inputs))
        return sizes

    def scale_inputs(self, scales: Floats) -> None:
        self.weight *= scales

    def scale_outputs(self, scales: Floats) -> None:
        self.weight *= scales[:, None]
        self.bias = None if self.bias is None else self.bias * scales

    def mix_inputs(self, block: int) -> None:
        for start in range(0, len(self.weight), _SLAB_ROWS):
            slab = self.weight[start : start + _SLAB_ROWS]
            slab[:] = _mix(slab, block)

    def mix_outputs(self, block: int) -> None:
        self.weight = _mix(self.weight.T, block).T
        self.bias = None if self.bias is None else _mix(self.bias, block)


def stack(*layers: Projection) -> Projection:
    biases = [layer.bias for layer in layers if layer.bias is not None]
    weight = np.concatenate([layer.weight for layer in layers])
    return Projection(weight, np.concatenate(biases) if biases else None)


def hadamard(size: int) -> Floats:
    """A rotation that spreads one huge channel evenly over `size`, a power of two."""
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return (matrix / math.sqrt(size)).astype(np.float32)


def evening_scales(activations: Floats | float, weights: Floats) -> Floats:
    """Multiply each channel by this, and divide its weights, to make the two equally large.

    After a rotation the error grows with the product of their energies, which is then least.
    """
    scales: Floats = np.sqrt((weights + 1e-12) / (activations + 1e-12))
    return np.clip(scales / np.median(scales), 1 / 32, 32, out=scales)


def _mix(rows: Floats, block: int) -> Floats:
    return (rows.reshape(-1, block) @ hadamard(block)).reshape(rows.shape)
