"""A thin builder over onnx-ir."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike
from onnx_ir.passes.common import RemoveUnusedNodesPass

from draftline.bundle.manifest import GraphInfo, is_small_tensor

Shape = Sequence[int | str]
Operand = ir.Value | ir.TensorProtocol | None

_IR_VERSION = 10


class Graph:
    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._graph = ir.Graph([], [], nodes=[], opset_imports=dict(opsets), name="decoder")
        self.metadata: dict[str, str] = {}
        self.outputs: dict[str, ir.Value] = {}

    def input(self, name: str, dtype: ir.DataType, shape: Shape) -> ir.Value:
        value = ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(shape))
        self._graph.inputs.append(value)
        return value

    def output(self, value: ir.Value, name: str, dtype: ir.DataType, shape: Shape) -> None:
        value.name, value.dtype, value.shape = name, dtype, ir.Shape(shape)
        self._graph.outputs.append(value)
        self.outputs[name] = value

    def constant(self, values: Any, dtype: DTypeLike = np.int64) -> ir.TensorProtocol:
        array = np.array(values, dtype)
        return ir.Tensor(array, name=f"{array.dtype}({array.tolist()})")

    def op(self, kind: str, /, *operands: Operand, **attributes: Any) -> ir.Value:
        """`kind` is "Add", or "domain::Name". A tensor operand becomes an initializer."""
        return self.multi_op(kind, 1, *operands, **attributes)[0]

    def multi_op(
        self, kind: str, outputs: int, /, *operands: Operand, **attributes: Any
    ) -> Sequence[ir.Value]:
        domain, _, name = kind.rpartition("::")
        inputs = [self._value(operand) for operand in operands]
        node = ir.node(name, inputs, attributes, domain=domain, num_outputs=outputs)
        self._graph.append(node)
        return node.outputs

    def drop_unused_inputs(self) -> None:
        """With the nodes that lead to no output."""
        RemoveUnusedNodesPass()(self._model())
        for value in [value for value in self._graph.inputs if not value.uses()]:
            self._graph.inputs.remove(value)

    def save(self, path: Path) -> GraphInfo:
        return save_model(self._model(), path)

    def _model(self) -> ir.Model:
        return ir.Model(
            self._graph,
            ir_version=_IR_VERSION,
            producer_name="draftline",
            metadata_props=self.metadata,
        )

    def _value(self, operand: Operand) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        name = str(operand.name)
        if name not in self._graph.initializers:
            kind, shape = ir.TensorType(operand.dtype), ir.Shape(operand.shape.numpy())
            value = ir.Value(name=name, type=kind, shape=shape, const_value=operand)
            self._graph.register_initializer(value)
        return self._graph.initializers[name]


def save_model(model: ir.Model, path: Path) -> GraphInfo:
    ir.save(model, path)
    graph = model.graph
    small = {
        name: [tensor.offset or 0, *tensor.shape.numpy()]
        for name, value in graph.initializers.items()
        if isinstance(tensor := value.const_value, ir.ExternalTensor)
        and tensor.dtype == ir.DataType.FLOAT
        and is_small_tensor(name, tensor.shape.numpy())
    }
    return GraphInfo(path.name, _signature(graph.inputs), _signature(graph.outputs), small)


def _signature(values: Sequence[ir.Value]) -> dict[str, str]:
    return {
        str(value.name): f"{value.dtype.numpy()}{value.shape}" for value in values if value.dtype
    }
