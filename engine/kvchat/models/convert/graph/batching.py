"""Lets one pass of kvchat's own decoder serve several sequences.

All but attention works row by row, so the rows of all sequences go through it as one matrix.
Attention needs each sequence's rows beside its own keys and values, so they are gathered into
slots before it, and back after it. runtime/oga/packing.py makes the indices.
"""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from kvchat.models import control_names as names
from kvchat.models.convert.architecture import Architecture
from kvchat.models.convert.graph.controls import finish_branch, named, read_control
from kvchat.models.convert.graph.writer import CONTRIB, GraphWriter, declare

_UNUSED_INPUTS = (None,) * 5  # of GroupQueryAttention, between its bias and its `query_seqlens`


def batch_attention(model: ir.Model, shape: Architecture) -> None:
    graph = model.graph
    graph.name = "batched"
    layers = [node for node in graph if node.op_type == "GroupQueryAttention"]
    attention = _BatchedAttention(GraphWriter(graph), shape, layers[0].outputs[1].dtype)
    for node in layers:
        outputs = attention.replacing(node)
        for old, new in zip(node.outputs[1:], outputs[1:], strict=True):
            new.name, new.type, new.shape = old.name, old.type, old.shape
            graph.outputs[graph.outputs.index(old)] = new
        ir.convenience.replace_all_uses_with(node.outputs[0], outputs[0])
        graph.remove(node, safe=True)
    graph.sort()
    RemoveUnusedNodesPass()(model)
    graph.inputs.remove(named(graph.inputs, "attention_mask"))


class _BatchedAttention:
    def __init__(self, writer: GraphWriter, shape: Architecture, dtype: ir.DataType | None) -> None:
        self._writer = writer
        self._shape = shape
        self._controls = {control: read_control(writer, control) for control in names.IN_SLOTS}
        self._bias = writer.op("Cast", self._controls[names.BIAS], to=dtype)
        self._folded = declare(names.FOLDED, ir.DataType.BOOL, [1])
        writer.graph.inputs.append(self._folded)

    def replacing(self, node: ir.Node) -> list[ir.Value]:
        """What takes the place of each output of a layer's attention."""
        steps = self._regrouped(node.inputs[0], names.TO_SLOTS)
        heads, kv_heads = self._shape.heads, self._shape.kv_heads
        if not self._shape.folds:
            outputs = self._attend(self._writer, node, steps, heads, None)
        else:
            branches = {
                "then_branch": self._branch(node, steps, kv_heads, self._bias),
                "else_branch": self._branch(node, steps, heads, None),
            }
            outputs = list(self._writer.ops(3, "If", self._folded, **branches))
        return [self._regrouped(outputs[0], names.FROM_SLOTS), *outputs[1:]]

    def _regrouped(self, rows: ir.Value | None, order: names.Control) -> ir.Value:
        """New rows, each made of heads from anywhere in the old ones."""
        writer = self._writer
        heads = writer.op("Reshape", rows, writer.constant([-1, self._shape.head_size]))
        gathered = writer.op("Gather", heads, self._controls[order])
        return writer.op("Reshape", gathered, writer.constant([0, 0, -1]))

    def _branch(
        self, node: ir.Node, steps: ir.Value, heads: int, bias: ir.Value | None
    ) -> ir.Graph:
        branch = ir.Graph([], [], nodes=[], name=f"{node.name}/{heads}")
        outputs = self._attend(GraphWriter(branch), node, steps, heads, bias)
        finish_branch(branch, outputs, [node.outputs[1]] * 3)
        return branch

    def _attend(
        self, writer: GraphWriter, node: ir.Node, steps: ir.Value, heads: int, bias: ir.Value | None
    ) -> list[ir.Value]:
        controls = self._controls
        past, tables = node.inputs[3:5], node.inputs[7:9]
        rotation = [*tables, controls[names.ROPE_ROWS]] if tables else [None] * 3
        inputs = [steps, None, None, *past, controls[names.LAST], controls[names.LONGEST]]
        inputs += [*rotation, bias]
        inputs += [*_UNUSED_INPUTS, controls[names.STEPS]]
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        attributes["num_heads"] = heads
        return list(writer.ops(3, f"{CONTRIB}.GroupQueryAttention", *inputs, **attributes))
