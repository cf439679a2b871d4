"""A tiny model that takes LoRA adapters."""

import numpy as np
import onnx_ir as ir
import onnxruntime

from support.tiny import make_ready

HIDDEN, INNER, RANK = 64, 128, 4


def matrices(seed):
    random = np.random.default_rng(seed)
    shapes = {"lora_A": (INNER, RANK), "lora_B": (RANK, HIDDEN)}
    return {name: random.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}


def save_adapter(path, weights):
    adapter = onnxruntime.AdapterFormat()
    to_value = onnxruntime.OrtValue.ortvalue_from_numpy
    adapter.set_parameters({name: to_value(matrix) for name, matrix in weights.items()})
    adapter.export_adapter(str(path))
    return path


def make_adaptable(checkpoint, folder):
    """As Olive makes it: the LoRA matrices are inputs, whose defaults have rank 0."""
    make_ready(checkpoint, folder)
    model = ir.load(folder / "model.onnx")
    graph = model.graph
    down = next(node for node in graph if "layers.0/mlp/down_proj" in node.name)
    branch, users, added = down.inputs[0], down.outputs[0].uses(), []
    for name, shape in (("lora_A", (INNER, "rank")), ("lora_B", ("rank", HIDDEN))):
        empty = np.zeros([0 if size == "rank" else size for size in shape], np.float32)
        matrix = ir.val(name, ir.DataType.FLOAT, ir.Shape(shape))
        matrix.const_value = ir.tensor(empty, name=name)
        graph.inputs.append(matrix)
        graph.register_initializer(matrix)
        added.append(ir.node("MatMul", [branch, matrix]))
        branch = added[-1].outputs[0]
    added.append(ir.node("Add", [down.outputs[0], branch]))
    graph.insert_after(down, added)
    for node, index in users:
        node.replace_input_with(index, added[-1].outputs[0])
    ir.save(model, folder / "model.onnx")
    save_adapter(folder / "pirate.onnx_adapter", matrices(1))
    return folder
