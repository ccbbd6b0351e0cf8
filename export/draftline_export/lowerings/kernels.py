"""The graph on Draftline's operators: five nodes a layer, for chains, trees and batches.

Its matrices are inputs, since the runtime repacks them at load. The graph's metadata says where
each lies in the weights file. So are its rotary tables, which lets the runtime raise the context.
"""

import json
from functools import cached_property
from typing import Any

import onnx_ir as ir

from draftline.bundle.kernel_format import (
    GATES,
    MATRIX_TABLE_KEY,
    MAX_HEAD_DIM,
    PAGE,
    ROTATIONS_KEY,
)
from draftline_export.checkpoints.tensors import Matrix
from draftline_export.lowerings.cpu_common import CpuLowering
from draftline_export.lowerings.graph import Graph, Shape
from draftline_export.models.layers import Activation, Architecture, Attention, Network, Norm
from draftline_export.models.rope import Rope
from draftline_export.weights.store import Weights

INT32, HALF = ir.DataType.INT32, ir.DataType.FLOAT16


def kernels_can_run(model: Network, weights: Weights) -> bool:
    return weights.is_quantized and all(b.attention.head_dim <= MAX_HEAD_DIM for b in model.blocks)


def build_kernel_graph(model: Network, weights: Weights, max_context: int) -> Graph:
    graph = Graph({"": 21, "draftline": 1})
    lowering = _KernelLowering(graph, model, weights, max_context)
    if isinstance(model, Architecture):
        # A prompt's rows need only their keys and values from the last block.
        kept = graph.input("kept", INT32, ["kept"])
        logits = model.logits(lowering, lambda x: graph.op("Gather", x, kept))
    else:
        logits = model.logits(lowering)
    graph.output(logits, "logits", ir.DataType.FLOAT, ["wanted", model.head.outputs])
    graph.metadata[MATRIX_TABLE_KEY] = json.dumps(lowering.matrices)
    graph.metadata[ROTATIONS_KEY] = json.dumps(lowering.rotations)
    return graph


class _KernelLowering(CpuLowering):
    def __init__(self, graph: Graph, model: Network, weights: Weights, max_context: int) -> None:
        super().__init__(graph, weights, max_context)
        self.matrices: list[dict[str, Any]] = []
        self.rotations: list[dict[str, Any]] = []
        self._rotary_inputs: dict[Rope, list[ir.Value]] = {}
        self._blocks = model.blocks

    def linear(
        self,
        x: ir.Value,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        residual: ir.Value | None = None,
        activation: Activation | None = None,
    ) -> ir.Value:
        stored = self._weights.quantized(matrix)
        shape = {
            "outputs": matrix.outputs,
            "inputs": matrix.inputs,
            "bits": stored.scheme.bits,
            "block": stored.scheme.block,
            "gated": GATES.index(activation),
            "uneven": int(stored.scheme.uneven),
        }
        name = f"packed.{len(self.matrices)}"
        offsets = {"levels_offset": stored.levels.offset, "scales_offset": stored.scales.offset}
        self.matrices.append({"input": name, "shape": shape, **offsets})
        return self._graph.op(
            "draftline::Linear",
            x,
            self._graph.input(name, ir.DataType.UINT8, [f"bytes.{len(self.matrices) - 1}"]),
            self._weights.gain(norm) if norm else None,
            self._weights.vector(*matrix.biases) if matrix.biases else None,
            residual,
            epsilon=norm.epsilon if norm else 0.0,
            **shape,
        )

    def gated_linear(
        self, x: ir.Value, matrix: Matrix, *, norm: Norm, activation: Activation
    ) -> ir.Value:
        return self.linear(x, matrix, norm=norm, activation=activation)

    def normalize(self, x: ir.Value, norm: Norm | None) -> ir.Value:
        return self.add_normalized(x, norm, None) if norm else x

    def add_normalized(self, x: ir.Value, norm: Norm, residual: ir.Value | None) -> ir.Value:
        gain = self._weights.gain(norm)
        return self._graph.op("draftline::Norm", x, gain, residual, epsilon=norm.epsilon)

    def silu(self, x: ir.Value) -> ir.Value:
        return self._graph.op("draftline::Silu", x)

    def attention(self, qkv: ir.Value, attention: Attention, layer: int) -> ir.Value:
        rope, norms = attention.rope, (attention.query_norm, attention.key_norm)
        return self._graph.op(
            "draftline::Attention" if attention.causal else "draftline::BlockAttention",
            qkv,
            *self._attention_inputs,
            *(self._rotary_tables(rope) if rope else (None, None)),
            *(self._weights.gain(norm) if norm else None for norm in norms),
            epsilon=next((norm.epsilon for norm in norms if norm), 0.0),
            window=attention.window or 0,
            layer=layer,
            heads=attention.heads,
            scale=attention.scale,
        )

    def _rotary_tables(self, rope: Rope) -> list[ir.Value]:
        if rope not in self._rotary_inputs:
            names = [f"{name}.{len(self.rotations)}" for name in ("cos", "sin")]
            shape: Shape = ["positions", len(rope.frequencies)]
            self._rotary_inputs[rope] = [
                self._graph.input(name, ir.DataType.FLOAT, shape) for name in names
            ]
            self.rotations.append(
                {"inputs": names, "frequencies": rope.frequencies, "magnitude": rope.magnitude}
            )
        return self._rotary_inputs[rope]

    @cached_property
    def _attention_inputs(self) -> tuple[ir.Value | None, ...]:
        graph, attention = self._graph, self._blocks[0].attention
        heads = (len(self._blocks), attention.kv_heads)
        return (
            graph.input("layout", INT32, ["layout"]),
            None,  # format 1 had an input here
            graph.input("keys", HALF, [*heads, "pages", attention.head_dim, PAGE]),
            graph.input("values", HALF, [*heads, "capacity", attention.head_dim]),
        )
