"""The one place that imports ONNX Runtime."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from draftline.errors import DeviceError

# The library reads this as it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort

__all__ = ["ort", "reporting_failures"]


@contextmanager
def reporting_failures(action: str) -> Iterator[None]:
    """ONNX Runtime's exceptions share no base class but Exception."""
    try:
        yield
    except Exception as error:
        raise DeviceError(f"ONNX Runtime failed to {action}: {error}") from error
