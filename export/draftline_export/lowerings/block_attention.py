"""Attention with no causal mask, for the graphs whose fused operator always applies one.

That operator still writes the cache, and these plain ones then read it.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from draftline_export.lowerings.graph import Graph
from draftline_export.models.layers import Attention


def attend_to_all(
    graph: Graph,
    attention: Attention,
    queries: ir.Value,
    cache: Sequence[ir.Value],
    span: tuple[int, ir.Value],
    dtype: ir.DataType,
) -> ir.Value:
    """From rotated `queries` [1, rows, features], over the cache's positions in `span`."""
    op, constant = graph.op, graph.constant
    groups, size = attention.kv_heads, attention.head_dim
    first, end = constant([span[0]], np.int32), op("Unsqueeze", span[1], constant([0]))
    keys, values = (op("Slice", part, first, end, constant([2], np.int32)) for part in cache)
    # Heads that share a key become more rows, so that the cache isn't repeated.
    width = attention.heads // groups * size
    queries = op("Transpose", op("Reshape", queries, constant([-1, groups, width])), perm=[1, 0, 2])
    queries = op("Mul", queries, constant(attention.scale, dtype.numpy()))
    queries = op("Reshape", queries, constant([1, groups, -1, size]))
    scores = op("MatMul", queries, op("Transpose", keys, perm=[0, 1, 3, 2]))
    y = op("MatMul", op("Softmax", scores, axis=3), values)
    y = op("Transpose", op("Reshape", y, constant([groups, -1, width])), perm=[1, 0, 2])
    return op("Flatten", y)


def rotate(
    graph: Graph, x: ir.Value, heads: int, positions: ir.Value, tables: Sequence[ir.ExternalTensor]
) -> ir.Value:
    """`x` is [1, rows, features], and `tables` its cosines and sines, if it has any."""
    if not tables:
        return x
    return graph.op(
        "com.microsoft::RotaryEmbedding",
        x,
        positions,
        *tables,
        num_heads=heads,
        rotary_embedding_dim=2 * tables[0].shape.numpy()[1],
    )
