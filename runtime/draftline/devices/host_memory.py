"""Large arrays with pages of their own."""

import mmap
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any], *, huge_pages: bool) -> NDArray[Any]:
    """Zeroed memory that costs nothing until it is touched.

    Huge pages suit what is read whole. They would make a sparsely used cache wholly resident.
    """
    if not prod(shape):
        return np.zeros(shape, dtype)
    pages = mmap.mmap(-1, prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # only advice, which some systems don't take
        pages.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, dtype).reshape(shape)
