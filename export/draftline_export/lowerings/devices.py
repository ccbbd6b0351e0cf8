"""What a bundle holds for each device."""

from draftline.errors import ExportError
from draftline.program.steps import MAX_HEAD_DIM
from draftline_export.lowerings.cuda import build_cuda_graphs
from draftline_export.lowerings.stock import build_stock_graphs
from draftline_export.lowerings.tensorrt import build_tensorrt_graphs
from draftline_export.models.layers import ONLY_ON_KERNELS
from draftline_export.models.network import Network

_ON_A_GPU = ("fp16", "int8", "int4")
PRECISIONS = {"cpu": ("fp32", "int8", "int4"), "cuda": _ON_A_GPU, "tensorrt": _ON_A_GPU}
GRAPH_BUILDERS = {
    "cpu": build_stock_graphs,
    "cuda": build_cuda_graphs,
    "tensorrt": build_tensorrt_graphs,
}
"""From a program, its weights file and its context, to the variants of its graph by name."""


def check_device(model: Network, device: str) -> None:
    lacking = [name for name in model.features if name in ONLY_ON_KERNELS]
    if lacking and device != "cpu":
        raise ExportError(
            f"{model.name} has {' and '.join(lacking)}, which need Draftline's own kernels; export "
            "it with --device cpu, and on a GPU run that bundle with --device cuda"
        )
    if model.features and not _fits_kernels(model):
        raise ExportError(f"{model.name} can have heads of at most {MAX_HEAD_DIM} values")
    if model.blocks and not model.attentions:
        raise ExportError(f"{model.name} has no layer with attention, which is not supported")


def has_program(model: Network, device: str, precision: str) -> bool:
    """Stock operators are as fast in float32, where they can run the model."""
    gains = precision != "fp32" or bool(model.features)
    return device == "cpu" and gains and _fits_kernels(model)


def _fits_kernels(model: Network) -> bool:
    return all(attention.head_dim <= MAX_HEAD_DIM for attention in model.attentions.values())
