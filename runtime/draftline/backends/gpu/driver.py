"""The GPU, through CUDA's driver API. Every result is checked."""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cuda

from draftline.errors import DeviceError
from draftline.system.machine import usable_memory

_NO_GPU = (
    "install NVIDIA's driver (JetPack on a Jetson) and, in a container, pass --runtime nvidia or "
    "--gpus all; or export the bundle again with --device cpu"
)
_REMEDIES = {
    "CUDA_ERROR_OUT_OF_MEMORY": "close other programs, or lower max_context or the precision",
}


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """A driver function's result, without its status."""
    try:
        results = function(*arguments)
    except RuntimeError as error:  # the library or this function is missing
        raise DeviceError(f"can't call {function.__name__}: {error}".rstrip(".")) from error
    if results[0]:
        status = results[0].name
        remedy = f"; {_REMEDIES[status]}" if status in _REMEDIES else ""
        raise DeviceError(f"{function.__name__} failed with {status}{remedy}")
    return results[1] if len(results) == 2 else results[1:]


class Gpu:
    """The first GPU that CUDA_VISIBLE_DEVICES leaves, and its primary context.

    TensorRT and ONNX Runtime use that context too, so it is kept until the process ends.
    """

    def __init__(self) -> None:
        self.cuda = cuda
        try:
            call(cuda.cuInit, 0)
            self._device = call(cuda.cuDeviceGet, 0)
        except DeviceError as error:
            raise DeviceError(f"there is no usable NVIDIA GPU ({error}); {_NO_GPU}") from error
        self.name = _text(call(cuda.cuDeviceGetName, 256, self._device))
        kinds = cuda.CUdevice_attribute
        major, minor, integrated = (
            int(call(cuda.cuDeviceGetAttribute, kind, self._device))
            for kind in (
                kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                kinds.CU_DEVICE_ATTRIBUTE_INTEGRATED,
            )
        )
        self.sm = 10 * major + minor
        self.shares_memory = bool(integrated)
        version = int(call(cuda.cuDriverGetVersion))
        self.cuda_version = (version // 1000, version % 1000 // 10)
        self._context = call(cuda.cuDevicePrimaryCtxRetain, self._device)
        self.activate()

    def activate(self) -> None:
        """A context is current on one thread, and any thread may run the next pass."""
        call(self.cuda.cuCtxSetCurrent, self._context)

    def available_memory(self) -> int:
        # On a Jetson, CUDA counts the page cache as used, though the kernel gives it up.
        if self.shares_memory and (available := usable_memory()) is not None:
            return available
        self.activate()
        return int(call(cuda.cuMemGetInfo)[0])

    def bus_id(self) -> str:
        return _text(call(cuda.cuDeviceGetPCIBusId, 32, self._device))


def _text(buffer: bytes) -> str:
    return buffer.partition(b"\0")[0].decode()
