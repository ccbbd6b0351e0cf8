"""Runs each comparison and each timing, and gathers what a user can paste into a report."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

from draftline.devices.base import Limits
from draftline.devices.cpu.reference import run_text
from draftline.devices.cuda.arguments import MOST_SEGMENT_ROWS
from draftline.devices.cuda.compiler import check_architecture, compile_ahead, nvrtc_version
from draftline.devices.cuda.device import CudaDevice
from draftline.devices.cuda.exactness import text_logits
from draftline.devices.cuda.layout import kernel_definitions
from draftline.devices.nvidia.driver import Gpu, bindings_version
from draftline.errors import NumericalError
from draftline.system import jetson
from draftline.system.machine import usable_cores
from draftline.verify.gpu_report import random_models
from draftline.verify.gpu_report.answers import answers_as_the_cpu
from draftline.verify.gpu_report.operators import gives_the_cpus_bits, operator_models
from draftline.verify.gpu_report.random_models import RandomModel
from draftline.verify.gpu_report.speed import PassCost, copy_bandwidth, pass_cost

_LIMITS = Limits.paged(576, page_count=24, max_rows=16, prefill_chunk=MOST_SEGMENT_ROWS, slots=2)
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

    def load(model: RandomModel) -> "closing[CudaDevice]":
        return closing(CudaDevice(gpu, *model, "random", _LIMITS, None))

    def record(subject: str, compare: Callable[..., bool], *arguments: object) -> None:
        try:
            same = compare(*arguments)
        except NumericalError:
            same = False
        report.same_as_the_cpu[subject] = same
        on_result(subject, same)

    operators = dict(operator_models())
    shapes = (random_models.DRAFT, random_models.TARGET)
    models = {
        (shape, bits): random_models.random_model(shape, bits)
        for bits in (8, 4)
        for shape in shapes
    }
    with ThreadPoolExecutor(usable_cores()) as pool:
        sources = (kernel_definitions(m.program) for m in [*models.values(), *operators.values()])
        list(pool.map(partial(compile_ahead, None, gpu.sm), sources))

    for name, model in operators.items():
        with load(model) as device:
            record(name, gives_the_cpus_bits, device, model)
    bandwidth = copy_bandwidth(gpu) if timed else 0
    report.copy_gigabytes_per_second = bandwidth / 1e9
    for (shape, bits), model in models.items():
        name = f"{shape.name} in int{bits}"
        # The small model drafts for itself too, so that drafts are accepted.
        with load(model) as target, load(models[random_models.DRAFT, bits]) as draft:
            record(f"{name}, logits", _same_logits, target, model)
            record(f"{name}, answers with drafts", answers_as_the_cpu, model, target, draft)
            if timed:
                report.passes[name] = pass_cost(target, model.program, bandwidth)
    return report


def _same_logits(device: CudaDevice, model: RandomModel) -> bool:
    return text_logits(device, _TEXT).tobytes() == run_text(*model, _TEXT)[0].tobytes()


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
