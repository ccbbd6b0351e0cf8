"""Runs the very source of the CUDA kernels on the CPU, behind the driver's double."""

import ctypes
import platform
import shutil
import subprocess
import threading
from contextlib import contextmanager
from functools import cache
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest

from draftline.backends.gpu_kernels import compiler
from draftline.backends.gpu_kernels.arguments import KERNELS
from draftline.backends.gpu_kernels.kernels import Kernels
from gpu.double import fake_gpu

HERE = Path(__file__).parent
ORDERS = ("forward", "backward", "shuffled")
SANITIZED = ("-O1", "-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all")

needs_emulator = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("g++"), reason="it needs g++ on x86-64"
)
real_cubin = cache(compiler.compile_kernels)
_one_grid_at_a_time = threading.Lock()


def compile_library(output, flags=("-O2",), change=None):
    """`change` is a file's name, some of its text, and what replaces that."""
    sources = dict(compiler.sources())
    if change:
        name, text, replacement = change
        assert sources[name].count(text) == 1
        sources[name] = sources[name].replace(text, replacement)
    sources["kernels.cu"] += "".join(f"EXPORT_KERNEL({name})\n" for name in KERNELS)
    with TemporaryDirectory() as folder:
        for name, text in sources.items():
            Path(folder, name).write_text(text)
        common = ["g++", "-std=c++17", "-fPIC", "-march=native", "-ffp-contract=off", *flags]
        common += ["-fno-strict-aliasing", "-fno-semantic-interposition", "-fcf-protection=none"]
        scheduler, kernels = Path(folder, "scheduler.o"), Path(folder, "kernels.cu")
        subprocess.run([*common, "-O3", "-c", HERE / "scheduler.cpp", "-o", scheduler], check=True)
        inputs = [scheduler, "-include", HERE / "cuda_on_cpu.h", "-xc++", kernels]
        subprocess.run([*common, "-shared", "-Wl,-Bsymbolic", *inputs, "-o", output], check=True)
    return output


@cache
def library(change=None):
    with TemporaryDirectory() as folder:
        flags = ("-O0",) if change else ("-O2",)
        return ctypes.CDLL(compile_library(Path(folder, "kernels.so"), flags, change))


class Emulator:
    def __init__(self, compiled, order, ignored_barrier=None):
        self._compiled, self._order = compiled, ORDERS.index(order)
        self._ignored = ignored_barrier and ignored_barrier.encode()
        compiled.run_grid.restype = ctypes.c_char_p

    def argument_size(self, name):
        return getattr(self._compiled, f"size_of_{name}")()

    def copy_argument(self, name, address):
        return ctypes.create_string_buffer(ctypes.string_at(address, self.argument_size(name)))

    def run(self, name, x, y, threads, argument):
        kernel = getattr(self._compiled, f"enter_{name}")
        with _one_grid_at_a_time:
            sizes = (x, y, threads, self._order)
            return self._compiled.run_grid(kernel, argument, *sizes, self._ignored)


@contextmanager
def emulated_gpu(order="shuffled", *, compiled=None, ignored_barrier=None, timings=None, **traits):
    """Yields the driver. NVRTC really compiles, once in a process, though the cubin never runs.

    Timing an emulation would be slow and mean nothing, so `timings` stand in, in a cycle. The
    default makes each number of warps win in turn.
    """
    kernels = Emulator(compiled or library(), order, ignored_barrier)
    seconds = cycle(timings or (0, 1, 1, 1, 1))
    with (
        fake_gpu(kernels=kernels, **traits) as driver,
        patch.object(compiler, "compile_kernels", real_cubin),
        patch.object(Kernels, "_time", lambda *arguments: next(seconds)),
    ):
        yield driver
