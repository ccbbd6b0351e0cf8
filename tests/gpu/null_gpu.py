"""The real backends and cuda-bindings, over a driver and an engine that do nothing.

The driver stays loaded for good, so this belongs in a process of its own.
"""

import ctypes
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from draftline.backends.gpu.driver import Gpu
from draftline.backends.gpu_kernels import kernels
from draftline.backends.gpu_kernels.arguments import TOP
from draftline.backends.gpu_kernels.backend import GpuKernelBackend
from draftline.backends.gpu_kernels.buffers import Sizes
from draftline.backends.tensorrt.backend import TensorRtBackend
from draftline.bundle.program_reader import read_program


def load_null_driver():
    with TemporaryDirectory() as folder:
        library, source = Path(folder, "libcuda.so.1"), Path(__file__).with_name("null_driver.c")
        flags = ["-shared", "-fPIC", "-O2", "-Wl,-soname,libcuda.so.1"]
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    gpu = Gpu()
    assert gpu.name == "null", "the bindings found another driver first"
    gpu.sm, gpu.longest_pitch, gpu.multiprocessors = 87, 2**31 - 1, 8
    return gpu


def null_backend(gpu, bundle, settings, role, graph):
    """Every row of every pass names the same best tokens, so every draft is accepted."""
    engine = SimpleNamespace(
        file=SimpleNamespace(role=role, graph=graph, key=SimpleNamespace(target="no engine")),
        scratch_bytes=1,
        **dict.fromkeys(("new_context", "bind", "enqueue", "close"), lambda *arguments: None),
    )
    backend = TensorRtBackend(gpu, engine, bundle, settings)
    summary = backend._summary.host
    ranks = np.arange(summary["top_ids"].shape[1])
    summary["top_ids"][:], summary["top_logits"][:] = 100 + ranks, -ranks
    summary["log_sum_exp"][:] = 0.5
    return backend


def null_kernel_backend(gpu, bundle, settings, role):
    """Likewise, on the CUDA kernels. None is compiled, since none runs."""
    model = bundle.manifest.models[role]
    most_rows = model.max_rows(bundle.manifest.max_draft)
    sizes = Sizes(settings.max_context, settings.pages_of(model), most_rows)
    with patch.object(kernels, "load_module", lambda gpu, stream, *_: stream.load_module(b"none")):
        backend = GpuKernelBackend(
            gpu, read_program(bundle, role), role, sizes, settings.engine_cache
        )
    floats, ranks = backend._summaries, np.arange(TOP)
    floats.view(np.int32)[:, :TOP], floats[:, TOP : 2 * TOP] = 100 + ranks, -3 * ranks
    floats[:, -2], floats.view(np.int32)[:, -1] = 0.05, -1
    return backend


def summary_of(backend):
    """The host's copy of each row's best ids and logits, which no pass overwrites here."""
    if not backend.is_paged:
        return backend._summary.host["top_ids"], backend._summary.host["top_logits"]
    return backend._summaries.view(np.int32)[:, :TOP], backend._summaries[:, TOP : 2 * TOP]
