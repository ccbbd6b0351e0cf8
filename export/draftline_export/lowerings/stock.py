"""The graph on ONNX Runtime's own fused operators. It runs chains, on an in-place cache."""

from functools import cached_property

import numpy as np
import onnx_ir as ir

from draftline.bundle.kernel_format import UNEVEN_LEVELS
from draftline.bundle.stock_format import blank_positions
from draftline_export.checkpoints.tensors import Matrix
from draftline_export.lowerings.block_attention import attend_in_block, rotate
from draftline_export.lowerings.cpu_common import CpuLowering
from draftline_export.lowerings.graph import Graph, Operand
from draftline_export.models.layers import Activation, Attention, Norm
from draftline_export.models.network import Network
from draftline_export.weights.quantize import Scheme
from draftline_export.weights.store import Weights

FLOAT, INT32 = ir.DataType.FLOAT, ir.DataType.INT32
# MatMulNBits then quantizes activations by row and block, so rows stay independent.
_INT8_ACTIVATIONS = 4
_HIDDEN = -(2.0**100)


def build_stock_graph(model: Network, weights: Weights, max_context: int) -> Graph:
    graph = Graph({"": 21, "com.microsoft": 1})
    blanks = blank_positions(model.attentions[0].head_dim) if model.blocks else 0
    logits = model.logits(_StockLowering(graph, weights, max_context, blanks))
    graph.output(logits, "logits", FLOAT, ["wanted", model.head.outputs])
    return graph


def nbits_attributes(outputs: int, inputs: int, scheme: Scheme) -> dict[str, int]:
    return {
        "K": inputs,
        "N": outputs,
        "bits": scheme.bits,
        "block_size": scheme.block,
        "accuracy_level": _INT8_ACTIVATIONS,
    }


class _StockLowering(CpuLowering):
    def __init__(self, graph: Graph, weights: Weights, max_context: int, blanks: int) -> None:
        super().__init__(graph, weights, max_context)
        self._blanks = blanks
        self._text_length = length = graph.input("length", INT32, [1])
        if blanks:
            length = graph.op("Add", length, graph.constant(blanks, np.int32))
        self._last_position = graph.op("Sub", length, graph.constant(1, np.int32))
        self._length = graph.op("Squeeze", length)
        self._biases: dict[int, ir.Value] = {}

    def linear(
        self,
        x: ir.Value,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        residual: ir.Value | None = None,
    ) -> ir.Value:
        op = self._graph.op
        y = self._multiply(self.normalize(x, norm), matrix)
        if matrix.biases:
            y = op("Add", y, self._weights.vector(*matrix.biases))
        return y if residual is None else op("Add", residual, y)

    def gated_linear(
        self, x: ir.Value, matrix: Matrix, *, norm: Norm | None, activation: Activation
    ) -> ir.Value:
        op = self._graph.op
        both = self.linear(x, matrix, norm=norm)
        gate, up = self._graph.multi_op("Split", 2, both, axis=1, num_outputs=2)
        if activation == "gelu_tanh":
            return op("Mul", op("Gelu", gate, approximate="tanh"), up)
        return op("Mul", op("Mul", gate, op("Sigmoid", gate)), up)

    def attention(self, qkv: ir.Value, attention: Attention, layer: int) -> ir.Value:
        graph, batch_axis = self._graph, self._graph.constant([0])
        if attention.query_norm or attention.key_norm:
            qkv = self._normalize_heads(qkv, attention)
        rope, positions = attention.rope, self._max_context + self._blanks
        tables = self._weights.rope(rope, positions) if rope else []
        qkv = graph.op("Unsqueeze", qkv, batch_axis)
        # A sink that takes no weight keeps the operator from tiling the keys, in short last tiles.
        sinks = [_HIDDEN] * attention.heads
        shape = (1, attention.kv_heads, "capacity", attention.head_dim)
        y, keys, values = graph.multi_op(
            "com.microsoft::GroupQueryAttention",
            3,
            qkv,
            None,
            None,
            graph.input(f"past_keys.{layer}", FLOAT, shape),
            graph.input(f"past_values.{layer}", FLOAT, shape),
            self._last_position,
            self._length,
            *(tables or (None, None)),
            self._positions if self._blanks else None,
            self._bias(attention.window),
            graph.constant(sinks, np.float32) if self._blanks else None,
            num_heads=attention.heads,
            kv_num_heads=attention.kv_heads,
            scale=attention.scale,
            do_rotary=int(rope is not None),
        )
        graph.output(keys, f"present_keys.{layer}", FLOAT, shape)
        graph.output(values, f"present_values.{layer}", FLOAT, shape)
        if attention.is_plain:
            return graph.op("Squeeze", y, batch_axis)
        queries = self.columns(qkv, 0, attention.heads * attention.head_dim)
        queries = rotate(graph, queries, attention.heads, self._positions, tables)
        span = (self._blanks, self._length)
        cache = (keys, values)
        return attend_in_block(graph, attention, queries, self._positions, cache, span, FLOAT)

    def _bias(self, window: int | None) -> ir.Value | None:
        """Hides the blank positions, and those before the window. The operator's own
        local_window_size sees one position more in ONNX Runtime 1.23 than in later versions."""
        window = min(window or self._max_context, self._max_context)
        if window == self._max_context and not self._blanks:
            return None
        if window not in self._biases:
            op, constant = self._graph.op, self._graph.constant
            keys = op("Range", constant(-self._blanks), self._end, constant(1))
            queries = op("Unsqueeze", self._positions, constant([0, 3]))
            oldest = op("Max", op("Sub", queries, constant(window - 1)), constant(0))
            biases = (constant(bias, np.float32) for bias in (_HIDDEN, 0))
            self._biases[window] = op("Where", op("Less", keys, oldest), *biases)
        return self._biases[window]

    @cached_property
    def _positions(self) -> ir.Value:
        """[1, rows]"""
        op, constant = self._graph.op, self._graph.constant
        start = op("Sub", self._end, op("Size", self._tokens))
        return op("Unsqueeze", op("Range", start, self._end, constant(1)), constant([0]))

    @cached_property
    def _end(self) -> ir.Value:
        op = self._graph.op
        return op("Cast", op("Squeeze", self._text_length), to=ir.DataType.INT64)

    def _normalize_heads(self, qkv: ir.Value, attention: Attention) -> ir.Value:
        op, constant = self._graph.op, self._graph.constant
        heads = op("Reshape", qkv, constant([0, -1, attention.head_dim]))
        counts = constant([attention.heads, attention.kv_heads, attention.kv_heads])
        queries, keys, values = self._graph.multi_op("Split", 3, heads, counts, axis=1)
        queries = self.normalize(queries, attention.query_norm)
        keys = self.normalize(keys, attention.key_norm)
        return op("Flatten", op("Concat", queries, keys, values, axis=1))

    def _multiply(self, x: ir.Value, matrix: Matrix) -> ir.Value:
        if not self._weights.is_quantized:
            return self._graph.op("Gemm", x, self._weights.dense(matrix), transB=1)
        stored = self._weights.quantized(matrix)
        levels: Operand = stored.levels
        if (scheme := stored.scheme).uneven:
            levels, scheme = self._widened(stored.levels), Scheme(8, scheme.block)
        attributes = nbits_attributes(matrix.outputs, matrix.inputs, scheme)
        return self._graph.op("com.microsoft::MatMulNBits", x, levels, stored.scales, **attributes)

    def _widened(self, levels: ir.ExternalTensor) -> ir.Value:
        """MatMulNBits has only even steps, so it gets the same weights in 8 bits. ONNX Runtime
        computes this once, as it loads the graph."""
        op, wide = self._graph.op, (np.array(UNEVEN_LEVELS) + 128).astype(np.uint8)
        by_byte = np.stack([np.tile(wide, 16), wide.repeat(16)], axis=1)
        pairs = op("Gather", ir.Tensor(by_byte, name="uneven_levels"), op("Cast", levels, to=INT32))
        return op("Reshape", pairs, self._graph.constant([0, 0, -1]))
