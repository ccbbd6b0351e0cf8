"""What every GPU graph shares.

Matrix products and the cache are in float16. The residual stream and the norms are in float32,
because squares of real activations overflow float16.
"""

from abc import abstractmethod
from dataclasses import replace
from math import lcm

import numpy as np
import onnx_ir as ir

from draftline.bundle.gpu_format import top_count
from draftline.program.operands import Matrix
from draftline.program.program import CacheShape, Program
from draftline.program.steps import Attention, Embed
from draftline_export.lowerings.graph import Graph
from draftline_export.lowerings.graph_common import FLOAT, HALF, INT32, GraphLowering
from draftline_export.weights.gpu import half_matrix


def one_cache(program: Program) -> list[CacheShape]:
    """For the graphs: a shape that each layer's heads fit into."""
    if not (attentions := program.steps_of(Attention)):
        return []
    kv_heads = lcm(*(attention.kv_heads for attention in attentions))
    return [CacheShape(len(attentions), kv_heads, max(a.head_dim for a in attentions))]


class GpuLowering(GraphLowering):
    def lower(self, program: Program) -> Graph:
        """Beside the logits, the graph returns a summary that is small enough to cross the bus."""
        op, count, self._caches = self._op, top_count(program.logits.width), one_cache(program)
        graph = super().lower(program)
        logits = graph.outputs["logits"]
        best, ids = graph.multi_op("TopK", 2, logits, self._ints(count), axis=1)
        peak = op("Slice", best, self._ints(0), self._ints(1), self._ints(1))
        total = op("ReduceSum", op("Exp", op("Sub", logits, peak)), self._ints(1))
        graph.output(self._cast(ids, INT32), "top_ids", INT32, ["wanted", count])
        graph.output(best, "top_logits", FLOAT, ["wanted", count])
        graph.output(op("Add", peak, op("Log", total)), "log_sum_exp", FLOAT, ["wanted", 1])
        return graph

    def embed(self, step: Embed) -> ir.Value:
        table = half_matrix(self._weights, step.table)
        return self._single(self._op("Gather", table, self._tokens))

    def attention(self, step: Attention) -> ir.Value:
        """All caches have one shape, so fewer heads are repeated, and smaller ones padded."""
        op, (cache,), heads, size = self._op, self._caches, step.heads, step.head_dim
        qkv, layer, turns = self._values[step.qkv], self._layers[step.y], step.rotation
        plain = turns and turns.of_keys
        fitted = replace(step, kv_heads=cache.kv_heads, head_dim=cache.head_dim, rotation=plain)
        if fitted == step:
            return self._attend(qkv, step, layer)
        queries, *cached = map(self._single, self._split_heads(qkv, step))
        if turns and (angles := turns.queries):
            table = self._weights.store(
                "query_scales", lambda: [angles.scales(self._max_context + 1)]
            )
            queries = op(
                "Mul", queries, self._reshape(op("Gather", table, self._row_positions), -1, 1, 1)
            )
        copies = self._ints(*np.arange(cache.kv_heads) * step.kv_heads // cache.kv_heads)
        all_heads = op(
            "Concat", queries, *(op("Gather", x, copies, axis=1) for x in cached), axis=1
        )
        padded = op("Pad", all_heads, self._ints(0, 0, 0, 0, 0, cache.head_dim - size))
        y = self._attend(padded, replace(fitted, query_norm=None, key_norm=None), layer)
        y = self._columns(self._reshape(y, -1, heads, cache.head_dim), 0, size)
        return self._reshape(y, -1, heads * size)

    @abstractmethod
    def _attend(self, qkv: ir.Value, attention: Attention, layer: int) -> ir.Value: ...

    @property
    @abstractmethod
    def _row_positions(self) -> ir.Value: ...

    def _multiply(self, x: ir.Value, matrix: Matrix) -> ir.Value:
        x = self._cast(x, HALF)
        if self._quantizes(matrix):
            y = self._multiply_quantized(x, matrix)
        else:
            y = self._op("Gemm", x, half_matrix(self._weights, matrix), transB=1)
        y.dtype = HALF
        return y

    def _quantizes(self, matrix: Matrix) -> bool:
        return self._weights.is_quantized

    @abstractmethod
    def _multiply_quantized(self, x: ir.Value, matrix: Matrix) -> ir.Value: ...

    def _single(self, x: ir.Value) -> ir.Value:
        return self._cast(x, FLOAT)

    def _cast(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        """Both runtimes drop a cast that turns out to change nothing."""
        return x if x.dtype == dtype else self._op("Cast", x, to=dtype)
