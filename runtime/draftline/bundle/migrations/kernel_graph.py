"""Rebuilds a program from the ONNX graph that formats 1 and 2 hold for the kernels."""

import json
from dataclasses import dataclass
from itertools import count, takewhile
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from draftline.arrays import Floats
from draftline.bundle.head_format import STATES_IN, STATES_OUT
from draftline.bundle.manifest import ModelInfo
from draftline.bundle.migrations.onnx_file import OnnxNode, OnnxTensor, read_graph
from draftline.bundle.weights_file import WeightsFile
from draftline.program import steps
from draftline.program.formats import FLOAT32, INT4, INT8, UNEVEN4, WeightFormat
from draftline.program.operands import Gain, Matrix, Value, Vector
from draftline.program.passes import columns_of, joined
from draftline.program.program import Program
from draftline.program.rotation import QueryAngles, Rotation


@dataclass(frozen=True, eq=False)
class _StoredRotation(Rotation):
    """Format 1 has the tables, and they differ from computed ones in the last bit."""

    stored: tuple[Floats, ...] = ()
    __eq__, __hash__ = object.__eq__, object.__hash__

    def tables(self, positions: int) -> tuple[Floats, Floats]:
        cos, sin = (table[:positions] for table in self.stored)
        return cos, sin


def read_kernel_graph(path: Path, model: ModelInfo) -> Program:
    return _Reader(path, model).read()


class _Reader:
    def __init__(self, path: Path, model: ModelInfo) -> None:
        self._model = model
        self._weights = WeightsFile(path.with_name(model.weights))
        self._graph = graph = read_graph(path)
        self._steps: list[steps.Step] = []
        self._values = {STATES_IN: Value(model.states_in)} if model.states_in else {}
        self._lookups: dict[str, list[OnnxTensor]] = {"tokens": []}
        """What the stock operators that dequantize a token's embedding have read so far."""
        self._sigmoids: set[str] = set()
        self._matrices = {
            entry["input"]: _matrix(
                *(entry["levels_offset"], entry["scales_offset"], shape["outputs"]),
                *(shape["inputs"], _format(**shape), entry.get("experts", 1)),
            )
            for entry in json.loads(graph.metadata["draftline.matrices"])
            for shape in [entry["shape"]]
        }
        self._rotations = {
            entry["inputs"][0]: Rotation(
                tuple(entry["frequencies"]),
                entry["magnitude"],
                QueryAngles(*entry["queries"]) if "queries" in entry else None,
            )
            for entry in json.loads(graph.metadata.get("draftline.rotations", "[]"))
        }

    def read(self) -> Program:
        values, is_head = self._values, bool(self._model.head)
        for node in self._graph.nodes:
            if any(name in self._lookups for name in node.inputs):
                self._look_up(node)
            elif node.operator == "Sigmoid":
                self._sigmoids.add(node.output)
            elif is_head or node.output != STATES_OUT:  # a target's taps are added at load
                self._add(node, self._step(node))
        names = takewhile(values.__contains__, (f"residual.{depth}" for depth in count()))
        ends = (values["logits"], values.get(STATES_OUT), values.get(STATES_IN))
        return Program(self._steps, *ends, [values[name] for name in names])

    def _add(self, node: OnnxNode, step: steps.Step | Value) -> None:
        if isinstance(step, steps.Step):
            self._steps.append(step)
        self._values[node.output] = step.y if isinstance(step, steps.Step) else step

    def _look_up(self, node: OnnxNode) -> None:
        tensors = [tensor for name in node.inputs for tensor in self._lookups.get(name, ())]
        if node.operator == "Gather":
            tensors.append(self._graph.tensors[node.inputs[0]])
        if node.operator != "Flatten":
            self._lookups[node.output] = tensors
            return
        outputs, blocks, block = tensors[0].shape
        offsets = (tensors[0].offset or 0, tensors[-1].offset or 0)
        table = _matrix(*offsets, outputs, blocks * block, INT8[block] if tensors[1:] else FLOAT32)
        self._add(node, steps.Embed(Value(table.inputs), table))

    def _step(self, node: OnnxNode) -> steps.Step | Value:
        """A value, where the node changes nothing."""
        x, others, given = self._values[node.inputs[0]], node.inputs[1:], node.attributes
        y, gate = Value(x.width, x.wanted_only), steps.GATES[given.get("gated", 0)]
        match node.operator:
            case "draftline::Linear":
                matrix = self._matrices[others[0]]
                y = Value(matrix.outputs // (2 if gate else 1), x.wanted_only)
                rest = (self._gain(node, 2), self._vector(node, 3), self._value(node, 4))
                return steps.Linear(y, x, matrix, *rest, gate)
            case "draftline::Experts":
                matrix, routes = self._matrices[others[0]], self._values[others[1]]
                y = Value(routes.width // 2 * matrix.outputs // (2 if gate else 1), x.wanted_only)
                return steps.Experts(y, x, matrix, routes, gate)
            case "draftline::Rows":
                y = Value(given["width"] or x.width, x.wanted_only)
                kind = steps.ROW_KINDS[given["kind"]]
                operands = (self._value(node, 1), self._value(node, 2), self._vector(node, 3))
                return steps.RowOperation(y, kind, x, *operands, given["factor"])
            case "draftline::Convolution":
                weights, bias = self._stored(others[3]), self._vector(node, 5)
                taps = weights.size // x.width
                return steps.Convolution(y, x, weights, bias, x.width, taps, gate)
            case "draftline::DeltaRule":
                rates, step_bias = map(self._stored, others[4:])
                y, gates = Value(rates.size * given["value_dim"]), self._values[others[3]]
                named = {n: value for n, value in given.items() if n not in ("state_at", "log_at")}
                return steps.DeltaRule(y, x, gates, rates, step_bias, heads=rates.size, **named)
            case "draftline::Attention" | "draftline::BlockAttention":
                return self._attention(node, x)
            case "draftline::Norm" | "SimplifiedLayerNormalization":
                gain = Gain(self._stored(others[0]), given["epsilon"], given.get("groups", 1))
                return steps.Norm(y, x, gain, self._value(node, 2))
            case "draftline::Silu":
                return steps.Elementwise(y, "silu", x)
            case "Mul" if others[0] in self._sigmoids:
                return steps.Elementwise(y, "silu", x)
            case "Add" | "Mul":
                b = self._value(node, 1)
                factor = 0.0 if b else float(self._constant(others[0]))
                is_sum = node.operator == "Add"
                return steps.Elementwise(y, "add" if is_sum else "multiply", x, b, factor)
            case "Gather":
                return x if others == ["kept"] else joined([x], wanted_only=True)
            case "Slice":
                first, end = (int(self._constant(name)) for name in others[:2])
                return x if end - first == x.width else columns_of(x, first, end - first)
            case "Concat" | "Identity":
                parts = [self._values[name] for name in node.inputs]
                return joined(parts, wanted_only=x.wanted_only) if others else x
        raise ValueError(f"no release wrote {node.operator}")

    def _attention(self, node: OnnxNode, qkv: Value) -> steps.Attention:
        cache = self._model.caches[int(node.inputs[3].partition(".")[2] or 0)]
        cos, sin, given = _input(node, 5), _input(node, 6), node.attributes
        if cos and cos not in self._rotations:
            tables = tuple(self._floats(self._graph.tensors[name]) for name in (cos, sin))
            self._rotations[cos] = _StoredRotation((0.0,) * tables[0].shape[1], stored=tables)
        return steps.Attention(
            *(Value(given["heads"] * cache.head_dim), qkv, given["layer"], given["heads"]),
            *(cache.kv_heads, cache.head_dim, given["scale"], self._rotations.get(cos)),
            *(self._gain(node, 7), self._gain(node, 8), given["window"]),
            sees_all=node.operator == "draftline::BlockAttention",
            window_from_last=bool(given.get("window_from_last")),
        )

    def _value(self, node: OnnxNode, index: int) -> Value | None:
        return self._values.get(_input(node, index))

    def _vector(self, node: OnnxNode, index: int) -> Vector | None:
        return self._stored(name) if (name := _input(node, index)) else None

    def _gain(self, node: OnnxNode, index: int) -> Gain | None:
        vector = self._vector(node, index)
        return Gain(vector, node.attributes["epsilon"]) if vector else None

    def _stored(self, name: str) -> Vector:
        tensor = self._graph.tensors[name]
        return Vector(name, prod(tensor.shape), tensor.offset or 0)

    def _constant(self, name: str) -> Any:
        tensor = self._graph.tensors[name]
        if tensor.offset is None:
            return np.frombuffer(tensor.content, tensor.dtype).item()
        return self._floats(tensor).item()

    def _floats(self, tensor: OnnxTensor) -> Floats:
        return self._weights.floats(tensor.offset or 0, tensor.shape)


def _format(bits: int, block: int, uneven: int = 0, **_: int) -> WeightFormat:
    return FLOAT32 if bits == 32 else (UNEVEN4 if uneven else INT4 if bits == 4 else INT8)[block]


def _matrix(
    codes_at: int, scales_at: int, outputs: int, inputs: int, form: WeightFormat, experts: int = 1
) -> Matrix:
    return Matrix(f"at {codes_at}", outputs, inputs, form, experts, codes_at, scales_at)


def _input(node: OnnxNode, index: int) -> str:
    """Empty for an optional one that was left out."""
    return node.inputs[index] if index < len(node.inputs) else ""
