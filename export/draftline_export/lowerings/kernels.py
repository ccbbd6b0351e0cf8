"""The graph on Draftline's operators: five nodes a layer, for chains, trees and batches.

Its matrices are inputs, since the runtime repacks them at load. The graph's metadata says where
each lies in the weights file. So are its rotary tables, which lets the runtime raise the context.
"""

import json
from functools import cached_property
from typing import Any

import onnx_ir as ir

from draftline.bundle.kernel_format import (
    FLOAT_BLOCK,
    GATES,
    MATRIX_TABLE_KEY,
    MAX_HEAD_DIM,
    PAGE,
    RECURRENT_INPUTS,
    ROTATIONS_KEY,
    ROW_OPERATIONS,
    cache_inputs,
)
from draftline.bundle.rotation import QueryAngles
from draftline_export.checkpoints.tensors import Matrix
from draftline_export.lowerings.caches import caches_by_shape
from draftline_export.lowerings.cpu_common import CpuLowering
from draftline_export.lowerings.graph import Graph, Operand, Shape
from draftline_export.models.layers import (
    Activation,
    Attention,
    Convolution,
    DeltaRule,
    Gate,
    Norm,
    Routing,
)
from draftline_export.models.network import Architecture, Network
from draftline_export.models.rope import Rope
from draftline_export.weights.quantize import Scheme
from draftline_export.weights.store import Quantized, Weights

INT32, FLOAT, HALF = ir.DataType.INT32, ir.DataType.FLOAT, ir.DataType.FLOAT16


def kernels_can_run(model: Network, weights: Weights) -> bool:
    """Stock operators are as fast in float32, where they can run the model."""
    fits = all(attention.head_dim <= MAX_HEAD_DIM for attention in model.attentions.values())
    return fits and (weights.is_quantized or bool(model.features))


def build_kernel_graph(model: Network, weights: Weights, max_context: int) -> Graph:
    graph = Graph({"": 21, "draftline": 1})
    lowering = _KernelLowering(graph, model, weights, max_context)
    if isinstance(model, Architecture):
        # A prompt's rows need only their keys and values from the last block.
        kept = graph.input("kept", INT32, ["kept"])
        logits = model.logits(lowering, lambda x: graph.op("Gather", x, kept))
    else:
        logits = model.logits(lowering)
    graph.output(logits, "logits", ir.DataType.FLOAT, ["wanted", model.head.rows])
    graph.metadata[MATRIX_TABLE_KEY] = json.dumps(lowering.matrices)
    graph.metadata[ROTATIONS_KEY] = json.dumps(lowering.rotations)
    graph.recurrent_sizes = lowering.recurrent_sizes
    return graph


class _KernelLowering(CpuLowering):
    def __init__(self, graph: Graph, model: Network, weights: Weights, max_context: int) -> None:
        super().__init__(graph, weights, max_context)
        self.matrices: list[dict[str, Any]] = []
        self.rotations: list[dict[str, Any]] = []
        self._rotary_inputs: dict[tuple[Rope, QueryAngles | None], list[ir.Value]] = {}
        self._caches = caches_by_shape(model)
        self._state_size = self._log_size = 0

    def linear(
        self,
        x: ir.Value,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        residual: ir.Value | None = None,
        activation: Activation | None = None,
    ) -> ir.Value:
        packed, shape = self._packed(matrix, activation)
        if shape["bits"] == 32:  # only quantizing has a norm folded into it
            x, norm = self.normalize(x, norm), None
        return self._op(
            "draftline::Linear",
            x,
            packed,
            self._weights.gain(norm) if norm else None,
            self._weights.vector(*matrix.biases) if matrix.biases else None,
            residual,
            epsilon=norm.epsilon if norm else 0.0,
            **shape,
        )

    def gated_linear(
        self, x: ir.Value, matrix: Matrix, *, norm: Norm | None, activation: Activation
    ) -> ir.Value:
        return self.linear(x, matrix, norm=norm, activation=activation)

    def normalize(self, x: ir.Value, norm: Norm | None) -> ir.Value:
        return self.add_normalized(x, norm, None) if norm else x

    def add_normalized(self, x: ir.Value, norm: Norm, residual: ir.Value | None) -> ir.Value:
        gain = self._weights.gain(norm)
        groups = {"groups": norm.groups} if norm.groups > 1 else {}
        return self._op("draftline::Norm", x, gain, residual, epsilon=norm.epsilon, **groups)

    def silu(self, x: ir.Value) -> ir.Value:
        return self._op("draftline::Silu", x)

    def attention(self, qkv: ir.Value, attention: Attention, layer: int) -> ir.Value:
        rope, norms = attention.rope, (attention.query_norm, attention.key_norm)
        cache, place = self._caches.places[layer]
        from_last = {"window_from_last": 1} if attention.window_from_last else {}
        return self._op(
            "draftline::Attention" if attention.causal else "draftline::BlockAttention",
            qkv,
            self._layout,
            None,  # format 1 had an input here
            *self._cache_inputs[cache],
            *(self._rotary_tables(rope, attention.queries) if rope else (None, None)),
            *(self._weights.gain(norm) if norm else None for norm in norms),
            epsilon=next((norm.epsilon for norm in norms if norm), 0.0),
            window=attention.window or 0,
            layer=place,
            heads=attention.heads,
            scale=attention.scale,
            **from_last,
        )

    def gate(self, x: ir.Value, gates: ir.Value, kind: Gate) -> ir.Value:
        return self._on_rows(f"times_{kind}", x, gates)

    def cap(self, x: ir.Value, limit: float) -> ir.Value:
        return self._on_rows("cap", x, factor=limit)

    def convolve(self, x: ir.Value, convolution: Convolution) -> ir.Value:
        weights, bias = convolution.weights, convolution.bias
        taps, channels = weights.shape
        return self._op(
            "draftline::Convolution",
            x,
            *self._recurrent_inputs,
            self._weights.vector(weights),
            self._weights.vector(bias) if bias else None,
            gated=GATES.index(convolution.activation),
            **self._reserve((taps - 1) * channels, channels),
        )

    def delta_rule(self, qkv: ir.Value, gates: ir.Value, rule: DeltaRule) -> ir.Value:
        keys, values = rule.key_dim, rule.value_dim
        return self._op(
            "draftline::DeltaRule",
            qkv,
            *self._recurrent_inputs,
            gates,
            *map(self._weights.vector, (rule.rates, rule.step_bias)),
            key_heads=rule.key_heads,
            key_dim=keys,
            value_dim=values,
            scale=keys**-0.5,
            epsilon=rule.epsilon / keys,
            **self._reserve(rule.heads * keys * values, rule.heads * (keys + values + 1)),
        )

    def route(self, scores: ir.Value, routing: Routing) -> ir.Value:
        kind = "route_renormalized" if routing.renormalized else "route"
        scales = self._weights.vector(routing.scales) if routing.scales else None
        return self._on_rows(kind, scores, None, None, scales, width=2 * routing.count)

    def experts(
        self, x: ir.Value, matrix: Matrix, routes: ir.Value, activation: Activation | None = None
    ) -> ir.Value:
        packed, shape = self._packed(matrix, activation)
        return self._op(
            "draftline::Experts", x, packed, routes, experts=matrix.experts, epsilon=0.0, **shape
        )

    def combine(
        self, results: ir.Value, routes: ir.Value, width: int, residual: ir.Value | None
    ) -> ir.Value:
        return self._on_rows("combine", results, routes, residual, width=width)

    def spread(self, results: ir.Value, routes: ir.Value, width: int, filler: float) -> ir.Value:
        return self._on_rows("spread", results, routes, width=width, factor=filler)

    @property
    def recurrent_sizes(self) -> tuple[int, int]:
        return self._state_size, self._log_size

    def _on_rows(
        self, kind: str, *operands: Operand, width: int = 0, factor: float = 0
    ) -> ir.Value:
        number = ROW_OPERATIONS.index(kind)
        return self._op(
            "draftline::Rows", *operands, kind=number, width=width, factor=float(factor)
        )

    def _rows(self, table: Matrix) -> ir.Value:
        blocks = self._op("Gather", self._weights.float_blocks(table), self._tokens)
        return self._unblocked(blocks, table.inputs, FLOAT_BLOCK)

    def _packed(
        self, matrix: Matrix, activation: Activation | None
    ) -> tuple[ir.Value, dict[str, int]]:
        """The input that takes it, and its shape."""
        if matrix.exact or not self._weights.is_quantized:
            blocks = self._weights.float_blocks(matrix)
            stored = Quantized(Scheme(32, FLOAT_BLOCK), blocks, blocks)
        else:
            stored = self._weights.quantized(matrix)
        shape = {
            "outputs": matrix.outputs,
            "inputs": matrix.inputs,
            "bits": stored.scheme.bits,
            "block": stored.scheme.block,
            "gated": GATES.index(activation),
            "uneven": int(stored.scheme.uneven),
        }
        name, size = (f"{word}.{len(self.matrices)}" for word in ("packed", "bytes"))
        offsets = {"levels_offset": stored.levels.offset, "scales_offset": stored.scales.offset}
        self.matrices.append({"input": name, "shape": shape, "experts": matrix.experts, **offsets})
        return self._graph.input(name, ir.DataType.UINT8, [size]), shape

    def _reserve(self, state: int, log: int) -> dict[str, int]:
        places = {"state_at": self._state_size, "log_at": self._log_size}
        self._state_size += state
        self._log_size += log
        return places

    def _rotary_tables(self, rope: Rope, queries: QueryAngles | None) -> list[ir.Value]:
        if (rope, queries) not in self._rotary_inputs:
            names = [f"{name}.{len(self.rotations)}" for name in ("cos", "sin")]
            shape: Shape = ["positions", *([2] if queries else []), len(rope.frequencies)]
            self._rotary_inputs[rope, queries] = [
                self._graph.input(name, FLOAT, shape) for name in names
            ]
            entry = {"inputs": names, "frequencies": rope.frequencies, "magnitude": rope.magnitude}
            self.rotations.append(entry | ({"queries": queries} if queries else {}))
        return self._rotary_inputs[rope, queries]

    @cached_property
    def _layout(self) -> ir.Value:
        return self._graph.input("layout", INT32, ["layout"])

    @cached_property
    def _cache_inputs(self) -> list[tuple[ir.Value, ir.Value]]:
        graph = self._graph
        return [
            (
                graph.input(
                    keys, HALF, [cache.layers, cache.kv_heads, "pages", cache.head_dim, PAGE]
                ),
                graph.input(
                    values, HALF, [cache.layers, cache.kv_heads, "capacity", cache.head_dim]
                ),
            )
            for group, cache in enumerate(self._caches.shapes)
            for keys, values in [cache_inputs(group)]
        ]

    @cached_property
    def _recurrent_inputs(self) -> list[ir.Value]:
        shapes = (["history"], ["slots", "state"], ["slots", "logged", "log"])
        return list(map(self._graph.input, RECURRENT_INPUTS, (INT32, FLOAT, FLOAT), shapes))
