"""Gives a decoder what OGA's Generator lacks: logits for the last k rows, and KV in and out.

The decoder becomes one branch of an `If`. The other branch scatters saved keys and values
into the cache, which works in place because past and present share a buffer, and slices
out a span of it.
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from kvchat.models import control_names as names
from kvchat.models.convert.architecture import UnsupportedError
from kvchat.models.convert.graph.writer import GraphWriter, declare

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64
_ROW_WISE = {"Cast", "Div", "Mul", "Tanh", "Add"}  # what soft-capping or a bias adds to a head


def tail_input() -> ir.Value:
    return declare(names.TAIL, _INT64, [1])


def slice_before_head(model: ir.Model) -> None:
    """Make another tool's decoder compute logits only for the rows that the tail asks for."""
    graph = model.graph
    head = _named(graph.outputs, "logits").producer()
    while head is not None and head.op_type in _ROW_WISE and head.inputs[0] is not None:
        head = head.inputs[0].producer()
    hidden = head.inputs[0] if head is not None else None
    if head is None or hidden is None or head.op_type not in ("MatMul", "MatMulNBits"):
        raise UnsupportedError("an unfamiliar head")
    logits_shape = _named(graph.outputs, "logits").shape
    if logits_shape is None or logits_shape[1] == 1:
        raise UnsupportedError("logits for the last position only")
    graph.name = "original"
    graph.inputs.append(tail := tail_input())
    head.replace_input_with(0, GraphWriter(graph).last_rows(hidden, tail))
    graph.sort()
    for node in graph:  # Shapes recorded for the whole sequence no longer hold after the slice.
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None


def add_controls(model: ir.Model, caches: list[tuple[str, str]], heads: int, size: int) -> None:
    """Wrap a decoder that has a tail input. `caches` pairs each past input with its present."""
    decoder = model.graph
    logits = _named(decoder.outputs, "logits")
    pasts = [_named(decoder.inputs, past) for past, _ in caches]
    presents = [_named(decoder.outputs, present) for _, present in caches]
    if len(decoder.outputs) != len(caches) + 1 or any(v.dtype != _FLOAT for v in (logits, *pasts)):
        raise UnsupportedError("state other than float32 keys and values")
    assert logits.shape is not None
    vocabulary = logits.shape[2]
    outputs = [
        declare("logits", _FLOAT, ["batch", 1, vocabulary]),
        declare(names.TAIL_LOGITS, _FLOAT, ["batch", "tail", vocabulary]),
        declare(names.KV_OUT, _FLOAT, [len(caches), heads, "read", size]),
        *(declare(name, _FLOAT, ["batch", heads, "slots", size]) for _, name in caches),
    ]
    copy = declare(names.COPY, ir.DataType.BOOL, [1])
    kv_in = declare(names.KV_IN, _FLOAT, [len(caches), heads, "staged", size])
    spans = [declare(name, _INT64, [2]) for name in (names.WRITE_SPAN, names.READ_SPAN)]
    inputs = [*decoder.inputs, copy, kv_in, *spans]

    # An input with a default, such as a LoRA matrix, must have it in the same graph.
    defaults = [value for value in decoder.initializers.values() if value.is_graph_input()]
    for value in defaults:
        del decoder.initializers[str(value.name)]

    decoder.inputs.clear()
    decoder.outputs.clear()
    decoder.name = "compute"
    writer = GraphWriter(decoder)
    last = writer.last_rows(logits, writer.constant([1]))
    _finish(decoder, [last, logits, _zeros(writer, [len(caches), heads, 0, size]), *presents])

    copier = ir.Graph([], [], nodes=[], name="copy")
    writer = GraphWriter(copier)
    blanks = [_zeros(writer, [1, 1, vocabulary]), _zeros(writer, [1, 1, vocabulary])]
    _finish(copier, [*blanks, *_copy(writer, pasts, kv_in, *spans, heads=heads)])

    branches = {"then_branch": copier, "else_branch": decoder}
    switch = ir.node("If", [copy], branches, outputs=outputs, name="switch")
    model.graph = ir.Graph(
        inputs, outputs, nodes=[switch], name="controlled", opset_imports=decoder.opset_imports
    )
    for value in defaults:
        model.graph.register_initializer(value)


def lift_weights(model: ir.Model) -> None:
    """Move the weights out of the branches.

    In a branch, ONNX Runtime keeps each weight in memory beside its packed copy, and refuses a
    file that has hard links.
    """
    for branch in model.graph.subgraphs():
        for name, value in list(branch.initializers.items()):
            if isinstance(value.const_value, ir.ExternalTensor):
                del branch.initializers[name]
                model.graph.register_initializer(value)


def _copy(
    writer: GraphWriter,
    pasts: list[ir.Value],
    kv_in: ir.Value,
    write: ir.Value,
    read: ir.Value,
    *,
    heads: int,
) -> list[ir.Value]:
    """The KV of the read span, followed by each cache with the write span filled."""
    first, end = (writer.op("Gather", write, writer.constant(index)) for index in (0, 1))
    positions = writer.op("Range", first, end, writer.constant(1))
    # Where each head's row for each position goes: (0, head, position), as [1, heads, count, 3].
    along = writer.op("Reshape", positions, writer.constant([1, 1, -1, 1]))
    by_head = writer.constant([[[[0, head, 0]] for head in range(heads)]])
    places = writer.op("Add", writer.op("Mul", along, writer.constant([0, 0, 1])), by_head)
    count = writer.op("Shape", positions)
    read_from, read_to = (writer.op("Gather", read, writer.constant([index])) for index in (0, 1))

    presents, slices = [], []
    for index, past in enumerate(pasts):
        ends = writer.op("Concat", writer.constant([index + 1]), count, axis=0)
        rows = writer.op("Slice", kv_in, writer.constant([index, 0]), ends, writer.constant([0, 2]))
        presents.append(writer.op("ScatterND", past, places, rows))
        slices.append(writer.op("Slice", past, read_from, read_to, writer.constant([2])))
    return [writer.op("Concat", *slices, axis=0), *presents]


def _zeros(writer: GraphWriter, shape: list[object]) -> ir.Value:
    zero = ir.tensor(np.zeros(1, np.float32))
    return writer.op("ConstantOfShape", writer.constant(shape), value=zero)


def _finish(branch: ir.Graph, outputs: list[ir.Value]) -> None:
    for index, value in enumerate(outputs):
        value.name = f"{branch.name}/output_{index}"
        value.type, value.shape = ir.TensorType(_FLOAT), None
    branch.outputs.extend(outputs)


def _named(values: Iterable[ir.Value], name: str) -> ir.Value:
    for value in values:
        if value.name == name:
            return value
    raise UnsupportedError(f"no tensor named {name}")
