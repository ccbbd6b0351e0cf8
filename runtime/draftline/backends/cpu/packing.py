"""Repacks a bundle's matrices, at load, into the order in which the kernels stream them."""

import json
import mmap
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from operator import mul
from pathlib import Path
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from draftline.backends.cpu.buffers import allocate
from draftline.backends.cpu.library import KernelLibrary, MatrixShape
from draftline.errors import BundleError

_LEAST_TIMED_BYTES, _MOST_TIMED_BYTES, _TIMINGS = 1 << 25, 1 << 28, 3
_LEAST_BYTES_FOR_A_THREAD = 1 << 23  # a trial's matrix takes half
_LEAST_GAIN = 1.05
_LINE = 64


def pack_matrices(
    library: KernelLibrary, weights: Path, table: str, threads: int
) -> dict[str, NDArray[np.uint8]]:
    """Each matrix by the name of its graph input. They lie in one buffer, in order of use."""
    matrices = json.loads(table)
    shapes = [MatrixShape(**matrix["shape"]) for matrix in matrices]
    experts = [matrix.get("experts", 1) for matrix in matrices]
    ends = list(accumulate(map(mul, experts, map(library.packed_bytes, shapes))))
    buffer = allocate((ends[-1],), np.dtype(np.uint8), huge_pages=True)
    packed, interleaved = np.split(buffer, ends[:-1]), _interleaving_pays(library, buffer, threads)

    def pack(index: int) -> None:
        matrix, shape = matrices[index], shapes[index]
        if not packed[index].size:
            raise BundleError(f"the kernels don't take {matrix}; export the bundle again")
        blocks = shape.outputs * -(-shape.inputs // shape.block)
        level_bytes, scale_bytes = blocks * shape.block * shape.bits // 8, blocks * 4
        for expert, out in enumerate(np.split(packed[index], experts[index])):
            levels = _map(weights, matrix["levels_offset"] + expert * level_bytes, level_bytes)
            scales = _map(weights, matrix["scales_offset"] + expert * scale_bytes, scale_bytes)
            library.pack(shape, levels, scales, out, interleaved=interleaved)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(pack, range(len(matrices))))
    return {matrix["input"]: data for matrix, data in zip(matrices, packed, strict=True)}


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


def _map(path: Path, offset: int, length: int) -> NDArray[np.uint8]:
    """Mapped a matrix at a time, so that the file and its packed copy are never both resident."""
    if not 0 <= offset <= path.stat().st_size - length:
        raise BundleError(f"{path} doesn't match its graph; export the bundle again")
    skipped = offset % mmap.ALLOCATIONGRANULARITY
    with path.open("rb") as file:
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE  # in one call, instead of a fault for each page
        pages = mmap.mmap(
            file.fileno(), skipped + length, flags, mmap.PROT_READ, offset=offset - skipped
        )
    return np.frombuffer(pages, np.uint8, offset=skipped)
