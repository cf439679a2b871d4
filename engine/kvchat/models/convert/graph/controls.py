"""Gives a decoder what OGA's Generator lacks: any tokens at any position, and KV in and out.

The decoder becomes one branch of an `If`, and reads its tokens from controls. The other branch
scatters saved keys and values into the cache, which works in place because past and present
share a buffer, and slices out a span of it. OGA's own tokens and logits are left with no meaning.
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from kvchat.models import control_names as names
from kvchat.models.control_names import Control
from kvchat.models.convert.config import UnsupportedError
from kvchat.models.convert.graph.writer import GraphWriter, declare
from kvchat.models.profile import Profile

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64
_ROW_WISE = {"Cast", "Div", "Mul", "Tanh", "Add"}  # what soft-capping or a bias adds to a head
_LAST_ROW = "kvchat.last_row"
ROPE_SIDE = "kvchat.rope_side"
"""The name of the offset into long RoPE's tables. A control takes its place."""


def last_row(writer: GraphWriter) -> ir.Value:
    """The index of the rows that get logits. A control takes its place."""
    return writer.initializer(ir.tensor(np.array([-1], np.int64)), _LAST_ROW)


def select_before_head(model: ir.Model) -> None:
    """Make another tool's decoder compute logits only for the rows that are wanted."""
    graph = model.graph
    head = named(graph.outputs, "logits").producer()
    while head is not None and head.op_type in _ROW_WISE and head.inputs[0] is not None:
        head = head.inputs[0].producer()
    hidden = head.inputs[0] if head is not None else None
    if head is None or hidden is None or head.op_type not in ("MatMul", "MatMulNBits"):
        raise UnsupportedError("an unfamiliar head")
    logits_shape = named(graph.outputs, "logits").shape
    if logits_shape is None or logits_shape[1] == 1:
        raise UnsupportedError("logits for the last position only")
    graph.name = "original"
    writer = GraphWriter(graph)
    head.replace_input_with(0, writer.op("Gather", hidden, last_row(writer), axis=1))
    for node in graph:  # Shapes recorded for the whole sequence no longer hold.
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None


def read_control(writer: GraphWriter, control: Control) -> ir.Value:
    flat = declare(control.name, ir.DataType.from_numpy(np.dtype(control.dtype)), [None])
    shape = declare(control.shape_name, _INT64, [control.rank])
    writer.graph.inputs.extend([flat, shape])
    used = writer.op("Slice", flat, writer.constant([0]), writer.op("ReduceProd", shape))
    return writer.op("Reshape", used, shape)


def add_controls(model: ir.Model, caches: list[tuple[str, str]], profile: Profile) -> None:
    """Wrap a decoder that uses `last_row`. `caches` pairs each past input with its present."""
    decoder = model.graph
    logits = named(decoder.outputs, "logits")
    pasts = [named(decoder.inputs, past) for past, _ in caches]
    presents = [named(decoder.outputs, present) for _, present in caches]
    heads, size = profile.kv_heads, profile.head_size
    kv_type = ir.DataType.from_numpy(np.dtype(profile.kv_type))
    usual_types = logits.dtype == _FLOAT and all(past.dtype == kv_type for past in pasts)
    if len(decoder.outputs) != len(caches) + 1 or not usual_types:
        raise UnsupportedError(f"state other than {profile.kv_type} keys and values")
    outputs = [
        declare("logits", _FLOAT, ["batch", 1, 1]),
        declare(names.LOGITS, _FLOAT, [1, "wanted", "vocabulary"]),
        declare(names.KV_OUT, kv_type, [len(caches), heads, "read", size]),
        *(declare(name, kv_type, ["batch", heads, "slots", size]) for _, name in caches),
    ]
    decoder.name = "compute"
    writer = GraphWriter(decoder)
    _steer(writer)
    tick = declare("input_ids", _INT64, ["batch", 1])
    copy = declare(names.COPY, ir.DataType.BOOL, [1])
    kv_in = declare(names.KV_IN, kv_type, [len(caches), heads, "staged", size])
    slot = declare(names.SLOT, _INT64, [1])
    spans = [declare(name, _INT64, [2]) for name in (names.WRITE_SPAN, names.READ_SPAN)]
    inputs = [tick, *decoder.inputs, copy, kv_in, slot, *spans]

    # An input with a default, such as a LoRA matrix, must have it in the same graph.
    defaults = [value for value in decoder.initializers.values() if value.is_graph_input()]
    for value in defaults:
        del decoder.initializers[str(value.name)]
    decoder.inputs.clear()
    decoder.outputs.clear()
    decoder.sort()
    no_kv = _zeros(writer, [len(caches), heads, 0, size], kv_type)
    finish_branch(decoder, [logits, no_kv, *presents], outputs[1:])

    copier = ir.Graph([], [], nodes=[], name="copy")
    writer = GraphWriter(copier)
    moved = _copy(writer, pasts, kv_in, slot, *spans, heads=heads)
    finish_branch(copier, [_zeros(writer, [1, 0, 1], _FLOAT), *moved], outputs[1:])

    imports = decoder.opset_imports
    model.graph = ir.Graph(inputs, [], nodes=[], name="controlled", opset_imports=imports)
    branches = {"then_branch": copier, "else_branch": decoder}
    writer = GraphWriter(model.graph)
    column = writer.op("Reshape", tick, writer.constant([-1, 1, 1]))
    model.graph.append(ir.node("Cast", [column], {"to": _FLOAT}, outputs=outputs[:1], name="idle"))
    model.graph.append(ir.node("If", [copy], branches, outputs=outputs[1:], name="switch"))
    model.graph.outputs.extend(outputs)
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


def finish_branch(branch: ir.Graph, values: list[ir.Value], outputs: list[ir.Value]) -> None:
    """Make these values the results of a branch, whose `If` has those outputs."""
    for index, (value, output) in enumerate(zip(values, outputs, strict=True)):
        value.name = f"{branch.name}/output_{index}"
        value.type, value.shape = output.type, None
    branch.outputs.extend(values)


def named(values: Iterable[ir.Value], name: str) -> ir.Value:
    for value in values:
        if value.name == name:
            return value
    raise UnsupportedError(f"no tensor named {name}")


def _steer(writer: GraphWriter) -> None:
    """Put controls in the place of what OGA would feed."""
    graph = writer.graph
    controls = {
        "input_ids": names.IDS,
        "attention_mask": names.MASK,
        "position_ids": names.POSITIONS,
    }
    for fed in [value for value in graph.inputs if value.name in controls]:
        control = read_control(writer, controls[str(fed.name)])
        ir.convenience.replace_all_uses_with(fed, writer.op("Cast", control, to=fed.dtype))
        graph.inputs.remove(fed)
    for side in [node.outputs[0] for node in graph if node.outputs[0].name == ROPE_SIDE]:
        ir.convenience.replace_all_uses_with(side, read_control(writer, names.ROPE_OFFSET))
    wanted = read_control(writer, names.WANTED)
    ir.convenience.replace_all_uses_with(graph.initializers.pop(_LAST_ROW), wanted)


def _copy(
    writer: GraphWriter,
    pasts: list[ir.Value],
    kv_in: ir.Value,
    slot: ir.Value,
    write: ir.Value,
    read: ir.Value,
    *,
    heads: int,
) -> list[ir.Value]:
    """The KV of the read span, followed by each cache with the write span filled."""
    first, end = (writer.op("Gather", write, writer.constant(index)) for index in (0, 1))
    positions = writer.op("Range", first, end, writer.constant(1))
    # Where each head's row for each position goes: (slot, head, position), as [1, heads, count, 3].
    along = writer.op("Reshape", positions, writer.constant([1, 1, -1, 1]))
    by_head = writer.constant([[[[0, head, 0]] for head in range(heads)]])
    in_slot = writer.op("Add", writer.op("Mul", slot, writer.constant([1, 0, 0])), by_head)
    places = writer.op("Add", writer.op("Mul", along, writer.constant([0, 0, 1])), in_slot)
    count = writer.op("Shape", positions)
    read_from, read_to = (writer.op("Gather", read, writer.constant([index])) for index in (0, 1))
    corner = writer.op("Concat", slot, read_from, axis=0)
    far_corner = writer.op("Concat", writer.op("Add", slot, writer.constant(1)), read_to, axis=0)
    axes = writer.constant([0, 2])

    presents, slices = [], []
    for index, past in enumerate(pasts):
        ends = writer.op("Concat", writer.constant([index + 1]), count, axis=0)
        rows = writer.op("Slice", kv_in, writer.constant([index, 0]), ends, axes)
        presents.append(writer.op("ScatterND", past, places, rows))
        slices.append(writer.op("Slice", past, corner, far_corner, axes))
    return [writer.op("Concat", *slices, axis=0), *presents]


def _zeros(writer: GraphWriter, shape: list[int], dtype: ir.DataType) -> ir.Value:
    zero = ir.tensor(np.zeros(1, dtype.numpy()))
    return writer.op("ConstantOfShape", writer.constant(shape), value=zero)
