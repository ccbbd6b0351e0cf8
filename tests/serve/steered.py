"""Runs the real command, with a target that a test can watch, hold up, break and script.

Usage: steered.py FOLDER ARGUMENTS. Each pass reads FOLDER/control.json and adds to FOLDER/passes.
"""

import json
import os
import sys
import time
from pathlib import Path

import draftline.api.loading
from draftline.devices.base import Finished
from draftline.devices.host_logits import HostLogits
from draftline.serve import delivery, limits
from draftline_cli.main import main

FOLDER = Path(sys.argv[1])
open_devices = draftline.api.loading.open_devices


def read_control():
    return json.loads((FOLDER / "control.json").read_text())


class SteeredDevice:
    def __init__(self, device):
        self._device = device
        self._version = None

    def __getattr__(self, name):
        return getattr(self._device, name)

    def submit(self, segments):
        kind = "verify" if any(segment.wanted for segment in segments) else "prefill"
        script = self._begin_pass(kind).get("script")
        outputs = self._device.submit(segments).wait()
        if not script:
            return Finished(outputs)
        return Finished(
            [
                output._replace(logits=self._scripted(script, segment, output.logits))
                for segment, output in zip(segments, outputs, strict=True)
            ]
        )

    def _scripted(self, script, segment, rows):
        start, parents, wanted = segment.start, segment.parents, segment.wanted
        if not wanted:
            return rows
        self._origin = self._origin or start
        positions = []
        for parent in parents:
            positions.append(start - self._origin if parent < 0 else positions[parent] + 1)
        scripted = [row.full().copy() for row in rows]
        for logits, row in zip(scripted, wanted, strict=True):
            logits[script[min(max(positions[row], 0), len(script) - 1)]] += 100
        return [HostLogits(logits, "target") for logits in scripted]

    def _begin_pass(self, kind):
        control = read_control()
        if control["version"] != self._version:
            self._version, self._passes, self._origin = control["version"], 0, None
        self._passes += 1
        with (FOLDER / "passes").open("a") as log:
            log.write(kind + "\n")
        if self._passes == control.get("hold_at"):
            while read_control()["version"] == self._version:
                time.sleep(0.005)
        if self._passes == control.get("fail_at") or control.get("broken"):
            raise RuntimeError("a planted fault")
        return control


def open_steered(*arguments):
    devices = open_devices(*arguments)
    return devices | {"target": SteeredDevice(devices["target"])}


if os.environ.get("IMPATIENT"):
    limits.BODY_SECONDS, delivery._KEEP_ALIVE_SECONDS = 1, 0.05
    limits.HEADER_SECONDS = limits.STEP_SECONDS = 1
limits.UNREAD_SECONDS = int(os.environ.get("UNREAD_SECONDS", limits.UNREAD_SECONDS))
draftline.api.loading.open_devices = open_steered
sys.exit(main(sys.argv[2:]))
