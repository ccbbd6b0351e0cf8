"""ONNX Runtime maps a weights file and goes on reading it, so a later write would reach a pass."""

import os
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from draftline.backends.onnx_runtime import ort
from draftline.bundle.onnx_file import read_tensors
from draftline.errors import BundleError


class MappedWeights:
    """The small tensors, which a pass reads throughout, are copied, and the matrices are repacked.
    That leaves the embedding table, which is read just after `check`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("rb", buffering=0)  # by which it is found even if moved or removed
        self._loaded = self._state()
        self._copies: dict[str, Any] = {}

    def copy_small_tensors(self, graph: Path, options: Any) -> None:
        for name, tensor in read_tensors(graph).items():
            is_small = len(tensor.shape) == 1 or name.startswith("rope.")
            if is_small and tensor.offset is not None and tensor.dtype == "<f4":
                values = np.fromfile(
                    self._path, np.float32, prod(tensor.shape), offset=tensor.offset
                )
                self._copies[name] = ort.OrtValue.ortvalue_from_numpy(values.reshape(tensor.shape))
        options.add_external_initializers(list(self._copies), list(self._copies.values()))

    def check(self) -> None:
        if self._state() != self._loaded:
            raise BundleError(
                f"{self._path} was written to after it was loaded; load the bundle again, and "
                "replace one that is in use by renaming, as 'draftline export' does"
            )

    def close(self) -> None:
        self._file.close()

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self.close()

    def _state(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns
