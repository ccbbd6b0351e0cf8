"""The operations that are the same in every ONNX graph."""

import numpy as np
import onnx_ir as ir

from draftline.bundle.head_format import STATES_IN, STATES_OUT
from draftline_export.checkpoints.tensors import Tensor
from draftline_export.lowerings.graph import Graph
from draftline_export.lowerings.taps import residual_name
from draftline_export.models.layers import Lowering, Norm
from draftline_export.weights.store import Weights


class GraphLowering(Lowering[ir.Value]):
    def __init__(self, graph: Graph, weights: Weights, max_context: int) -> None:
        self._graph = graph
        self._op = graph.op
        self._weights = weights
        self._max_context = max_context
        self._tokens = graph.input("tokens", ir.DataType.INT32, ["rows"])
        self._wanted = graph.input("wanted", ir.DataType.INT32, ["wanted"])

    def add_normalized(self, x: ir.Value, norm: Norm, residual: ir.Value) -> ir.Value:
        return self._op("Add", residual, self.normalize(x, norm))

    def wanted_rows(self, x: ir.Value) -> ir.Value:
        return self._op("Gather", x, self._wanted)

    def mark_residual(self, x: ir.Value, depth: int) -> None:
        x.name = residual_name(depth)

    def states(self, width: int) -> ir.Value:
        return self._graph.input(STATES_IN, ir.DataType.FLOAT, ["rows", width])

    def emit(self, x: ir.Value, width: int) -> None:
        copy = self._op("Identity", self._single(x))
        self._graph.output(copy, STATES_OUT, ir.DataType.FLOAT, ["rows", width])

    def columns(self, x: ir.Value, start: int, end: int) -> ir.Value:
        return self._op("Slice", x, *(self._graph.constant([n]) for n in (start, end, -1)))

    def join(self, *parts: ir.Value) -> ir.Value:
        return self._op("Concat", *map(self._single, parts), axis=1)

    def add(self, x: ir.Value, y: ir.Value) -> ir.Value:
        return self._op("Add", self._single(x), self._single(y))

    def multiply(self, x: ir.Value, factor: ir.Value | float) -> ir.Value:
        if isinstance(factor, ir.Value):
            return self._op("Mul", self._single(x), self._single(factor))
        return self._op("Mul", self._single(x), self._graph.constant(factor, np.float32))

    def scale(self, x: ir.Value, factor: Tensor) -> ir.Value:
        return self._op("Mul", self._single(x), self._weights.vector(factor))

    def silu(self, x: ir.Value) -> ir.Value:
        return self.multiply(x, self._op("Sigmoid", self._single(x)))

    def _single(self, x: ir.Value) -> ir.Value:
        """In float32."""
        return x
