"""Lowers a program to ONNX, in the steps that are the same in every graph."""

from abc import ABC, abstractmethod

import numpy as np
import onnx_ir as ir

from draftline.bundle.head_format import STATES_IN, STATES_OUT
from draftline.program import steps
from draftline.program.operands import Gain, Matrix, Value
from draftline.program.program import Program
from draftline_export.lowerings.graph import Graph
from draftline_export.lowerings.taps import residual_name
from draftline_export.weights.store import WeightStore

FLOAT, HALF, INT32 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT32


class GraphLowering(ABC):
    """Each step goes to the method of its name. `check_device` refuses models that need others."""

    def __init__(self, graph: Graph, weights: WeightStore, max_context: int) -> None:
        self._graph = graph
        self._op = graph.op
        self._weights = weights
        self._max_context = max_context
        self._tokens = graph.input("tokens", INT32, ["rows"])
        self._wanted = graph.input("wanted", INT32, ["wanted"])
        self._values: dict[Value, ir.Value] = {}

    def lower(self, program: Program) -> Graph:
        graph, values = self._graph, self._values
        self._layers = {step.y: n for n, step in enumerate(program.steps_of(steps.Attention))}
        if states := program.states:
            values[states] = graph.input(STATES_IN, FLOAT, ["rows", states.width])
        for step in program.steps:
            values[step.y] = getattr(self, steps.operator_name(type(step)))(step)
        for depth, residual in enumerate(program.residuals):
            values[residual].name = residual_name(depth)
        if hidden := program.hidden:
            copy = self._op("Identity", self._single(values[hidden]))
            graph.output(copy, STATES_OUT, FLOAT, ["rows", hidden.width])
        logits = program.logits
        graph.output(self._single(values[logits]), "logits", FLOAT, ["wanted", logits.width])
        return graph

    @abstractmethod
    def embed(self, step: steps.Embed) -> ir.Value: ...

    @abstractmethod
    def attention(self, step: steps.Attention) -> ir.Value: ...

    def linear(self, step: steps.Linear) -> ir.Value:
        y = self._multiply(self._normalize(self._values[step.x], step.norm), step.matrix)
        if step.bias:
            y = self._op("Add", self._single(y), self._weights.vector(step.bias))
        if step.gate:
            both = self._single(y) if step.gate == "gelu_tanh" else y  # 41 cubed overflows float16
            gate, up = self._graph.multi_op("Split", 2, both, axis=1, num_outputs=2)
            y = self._op("Mul", self._activate(gate, step.gate), up)
        return self._added(step.residual, y)

    def norm(self, step: steps.Norm) -> ir.Value:
        return self._added(step.residual, self._normalize(self._values[step.x], step.gain))

    def copy(self, step: steps.Copy) -> ir.Value:
        parts = []
        for part in step.parts:
            x = self._values[part.x]
            if step.y.wanted_only and not part.x.wanted_only:
                x = self._op("Gather", x, self._wanted)
            end = part.first + part.width
            parts.append(x if part.width == part.x.width else self._columns(x, part.first, end))
        return self._op("Concat", *map(self._single, parts), axis=1) if parts[1:] else parts[0]

    def elementwise(self, step: steps.Elementwise) -> ir.Value:
        a = self._single(self._values[step.a])
        if step.kind == "silu":
            return self._activate(a, "silu")
        b = self._single(self._values[step.b]) if step.b else self._float(step.factor)
        return self._op("Add" if step.kind == "add" else "Mul", a, b)

    def row_operation(self, step: steps.RowOperation) -> ir.Value:
        op, x = self._op, self._single(self._values[step.x])
        if step.kind == "cap":
            bent = op("Tanh", op("Mul", x, self._float(1 / step.factor)))
            return op("Mul", bent, self._float(step.factor))
        if step.kind == "times_gelu_tanh" and step.other:
            return op("Mul", x, self._activate(self._single(self._values[step.other]), "gelu_tanh"))
        raise NotImplementedError(step.kind)

    @abstractmethod
    def _multiply(self, x: ir.Value, matrix: Matrix) -> ir.Value: ...

    def _activate(self, x: ir.Value, kind: steps.Activation) -> ir.Value:
        if kind == "silu":
            return self._op("Mul", x, self._op("Sigmoid", x))
        return self._op("Gelu", x, approximate="tanh")

    def _added(self, residual: Value | None, y: ir.Value) -> ir.Value:
        return self._op("Add", *map(self._single, (self._values[residual], y))) if residual else y

    def _normalize(self, x: ir.Value, norm: Gain | None) -> ir.Value:
        if norm is None:
            return x
        x, gain = self._single(x), self._weights.vector(norm.vector)
        if norm.groups == 1:
            return self._rms_norm(x, gain, norm.epsilon)
        size = norm.vector.size // norm.groups
        ones = self._weights.store(f"unit_gain.{size}", lambda: [np.ones(size, np.float32)])
        runs = self._rms_norm(self._reshape(x, -1, norm.groups, size), ones, norm.epsilon)
        return self._op("Mul", self._reshape(runs, -1, norm.vector.size), gain)

    def _rms_norm(self, x: ir.Value, gain: ir.ExternalTensor, epsilon: float) -> ir.Value:
        return self._op("SimplifiedLayerNormalization", x, gain, axis=-1, epsilon=epsilon)

    def _split_heads(self, qkv: ir.Value, attention: steps.Attention) -> list[ir.Value]:
        """Normalized queries, normalized keys and values, each [rows, heads, head_dim]."""
        counts = (attention.heads, attention.kv_heads, attention.kv_heads)
        heads = self._reshape(qkv, -1, sum(counts), attention.head_dim)
        parts = self._graph.multi_op("Split", 3, heads, self._ints(*counts), axis=1)
        norms = (attention.query_norm, attention.key_norm, None)
        return [self._normalize(part, norm) for part, norm in zip(parts, norms, strict=True)]

    def _single(self, x: ir.Value) -> ir.Value:
        """In float32."""
        return x

    def _columns(self, x: ir.Value, start: int, end: int) -> ir.Value:
        return self._op("Slice", x, *map(self._ints, (start, end, -1)))

    def _reshape(self, x: ir.Value, *shape: int) -> ir.Value:
        return self._op("Reshape", x, self._ints(*shape))

    def _ints(self, *values: int) -> ir.TensorProtocol:
        return self._graph.constant(values)

    def _float(self, value: float) -> ir.TensorProtocol:
        return self._graph.constant(value, np.float32)
