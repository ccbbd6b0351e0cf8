"""What a bundle holds for each device."""

from collections.abc import Callable
from dataclasses import dataclass

from draftline.bundle.kernel_format import MAX_HEAD_DIM
from draftline.errors import ExportError
from draftline_export.lowerings.cuda import build_cuda_graphs
from draftline_export.lowerings.graph import Graph
from draftline_export.lowerings.kernels import build_kernel_graph, kernels_can_run
from draftline_export.lowerings.stock import build_stock_graph
from draftline_export.lowerings.tensorrt import build_tensorrt_graphs
from draftline_export.models.layers import ONLY_ON_KERNELS
from draftline_export.models.network import Network
from draftline_export.weights.store import Weights


@dataclass(frozen=True)
class Device:
    precisions: tuple[str, ...]
    build_graphs: Callable[[Network, Weights, int], dict[str, Graph]]
    """From a model, its weights file and its context, to the variants of its graph by name."""


def check_device(model: Network, device: str) -> None:
    if device != "cpu" and (
        lacking := [name for name in model.features if name in ONLY_ON_KERNELS]
    ):
        raise ExportError(
            f"{model.name} has {' and '.join(lacking)}, which need Draftline's own kernels; export "
            "it with --device cpu, and on a GPU run that bundle with --device cuda"
        )
    if model.features and any(a.head_dim > MAX_HEAD_DIM for a in model.attentions.values()):
        raise ExportError(f"{model.name} can have heads of at most {MAX_HEAD_DIM} values")
    if model.blocks and not model.attentions:
        raise ExportError(f"{model.name} has no layer with attention, which is not supported")


def _cpu_graphs(model: Network, weights: Weights, max_context: int) -> dict[str, Graph]:
    graphs = {} if model.features else {"stock": build_stock_graph(model, weights, max_context)}
    if kernels_can_run(model, weights):
        graphs["kernels"] = build_kernel_graph(model, weights, max_context)
    return graphs


DEVICES = {
    "cpu": Device(("fp32", "int8", "int4"), _cpu_graphs),
    "cuda": Device(("fp16", "int8", "int4"), build_cuda_graphs),
    "tensorrt": Device(("fp16", "int8", "int4"), build_tensorrt_graphs),
}
