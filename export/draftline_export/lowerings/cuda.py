"""The graph for ONNX Runtime's CUDA provider. It runs chains, on an in-place float16 cache."""

import numpy as np
import onnx_ir as ir

from draftline.bundle.gpu_format import WINDOW_KEY, cache_names, updated
from draftline.program.operands import Matrix
from draftline.program.program import Program
from draftline.program.rotation import Rotation
from draftline.program.steps import Attention
from draftline_export.lowerings.block_attention import attend_in_block, rotate
from draftline_export.lowerings.gpu_common import GpuLowering
from draftline_export.lowerings.graph import Graph
from draftline_export.lowerings.graph_common import HALF, INT32
from draftline_export.weights.gpu import half_scales
from draftline_export.weights.store import WeightStore


def build_cuda_graphs(program: Program, weights: WeightStore, max_context: int) -> dict[str, Graph]:
    # The CUDA provider gets new opsets late, and runs an operator that it lacks on the CPU.
    graph = Graph({"": 20, "com.microsoft": 1})
    return {"cuda": _CudaLowering(graph, weights, max_context).lower(program)}


class _CudaLowering(GpuLowering):
    def __init__(self, graph: Graph, weights: WeightStore, max_context: int) -> None:
        super().__init__(graph, weights, max_context)
        # Attention reads `last` on the device and `length` on the host. Deriving one from the
        # other would cost a copy between them in mid-pass.
        self._last = graph.input("last", INT32, [1])
        self._length = graph.input("length", INT32, [])
        self._positions = graph.input("positions", ir.DataType.INT64, [1, "rows"])

    def _attend(self, qkv: ir.Value, attention: Attention, layer: int) -> ir.Value:
        graph, head_dim = self._graph, attention.head_dim
        counts = (attention.heads, attention.kv_heads, attention.kv_heads)
        queries, keys, values = (
            self._reshape(self._cast(part, HALF), 1, -1, count * head_dim)
            for part, count in zip(self._split_heads(qkv, attention), counts, strict=True)
        )
        queries = self._rotate(queries, attention.heads, attention.rotation)
        window = -1
        if attention.is_plain and attention.window and attention.window < self._max_context:
            window = attention.window
            graph.metadata[WINDOW_KEY] = str(window)
        shape = (1, attention.kv_heads, "capacity", head_dim)
        y, *caches = graph.multi_op(
            "com.microsoft::GroupQueryAttention",
            3,
            queries,
            self._rotate(keys, attention.kv_heads, attention.rotation),
            values,
            *(graph.input(name, HALF, shape) for name in cache_names(layer)),
            self._last,
            self._length,
            num_heads=attention.heads,
            kv_num_heads=attention.kv_heads,
            scale=attention.scale,
            local_window_size=window,
        )
        for cache, name in zip(caches, cache_names(layer), strict=True):
            graph.output(cache, updated(name), HALF, shape)
        if not attention.is_plain:
            span = (0, self._length)
            return attend_in_block(graph, attention, queries, self._positions, caches, span, HALF)
        return self._reshape(y, -1, attention.heads * head_dim)

    @property
    def _row_positions(self) -> ir.Value:
        return self._positions

    def _rotate(self, x: ir.Value, heads: int, rotation: Rotation | None) -> ir.Value:
        """Apart from the attention, whose own rotation takes only multiples of 16 values."""
        tables = self._weights.rope(rotation, self._max_context, np.float16) if rotation else []
        return rotate(self._graph, x, heads, self._positions, tables)

    def _multiply_quantized(self, x: ir.Value, matrix: Matrix) -> ir.Value:
        stored = self._weights.quantized(matrix)
        return self._op(
            "com.microsoft::MatMulNBits",
            x,
            stored.codes,
            half_scales(self._weights, matrix),
            bits=stored.format.bits,
            block_size=stored.format.block,
            N=matrix.outputs,
            K=matrix.inputs,
        )
