"""The host's time for a greedy round, over a CUDA driver that does nothing.

All of Draftline's own work is timed, with its calls through cuda-bindings: the draft passes, the
verify pass, planning, acceptance and detokenizing. A real driver's launches and waits are not.
The target recites the licence, and the draft is right about as often as the 135M model is.
It needs a C compiler and no GPU:

    pip install -r tests/gpu/requirements.txt
    python benchmarks/host_time.py [--agreement 1]
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from unittest.mock import patch

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from draftline.api import loading
from draftline.bundle.folder import Bundle, open_bundle
from draftline.devices.base import Device, Segment, Ticket
from draftline.devices.cuda.device import CudaDevice
from draftline.devices.nvidia.driver import Gpu
from draftline.system.machine import processor_name
from draftline.text.tokenizer import Tokenizer
from gpu.null_gpu import load_null_driver, null_device, null_kernel_device, summary_of
from support.bundles import REAL_MODEL, export

PROMPT_TOKENS, NEW_TOKENS = 32, 250
PASS_SECONDS = {"target": (0.023, 0.0004), "draft": (0.0025, 0.00005)}
"""For a pass, and for each of its rows: an estimate for an Orin Nano."""
MODES = {
    "planned": {},
    "K = 4": {"drafter": "model", "draft_length": 4},
    "plain": {"drafter": "none"},
}


class Rig:
    """A pipeline whose passes give scripted results. Writing those isn't counted. The planner's
    clock runs as if each pass took a GPU's time, or it would draft nothing."""

    def __init__(self, gpu: Gpu, bundle: Bundle, route: str, agreement: float) -> None:
        licence = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
        self._text = np.array(Tokenizer(bundle).encode(licence, add_special_tokens=False))
        self._draft_errs = np.random.default_rng(0).random(len(self._text)) >= agreement
        self._scripting = self._passes = 0.0
        settings = loading.choose_settings(bundle, engine_cache=bundle.folder.parent)
        make = null_kernel_device if route == "kernels" else partial(null_device, graph=route)
        devices = {role: make(gpu, bundle, settings, role) for role in bundle.manifest.models}
        for role, device in devices.items():
            device.submit = partial(self._submit, role, device, device.submit)
        engine = partial(loading.Engine, clock=lambda: self._host_seconds() + self._passes)
        with patch.multiple(loading, open_devices=lambda *_: devices, Engine=engine):
            self._pipeline = loading.load_parts(bundle, settings).pipeline

    def time_rounds(self, mode: str) -> tuple[float, float, float]:
        """A round's milliseconds, drafts and new tokens."""
        began, prompt = self._host_seconds(), self._text[:PROMPT_TOKENS]
        stats = self._pipeline.generate(prompt, max_tokens=NEW_TOKENS, **MODES[mode]).stats
        totals = (1000 * (self._host_seconds() - began), stats.drafted, stats.new_tokens)
        return tuple(total / stats.rounds for total in totals)

    def _host_seconds(self) -> float:
        return perf_counter() - self._scripting

    def _submit(self, role: str, device: Device, submit, segments: list[Segment]) -> Ticket:
        began, (segment,), depths = perf_counter(), segments, []
        for parent in segment.parents:
            depths.append(depths[parent] + 1 if parent >= 0 else 0)
        # TensorRT summarizes every row, and the kernels only the wanted ones.
        rows = (
            segment.wanted
            if isinstance(device, CudaDevice) or not segment.wanted
            else range(len(depths))
        )
        places = np.array([segment.start + 1 + depths[row] for row in rows], int)
        ids, logits = (array[: len(places)] for array in summary_of(device))
        errs, ranks = self._draft_errs[places] & (role == "draft"), np.arange(ids.shape[1])
        ids[:], logits[:] = 40_000 + ranks, np.where(errs[:, None], -0.7, -3) * ranks
        ids[range(len(places)), errs.astype(int)] = self._text[places]
        fixed, per_row = PASS_SECONDS[role]
        self._passes += fixed + per_row * len(depths)
        self._scripting += perf_counter() - began
        return submit(segments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL, help="gives the tokenizer and the shapes")
    parser.add_argument("--agreement", type=float, default=0.76, help="of the draft's best token")
    parser.add_argument("--repeats", type=int, default=50)
    arguments = parser.parse_args()
    gpu, model = load_null_driver(), arguments.model
    with TemporaryDirectory() as scratch:
        for_cpu = export(Path(scratch, "cpu"), model, model)
        engines = export(
            Path(scratch, "tensorrt"), model, model, device="tensorrt", precision="fp16"
        )
        bundles = {"kernels": for_cpu, "fused": engines, "portable": engines}
        rigs = {
            route: Rig(gpu, open_bundle(folder), route, arguments.agreement)
            for route, folder in bundles.items()
        }
        results = {(route, mode): [] for route in rigs for mode in MODES}
        for _ in range(arguments.repeats):
            for route, mode in results:
                results[route, mode].append(rigs[route].time_rounds(mode))
    print(f"{processor_name()}; the median of {arguments.repeats} answers")
    for (route, mode), each in results.items():
        milliseconds, drafts, tokens = map(median, zip(*each, strict=True))
        print(f"{route:9}{mode:8}{milliseconds:7.3f} ms, {drafts:.1f} drafts, {tokens:.1f} tokens")


if __name__ == "__main__":
    main()
