"""A block head's attention, for the graphs whose fused operator has a causal mask of its own.

That operator still writes the cache, and these plain ones then read it.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from draftline.program.steps import Attention
from draftline_export.lowerings.graph import Graph


def attend_in_block(
    graph: Graph,
    attention: Attention,
    queries: ir.Value,
    positions: ir.Value,
    cache: Sequence[ir.Value],
    span: tuple[int, ir.Value],
    dtype: ir.DataType,
) -> ir.Value:
    """From rotated `queries` [1, rows, features] at `positions`, over the cache's `span`."""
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
    if attention.window:
        length = op("Cast", op("Sub", span[1], constant(span[0], np.int32)), to=ir.DataType.INT64)
        each = op("Expand", op("Transpose", positions), constant([1, attention.heads // groups]))
        each = op("Reshape", each, constant([-1, 1]))
        scores = op("Add", scores, _window_bias(graph, attention, each, length, dtype))
    y = op("MatMul", op("Softmax", scores, axis=3), values)
    y = op("Transpose", op("Reshape", y, constant([groups, -1, width])), perm=[1, 0, 2])
    return op("Flatten", y)


def _window_bias(
    graph: Graph, attention: Attention, positions: ir.Value, length: ir.Value, dtype: ir.DataType
) -> ir.Value:
    """[rows, length], for rows at `positions` [rows, 1] that end the text."""
    op, constant = graph.op, graph.constant
    keys = op("Range", constant(0), length, constant(1))
    ends = length if attention.window_from_last else op("Add", positions, constant(1))
    oldest = op("Min", op("Sub", ends, constant(attention.window)), positions)
    unseen = op("Less", keys, oldest)
    if not attention.sees_all:
        unseen = op("Or", unseen, op("Greater", keys, positions))
    kind = dtype.numpy()
    hidden = np.finfo(kind).min / 2  # which leaves room to add a score
    return op("Where", unseen, constant(hidden, kind), constant(0, kind))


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
