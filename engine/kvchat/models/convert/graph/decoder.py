"""Writes a checkpoint as an ONNX decoder, holding a layer's weights at a time.

A few channels of each activation are huge, and would leave the rest no bits. So every input to a
linear layer is first evened out against its weights, channel by channel, and then rotated in
blocks. The sizes come from the weights alone, so no calibration text is needed.
"""

import math
import platform
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir

from kvchat.models.convert.architecture import Role
from kvchat.models.convert.balance import Projection, evening_scales, hadamard, stack
from kvchat.models.convert.checkpoint import Floats
from kvchat.models.convert.graph.controls import last_row
from kvchat.models.convert.graph.linear import Float32, Int4, Int8
from kvchat.models.convert.graph.positions import Positions
from kvchat.models.convert.graph.writer import CONTRIB, GraphWriter, declare
from kvchat.models.convert.weights import Weights

# For each precision: how queries, keys and values are made, and how all else is. They have a
# seventh of the weights, and would cause two fifths of the error at four bits.
_LINEARS = {"fp32": (Float32, Float32), "int8": (Int8, Int8), "int4": (Int8, Int4)}
_BLOCK = 64  # Half of this rotates faster, and gives several times the error.
_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64


def kv_type(precision: str) -> np.dtype[Any]:
    """Half precision where it only stores: on ARM, ONNX Runtime would also add in it.

    Eight bits would make a prefill's attention four times as slow.
    """
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return np.dtype(np.float16 if is_x86 and precision != "fp32" else np.float32)


@dataclass
class _Stream:
    """The residual stream. What a block adds to it waits for the next norm, which does both."""

    rows: ir.Value
    addition: ir.Value | None = None


class DecoderWriter:
    def __init__(self, weights: Weights, precision: str, file: BinaryIO) -> None:
        self._weights = weights
        self._shape = weights.architecture
        self._graph = ir.Graph([], [], nodes=[], name="decoder", opset_imports={"": 21, CONTRIB: 1})
        self._writer = GraphWriter(self._graph, file)
        self._qkv_linear, self._linear = (kind(self._writer) for kind in _LINEARS[precision])
        self._embedding_type = np.float32 if precision == "fp32" else np.float16
        self._kv_type = ir.DataType.from_numpy(kv_type(precision))
        self._head_block = math.gcd(self._shape.head_size, 128)

    def write(self, on_layer: Callable[[int, int], None]) -> ir.Model:
        writer, weights, count = self._writer, self._weights, len(self._shape.layers)
        stream = _Stream(self._embed(self._input(declare("input_ids", _INT64, ["batch", "rows"]))))
        positions = Positions(writer, self._shape, self._kv_type)
        for layer in range(count):
            on_layer(layer, count)
            attended = self._attend(stream, layer, positions)
            if layer == count - 1:
                # Once the last keys and values are stored, only rows that give logits matter.
                wanted = last_row(writer)
                stream.rows = writer.op("Gather", stream.rows, wanted, axis=1)
                attended = writer.op("Gather", attended, wanted, axis=1)
            output = weights.projection(layer, "output")
            output.mix_inputs(self._head_block)
            stream.addition = self._addition(attended, output, layer, "attention_output_norm")
            stream.addition = self._mlp(stream, layer)

        head = weights.head()
        head.weight *= self._shape.logits_scale
        (logits,) = self._linear.apply(self._normed(stream, weights.final_gain(), head), head)
        self._output(logits, "logits", _FLOAT, ["batch", 1, weights.vocabulary])
        on_layer(count, count)
        return ir.Model(self._graph, ir_version=10, producer_name="kvchat")

    def _embed(self, ids: ir.Value) -> ir.Value:
        writer = self._writer
        table = writer.weight(self._weights.embedding().astype(self._embedding_type, copy=False))
        rows = writer.op("Cast", writer.op("Gather", table, ids), to=_FLOAT)
        return writer.op("Mul", rows, writer.constant(self._shape.embedding_scale, np.float32))

    def _attend(self, stream: _Stream, layer: int, positions: Positions) -> ir.Value:
        writer, shape = self._writer, self._shape
        packed = self._queries_keys_and_values(stream, layer, positions)
        dims: list[int | str] = ["batch", shape.kv_heads, "slots", shape.head_size]
        parts = ("key", "value")
        past = [declare(f"past_key_values.{layer}.{part}", self._kv_type, dims) for part in parts]
        attended, *present = writer.ops(
            3,
            f"{CONTRIB}.GroupQueryAttention",
            writer.op("Cast", packed, to=self._kv_type),
            None,
            None,
            *map(self._input, past),
            *positions.for_attention(shape.layers[layer].rope),
            num_heads=shape.heads,
            kv_num_heads=shape.kv_heads,
            do_rotary=int(shape.layers[layer].rope is not None),
            local_window_size=shape.layers[layer].window or -1,
            scale=float(shape.attention_scale or shape.head_size**-0.5),
        )
        for part, cache in zip(parts, present, strict=True):
            self._output(cache, f"present.{layer}.{part}", self._kv_type, dims)
        return writer.op("Cast", attended, to=_FLOAT)

    def _queries_keys_and_values(
        self, stream: _Stream, layer: int, positions: Positions
    ) -> ir.Value:
        weights, shape = self._weights, self._shape
        roles: tuple[Role, ...] = ("query", "key", "value")
        query, key, value = (weights.projection(layer, role) for role in roles)
        # Rotating the values of each head rotates the output projection's input, at no cost.
        value.mix_outputs(self._head_block)
        rows = self._normed(stream, weights.gain(layer, "attention_norm"), query, key, value)
        if not (shape.has("query_norm") or shape.query_growth):
            return self._qkv_linear.apply(rows, stack(query, key, value))[0]
        queries, keys, values = self._qkv_linear.apply(rows, query, key, value)
        if shape.has("query_norm"):
            queries = self._norm_heads(queries, weights.gain(layer, "query_norm"))
            keys = self._norm_heads(keys, weights.gain(layer, "key_norm"))
        if shape.query_growth:
            queries = self._writer.op("Mul", queries, positions.query_scales)
        return self._writer.op("Concat", queries, keys, values, axis=-1)

    def _mlp(self, stream: _Stream, layer: int) -> ir.Value:
        writer = self._writer
        roles: tuple[Role, ...] = ("gate", "up", "down")
        gate, up, down = (self._weights.projection(layer, role) for role in roles)
        gain = self._weights.gain(layer, "mlp_norm")
        scales = evening_scales(gate.output_sizes(gain) * up.output_sizes(gain), down.input_sizes())
        up.scale_outputs(scales)
        down.scale_inputs(np.reciprocal(scales))
        # As one GEMM these are no faster, and splitting its output slows a prefill.
        gated, lifted = self._linear.apply(self._normed(stream, gain, gate, up), gate, up)
        if self._shape.activation == "gelu":
            opened = writer.op(f"{CONTRIB}.FastGelu", gated)
        else:
            opened = writer.op(f"{CONTRIB}.QuickGelu", gated, alpha=1.0)  # which is SiLU
        hidden = self._mixed(writer.op("Mul", opened, lifted), down)
        return self._addition(hidden, down, layer, "mlp_output_norm")

    def _addition(self, rows: ir.Value, last: Projection, layer: int, norm: Role) -> ir.Value:
        """What a block adds to the stream, from the rows that enter its last linear layer."""
        scale = self._shape.residual_scale
        if self._shape.has(norm):
            gain = self._weights.gain(layer, norm) * scale
            return self._norm(self._linear.apply(rows, last)[0], gain)
        last.scale_outputs(np.full(len(last.weight), scale, np.float32))
        return self._linear.apply(rows, last)[0]

    def _normed(self, stream: _Stream, gain: Floats, *layers: Projection) -> ir.Value:
        """The stream through its norm, evened out and rotated. The layers are changed to match."""
        sizes = [layer.input_sizes() * np.abs(gain) for layer in layers]
        # Each layer has an equal say, whatever the scale of its weights.
        weights: Floats = np.linalg.norm([size / (size.mean() or 1) for size in sizes], axis=0)
        scales = evening_scales(1.0, weights)
        for layer in layers:
            layer.scale_inputs(gain / scales)
        if stream.addition is None:
            return self._mixed(self._norm(stream.rows, scales), *layers)
        normed, mean, spread, stream.rows = self._writer.ops(
            4,
            f"{CONTRIB}.SkipSimplifiedLayerNormalization",
            stream.rows,
            stream.addition,
            self._writer.weight(scales),
            epsilon=float(self._shape.epsilon),
        )
        mean.name = spread.name = ""  # An output with no name isn't computed.
        stream.addition = None
        return self._mixed(normed, *layers)

    def _mixed(self, rows: ir.Value, *layers: Projection) -> ir.Value:
        """Rows rotated in blocks. The layers that read them are changed to match."""
        writer, width = self._writer, layers[0].weight.shape[1]
        block = math.gcd(width, _BLOCK)
        for layer in layers:
            layer.mix_inputs(block)
        blocks = writer.op("Reshape", rows, writer.constant([0, -1, block]))
        mixed = writer.op("MatMul", blocks, writer.constant(hadamard(block), np.float32))
        return writer.op("Reshape", mixed, writer.constant([0, -1, width]))

    def _norm(self, rows: ir.Value, gain: Floats) -> ir.Value:
        writer, epsilon = self._writer, float(self._shape.epsilon)
        return writer.op(
            "SimplifiedLayerNormalization", rows, writer.weight(gain), axis=-1, epsilon=epsilon
        )

    def _norm_heads(self, rows: ir.Value, gain: Floats) -> ir.Value:
        writer = self._writer
        heads = writer.op("Reshape", rows, writer.constant([0, 0, -1, self._shape.head_size]))
        normed = self._norm(heads, gain)
        return writer.op("Reshape", normed, writer.constant([0, 0, -1]))

    def _input(self, value: ir.Value) -> ir.Value:
        self._graph.inputs.append(value)
        return value

    def _output(
        self, value: ir.Value, name: str, dtype: ir.DataType, dims: list[int | str]
    ) -> None:
        value.name, value.type, value.shape = name, ir.TensorType(dtype), ir.Shape(dims)
        self._graph.outputs.append(value)
