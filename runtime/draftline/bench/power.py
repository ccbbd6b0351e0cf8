"""The power that a run draws, where the hardware tells."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from threading import Event
from time import perf_counter
from typing import Protocol, TypeVar

from draftline.system import jetson

T = TypeVar("T")

_SAMPLE_SECONDS = 0.05

logger = logging.getLogger("draftline")


class PowerMeter(Protocol):
    source: str

    def measure(self, work: Callable[[], T]) -> tuple[T, float]:
        """What `work` returns, and the mean watts while it ran."""


def find_power_meter(device: str) -> PowerMeter | None:
    if rails := jetson.power_rails():
        return _RailMeter(rails)
    if device == "cpu":
        return None
    try:
        import pynvml
    except ModuleNotFoundError:
        logger.warning("energy is not measured; pip install nvidia-ml-py")
        return None
    from draftline.devices.nvidia.driver import Gpu

    try:
        pynvml.nvmlInit()
        # By its bus, because NVML's numbering ignores CUDA_VISIBLE_DEVICES.
        handle = pynvml.nvmlDeviceGetHandleByPciBusId(Gpu().bus_id())
        pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
    except pynvml.NVMLError as error:
        logger.warning("energy is not measured, because NVML says: %s", error)
        return None
    return _CounterMeter(lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle))


class _CounterMeter:
    source = "NVML, the GPU alone"

    def __init__(self, millijoules: Callable[[], int]) -> None:
        self._millijoules = millijoules

    def measure(self, work: Callable[[], T]) -> tuple[T, float]:
        before, began = self._millijoules(), perf_counter()
        result = work()
        seconds = perf_counter() - began
        return result, (self._millijoules() - before) / 1000 / seconds


class _RailMeter:
    def __init__(self, rails: list[jetson.Rail]) -> None:
        self._rails = rails
        self.source = f"the Jetson's {' + '.join(rail.name for rail in rails)}"

    def measure(self, work: Callable[[], T]) -> tuple[T, float]:
        finished = Event()
        with ThreadPoolExecutor(1) as pool:
            watts = pool.submit(self._sample_until, finished)
            try:
                result = work()
            finally:
                finished.set()
        return result, watts.result()

    def _sample_until(self, finished: Event) -> float:
        samples: list[float] = []
        while not finished.wait(_SAMPLE_SECONDS) or not samples:
            samples.append(sum(rail.watts() for rail in self._rails))
        return fmean(samples)
