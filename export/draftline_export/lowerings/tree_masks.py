"""Attention masks for a tree after a cache, built on the device from a few small inputs."""

import numpy as np
import onnx_ir as ir

from draftline_export.lowerings.graph import Graph

_INT32 = ir.DataType.INT32


class TreeMasks:
    """A window counts logical positions, which in a tree differ from places in the cache."""

    def __init__(self, graph: Graph, causal: bool) -> None:
        self._graph = graph
        self.start = graph.input("start", _INT32, [1])
        self._depths = graph.input("depths", _INT32, ["rows"])
        self._ancestors = graph.input("ancestors", _INT32, ["rows", "rows"])
        if not causal:  # a row sees its descendants too, and padding still sees only itself
            descendants = graph.op("Transpose", self._ancestors, perm=[1, 0])
            self._ancestors = graph.op("Add", self._ancestors, descendants)
        # 0, 1, 2 and so on. Its length is how much of the cache a pass reads.
        self._places = graph.input("places", _INT32, ["span"])
        self.positions = graph.op("Add", self.start, self._depths)
        self.span = graph.op("Shape", self._places)

    def beside_cache(self, window: int | None) -> ir.Value:
        """Float32 [rows, span + rows], for scores against the cache and then the pass's rows."""
        parts = (self._cached(window, np.float32), self._own(window, np.float32))
        return self._graph.op("Concat", *parts, axis=1)

    def inside_cache(self, window: int | None) -> ir.Value:
        """Float16 [rows, span], where the pass's rows lie in the cache from `start` on."""
        op, constant = self._graph.op, self._graph.constant
        rows = op("Cast", op("Shape", self._depths), to=_INT32)
        row = op("Sub", self._places, self.start)
        nearest = op("Max", op("Min", row, op("Sub", rows, self._int(1))), self._int(0))
        own = op("Gather", self._own(window, np.float16), nearest, axis=1)
        is_own = op("Unsqueeze", op("Equal", row, nearest), constant([0]))
        return op("Where", is_own, own, self._cached(window, np.float16))

    def _cached(self, window: int | None, dtype: type[np.floating]) -> ir.Value:
        written = self._graph.op("Less", self._places, self.start)
        return self._additive(written, self._places, window, dtype)

    def _own(self, window: int | None, dtype: type[np.floating]) -> ir.Value:
        related = self._graph.op("Greater", self._ancestors, self._int(0))
        return self._additive(related, self.positions, window, dtype)

    def _additive(
        self, allowed: ir.Value, positions: ir.Value, window: int | None, dtype: type[np.floating]
    ) -> ir.Value:
        """Additive, because TensorRT fails to compile a Boolean mask under two profiles."""
        op, constant = self._graph.op, self._graph.constant
        distance = op("Sub", op("Unsqueeze", self.positions, constant([1])), positions)
        near = op("Less", distance, self._int(window or np.iinfo(np.int32).max))
        hidden = np.finfo(dtype).min / 2  # which leaves room to add a score
        return op("Where", op("And", allowed, near), constant(0, dtype), constant(hidden, dtype))

    def _int(self, value: int) -> ir.TensorProtocol:
        return self._graph.constant([value], np.int32)
