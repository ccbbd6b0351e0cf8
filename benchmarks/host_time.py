"""The host's time for a greedy round with K = 4, over a CUDA driver that does nothing.

All of Draftline's own work is timed, with its calls through cuda-bindings: four draft passes, one
verify pass, acceptance and detokenizing. A real driver's launch and wake-up times are not.
It needs a C compiler and no GPU:

    pip install -r tests/gpu/requirements.txt
    python benchmarks/host_time.py
"""

import argparse
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from draftline import Pipeline
from draftline.api import loading
from draftline.backends.gpu.driver import Gpu
from draftline.bundle.folder import Bundle, open_bundle
from draftline.system.machine import processor_name
from gpu.null_gpu import load_null_driver, null_backend
from support.bundles import REAL_MODEL, export

PROMPT = list(range(10, 138))
NEW_TOKENS = 250
MODES = {
    "K = 4": {"drafter": "model", "draft_length": 4},
    "plain": {"drafter": "none"},
}


def open_pipeline(gpu: Gpu, bundle: Bundle, graph: str) -> Pipeline:
    settings = loading.choose_settings(bundle)
    models = bundle.manifest.models
    backends = {role: null_backend(gpu, bundle, settings, role, graph) for role in models}
    with patch.object(loading, "open_backends", return_value=backends):
        return loading.load_parts(bundle, settings).pipeline


def round_milliseconds(pipeline: Pipeline, mode: str) -> float:
    began = perf_counter()
    stats = pipeline.generate(PROMPT, max_tokens=NEW_TOKENS, **MODES[mode]).stats
    seconds = perf_counter() - began - stats.prefill_seconds
    assert stats.rounds == NEW_TOKENS // (1 + MODES[mode].get("draft_length", 0))
    return 1000 * seconds / stats.rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL, help="gives the tokenizer and the shapes")
    parser.add_argument("--repeats", type=int, default=100)
    arguments = parser.parse_args()
    gpu = load_null_driver()
    with TemporaryDirectory() as scratch:
        folder, model = Path(scratch, "bundle"), arguments.model
        bundle = open_bundle(export(folder, model, model, device="tensorrt", precision="fp16"))
        pipelines = {graph: open_pipeline(gpu, bundle, graph) for graph in ("portable", "fused")}
        times = {(graph, mode): [] for graph in pipelines for mode in MODES}
        for _ in range(arguments.repeats):
            for graph, mode in times:
                times[graph, mode].append(round_milliseconds(pipelines[graph], mode))
    print(f"{processor_name()}; the median of {arguments.repeats} answers")
    for (graph, mode), each in times.items():
        print(f"{graph:9}{mode:6}{median(each):7.3f} ms a round")


if __name__ == "__main__":
    main()
