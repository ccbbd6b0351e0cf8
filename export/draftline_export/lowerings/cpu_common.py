"""The layers that both CPU graphs leave to stock operators."""

import numpy as np
import onnx_ir as ir

from draftline_export.checkpoints.tensors import Matrix
from draftline_export.lowerings.graph_common import GraphLowering
from draftline_export.models.layers import Norm


class CpuLowering(GraphLowering):
    def embed(self, table: Matrix, scale: float) -> ir.Value:
        graph = self._graph
        rows = self._dequantized_rows(table) if self._weights.is_quantized else self._rows(table)
        return rows if scale == 1 else graph.op("Mul", rows, graph.constant(scale, np.float32))

    def normalize(self, x: ir.Value, norm: Norm | None) -> ir.Value:
        if norm is None:
            return x
        gain = self._weights.gain(norm)
        return self._graph.op(
            "SimplifiedLayerNormalization", x, gain, axis=-1, epsilon=norm.epsilon
        )

    def _rows(self, table: Matrix) -> ir.Value:
        return self._op("Gather", self._weights.dense(table), self._tokens)

    def _dequantized_rows(self, table: Matrix) -> ir.Value:
        """Read from the head's layout, so that a tied table is stored once."""
        op, constant = self._graph.op, self._graph.constant
        stored = self._weights.quantized(table)
        levels = op("Cast", op("Gather", stored.levels, self._tokens), to=ir.DataType.FLOAT)
        centred = op("Sub", levels, constant(stored.scheme.zero_point, np.float32))
        scales = op("Unsqueeze", op("Gather", stored.scales, self._tokens), constant([2]))
        return self._unblocked(op("Mul", centred, scales), table.inputs, stored.scheme.block)

    def _unblocked(self, blocks: ir.Value, width: int, block: int) -> ir.Value:
        rows = self._op("Flatten", blocks)
        return self.columns(rows, 0, width) if width % block else rows
