"""Writes a Llama-style checkpoint as an ONNX decoder, holding a layer's weights at a time.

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

from kvchat.models.convert.architecture import Architecture
from kvchat.models.convert.checkpoint import Checkpoint, Floats
from kvchat.models.convert.graph.balance import Projection, evening_scales, hadamard, stack
from kvchat.models.convert.graph.controls import last_row
from kvchat.models.convert.graph.linear import Float32, Int4, Int8
from kvchat.models.convert.graph.writer import CONTRIB, GraphWriter, declare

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
    def __init__(self, checkpoint: Checkpoint, precision: str, weights: BinaryIO) -> None:
        self._checkpoint = checkpoint
        self._shape = Architecture.of(checkpoint)
        self._graph = ir.Graph([], [], nodes=[], name="decoder", opset_imports={"": 21, CONTRIB: 1})
        self._writer = GraphWriter(self._graph, weights)
        self._qkv_linear, self._linear = (kind(self._writer) for kind in _LINEARS[precision])
        self._embedding_type = np.float32 if precision == "fp32" else np.float16
        self._kv_type = ir.DataType.from_numpy(kv_type(precision))
        self._head_block = math.gcd(self._shape.head_size, 128)

    def write(self, on_layer: Callable[[int, int], None]) -> ir.Model:
        writer, shape = self._writer, self._shape
        ids = self._input(declare("input_ids", _INT64, ["batch", "positions"]))
        mask = self._input(declare("attention_mask", _INT64, ["batch", "total"]))
        tables = (table.astype(self._kv_type.numpy()) for table in shape.rotary_tables())
        placement = [*self._lengths(mask), *map(writer.weight, tables)]

        stream = _Stream(self._embed(ids))
        for index in range(shape.layers):
            on_layer(index, shape.layers)
            layer = f"model.layers.{index}"
            attended = self._attend(stream, index, placement)
            if index == shape.layers - 1:
                # Once the last keys and values are stored, only rows that give logits matter.
                wanted = last_row(writer)
                stream.rows = writer.op("Gather", stream.rows, wanted, axis=1)
                attended = writer.op("Gather", attended, wanted, axis=1)
            output = self._projection(f"{layer}.self_attn.o_proj")
            output.mix_inputs(self._head_block)
            (stream.addition,) = self._linear.apply(attended, output)
            stream.addition = self._mlp(stream, layer)

        head = self._projection("model.embed_tokens" if shape.tied else "lm_head")
        rows = self._normed(stream, self._checkpoint["model.norm.weight"], head)
        (logits,) = self._linear.apply(rows, head)
        self._output(logits, "logits", _FLOAT, ["batch", 1, shape.vocabulary])
        on_layer(shape.layers, shape.layers)
        return ir.Model(self._graph, ir_version=10, producer_name="kvchat")

    def _lengths(self, mask: ir.Value) -> tuple[ir.Value, ir.Value]:
        writer, int32 = self._writer, ir.DataType.INT32
        seen = writer.op("ReduceSum", mask, writer.constant([1]), keepdims=0)
        last = writer.op("Sub", seen, writer.constant(1))
        total = writer.op("Gather", writer.op("Shape", mask), writer.constant(1))
        return writer.op("Cast", last, to=int32), writer.op("Cast", total, to=int32)

    def _embed(self, ids: ir.Value) -> ir.Value:
        table = self._checkpoint["model.embed_tokens.weight"].astype(self._embedding_type)
        return self._writer.op(
            "Cast", self._writer.op("Gather", self._writer.weight(table), ids), to=_FLOAT
        )

    def _attend(self, stream: _Stream, index: int, placement: list[ir.Value]) -> ir.Value:
        writer, shape, layer = self._writer, self._shape, f"model.layers.{index}"
        query, key, value = (self._projection(f"{layer}.self_attn.{part}_proj") for part in "qkv")
        # Rotating the values of each head rotates the output projection's input, at no cost.
        value.mix_outputs(self._head_block)
        gain = self._checkpoint[f"{layer}.input_layernorm.weight"]
        rows = self._normed(stream, gain, query, key, value)
        if shape.family == "qwen3":
            queries, keys, values = self._qkv_linear.apply(rows, query, key, value)
            queries = self._norm_heads(queries, f"{layer}.self_attn.q_norm")
            keys = self._norm_heads(keys, f"{layer}.self_attn.k_norm")
            packed = writer.op("Concat", queries, keys, values, axis=-1)
        else:
            (packed,) = self._qkv_linear.apply(rows, stack(query, key, value))

        dims: list[int | str] = ["batch", shape.kv_heads, "slots", shape.head_size]
        parts = ("key", "value")
        past = [declare(f"past_key_values.{index}.{part}", self._kv_type, dims) for part in parts]
        attended, *present = writer.ops(
            3,
            f"{CONTRIB}.GroupQueryAttention",
            writer.op("Cast", packed, to=self._kv_type),
            None,
            None,
            *map(self._input, past),
            *placement,
            num_heads=shape.heads,
            kv_num_heads=shape.kv_heads,
            do_rotary=1,
        )
        for part, cache in zip(parts, present, strict=True):
            self._output(cache, f"present.{index}.{part}", self._kv_type, dims)
        return writer.op("Cast", attended, to=_FLOAT)

    def _mlp(self, stream: _Stream, layer: str) -> ir.Value:
        writer = self._writer
        gate, up, down = (self._projection(f"{layer}.mlp.{p}_proj") for p in ("gate", "up", "down"))
        gain = self._checkpoint[f"{layer}.post_attention_layernorm.weight"]
        scales = evening_scales(gate.output_sizes(gain) * up.output_sizes(gain), down.input_sizes())
        up.scale_outputs(scales)
        down.scale_inputs(np.reciprocal(scales))
        # As one GEMM these are no faster, and splitting its output slows a prefill.
        gated, lifted = self._linear.apply(self._normed(stream, gain, gate, up), gate, up)
        hidden = writer.op("Mul", writer.op(f"{CONTRIB}.QuickGelu", gated, alpha=1.0), lifted)
        return self._linear.apply(self._mixed(hidden, down), down)[0]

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

    def _norm_heads(self, rows: ir.Value, name: str) -> ir.Value:
        writer = self._writer
        heads = writer.op("Reshape", rows, writer.constant([0, 0, -1, self._shape.head_size]))
        normed = self._norm(heads, self._checkpoint[f"{name}.weight"])
        return writer.op("Reshape", normed, writer.constant([0, 0, -1]))

    def _projection(self, name: str) -> Projection:
        return Projection(self._checkpoint[f"{name}.weight"], self._checkpoint.get(f"{name}.bias"))

    def _input(self, value: ir.Value) -> ir.Value:
        self._graph.inputs.append(value)
        return value

    def _output(
        self, value: ir.Value, name: str, dtype: ir.DataType, dims: list[int | str]
    ) -> None:
        value.name, value.type, value.shape = name, ir.TensorType(dtype), ir.Shape(dims)
        self._graph.outputs.append(value)
