"""Repacks a bundle's matrices, at load, into the order in which the kernels stream them."""

import mmap
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from draftline.devices.cpu.library import KernelLibrary, Threads
from draftline.devices.cpu.structures import MatrixShape
from draftline.devices.host_memory import allocate
from draftline.errors import BundleError
from draftline.program.operands import Matrix, Weights
from draftline.program.steps import Activation, Experts, Linear, Step

_LEAST_TIMED_BYTES, _MOST_TIMED_BYTES, _TIMINGS = 1 << 25, 1 << 28, 3
_LEAST_BYTES_FOR_A_THREAD = 1 << 23  # a trial's matrix takes half
_LEAST_GAIN = 1.05
_LINE = 64

Product = tuple[Matrix, Activation | None]
Packed = NDArray[np.uint8]


def pack_matrices(
    steps: Iterable[Step], weights: Weights, threads: Threads, interleaved: bool = False
) -> dict[Product, Packed]:
    """They lie in one buffer, in order of use. Unless it must interleave, it times if that pays."""
    library = threads.library
    shapes = {
        (step.matrix, step.gate): MatrixShape.of(step.matrix, step.gate)
        for step in steps
        if isinstance(step, Linear | Experts)
    }
    sizes = (matrix.experts * library.packed_bytes(shape) for (matrix, _), shape in shapes.items())
    *starts, end = accumulate(sizes, initial=0)
    buffer = allocate((end,), np.dtype(np.uint8), huge_pages=True)
    packed = dict(zip(shapes, np.split(buffer, starts)[1:], strict=True))
    order = interleaved or _interleaving_pays(library, buffer, threads.count)

    def pack(product: Product) -> None:
        matrix, outputs = product[0], product[0].outputs
        if not packed[product].size:
            raise BundleError(f"the kernels don't take '{matrix.name}'; export the bundle again")
        for expert, out in enumerate(np.split(packed[product], matrix.experts)):
            rows = weights.rows(matrix, expert * outputs, (expert + 1) * outputs)
            library.pack(shapes[product], *rows, out, interleaved=order)

    with ThreadPoolExecutor(threads.count) as pool:
        list(pool.map(pack, packed))
    return packed


def shared_seconds(
    work: Callable[..., None], data: NDArray[np.uint8], threads: int, *, interleaved: bool
) -> float:
    """The time in which so many threads do `work`, each on its own part of `data`."""
    lines = data[: data.size // _LINE * _LINE].reshape(-1, _LINE)
    with ThreadPoolExecutor(threads) as pool:
        began = perf_counter()
        list(pool.map(partial(work, interleaved=interleaved), np.array_split(lines, threads)))
        return perf_counter() - began


def _interleaving_pays(library: KernelLibrary, buffer: NDArray[np.uint8], threads: int) -> bool:
    """It depends on the processor's prefetchers, so it is timed. Both give the same bits.

    It times products: where those differ by a third, bare reads can be within the noise.
    """
    if buffer.size < _LEAST_TIMED_BYTES:
        return False
    sample = buffer[:_MOST_TIMED_BYTES]
    threads = min(threads, sample.size // _LEAST_BYTES_FOR_A_THREAD)
    timed = partial(shared_seconds, library.trial_product, sample, threads)
    sample[:: mmap.PAGESIZE] = 0  # untouched pages are all the same one
    times = [[timed(interleaved=choice) for choice in (False, True)] for _ in range(_TIMINGS)]
    in_order, interleaved = np.min(times, axis=0)
    return bool(in_order > _LEAST_GAIN * interleaved)
