"""Loads a CPU bundle's models on the GPU, and compiles the kernels ahead of time."""

from contextlib import ExitStack
from pathlib import Path

from draftline.backends.base import Backend
from draftline.backends.gpu.driver import Gpu
from draftline.backends.gpu_kernels.backend import GpuKernelBackend
from draftline.backends.gpu_kernels.buffers import Sizes, working_bytes
from draftline.backends.gpu_kernels.compiler import check_architecture, compile_ahead
from draftline.backends.gpu_kernels.exactness import check_bits
from draftline.backends.gpu_kernels.layout import kernel_definitions
from draftline.backends.memory import fit_cache, log_cache
from draftline.backends.settings import Settings
from draftline.bundle.folder import Bundle
from draftline.bundle.program_reader import read_program
from draftline.errors import DeviceError
from draftline.system.whole_files import drop_cached_pages

# For each model: its graphs, its kernels, its small buffers and the driver's rounding.
_ALLOWANCE = 64_000_000


def open_backends(bundle: Bundle, settings: Settings) -> dict[str, Backend]:
    models = bundle.manifest.models
    programs = {role: read_program(bundle, role) for role in models}
    gpu = Gpu()
    check_architecture(gpu.sm)
    working = sum(working_bytes(p, settings.max_context) + _ALLOWANCE for p in programs.values())
    float16, available = dict.fromkeys(models, 2), gpu.available_memory()
    settings = fit_cache(bundle, settings, float16, available, working=working, on_kernels=models)
    log_cache(settings)
    backends: dict[str, Backend] = {}
    with ExitStack() as on_failure:
        for role, model in models.items():
            context, folder = settings.context_of(model, on_kernels=True), settings.engine_cache
            rows, slots = (
                model.max_rows(bundle.manifest.max_draft),
                settings.recurrent_slots_of(model),
            )
            sizes = Sizes(context, settings.pages_of(model), rows, slots)
            _leave_page_cache(gpu, bundle)
            backends[role] = backend = GpuKernelBackend(gpu, programs[role], role, sizes, folder)
            on_failure.callback(backend.close)
            check_bits(backend, programs[role], bundle, role, folder)
        _leave_page_cache(gpu, bundle)
        on_failure.pop_all()
    return backends


def build_kernels(bundle: Bundle, settings: Settings, sm: int | None) -> list[Path]:
    """For this GPU, where they are also run and checked, or ahead of time for `sm`."""
    if sm is None:
        bundle.verify(settings.threads)
        for backend in open_backends(bundle, settings).values():
            backend.close()
        sm = Gpu().sm
    sources = [kernel_definitions(read_program(bundle, role)) for role in bundle.manifest.models]
    files = [compile_ahead(settings.engine_cache, sm, source) for source in dict.fromkeys(sources)]
    for file in files:
        if not file.read():
            raise DeviceError(
                f"can't write {file.path}; name a writable folder with --engine-cache"
            )
    return [file.path for file in files]


def _leave_page_cache(gpu: Gpu, bundle: Bundle) -> None:
    """On a Jetson it would be a second copy of the weights, which CUDA can fail to reclaim."""
    if gpu.shares_memory:
        for model in bundle.manifest.models.values():
            drop_cached_pages(bundle.folder / model.weights)
