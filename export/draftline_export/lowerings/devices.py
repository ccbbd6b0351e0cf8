"""What a bundle holds for each device."""

from collections.abc import Callable
from dataclasses import dataclass

from draftline_export.lowerings.cuda import build_cuda_graphs
from draftline_export.lowerings.graph import Graph
from draftline_export.lowerings.kernels import build_kernel_graph, kernels_can_run
from draftline_export.lowerings.stock import build_stock_graph
from draftline_export.lowerings.tensorrt import build_tensorrt_graphs
from draftline_export.models.layers import Network
from draftline_export.weights.store import Weights


@dataclass(frozen=True)
class Device:
    precisions: tuple[str, ...]
    build_graphs: Callable[[Network, Weights, int], dict[str, Graph]]
    """From a model, its weights file and its context, to the variants of its graph by name."""


def _cpu_graphs(model: Network, weights: Weights, max_context: int) -> dict[str, Graph]:
    graphs = {"stock": build_stock_graph(model, weights, max_context)}
    if kernels_can_run(model, weights):
        graphs["kernels"] = build_kernel_graph(model, weights, max_context)
    return graphs


DEVICES = {
    "cpu": Device(("fp32", "int8", "int4"), _cpu_graphs),
    "cuda": Device(("fp16", "int8", "int4"), build_cuda_graphs),
    "tensorrt": Device(("fp16", "int8", "int4"), build_tensorrt_graphs),
}
