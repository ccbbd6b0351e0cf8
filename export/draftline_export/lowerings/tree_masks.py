"""Attention masks for a tree after a cache, built on the device from a few small inputs."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from draftline.program.steps import Attention
from draftline_export.lowerings.graph import Graph

_INT32 = ir.DataType.INT32


class Sight(NamedTuple):
    """What decides a layer's mask."""

    window: int
    sees_all: bool
    window_from_last: bool

    @classmethod
    def of(cls, attention: Attention) -> "Sight":
        return cls(attention.window, attention.sees_all, attention.window_from_last)


class TreeMasks:
    """A window counts logical positions, which in a tree differ from places in the cache."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.start = graph.input("start", _INT32, [1])
        self._depths = graph.input("depths", _INT32, ["rows"])
        self._ancestors = graph.input("ancestors", _INT32, ["rows", "rows"])
        # 0, 1, 2 and so on. Its length is how much of the cache a pass reads.
        self._places = graph.input("places", _INT32, ["span"])
        self.positions = graph.op("Add", self.start, self._depths)
        self.span = graph.op("Shape", self._places)

    def beside_cache(self, sight: Sight) -> ir.Value:
        """Float32 [rows, span + rows], for scores against the cache and then the pass's rows."""
        parts = (self._cached(sight, np.float32), self._own(sight, np.float32))
        return self._graph.op("Concat", *parts, axis=1)

    def inside_cache(self, sight: Sight) -> ir.Value:
        """Float16 [rows, span], where the pass's rows lie in the cache from `start` on."""
        op, constant = self._graph.op, self._graph.constant
        rows = op("Cast", op("Shape", self._depths), to=_INT32)
        row = op("Sub", self._places, self.start)
        nearest = op("Max", op("Min", row, op("Sub", rows, self._int(1))), self._int(0))
        own = op("Gather", self._own(sight, np.float16), nearest, axis=1)
        is_own = op("Unsqueeze", op("Equal", row, nearest), constant([0]))
        return op("Where", is_own, own, self._cached(sight, np.float16))

    def _cached(self, sight: Sight, dtype: type[np.floating]) -> ir.Value:
        written = self._graph.op("Less", self._places, self.start)
        return self._additive(written, self._places, sight, dtype)

    def _own(self, sight: Sight, dtype: type[np.floating]) -> ir.Value:
        op, relatives = self._graph.op, self._ancestors
        if sight.sees_all:  # a row sees its descendants too, and padding still sees only itself
            relatives = op("Add", relatives, op("Transpose", relatives, perm=[1, 0]))
        related = op("Greater", relatives, self._int(0))
        return self._additive(related, self.positions, sight, dtype)

    def _additive(
        self, allowed: ir.Value, positions: ir.Value, sight: Sight, dtype: type[np.floating]
    ) -> ir.Value:
        """Additive, because TensorRT fails to compile a Boolean mask under two profiles."""
        op, constant = self._graph.op, self._graph.constant
        ends = self.positions
        if sight.window and sight.window_from_last:
            # Padding has depth 0, so the other rows of a chain count up to its last one's depth.
            last = op("Add", self.start, op("ReduceSum", op("Min", self._depths, self._int(1))))
            ends = op("Min", last, op("Add", ends, self._int(sight.window - 1)))
        distance = op("Sub", op("Unsqueeze", ends, constant([1])), positions)
        near = op("Less", distance, self._int(sight.window or np.iinfo(np.int32).max))
        hidden = np.finfo(dtype).min / 2  # which leaves room to add a score
        return op("Where", op("And", allowed, near), constant(0, dtype), constant(hidden, dtype))

    def _int(self, value: int) -> ir.TensorProtocol:
        return self._graph.constant([value], np.int32)
