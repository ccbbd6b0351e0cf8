"""Report versions, devices, memory and power mode, and what to install."""

import argparse
import platform
from collections.abc import Callable
from importlib.metadata import version
from importlib.util import find_spec

from draftline.errors import DeviceError, needs_extra
from draftline.system import jetson
from draftline.system.machine import format_bytes, processor_name, usable_cores, usable_memory

_EXTRAS = {
    "export": ("onnx_ir", "safetensors", "huggingface_hub"),
    "serve": ("fastapi", "uvicorn", "llguidance"),
    "check": ("torch", "transformers"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> int:
    """The exit status is 0 if any device can run a bundle."""
    memory = usable_memory()
    _show("", "draftline", f"{version('draftline')}, on Python {platform.python_version()}")
    _show("", "processor", f"{processor_name()}, {usable_cores()} usable cores")
    _show("", "memory", "unknown" if memory is None else f"{format_bytes(memory)} available")
    if board := jetson.board():
        _show("", "board", board)
    if mode := jetson.power_mode():
        _show("", "power mode", f"{mode}; 'sudo nvpmodel -m N' changes it")
    usable = _probe("cpu", _describe_cpu)
    _probe("cpu kernels", _describe_kernels)
    has_gpu = _probe("gpu", _describe_gpu)
    for device, describe in (("tensorrt", _describe_tensorrt), ("cuda", _describe_cuda)):
        usable |= _probe(device, describe) and has_gpu
    for extra, modules in _EXTRAS.items():
        if all(map(find_spec, modules)):
            _show("ok", extra, "installed")
        else:
            _show("missing", extra, f"pip install '.[{extra}]'")
    return 0 if usable else 1


def _show(status: str, subject: str, detail: str) -> None:
    print(f"{status:9}{subject:13}{detail}", flush=True)


def _probe(subject: str, describe: Callable[[], str]) -> bool:
    try:
        _show("ok", subject, describe())
    except (DeviceError, ImportError, OSError) as error:
        _show("missing", subject, " ".join(str(error).split()))
        return False
    return True


def _describe_cpu() -> str:
    with needs_extra("cpu"):
        from draftline.backends.onnx_runtime import ort
    return f"ONNX Runtime {ort.__version__}"


def _describe_kernels() -> str:
    with needs_extra("cpu"):
        from draftline.backends.cpu.library import KernelsUnavailableError, load_library
    try:
        return load_library().selected
    except KernelsUnavailableError as cause:
        raise DeviceError(f"slower stock operators will run, because {cause}") from cause


def _describe_gpu() -> str:
    with needs_extra("tensorrt"):
        from draftline.backends.gpu.driver import Gpu
    gpu = Gpu()
    shared = ", shared with the processor" if gpu.shares_memory else ""
    return (
        f"{gpu.name} (SM {gpu.sm}), {format_bytes(gpu.available_memory())} available{shared}; "
        f"{_describe_driver(*gpu.cuda_version)}"
    )


def _describe_driver(major: int, minor: int) -> str:
    bindings = version("cuda-bindings")
    too_new = int(bindings.partition(".")[0]) > major
    remedy = f", which is too new for it: pip install 'cuda-bindings<{major + 1}'" * too_new
    return f"a CUDA {major}.{minor} driver, and cuda-bindings {bindings}{remedy}"


def _describe_tensorrt() -> str:
    with needs_extra("tensorrt"):
        from draftline.backends.tensorrt.library import find_library
    library = find_library()
    graphs = "fused and portable graphs" if library.has_fused_layers else "portable graph"
    return f"{library.title}, for the {graphs}"


def _describe_cuda() -> str:
    with needs_extra("cuda"):
        from draftline.backends.cuda import require_provider
        from draftline.backends.onnx_runtime import ort
    require_provider()
    return f"ONNX Runtime {ort.__version__}, with its CUDA provider"
