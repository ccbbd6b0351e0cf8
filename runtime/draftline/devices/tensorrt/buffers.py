"""Small tensors that cross the bus together."""

from collections.abc import Mapping
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from draftline.devices.nvidia.stream import CudaStream

_ALIGNMENT = 256
"""What TensorRT asks of a tensor's address."""


class MirroredTensors:
    """One block of pinned memory and one of device memory, laid out alike."""

    def __init__(
        self, stream: CudaStream, tensors: Mapping[str, tuple[DTypeLike, tuple[int, ...]]]
    ) -> None:
        self._stream = stream
        sizes = [np.dtype(dtype).itemsize * prod(shape) for dtype, shape in tensors.values()]
        *offsets, total = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
        self._pinned = stream.allocate_pinned(total)
        self._device = stream.allocate(total)
        self.addresses = {n: self._device + at for n, at in zip(tensors, offsets, strict=True)}
        self.host: dict[str, NDArray[Any]] = {
            name: np.ndarray(shape, dtype, self._pinned, offset)
            for (name, (dtype, shape)), offset in zip(tensors.items(), offsets, strict=True)
        }

    def upload(self) -> None:
        self._stream.upload(self._device, self._pinned)

    def download(self) -> None:
        self._stream.download(self._pinned, self._device)


class MirroredRows:
    """A float32 matrix, of which only a pass's rows cross. It may have no columns."""

    def __init__(self, stream: CudaStream, rows: int, width: int) -> None:
        self._stream = stream
        self.host = stream.pinned_rows(rows, width)
        self.address = width and stream.allocate(self.host.nbytes)

    def upload(self, rows: int) -> None:
        if self.address:
            self._stream.upload(self.address, self.host[:rows])

    def download(self, rows: int) -> None:
        if self.address:
            self._stream.download(self.host[:rows], self.address)
