"""The part of a decoder's graph that says where its rows are in their sequence."""

from functools import cached_property

import numpy as np
import onnx_ir as ir

from kvchat.models.convert.architecture import Architecture
from kvchat.models.convert.graph.controls import ROPE_SIDE
from kvchat.models.convert.graph.writer import GraphWriter, declare
from kvchat.models.convert.rope import Rope

_INT32, _INT64 = ir.DataType.INT32, ir.DataType.INT64


class Positions:
    def __init__(self, writer: GraphWriter, shape: Architecture, table_type: ir.DataType) -> None:
        self._writer = writer
        self._shape = shape
        self._table_type = table_type.numpy()
        self._tables: dict[Rope, list[ir.Value]] = {}
        writer.graph.inputs.append(mask := declare("attention_mask", _INT64, ["batch", "total"]))
        seen = writer.op("ReduceSum", mask, writer.constant([1]), keepdims=0)
        last = writer.op("Sub", seen, writer.constant(1))
        self._total = writer.op("Gather", writer.op("Shape", mask), writer.constant(1))
        self._lengths = [writer.op("Cast", value, to=_INT32) for value in (last, self._total)]

    def for_attention(self, rope: Rope | None) -> list[ir.Value]:
        """The inputs of GroupQueryAttention that follow its past keys and values."""
        if rope is None:
            return self._lengths
        if rope not in self._tables:
            tables = rope.tables(self._shape.context)
            self._tables[rope] = [self._writer.weight(t.astype(self._table_type)) for t in tables]
        return [*self._lengths, *self._tables[rope], *([self._table_rows] if rope.switch else [])]

    @cached_property
    def query_scales(self) -> ir.Value:
        assert self._shape.query_growth
        writer, (growth, period) = self._writer, self._shape.query_growth
        periods = np.arange(self._shape.context // period + 1)[:, np.newaxis]
        scales = writer.constant(1 + growth * np.log1p(periods), np.float32)
        return writer.op("Gather", scales, writer.op("Div", self._ids, writer.constant(period)))

    @cached_property
    def _ids(self) -> ir.Value:
        self._writer.graph.inputs.append(ids := declare("position_ids", _INT64, ["batch", "rows"]))
        return ids

    @cached_property
    def _table_rows(self) -> ir.Value:
        """A long sequence reads the second half of the tables."""
        writer, shape = self._writer, self._shape
        is_long = writer.op("Greater", self._total, writer.constant(shape.rope_switch))
        offset = writer.op("Where", is_long, writer.constant(shape.context), writer.constant(0))
        offset.name = ROPE_SIDE
        return writer.op("Add", self._ids, offset)
