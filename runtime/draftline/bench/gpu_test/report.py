"""Runs each comparison and each timing, and gathers what a user can paste into a report."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from draftline.backends.cpu.direct import run_text
from draftline.backends.gpu.driver import Gpu, bindings_version
from draftline.backends.gpu_kernels.backend import GpuKernelBackend, Sizes
from draftline.backends.gpu_kernels.compiler import check_architecture, nvrtc_version
from draftline.backends.gpu_kernels.exactness import text_logits
from draftline.bench.gpu_test import random_models
from draftline.bench.gpu_test.answers import answers_as_the_cpu
from draftline.bench.gpu_test.operators import gives_the_cpus_bits, operator_programs
from draftline.bench.gpu_test.speed import PassCost, copy_bandwidth, pass_cost
from draftline.bundle.program import Program
from draftline.errors import NumericalError
from draftline.system import jetson

_SIZES = Sizes(max_context=256, page_count=24, max_rows=16)
_TEXT = list(range(48))


@dataclass
class Report:
    machine: dict[str, str]
    same_as_the_cpu: dict[str, bool] = field(default_factory=dict)
    copy_gigabytes_per_second: float = 0.0
    passes: dict[str, PassCost] = field(default_factory=dict)


def run_gpu_test(on_result: Callable[[str, bool], None], *, timed: bool = True) -> Report:
    gpu = Gpu()
    check_architecture(gpu.sm)
    report = Report(_describe(gpu))

    def load(program: Program) -> "closing[GpuKernelBackend]":
        return closing(GpuKernelBackend(gpu, program, "random", _SIZES, None))

    def record(subject: str, compare: Callable[..., bool], *arguments: object) -> None:
        try:
            same = compare(*arguments)
        except NumericalError:
            same = False
        report.same_as_the_cpu[subject] = same
        on_result(subject, same)

    for name, program in operator_programs():
        with load(program) as backend:
            record(name, gives_the_cpus_bits, backend, program)
    bandwidth = copy_bandwidth(gpu) if timed else 0
    report.copy_gigabytes_per_second = bandwidth / 1e9
    for bits in (8, 4):
        small = random_models.random_model(random_models.DRAFT, bits)
        # The small model drafts for itself too, so that drafts are accepted.
        for shape in (random_models.DRAFT, random_models.TARGET):
            name, program = f"{shape.name} in int{bits}", random_models.random_model(shape, bits)
            with ExitStack() as loaded:
                target, draft = (loaded.enter_context(load(each)) for each in (program, small))
                record(f"{name}, logits", _same_logits, target, program)
                record(f"{name}, answers with drafts", answers_as_the_cpu, program, target, draft)
                if timed:
                    report.passes[name] = pass_cost(target, program, bandwidth)
    return report


def _same_logits(backend: GpuKernelBackend, program: Program) -> bool:
    return text_logits(backend, _TEXT).tobytes() == run_text(program, _TEXT)[0].tobytes()


def _describe(gpu: Gpu) -> dict[str, str]:
    facts = {
        "gpu": f"{gpu.name} (SM {gpu.sm})",
        "driver": "CUDA {}.{}".format(*gpu.cuda_version),
        "cuda-bindings": bindings_version(),
        "nvrtc": nvrtc_version(),
        "board": jetson.board(),
        "power mode": jetson.power_mode(),
    }
    return {name: fact for name, fact in facts.items() if fact}
