"""Compiles one graph into an engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TimeElapsedColumn

from draftline.bundle.folder import Bundle
from draftline.bundle.gpu_format import FUSED
from draftline.devices.tensorrt.library import Library
from draftline.devices.tensorrt.profiles import choose_profiles, dynamic_shapes
from draftline.devices.tensorrt.store import write_atomically
from draftline.errors import DeviceError
from draftline.system.whole_files import drop_cached_pages

_LEAST_POOL = 1 << 28


@dataclass(frozen=True)
class BuildTarget:
    """What an engine is compiled by, and for."""

    library: Library
    sm: int
    gpu_name: str | None = None
    """None ahead of time."""
    free_memory: int | None = None
    shares_memory: bool = False

    def __post_init__(self) -> None:
        if self.library.is_rtx:
            names = dir(self.library.trt.ComputeCapability)
            supported = sorted(int(name[2:]) for name in names if name.startswith("SM"))
            if self.sm not in supported:
                raise DeviceError(
                    f"{self.library.title} compiles for SM {', '.join(map(str, supported))}, and "
                    f"not for {self.sm}; install TensorRT on that device, and build there"
                )

    @property
    def description(self) -> str:
        # TensorRT times kernels on one model of GPU. TensorRT-RTX serves a whole architecture.
        gpu = f"SM {self.sm}" if self.library.is_rtx else f"{self.gpu_name} (SM {self.sm})"
        return f"{self.library.title} on {gpu}"


def compile_engine(
    target: BuildTarget, bundle: Bundle, role: str, graph: str, timings: Path
) -> Any:
    """The serialized engine, as a buffer. `timings` is the timing cache's file."""
    library, trt, model = target.library, target.library.trt, bundle.manifest.models[role]
    path = bundle.folder / model.graphs[graph].file
    builder = trt.Builder(library.logger)
    flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)  # its value varies
    network = library.require(builder.create_network(flags), "create a network")
    parser = trt.OnnxParser(network, library.logger)  # it owns the weights until the build ends
    library.require(parser.parse_from_file(str(path)), f"parse {path}")
    if target.shares_memory:
        drop_cached_pages(bundle.folder / model.weights)
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    if unused := _unused_inputs(network, layers):
        raise DeviceError(f"{library.title} ignores the input '{unused[0]}' of {path}")
    if graph == FUSED:
        _allow_decomposing(trt, layers)

    config = builder.create_builder_config()
    for profile in choose_profiles(model, bundle.manifest.max_draft):
        sizes = (profile.least, profile.typical, profile.most)
        least, typical, most = (dynamic_shapes(model, graph, size) for size in sizes)
        ranges = builder.create_optimization_profile()
        for name in least:
            ranges.set_shape(name, least[name], typical[name], most[name])
        library.require(config.add_optimization_profile(ranges) >= 0, "add a profile")
    _fit_to(target, config)
    timing_cache = None if library.is_rtx else _attach_timings(library, config, timings)
    with _monitor(trt, f"{role}: compiling") as monitor:
        config.progress_monitor = monitor
        engine = library.require(builder.build_serialized_network(network, config), f"build {path}")
    if timing_cache is not None:
        write_atomically(timings, library.require(timing_cache.serialize(), "save its timings"))
    return engine


def _unused_inputs(network: Any, layers: list[Any]) -> list[str]:
    """The parser drops some operands without a word."""
    operands = (layer.get_input(index) for layer in layers for index in range(layer.num_inputs))
    used = {operand.name for operand in operands if operand is not None}
    names = (network.get_input(index).name for index in range(network.num_inputs))
    return [name for name in names if name not in used]


def _allow_decomposing(trt: Any, layers: list[Any]) -> None:
    """Otherwise the build fails wherever no single kernel fits a model's heads."""
    for layer in layers:
        if layer.type == trt.LayerType.ATTENTION_INPUT:
            layer.__class__ = trt.IAttentionInputLayer  # the bindings' way to downcast
            layer.attention.decomposable = True


def _fit_to(target: BuildTarget, config: Any) -> None:
    trt = target.library.trt
    config.max_aux_streams = 0  # they cost memory, and layers run one after another anyway
    if target.library.is_rtx:
        # Otherwise a pass may allocate, which a CUDA graph can't capture.
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
        config.num_compute_capabilities = 1
        capability = getattr(trt.ComputeCapability, f"SM{target.sm}")
        target.library.require(config.set_compute_capability(capability, 0), "choose the GPU")
    if target.free_memory is not None:
        # By default a layer may take the whole device's memory. TACTIC_DRAM keeps its default,
        # since on a Jetson that pool holds the weights too, and a cap on it fails the build.
        quarter = 1 << (max(target.free_memory // 4, _LEAST_POOL).bit_length() - 1)
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, quarter)


def _attach_timings(library: Library, config: Any, path: Path) -> Any:
    """Timings only save time, so ones that TensorRT refuses are measured again."""
    for content in ([path.read_bytes()] if path.is_file() else []) + [b""]:
        timing_cache = config.create_timing_cache(content)
        if timing_cache is not None and config.set_timing_cache(timing_cache, False):
            return timing_cache
    raise library.failure("create a timing cache")


@contextmanager
def _monitor(trt: Any, title: str) -> Iterator[Any]:
    """It draws the builder's phases on a terminal."""
    console = Console(stderr=True)
    columns = ("{task.description}", BarColumn(), TimeElapsedColumn())
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    tasks: dict[str, TaskID] = {}

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            tasks[phase] = progress.add_task(f"  {phase[:50]}" if parent else title, total=steps)

        def step_complete(self, phase: str, step: int) -> bool:
            if phase in tasks:
                progress.update(tasks[phase], completed=step + 1)
            return True

        def phase_finish(self, phase: str) -> None:
            if phase in tasks:
                progress.remove_task(tasks.pop(phase))

    with progress:
        yield Monitor()
