"""Finds TensorRT, or TensorRT-RTX, which has the same interface."""

import logging
import re
from collections import deque
from functools import cache
from importlib import import_module
from typing import Any

from draftline.errors import DeviceError

MAINLINE, RTX = "tensorrt", "tensorrt_rtx"
INSTALL = (
    "on a Jetson, run 'sudo apt install nvidia-jetpack' and make the virtual environment with "
    "--system-site-packages; elsewhere, run 'pip install tensorrt'"
)
_DLA_REMEDY = (
    "on the Jetson itself, install nvidia-l4t-dla-compiler in the version of nvidia-l4t-core, and "
    "run 'sudo ldconfig'; a container also needs --runtime nvidia, and the host's JetPack"
)
_OLDEST = {MAINLINE: (10, 3), RTX: (1, 7)}
_FIRST_FUSED = {MAINLINE: (10, 15), RTX: (1, 7)}

logger = logging.getLogger("draftline")


class Library:
    def __init__(self, name: str, trt: Any) -> None:
        self.trt = trt
        self.is_rtx = name == RTX
        self.title = f"{'TensorRT-RTX' if self.is_rtx else 'TensorRT'} {trt.__version__}"
        version = tuple(map(int, re.findall(r"\d+", trt.__version__)[:2]))
        if version < _OLDEST[name]:
            oldest = ".".join(map(str, _OLDEST[name]))
            raise DeviceError(
                f"{self.title} is too old, and {oldest} is the first that works; "
                "upgrade it (on a Jetson, to JetPack 6.1 or later)"
            )
        self.has_fused_layers = version >= _FIRST_FUSED[name]
        self._errors = errors = deque[str](maxlen=3)
        self._warnings = warnings = deque[str](maxlen=3)
        shown: set[str] = set()

        class Recorder(trt.ILogger):  # type: ignore[misc]
            def __init__(self) -> None:
                trt.ILogger.__init__(self)

            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.Severity.ERROR):
                    errors.append(message)
                elif int(severity) == int(trt.ILogger.Severity.WARNING):
                    warnings.append(message)
                    if message not in shown:
                        logger.warning("TensorRT: %s", message)
                    shown.add(message)
                logger.debug("TensorRT: %s", message)

        self.logger = Recorder()

    def failure(self, action: str) -> DeviceError:
        """TensorRT's calls fail by returning False or None, and give the reason to the logger."""
        reasons = " ".join(self._errors) or "it gave no reason"
        if self._warnings:  # such as the memory that a skipped tactic wanted
            reasons += f" (after these warnings: {' '.join(self._warnings)})"
        self._errors.clear()
        self._warnings.clear()
        return DeviceError(f"{self.title} failed to {action}: {' '.join(reasons.split())}")

    def __reduce__(self) -> tuple[Any, ...]:
        """A build's process imports its own."""
        return _import, (RTX if self.is_rtx else MAINLINE,)

    def require(self, result: Any, action: str) -> Any:
        if result is None or result is False:
            raise self.failure(action)
        return result


def find_library() -> Library:
    library = _import(MAINLINE) or _import(RTX)
    if library is None:
        raise DeviceError(f"TensorRT is not installed; {INSTALL}")
    return library


def find_rtx() -> Library:
    library = _import(RTX)
    if library is None:
        raise DeviceError("compiling ahead of time needs TensorRT-RTX; pip install tensorrt-rtx")
    return library


@cache  # TensorRT keeps the first logger that it is given, for the life of the process
def _import(name: str) -> Library | None:
    try:
        return Library(name, import_module(name))
    except (ImportError, OSError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            return None
        remedy = _DLA_REMEDY if "libnvdla_compiler" in str(error) else INSTALL
        raise DeviceError(f"{name} is installed but doesn't load ({error}); {remedy}") from error
