"""Finds the C kernels, and calls the part of them that isn't an operator."""

import ctypes
import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import draftline
from draftline.errors import BundleError, DeviceError, suggest

LIBRARY_NAME = "libdraftline_kernels.so"
CHOICE_VARIABLE = "DRAFTLINE_KERNELS"


class KernelsUnavailableError(Exception):
    pass


class MatrixShape(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64) for name in ("outputs", "inputs", "bits", "block", "gated", "uneven")
    )


class KernelLibrary:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.c = ctypes.CDLL(str(path))
        self.c.draftline_instruction_set.restype = ctypes.c_char_p
        self.c.draftline_packed_bytes.restype = ctypes.c_int64
        self.c.draftline_pack.restype = ctypes.c_bool
        for name in (
            "linear",
            "trial_product",
            "experts",
            "attention",
            "row_operation",
            "convolution",
            "delta_rule",
        ):
            getattr(self.c, f"draftline_{name}").restype = ctypes.c_char_p
        self.instruction_sets: list[str] = []
        """What this processor can run, best first."""
        while name := self.c.draftline_instruction_set(ctypes.c_int64(len(self.instruction_sets))):
            self.instruction_sets.append(name.decode())
        self.selected = self.instruction_sets[0]

    def select(self, name: str) -> None:
        """Applies to sessions that are created afterwards."""
        self.c.draftline_select_instruction_set(ctypes.c_int64(self.instruction_sets.index(name)))
        self.selected = name

    def expect_threads(self, count: int) -> None:
        """The sessions that this thread creates afterwards divide their work for so many."""
        self.c.draftline_expect_threads(ctypes.c_int64(count))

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
        size = ctypes.c_int64(memory.size)
        if fault := self.c.draftline_trial_product(memory.ctypes, size, interleaved):
            raise MemoryError(fault.decode())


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
    library.select(choice or library.instruction_sets[0])
    return library


@cache
def find_library() -> KernelLibrary | None:
    # An editable install spreads the package over two folders.
    paths = (Path(folder) / LIBRARY_NAME for folder in draftline.__path__)
    return next((KernelLibrary(path) for path in paths if path.is_file()), None)
