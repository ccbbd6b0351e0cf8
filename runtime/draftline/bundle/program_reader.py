"""Turns a bundle's kernel graph into a program, so that a GPU needs no export of its own."""

import json
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftline.arrays import Floats
from draftline.bundle.folder import Bundle
from draftline.bundle.head_format import STATES_IN, STATES_OUT
from draftline.bundle.kernel_format import (
    MATRIX_TABLE_KEY,
    ROTATIONS_KEY,
    ROW_OPERATIONS,
    cache_inputs,
)
from draftline.bundle.onnx_file import Graph, Node, Tensor, read_graph
from draftline.bundle.program import (
    Attention,
    Convolution,
    Copy,
    DeltaRule,
    Elementwise,
    Embed,
    Gain,
    Gathered,
    Linear,
    Matrix,
    Norm,
    Part,
    Program,
    Rotation,
    RowOperation,
    Step,
    Value,
)
from draftline.bundle.rotation import kernel_tables
from draftline.errors import BundleError


def read_program(bundle: Bundle, role: str) -> Program:
    model = bundle.manifest.models[role]
    if "kernels" not in model.graphs:
        raise BundleError(
            f"the {role} model ({model.architecture}, in {model.precision}) has no graph for "
            "Draftline's kernels, which take the described families in int8 or int4; export it "
            "again in one of those, or with --device tensorrt"
        )
    path = bundle.folder / model.graphs["kernels"].file
    try:
        return _Reader(bundle, role, read_graph(path)).read()
    except (LookupError, TypeError, ValueError) as error:
        raise BundleError(f"can't read {path} ({error!r}); export the bundle again") from error


@dataclass(frozen=True)
class _Lookup:
    """What the stock operators that dequantize a token's embedding have read so far."""

    tensors: tuple[Tensor, ...] = ()


class _Reader:
    def __init__(self, bundle: Bundle, role: str, graph: Graph) -> None:
        self._role = role
        self._model = model = bundle.manifest.models[role]
        self._weights = bundle.folder / model.weights
        self._graph = graph
        self._steps: list[Step] = []
        self._values = {STATES_IN: Value(model.states_in)} if model.states_in else {}
        self._lookups = {"tokens": _Lookup()}
        self._by_offset: dict[int, Matrix] = {}
        self._matrices = {
            entry["input"]: self._matrix(
                entry["levels_offset"],
                entry["scales_offset"],
                experts=entry.get("experts", 1),
                **shape,
            )
            for entry in json.loads(graph.metadata[MATRIX_TABLE_KEY])
            for shape in [{key: n for key, n in entry["shape"].items() if key != "gated"}]
        }
        self._rotations = {
            entry["inputs"][0]: Rotation(
                len(entry["frequencies"]), partial(kernel_tables, entry), "queries" in entry
            )
            for entry in json.loads(graph.metadata.get(ROTATIONS_KEY, "[]"))
        }

    def read(self) -> Program:
        for node in self._graph.nodes:
            if any(name in self._lookups for name in node.inputs):
                self._look_up(node)
            elif isinstance(step := self._step(node), Value):
                self._values[node.output] = step
            else:
                self._add(node, step)
        values, model = self._values, self._model
        ends = (values["logits"], values.get(STATES_OUT), values.get(STATES_IN))
        return Program(self._steps, *ends, model.caches, model.state_size, model.log_size)

    def _add(self, node: Node, step: Step) -> None:
        self._steps.append(step)
        self._values[node.output] = step.y

    def _look_up(self, node: Node) -> None:
        tensors = [t for n in node.inputs for t in self._lookups.get(n, _Lookup()).tensors]
        if node.operator == "Gather":
            tensors.append(self._graph.tensors[node.inputs[0]])
        if node.operator != "Flatten":
            self._lookups[node.output] = _Lookup(tuple(tensors))
            return
        (levels, *scales), (outputs, blocks, block) = tensors, tensors[0].shape
        offsets = (levels.offset or 0, tensors[-1].offset or 0)
        table = self._matrix(*offsets, outputs, blocks * block, 8 if scales else 32, block)
        self._add(node, Embed(Value(table.inputs), table))

    def _step(self, node: Node) -> Step | Value:
        """A value, where the node changes nothing."""
        x, others = self._values[node.inputs[0]], node.inputs[1:]
        y = Value(x.width, x.wanted_only)
        match node.operator:
            case "draftline::Linear":
                return self._linear(node, x)
            case "draftline::Experts":
                return self._experts(node, x)
            case "draftline::Rows":
                return self._row_operation(node, x)
            case "draftline::Convolution":
                arrays = (self._array(others[3]), self._vector(node, 5))
                return Convolution(y, x, *_places(node), *arrays, node.attributes["gated"])
            case "draftline::DeltaRule":
                return self._delta_rule(node, x)
            case "draftline::Attention" | "draftline::BlockAttention":
                return self._attention(node, x)
            case "draftline::Norm":
                gain = Gain(self._array(others[0]), node.attributes["epsilon"])
                residual = self._values.get(_input(node, 2))
                return Norm(y, x, gain, residual, node.attributes.get("groups", 1))
            case "draftline::Silu":
                return Elementwise(y, "silu", x)
            case "Add" | "Mul":
                b = self._values.get(others[0]) or float(self._array(others[0]).item())
                return Elementwise(y, "add" if node.operator == "Add" else "multiply", x, b)
            case "Gather":
                # The first selection of rows takes the wanted ones, unless all rows are returned.
                if x.wanted_only or (others == ["kept"] and self._model.states_out):
                    return x
                return Copy(Value(x.width, wanted_only=True), (Part(x, 0, x.width),))
            case "Slice":
                first, end = (int(self._array(name)[0]) for name in others[:2])
                part = Part(x, first, end - first)
                return (
                    x if part.width == x.width else Copy(Value(part.width, y.wanted_only), (part,))
                )
            case "Concat" | "Identity":
                parts = tuple(
                    Part(v, 0, v.width) for v in map(self._values.__getitem__, node.inputs)
                )
                y = Value(sum(part.width for part in parts), x.wanted_only)
                return Copy(y, parts) if others else x
        raise BundleError(
            f"the {self._role} model leaves {node.operator} to ONNX Runtime, whose rounding a GPU "
            "can't repeat; export the bundle again with this version of Draftline"
        )

    def _linear(self, node: Node, x: Value) -> Linear | Gathered:
        matrix, gate = self._matrices[node.inputs[1]], node.attributes["gated"]
        y = Value(matrix.outputs // 2 if gate else matrix.outputs, x.wanted_only)
        rest = (self._vector(node, 3), self._values.get(_input(node, 4)), gate)
        if matrix.bits == 32:  # the exporter gives it no norm
            return Gathered(y, x, matrix, None, *rest)
        return Linear(y, x, matrix, self._gain(node, 2), *rest)

    def _experts(self, node: Node, x: Value) -> Gathered:
        matrix, gate = self._matrices[node.inputs[1]], node.attributes["gated"]
        routes, each = self._values[node.inputs[2]], matrix.outputs // 2 if gate else matrix.outputs
        y = Value(routes.width // 2 * each, x.wanted_only)
        return Gathered(y, x, matrix, routes, gate=gate)

    def _row_operation(self, node: Node, x: Value) -> RowOperation:
        given = node.attributes
        other, residual = (self._values.get(_input(node, index)) for index in (1, 2))
        y, kind = Value(given["width"] or x.width, x.wanted_only), ROW_OPERATIONS[given["kind"]]
        return RowOperation(y, kind, x, other, residual, self._vector(node, 3), given["factor"])

    def _delta_rule(self, node: Node, qkv: Value) -> DeltaRule:
        rates, step_bias = map(self._array, node.inputs[5:])
        y, gates = Value(len(rates) * node.attributes["value_dim"]), self._values[node.inputs[4]]
        sizes = (node.attributes[name] for name in ("scale", "epsilon", "key_heads", "key_dim"))
        return DeltaRule(y, qkv, *_places(node), gates, rates, step_bias, *sizes)

    def _attention(self, node: Node, qkv: Value) -> Attention:
        caches = self._model.caches
        cache = [cache_inputs(group)[0] for group in range(len(caches))].index(node.inputs[3])
        cos, sin, heads = _input(node, 5), _input(node, 6), node.attributes["heads"]
        if cos and cos not in self._rotations:  # format 1 stores its tables
            tables = self._array(cos), self._array(sin)
            self._rotations[cos] = Rotation(tables[0].shape[1], lambda positions: tables)
        return Attention(
            Value(heads * caches[cache].head_dim),
            qkv,
            node.attributes["layer"],
            heads,
            node.attributes["scale"],
            self._rotations.get(cos),
            query_norm=self._gain(node, 7),
            key_norm=self._gain(node, 8),
            window=node.attributes["window"],
            sees_all=node.operator == "draftline::BlockAttention",
            cache=cache,
            window_from_last=bool(node.attributes.get("window_from_last")),
        )

    def _vector(self, node: Node, index: int) -> Floats | None:
        return self._array(name) if (name := _input(node, index)) else None

    def _gain(self, node: Node, index: int) -> Gain | None:
        name = _input(node, index)
        return Gain(self._array(name), node.attributes["epsilon"]) if name else None

    def _matrix(
        self,
        levels_at: int,
        scales_at: int,
        outputs: int,
        inputs: int,
        bits: int,
        block: int,
        uneven: int = 0,
        experts: int = 1,
    ) -> Matrix:
        """A tied table is one matrix."""
        blocks = -(-inputs // block)
        row_bytes = blocks * block * bits // 8

        def read(first: int, end: int) -> tuple[NDArray[np.uint8], Floats]:
            levels = self._stored(levels_at + first * row_bytes, "u1", (end - first, row_bytes))
            shape = (end - first, blocks)
            if bits == 32:
                return levels, np.ones(shape, np.float32)
            return levels, self._stored(scales_at + 4 * first * blocks, "<f4", shape)

        matrix = Matrix(outputs, inputs, bits, block, read, bool(uneven), experts)
        return self._by_offset.setdefault(levels_at, matrix)

    def _array(self, name: str) -> NDArray[Any]:
        tensor = self._graph.tensors[name]
        if tensor.offset is None:
            return np.frombuffer(tensor.content, tensor.dtype).reshape(tensor.shape)
        return self._stored(tensor.offset, tensor.dtype, tensor.shape)

    def _stored(self, offset: int, dtype: str, shape: tuple[int, ...]) -> NDArray[Any]:
        values = np.fromfile(self._weights, dtype, prod(shape), offset=offset)
        if values.size != prod(shape):
            raise BundleError(f"{self._weights} doesn't match its graph; export the bundle again")
        return values.reshape(shape)


def _places(node: Node) -> tuple[int, int]:
    return node.attributes["state_at"], node.attributes["log_at"]


def _input(node: Node, index: int) -> str:
    """Empty for an optional one that was left out."""
    return node.inputs[index] if index < len(node.inputs) else ""
