"""Finds the C kernels, and starts their threads."""

import ctypes
import os
import weakref
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftline.devices.cpu.structures import MatrixShape
from draftline.errors import BundleError, DeviceError, suggest
from draftline.system.machine import installed_files

LIBRARY_NAME = "libdraftline_kernels.so"
CHOICE_VARIABLE = "DRAFTLINE_KERNELS"


class KernelsUnavailableError(Exception):
    pass


class KernelLibrary:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.c = ctypes.CDLL(str(path))
        self.c.draftline_instruction_set.restype = ctypes.c_char_p
        self.c.draftline_packed_bytes.restype = ctypes.c_int64
        self.c.draftline_pack.restype = ctypes.c_bool
        self.c.draftline_run.restype = self.c.draftline_trial_product.restype = ctypes.c_char_p
        self.c.draftline_start_pool.restype = ctypes.c_void_p
        self.instruction_sets: list[str] = []
        """What this processor can run, best first."""
        while name := self.c.draftline_instruction_set(ctypes.c_int64(len(self.instruction_sets))):
            self.instruction_sets.append(name.decode())
        self.selected = self.instruction_sets[0]
        """For the threads that start afterwards."""

    @property
    def rank(self) -> int:
        return self.instruction_sets.index(self.selected)

    def operator(self, name: str) -> int | None:
        """The address of one of calls.c's."""
        return ctypes.cast(getattr(self.c, f"draftline_{name}"), ctypes.c_void_p).value

    def packed_bytes(self, shape: MatrixShape) -> int:
        return int(self.c.draftline_packed_bytes(ctypes.byref(shape)))

    def pack(
        self,
        shape: MatrixShape,
        weights: NDArray[Any],
        scales: NDArray[Any],
        out: NDArray[np.uint8],
        *,
        interleaved: bool,
    ) -> None:
        if not self.c.draftline_pack(
            ctypes.byref(shape), weights.ctypes, scales.ctypes, interleaved, out.ctypes
        ):
            raise BundleError("the bundle's weight scales are damaged; export it again")

    def read(self, data: NDArray[np.uint8], *, interleaved: bool) -> None:
        """As a product reads a matrix, with none of its arithmetic."""
        self.c.draftline_read(data.ctypes, ctypes.c_int64(data.size), interleaved)

    def trial_product(self, memory: NDArray[np.uint8], *, interleaved: bool) -> None:
        """Multiplies a row by zeroed memory, as if it held matrices in that order."""
        rank, size = ctypes.c_int64(self.rank), ctypes.c_int64(memory.size)
        if fault := self.c.draftline_trial_product(rank, memory.ctypes, size, interleaved):
            raise MemoryError(fault.decode())


class Threads:
    """Those that run one pass at a time, for as long as any model holds them."""

    def __init__(self, library: KernelLibrary, count: int) -> None:
        self.library, self.count = library, count
        self.instruction_set, self.rank = library.selected, library.rank
        self.pool = library.c.draftline_start_pool(ctypes.c_int64(count))
        if not self.pool:
            raise DeviceError(f"the system can't start {count} threads; ask for fewer")
        stop = weakref.finalize(self, library.c.draftline_stop_pool, ctypes.c_void_p(self.pool))
        stop.atexit = False  # a pass may still be running then


def load_library() -> KernelLibrary:
    """The library, set to the best instruction set or to the one that the environment names."""
    choice = os.environ.get(CHOICE_VARIABLE)
    if choice == "stock":
        raise KernelsUnavailableError(f"{CHOICE_VARIABLE} is 'stock'")
    library = find_library()
    choices = [*(library.instruction_sets if library else []), "stock"]
    if choice and choice not in choices:
        raise DeviceError(f"{CHOICE_VARIABLE} can't be '{choice}' here; {suggest(choice, choices)}")
    if library is None:
        raise KernelsUnavailableError(
            "Draftline was installed without its kernels; install GCC or Clang, and reinstall it"
        )
    if not choice and library.instruction_sets == ["portable"]:
        raise KernelsUnavailableError("this processor has neither AVX2 nor NEON dot products")
    library.selected = choice or library.instruction_sets[0]
    return library


@cache
def find_library() -> KernelLibrary | None:
    return next(map(KernelLibrary, installed_files(LIBRARY_NAME)), None)
