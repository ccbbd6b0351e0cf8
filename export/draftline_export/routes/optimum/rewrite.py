"""Fits Optimum's graph to a bundle: logits for chosen rows, our quantization, one weights file."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass

from draftline.bundle.manifest import GraphInfo
from draftline.devices.onnxruntime.optimum import CACHE_PREFIX, STEP_INPUTS
from draftline.errors import ExportError
from draftline.program.program import CacheShape
from draftline_export.lowerings.graph import save_model
from draftline_export.lowerings.stock import nbits_attributes
from draftline_export.weights.quantize import choose_format, quantize
from draftline_export.weights.store import TensorFile

_SMALLEST_EXTERNAL = 256
"""Shape inference must read small tensors, and can't from another file."""
_PLAIN_GEMM = {"alpha": 1.0, "beta": 1.0, "transA": 0}


class DecoderGraph:
    def __init__(self, model: ir.Model, name: str) -> None:
        self._model, self._graph = model, model.graph
        caches = [value for value in self._graph.inputs if value.name not in STEP_INPUTS]
        layouts = {tuple(value.shape or ())[1::2] for value in caches}
        if (
            len(layouts) != 1
            or [type(size) for size in min(layouts)] != [int, int]
            or not all(str(value.name).startswith(CACHE_PREFIX) for value in caches)
            or len(self._graph.outputs) != 1 + len(caches)
        ):
            raise ExportError(
                f"{name} doesn't keep a plain cache of keys and values, "
                "so rejected drafts can't be rolled back; choose another model"
            )
        self.cache = CacheShape(len(caches) // 2, *(int(str(size)) for size in layouts.pop()))

    def fit_to_bundle(self, weights: TensorFile, precision: str) -> None:
        products = [node for node in self._graph if _constant_matrix(node) is not None]
        head = next((node for node in products if node.outputs[0].is_graph_output()), None)
        self._select_rows(head)
        if precision != "fp32":
            self._model.opset_imports["com.microsoft"] = 1
            for node in products:
                sensitive = node is products[-1]  # the head, even where more operators follow it
                self._quantize(node, precision, sensitive)
        RemoveUnusedNodesPass()(self._model)
        for name, value in self._graph.initializers.items():
            tensor = value.const_value
            if tensor and tensor.size >= _SMALLEST_EXTERNAL:
                value.const_value = _store(weights, name, tensor)
            elif isinstance(tensor, ir.ExternalTensor):
                value.const_value = ir.Tensor(tensor.numpy().copy(), name=name)

    def save(self, path: Path) -> GraphInfo:
        return save_model(self._model, path)

    def _select_rows(self, head: ir.Node | None) -> None:
        """Before the head where possible, since a prompt's rows need no logits."""
        wanted = ir.val("wanted", ir.DataType.INT64, ir.Shape(["wanted"]))
        self._graph.inputs.append(wanted)
        logits = self._graph.outputs[0]
        vocabulary = logits.shape[2] if logits.shape else "vocabulary"
        if head:
            gather = ir.node("Gather", [head.inputs[0], wanted], {"axis": 1})
            self._graph.insert_before(head, gather)
            head.replace_input_with(0, gather.outputs[0])
        else:
            gather = ir.node("Gather", [logits, wanted], {"axis": 1})
            self._graph.append(gather)
            logits.name, logits = "logits.all", gather.outputs[0]
            self._graph.outputs[0] = logits
        logits.name, logits.dtype = "logits", ir.DataType.FLOAT
        logits.shape = ir.Shape([1, "wanted", vocabulary])

    def _quantize(self, node: ir.Node, precision: str, sensitive: bool) -> None:
        matrix = _constant_matrix(node)
        assert matrix is not None
        form = choose_format(precision, matrix.shape[1], sensitive=sensitive)
        operands = [node.inputs[0]]
        for suffix, array in zip(("levels", "scales"), quantize(matrix, form), strict=True):
            name = f"{node.outputs[0].name}.{suffix}"
            stored = ir.Value(name=name, const_value=ir.Tensor(array, name=name))
            self._graph.register_initializer(stored)
            operands.append(stored)
        attributes = nbits_attributes(matrix.shape[0], matrix.shape[1], form)
        nodes = [ir.node("MatMulNBits", operands, attributes, domain="com.microsoft")]
        if len(node.inputs) > 2 and node.inputs[2] is not None:
            nodes.append(ir.node("Add", [nodes[0].outputs[0], node.inputs[2]]))
        ir.convenience.replace_nodes_and_values(
            self._graph, node, [node], nodes, node.outputs, nodes[-1].outputs
        )


def _constant_matrix(node: ir.Node) -> NDArray[Any] | None:
    """[outputs, inputs], if the node multiplies by weights."""
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    plain = all(attributes.get(name, usual) == usual for name, usual in _PLAIN_GEMM.items())
    if node.op_type not in ("MatMul", "Gemm") or not plain:
        return None
    value, transposed = node.inputs[1], bool(attributes.get("transB"))
    producer = value.producer() if value else None
    if producer and producer.op_type == "Transpose":  # a tied head
        value, transposed = producer.inputs[0], not transposed
    if not (value and value.const_value and len(value.const_value.shape) == 2):
        return None
    array = value.const_value.numpy()
    return array if transposed else array.T


def _store(weights: TensorFile, name: str, tensor: ir.TensorProtocol) -> ir.ExternalTensor:
    return weights.store(name, lambda: [np.asarray(tensor.numpy())])
