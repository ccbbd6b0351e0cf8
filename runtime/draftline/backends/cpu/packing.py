"""Repacks a bundle's matrices, at load, into the order in which the kernels stream them."""

import json
import mmap
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from operator import mul
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from draftline.backends.cpu.buffers import allocate
from draftline.backends.cpu.library import KernelLibrary, MatrixShape
from draftline.errors import BundleError


def pack_matrices(
    library: KernelLibrary, weights: Path, table: str, threads: int
) -> dict[str, NDArray[np.uint8]]:
    """Each matrix by the name of its graph input. They lie in one buffer, in order of use."""
    matrices = json.loads(table)
    shapes = [MatrixShape(**matrix["shape"]) for matrix in matrices]
    experts = [matrix.get("experts", 1) for matrix in matrices]
    ends = list(accumulate(map(mul, experts, map(library.packed_bytes, shapes))))
    packed = np.split(allocate((ends[-1],), np.dtype(np.uint8), huge_pages=True), ends[:-1])

    def pack(index: int) -> None:
        matrix, shape = matrices[index], shapes[index]
        if not packed[index].size:
            raise BundleError(f"the kernels don't take {matrix}; export the bundle again")
        blocks = shape.outputs * -(-shape.inputs // shape.block)
        level_bytes, scale_bytes = blocks * shape.block * shape.bits // 8, blocks * 4
        for expert, out in enumerate(np.split(packed[index], experts[index])):
            levels = _map(weights, matrix["levels_offset"] + expert * level_bytes, level_bytes)
            scales = _map(weights, matrix["scales_offset"] + expert * scale_bytes, scale_bytes)
            library.pack(shape, levels, scales, out)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(pack, range(len(matrices))))
    return {matrix["input"]: data for matrix, data in zip(matrices, packed, strict=True)}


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
