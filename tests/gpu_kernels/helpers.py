"""Loads programs and bundles on the emulated GPU."""

from contextlib import closing, contextmanager

from draftline.backends.gpu.driver import Gpu
from draftline.backends.gpu_kernels.backend import GpuKernelBackend
from draftline.backends.gpu_kernels.buffers import Sizes
from draftline.bench.gpu_test.operators import gives_the_cpus_bits, operator_programs
from draftline.errors import NumericalError
from gpu.double import MisuseError
from support.bundles import open_parts

PROGRAMS = dict(operator_programs())


def loaded_program(program, context=576, pages=19):
    return closing(GpuKernelBackend(Gpu(), program, "test", Sizes(context, pages, 16, 2), None))


def operator_is_right(name):
    try:
        with loaded_program(PROGRAMS[name]) as backend:
            return gives_the_cpus_bits(backend, PROGRAMS[name])
    except (NumericalError, MisuseError):
        return False


@contextmanager
def on_both(folder, **settings):
    """A bundle's parts on the CPU, through ONNX Runtime, and on the GPU."""
    cpu = open_parts(folder, threads=1, **settings)
    gpu = open_parts(folder, device="cuda", **settings)
    with cpu.pipeline, gpu.pipeline:
        yield cpu, gpu
