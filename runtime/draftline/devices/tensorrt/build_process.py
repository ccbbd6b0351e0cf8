"""Builds an engine in a process of its own.

The builder keeps gigabytes until its process ends, and on a Jetson the GPU needs that memory. The
kernel may also kill a build, and Ctrl-C can't interrupt one from inside.
"""

import logging
import pickle
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from draftline.bundle.folder import Bundle
from draftline.devices.tensorrt.builder import BuildTarget, compile_engine
from draftline.errors import DeviceError

_REFUSED = 3
"""The exit status when the output file holds an error's message."""


@dataclass(frozen=True)
class Build:
    target: BuildTarget
    bundle: Bundle
    role: str
    graph: str
    timings: Path
    output: Path

    def run(self) -> None:
        engine = compile_engine(self.target, self.bundle, self.role, self.graph, self.timings)
        try:
            self.output.write_bytes(engine)
        except OSError as error:
            raise DeviceError(f"can't write {self.output}: {error.strerror}") from error


def run_in_child(build: Build, lock: int) -> None:
    """The child shares the `lock`, so one that outlives its parent still keeps other builds out."""
    command = [sys.executable, "-c", f"import {__name__} as child; child.main()"]
    status = subprocess.run(command, input=pickle.dumps(build), pass_fds=[lock]).returncode
    if status == -signal.SIGINT:
        raise KeyboardInterrupt
    if status == _REFUSED:
        raise DeviceError(build.output.read_text(encoding="utf-8"))
    if status == -signal.SIGKILL:
        raise DeviceError(
            f"the build of the {build.role} model was killed, most likely for want of memory; "
            "close other programs, add swap, or export a smaller model or precision"
        )
    if status:
        raise DeviceError(f"the build of the {build.role} model crashed, with status {status}")


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    logging.basicConfig(format="note: %(message)s")
    build: Build = pickle.load(sys.stdin.buffer)
    try:
        build.run()
    except DeviceError as error:
        build.output.write_text(str(error), encoding="utf-8")
        sys.exit(_REFUSED)
