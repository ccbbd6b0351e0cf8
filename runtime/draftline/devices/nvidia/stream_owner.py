"""What the CUDA kernels' device and TensorRT's share."""

import weakref
from collections.abc import Callable

import numpy as np

from draftline.arrays import Floats
from draftline.devices.nvidia.driver import Gpu
from draftline.devices.nvidia.stream import CudaStream
from draftline.errors import DeviceError


class StreamOwner:
    def __init__(self, gpu: Gpu, vocab_size: int, prepare: Callable[[], None]) -> None:
        """`prepare` allocates the rest through the stream, which is closed if that fails."""
        self.vocab_size = vocab_size
        self._gpu = gpu
        self._stream = CudaStream(gpu)
        self._release = weakref.finalize(self, self._stream.close)  # even if nobody closes it
        self._release.atexit = False
        try:
            self._logits_row = self._stream.pinned_rows(1, vocab_size)[0]
            prepare()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._release()

    def _activate(self) -> None:
        if not self._release.alive:
            raise DeviceError("the model is closed; load the bundle again")
        self._gpu.activate()

    def _fetch_row(self, logits: int, row: int) -> Floats:
        self._activate()
        self._stream.download(self._logits_row, logits + row * self._logits_row.nbytes)
        self._stream.synchronize()
        return np.array(self._logits_row)
