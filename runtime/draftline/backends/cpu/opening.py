"""Loads a bundle on the CPU: Draftline's kernels where they apply, or else stock operators."""

import logging

from draftline.backends.base import Backend
from draftline.backends.cpu.kernel_backend import KernelBackend
from draftline.backends.cpu.library import KernelsUnavailableError, load_library
from draftline.backends.cpu.optimum_backend import GRAPH, OptimumBackend
from draftline.backends.cpu.stock_backend import StockBackend
from draftline.backends.memory import fit_cache, log_cache
from draftline.backends.settings import Settings
from draftline.bundle.folder import Bundle
from draftline.errors import DeviceError
from draftline.system.machine import usable_memory

logger = logging.getLogger("draftline")


def open_backends(bundle: Bundle, settings: Settings) -> dict[str, Backend]:
    models = bundle.manifest.models
    on_kernels = {role for role, model in models.items() if "kernels" in model.graphs}
    if on_kernels:
        try:
            load_library()
        except KernelsUnavailableError as cause:
            if any("stock" not in models[role].graphs for role in on_kernels):
                raise DeviceError(
                    f"{models['target'].architecture} runs only on Draftline's kernels, and {cause}"
                ) from cause
            logger.warning("running on ONNX Runtime's slower stock operators, because %s", cause)
            on_kernels.clear()
    kinds: dict[str, type[KernelBackend | OptimumBackend | StockBackend]] = {
        role: OptimumBackend if GRAPH in model.graphs else StockBackend
        for role, model in models.items()
    }
    kinds |= dict.fromkeys(on_kernels, KernelBackend)
    value_bytes = {role: kind.cache_type.itemsize for role, kind in kinds.items()}
    settings = fit_cache(bundle, settings, value_bytes, usable_memory(), on_kernels=on_kernels)
    log_cache(settings)
    return {role: kind(bundle, role, settings) for role, kind in kinds.items()}
