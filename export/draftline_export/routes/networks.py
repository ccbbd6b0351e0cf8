"""Writes the weights and the graphs of a described model or head."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from rich.progress import Progress

from draftline.bundle.manifest import ModelInfo
from draftline_export.checkpoints.checkpoint import TensorReader
from draftline_export.checkpoints.tensors import Matrix
from draftline_export.lowerings.devices import DEVICES
from draftline_export.models.layers import Network
from draftline_export.routes.base import ModelJob
from draftline_export.weights.store import Weights
from draftline_export.weights.uneven import Inputs


def write_network(
    job: ModelJob,
    network: Network,
    tensors: TensorReader,
    context: int,
    max_positions: int,
    folder: Path,
    progress: Progress,
    calibration: Callable[[Matrix], Inputs | None] | None = None,
) -> tuple[ModelInfo, Weights]:
    """The caller writes the reference file that the result names."""
    values = sum(matrix.outputs * matrix.inputs for matrix in network.matrices)
    task = progress.add_task(f"{job.role}: weights in {job.precision}", total=values)
    advance = partial(progress.advance, task)
    path, for_kernels = folder / f"{job.role}.weights", job.device == "cpu"
    weights = Weights(path, tensors, job.precision, advance, calibration, job.threads, for_kernels)
    attention = network.blocks[0].attention if network.blocks else None
    graphs = {}
    for name, graph in DEVICES[job.device].build_graphs(network, weights, context).items():
        if not attention:
            graph.drop_unused_inputs()
        graphs[name] = graph.save(folder / f"{job.role}.{name}.onnx")
    model = ModelInfo(
        source=job.source.name,
        revision=job.source.revision,
        architecture=network.name,
        precision=job.precision,
        vocab_size=network.head.outputs,
        max_context=context,
        max_positions=max_positions if "kernels" in graphs else 0,
        layers=len(network.blocks),
        kv_heads=attention.kv_heads if attention else 0,
        head_dim=attention.head_dim if attention else 0,
        weights=weights.path.name,
        graphs=graphs,
        reference=job.reference("Draftline's numpy forward pass"),
    )
    return model, weights
