"""A strict stand-in for a GPU: CUDA's driver and TensorRT, computing on ONNX Runtime's CPU."""

from contextlib import contextmanager
from unittest.mock import patch

from draftline.devices.nvidia import driver
from draftline.devices.tensorrt import engines, library
from gpu.double.cuda import Driver, MisuseError
from gpu.double.tensorrt import make_module

__all__ = ["JETPACK_6", "JETPACK_7", "Driver", "MisuseError", "fake_gpu"]

JETPACK_6, JETPACK_7 = "10.3.0", "10.16.1"


@contextmanager
def fake_gpu(version=JETPACK_7, **traits):
    """Yields the driver, whose `trt` is the TensorRT of that version."""
    device = Driver(**traits)
    device.trt = make_module(device, version)

    def find(name):
        return library.Library(name, device.trt) if name == library.MAINLINE else None

    with (
        patch.object(driver, "cuda", device),
        patch.object(library, "_import", find),
        # The double lives in this process. Builds with TensorRT-RTX use a real child.
        patch.object(engines, "run_in_child", lambda build, lock: build.run()),
    ):
        yield device
