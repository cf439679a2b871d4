"""A linear layer at each precision."""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from kvchat.models.convert.balance import Projection
from kvchat.models.convert.checkpoint import Floats
from kvchat.models.convert.graph.writer import CONTRIB, GraphWriter, declare

_INT4_BLOCK = 128  # Blocks of 32 have two thirds of the error, but take a fifth longer.


class Float32:
    def __init__(self, writer: GraphWriter) -> None:
        self.writer = writer

    def apply(self, rows: ir.Value, *layers: Projection) -> list[ir.Value]:
        """The output of each layer for the same rows. This uses the layers up."""
        products = self._multiply(rows, [layer.weight for layer in layers])
        return [
            product
            if layer.bias is None
            else self.writer.op("Add", product, self.writer.weight(layer.bias))
            for product, layer in zip(products, layers, strict=True)
        ]

    def _multiply(self, rows: ir.Value, weights: list[Floats]) -> list[ir.Value]:
        return [self.writer.op("MatMul", rows, self.writer.weight(weight.T)) for weight in weights]


class Int8(Float32):
    """Integer GEMM. Each token has a scale of its own, so chunking changes no bit.

    Eight-bit MatMulNBits needs fewer nodes, but takes twice as long over a prompt.
    """

    def _multiply(self, rows: ir.Value, weights: list[Floats]) -> list[ir.Value]:
        writer = self.writer
        step, zero = writer.constant(1 / 127, np.float32), writer.constant(128, np.uint8)
        peaks = writer.op("ReduceMax", writer.op("Abs", rows), writer.constant([-1]))
        # A row of zeros divides to NaN, which quantises to some byte and is scaled back to zero.
        quantised = writer.op("QuantizeLinear", writer.op("Div", rows, peaks), step, zero)
        products = []
        for weight in weights:
            levels, sizes = _int8_columns(weight)
            integers, scales = writer.weight(levels), writer.weight(sizes)
            # Without one of its own, ONNX Runtime 1.28 or older crashes making a weight unsigned.
            weight_zero = writer.initializer(ir.tensor(np.array(0, np.int8)))
            # Given the columns' scales, the GEMM would copy them one by one in each pass.
            inputs = (quantised, integers, peaks, step, zero, weight_zero)
            product = writer.op(f"{CONTRIB}.MatMulIntegerToFloat", *inputs)
            products.append(writer.op("Mul", product, scales))
        return products


class Int4(Float32):
    """Four-bit blocks, each with the scale that gives the least squared error.

    The kernel takes rows in pairs, and rounds an odd one differently.
    """

    def _multiply(self, rows: ir.Value, weights: list[Floats]) -> list[ir.Value]:
        return [self._multiply_one(rows, weight) for weight in weights]

    def _multiply_one(self, rows: ir.Value, weight: Floats) -> ir.Value:
        outputs, inputs = weight.shape
        padded = np.pad(weight, ((0, 0), (0, -inputs % _INT4_BLOCK)))
        blocks = padded.reshape(-1, _INT4_BLOCK)
        slabs = np.array_split(blocks, len(blocks) // 4096 + 1)
        scales = np.concatenate([_int4_scales(slab) for slab in slabs])
        nibbles = (_int4_levels(blocks, scales) + 8).astype(np.uint8)
        packed = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
        return self.writer.op(
            f"{CONTRIB}.MatMulNBits",
            rows,
            self.writer.weight(packed.reshape(outputs, -1, _INT4_BLOCK // 2)),
            self.writer.weight(scales.reshape(outputs, -1)),
            K=inputs,
            N=outputs,
            bits=4,
            block_size=_INT4_BLOCK,
            accuracy_level=4,
        )


def saturation_probe() -> ir.Model:
    """A graph that returns true where this CPU multiplies unsigned by signed bytes correctly.

    Without VNNI, x86 adds each pair of such products in 16 bits, which overflows in silence.
    """
    rows = declare("rows", ir.DataType.UINT8, [2, 64])
    graph = ir.Graph([rows], [], nodes=[], name="probe", opset_imports={"": 21})
    writer = GraphWriter(graph)
    product = writer.op("MatMulInteger", rows, writer.constant([[127] * 16] * 64, np.int8))
    sums = writer.op(
        "ReduceSum", writer.op("Cast", rows, to=ir.DataType.INT32), writer.constant([1])
    )
    right = writer.op("Equal", product, writer.op("Mul", sums, writer.constant(127, np.int32)))
    right.dtype = ir.DataType.BOOL
    graph.outputs.append(right)
    return ir.Model(graph, ir_version=10)


def _int8_columns(weight: Floats) -> tuple[NDArray[np.int8], Floats]:
    peaks = np.maximum(weight.max(axis=1), -weight.min(axis=1))
    scales = np.where(peaks > 0, peaks / 127, np.float32(1))
    np.divide(weight, scales[:, None], out=weight)
    return np.rint(weight, out=weight).astype(np.int8).T, scales


def _int4_levels(blocks: Floats, scales: Floats) -> Floats:
    levels: Floats = np.divide(blocks, np.where(scales == 0, np.float32(1), scales))
    return np.clip(np.rint(levels, out=levels), -8, 7, out=levels)


def _int4_scales(blocks: Floats) -> Floats:
    # The largest value keeps its sign, so that it lands on the side that has the spare level.
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1, keepdims=True), axis=1)
    best, best_gain = np.zeros_like(peaks), np.zeros_like(peaks)
    for reach in (7.0, 7.4, 7.8, 8.2, 8.6, 9.0):
        levels = _int4_levels(blocks, peaks / -reach)
        overlap = np.einsum("ij,ij->i", levels, blocks)[:, None]
        scales = overlap / np.maximum(np.einsum("ij,ij->i", levels, levels)[:, None], 1)
        gain = scales * overlap
        best, best_gain = np.where(gain > best_gain, scales, best), np.maximum(gain, best_gain)
    return best
