"""The compiled kernels on one stream, and the size of block that suits each product there."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import perf_counter

from draftline.backends.gpu.cache_folder import CachedFile, short_digest
from draftline.backends.gpu.driver import Gpu
from draftline.backends.gpu.stream import CudaStream
from draftline.backends.gpu_kernels import arguments
from draftline.backends.gpu_kernels.compiler import load_module, source_digest
from draftline.backends.gpu_kernels.launches import Launch

# Few warps keep 8 SMs busy. With 132, only splitting each panel among many does.
WARP_COUNTS = (1, 2, 4, 8)
_TIMINGS = 4


class Kernels:
    def __init__(self, gpu: Gpu, stream: CudaStream, folder: Path | None) -> None:
        self._stream = stream
        module = load_module(gpu, stream, folder)
        self._functions = {name: stream.function(module, name) for name in arguments.KERNELS}
        self._file = CachedFile(folder, f"warps-{short_digest(gpu.name, source_digest())}.json")
        self._warps: dict[str, int] = json.loads(self._file.read() or "{}")

    def enqueue(self, launches: Sequence[Launch]) -> None:
        for kernel, grid, threads, argument in launches:
            self._stream.launch(self._functions[kernel], grid, threads, argument)

    def tuned(self, launches: Sequence[Launch]) -> list[Launch]:
        """The choice changes no result. The device's table must hold a pass of their size."""
        unmeasured = defaultdict(list)
        for launch in launches:
            if (shape := _product_shape(launch)) and shape not in self._warps:
                unmeasured[shape].append(launch)
        # Every layer's matrix is timed in turn, so that none is still in L2 from its last run.
        for shape, alike in unmeasured.items():
            seconds = {n: self._time([_with_warps(each, n) for each in alike]) for n in WARP_COUNTS}
            self._warps[shape] = min(seconds, key=seconds.__getitem__)
        if unmeasured:
            self._file.keep(json.dumps(self._warps, indent=2).encode())
        return [
            _with_warps(launch, self._warps[shape]) if (shape := _product_shape(launch)) else launch
            for launch in launches
        ]

    def _time(self, launches: Sequence[Launch]) -> float:
        """As a graph, since launching from Python can take longer than a kernel."""
        with ExitStack() as owner:
            replay, seconds = self._stream.capture(partial(self.enqueue, launches), owner), []
            for _ in range(_TIMINGS):
                began = perf_counter()
                replay()
                self._stream.synchronize()
                seconds.append(perf_counter() - began)
        return min(seconds)


def _product_shape(launch: Launch) -> str | None:
    if not isinstance(launch.argument, arguments.Linear):
        return None
    groups, panels = launch.grid
    return f"{launch.kernel}, {groups} x {panels} blocks, {launch.argument.matrix.inputs} inputs"


def _with_warps(launch: Launch, warps: int) -> Launch:
    return launch._replace(threads=warps * arguments.WARP)
