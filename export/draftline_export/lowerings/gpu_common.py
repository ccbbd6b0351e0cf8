"""What every GPU graph shares.

Matrix products and the cache are in float16. The residual stream and the norms are in float32,
because squares of real activations overflow float16.
"""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from draftline.backends.gpu.format import top_count
from draftline.bundle.manifest import CacheShape
from draftline_export.checkpoints.tensors import Matrix
from draftline_export.lowerings.caches import one_cache
from draftline_export.lowerings.graph import Graph
from draftline_export.lowerings.graph_common import GraphLowering
from draftline_export.models.layers import Activation, Attention, Gate, Norm
from draftline_export.models.network import Network
from draftline_export.weights.gpu import half_matrix

FLOAT, HALF, INT32 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT32


class GpuLowering(GraphLowering):
    _caches: list[CacheShape]

    def lower(self, model: Network) -> Graph:
        """Beside the logits, the graph returns a summary that is small enough to cross the bus."""
        graph, op, count = self._graph, self._op, top_count(model.head.outputs)
        self._caches = one_cache(model)
        logits = self._cast(model.logits(self), FLOAT)
        best, ids = graph.multi_op("TopK", 2, logits, self._ints(count), axis=1)
        peak = op("Slice", best, self._ints(0), self._ints(1), self._ints(1))
        total = op("ReduceSum", op("Exp", op("Sub", logits, peak)), self._ints(1))
        graph.output(logits, "logits", FLOAT, ["wanted", model.head.outputs])
        graph.output(self._cast(ids, INT32), "top_ids", INT32, ["wanted", count])
        graph.output(best, "top_logits", FLOAT, ["wanted", count])
        graph.output(op("Add", peak, op("Log", total)), "log_sum_exp", FLOAT, ["wanted", 1])
        return graph

    def embed(self, table: Matrix, scale: float) -> ir.Value:
        rows = self._op("Gather", half_matrix(self._weights, table), self._tokens)
        rows = self._cast(rows, FLOAT)
        return rows if scale == 1 else self._op("Mul", rows, self._float(scale))

    def linear(
        self,
        x: ir.Value,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        residual: ir.Value | None = None,
    ) -> ir.Value:
        x = self._cast(self.normalize(x, norm), HALF)
        if self._quantizes(matrix):
            y = self._multiply_quantized(x, matrix)
        else:
            y = self._op("Gemm", x, half_matrix(self._weights, matrix), transB=1)
        y.dtype = HALF
        if matrix.biases:
            y = self._op("Add", self._cast(y, FLOAT), self._weights.vector(*matrix.biases))
        return y if residual is None else self._op("Add", residual, self._cast(y, FLOAT))

    def gated_linear(
        self, x: ir.Value, matrix: Matrix, *, norm: Norm | None, activation: Activation
    ) -> ir.Value:
        op, both = self._op, self.linear(x, matrix, norm=norm)
        if activation == "gelu_tanh":
            both = self._cast(both, FLOAT)  # the cube of 41 overflows float16
        gate, up = self._graph.multi_op("Split", 2, both, axis=1, num_outputs=2)
        if activation == "gelu_tanh":
            return op("Mul", op("Gelu", gate, approximate="tanh"), up)
        return op("Mul", op("Mul", gate, op("Sigmoid", gate)), up)

    def gate(self, x: ir.Value, gates: ir.Value, kind: Gate) -> ir.Value:
        if kind != "gelu_tanh":  # the others come with features that need the kernels
            return super().gate(x, gates, kind)
        return self.multiply(x, self._op("Gelu", self._single(gates), approximate="tanh"))

    def cap(self, x: ir.Value, limit: float) -> ir.Value:
        return self.multiply(self._op("Tanh", self.multiply(x, 1 / limit)), limit)

    def attention(self, qkv: ir.Value, attention: Attention, layer: int) -> ir.Value:
        """All caches have one shape, so fewer heads are repeated, and smaller ones padded."""
        op, (cache,), heads, size = self._op, self._caches, attention.heads, attention.head_dim
        fitted = replace(attention, kv_heads=cache.kv_heads, head_dim=cache.head_dim, queries=None)
        if fitted == attention:
            return self._attend(qkv, attention, layer)
        queries, *cached = map(self._single, self._split_heads(qkv, attention))
        if angles := attention.queries:
            table = self._weights.store(
                "query_scales", lambda: [angles.scales(self._max_context + 1)]
            )
            queries = op(
                "Mul", queries, self._reshape(op("Gather", table, self._row_positions), -1, 1, 1)
            )
        copies = self._ints(*np.arange(cache.kv_heads) * attention.kv_heads // cache.kv_heads)
        all_heads = op(
            "Concat", queries, *(op("Gather", x, copies, axis=1) for x in cached), axis=1
        )
        padded = op("Pad", all_heads, self._ints(0, 0, 0, 0, 0, cache.head_dim - size))
        y = self._attend(padded, replace(fitted, query_norm=None, key_norm=None), layer)
        y = self.columns(self._reshape(y, -1, heads, cache.head_dim), 0, size)
        return self._reshape(y, -1, heads * size)

    @abstractmethod
    def _attend(self, qkv: ir.Value, attention: Attention, layer: int) -> ir.Value: ...

    @property
    @abstractmethod
    def _row_positions(self) -> ir.Value: ...

    def _quantizes(self, matrix: Matrix) -> bool:
        return self._weights.is_quantized

    @abstractmethod
    def _multiply_quantized(self, x: ir.Value, matrix: Matrix) -> ir.Value: ...

    @abstractmethod
    def _rms_norm(self, x: ir.Value, gain: ir.ExternalTensor, epsilon: float) -> ir.Value: ...

    def normalize(self, x: ir.Value, norm: Norm | None) -> ir.Value:
        if norm is None:
            return x
        x, gain = self._cast(x, FLOAT), self._weights.gain(norm)
        if norm.groups == 1:
            return self._rms_norm(x, gain, norm.epsilon)
        (width,), size = norm.weight.shape, norm.weight.shape[0] // norm.groups
        ones = self._weights.store(f"unit_gain.{size}", lambda: [np.ones(size, np.float32)])
        runs = self._rms_norm(self._reshape(x, -1, norm.groups, size), ones, norm.epsilon)
        return self._op("Mul", self._reshape(runs, -1, width), gain)

    def _split_heads(self, qkv: ir.Value, attention: Attention) -> list[ir.Value]:
        """Normalized queries, normalized keys and values, each [rows, heads, head_dim]."""
        counts = (attention.heads, attention.kv_heads, attention.kv_heads)
        heads = self._reshape(qkv, -1, sum(counts), attention.head_dim)
        parts = self._graph.multi_op("Split", 3, heads, self._ints(*counts), axis=1)
        norms = (attention.query_norm, attention.key_norm, None)
        return [self.normalize(part, norm) for part, norm in zip(parts, norms, strict=True)]

    def _single(self, x: ir.Value) -> ir.Value:
        return self._cast(x, FLOAT)

    def _cast(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        """Both runtimes drop a cast that turns out to change nothing."""
        return x if x.dtype == dtype else self._op("Cast", x, to=dtype)

    def _reshape(self, x: ir.Value, *shape: int) -> ir.Value:
        return self._op("Reshape", x, self._ints(*shape))

    def _ints(self, *values: int) -> ir.TensorProtocol:
        return self._graph.constant(values)

    def _float(self, value: Any) -> ir.TensorProtocol:
        return self._graph.constant(value, np.float32)
