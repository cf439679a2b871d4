"""A thin writer over onnx-ir, whose weights go to disk as they are made."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

CONTRIB = "com.microsoft"
_ALIGNMENT = 65536  # Windows maps a file only at multiples of this.


def declare(name: str, dtype: ir.DataType, shape: Sequence[Any] | None) -> ir.Value:
    dims = None if shape is None else ir.Shape(shape)
    return ir.Value(name=name, type=ir.TensorType(dtype), shape=dims)


class GraphWriter:
    """Appends nodes to a graph. Its names are unique, also among nested graphs."""

    def __init__(self, graph: ir.Graph, weights: BinaryIO | None = None) -> None:
        self.graph = graph
        self._weights = weights
        self._names = 0
        self._constants: dict[object, ir.Value] = {}

    def op(self, kind: str, /, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.ops(1, kind, *inputs, **attributes)[0]

    def ops(
        self, outputs: int, kind: str, /, *inputs: ir.Value | None, **attributes: Any
    ) -> Sequence[ir.Value]:
        """A node with several outputs. `kind` is "Op" or "domain.Op"."""
        domain, _, op_type = kind.rpartition(".")
        values = [ir.Value(name=self._name(op_type)) for _ in range(outputs)]
        name = self._name(op_type)
        self.graph.append(
            ir.node(op_type, inputs, attributes, domain=domain, outputs=values, name=name)
        )
        return values

    def constant(self, value: Any, dtype: Any = np.int64) -> ir.Value:
        array = np.array(value, dtype)
        key = (array.tobytes(), array.shape, array.dtype.name)
        if key not in self._constants:
            self._constants[key] = self.initializer(ir.tensor(array))
        return self._constants[key]

    def weight(self, array: NDArray[Any]) -> ir.Value:
        file = self._weights
        assert file is not None, "this writer was given no weights file"
        file.write(bytes(-file.tell() % _ALIGNMENT))
        offset = file.tell()
        file.write(np.ascontiguousarray(array).data)
        dtype, shape = ir.DataType.from_numpy(array.dtype), ir.Shape(array.shape)
        location = Path(file.name).name
        return self.initializer(
            ir.ExternalTensor(location, offset, array.nbytes, dtype, shape=shape, name="")
        )

    def initializer(self, tensor: ir.TensorProtocol, name: str | None = None) -> ir.Value:
        tensor.name = name or self._name("constant")
        value = declare(tensor.name, tensor.dtype, list(tensor.shape.dims))
        value.const_value = tensor
        self.graph.register_initializer(value)
        return value

    def _name(self, kind: str) -> str:
        self._names += 1
        return f"{self.graph.name}/{kind}_{self._names}"
