"""Writes the weights and the graphs of a described model or head."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from rich.progress import Progress

from draftline.bundle.manifest import CacheShape, ModelInfo
from draftline_export.checkpoints.checkpoint import TensorReader
from draftline_export.checkpoints.tensors import Matrix
from draftline_export.lowerings.caches import caches_by_shape, one_cache
from draftline_export.lowerings.devices import DEVICES
from draftline_export.models.network import Network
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
    values = sum(matrix.rows * matrix.inputs for matrix in network.matrices)
    task = progress.add_task(f"{job.role}: weights in {job.precision}", total=values)
    advance = partial(progress.advance, task)
    path, for_kernels = folder / f"{job.role}.weights", job.device == "cpu"
    weights = Weights(path, tensors, job.precision, advance, calibration, job.threads, for_kernels)
    graphs, state_size, log_size = {}, 0, 0
    for name, graph in DEVICES[job.device].build_graphs(network, weights, context).items():
        if not network.blocks:
            graph.drop_unused_inputs()
        graphs[name] = graph.save(folder / f"{job.role}.{name}.onnx")
        state_size, log_size = graph.recurrent_sizes
    caches = caches_by_shape(network).shapes if "kernels" in graphs else one_cache(network)
    cache, *more_caches = caches or [CacheShape(0, 0, 0)]
    model = ModelInfo(
        source=job.source.name,
        revision=job.source.revision,
        architecture=network.name,
        precision=job.precision,
        vocab_size=network.head.rows,
        max_context=context,
        max_positions=max_positions if "kernels" in graphs else 0,
        layers=cache.layers,
        kv_heads=cache.kv_heads,
        head_dim=cache.head_dim,
        more_caches=more_caches,
        state_size=state_size,
        log_size=log_size,
        weights=weights.path.name,
        graphs=graphs,
        reference=job.reference("Draftline's numpy forward pass"),
    )
    return model, weights
