"""How memory and host time grow when the prompt is ten times longer, beside the model's own work.

Host time is a request's time outside the models' passes: the template, tokenizing, lookup,
planning and acceptance. Each run is a fresh process, so that its peak memory is its own.
It reads /proc, so it needs Linux.

    python benchmarks/long_prompt.py [BUNDLE]
"""

import argparse
import random
import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

from draftline.api.loading import choose_settings, load_parts
from draftline.bundle.folder import open_bundle
from draftline.devices.base import Finished
from draftline.system.machine import processor_name
from draftline_export.export import export_bundle
from draftline_export.recipe import Recipe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 64
FIGURES = {
    "prompt tokens": "{:.0f}",
    "model seconds": "{:.2f}",
    "host seconds": "{:.4f}",
    "cache MB": "{:.1f}",
    "added MB": "{:.1f}",
}


def logbook(entries: int) -> list[dict[str, str]]:
    choose = random.Random(0).choice
    ships = ("trawler", "ferry", "yacht", "tanker", "dredger")
    events = ("left the harbour", "anchored in the bay", "asked for a pilot", "lost a net")
    lines = (f"Day {day}: a {choose(ships)} {choose(events)}." for day in range(entries))
    return [{"role": "user", "content": "\n".join([*lines, "Summarize this logbook."])}]


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 976.5625


def measure(folder: Path, entries: int, threads: int | None) -> list[float]:
    bundle = open_bundle(folder)
    loaded = load_parts(bundle, choose_settings(bundle, threads))
    passes: list[float] = []

    def timed(run):
        def call(*arguments):
            began = perf_counter()
            result = Finished(run(*arguments).wait())
            passes.append(perf_counter() - began)
            return result

        return call

    for device in loaded.devices.values():
        device.submit = timed(device.submit)
    options = {
        "max_tokens": NEW_TOKENS,
        "logit_bias": dict.fromkeys(loaded.tokenizer.end_tokens, -100),
    }
    loaded.pipeline.generate("Once upon a time", **options)  # it makes the weights resident
    passes.clear()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    resident, began = megabytes("VmRSS"), perf_counter()
    stats = loaded.pipeline.generate(logbook(entries), **options).stats
    seconds, added = perf_counter() - began, megabytes("VmHWM") - resident
    position_bytes = sum(
        2
        * model.layers
        * model.kv_heads
        * model.head_dim
        * loaded.devices[role].cache_type.itemsize
        for role, model in bundle.manifest.models.items()
    )
    cache = stats.prompt_tokens * position_bytes / 1e6
    return [stats.prompt_tokens, sum(passes), seconds - sum(passes), cache, added]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", nargs="?", type=Path, help=f"for the CPU; default: {MODEL}")
    parser.add_argument("--entries", type=int, default=20, help="of the usual prompt's logbook")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    sizes = (arguments.entries, round(10.5 * arguments.entries))  # the template doesn't grow
    runs = {size: [] for size in sizes}
    with TemporaryDirectory() as scratch:
        folder = arguments.bundle or Path(scratch, "bundle")
        if not arguments.bundle:
            export_bundle(Recipe(target=MODEL, draft=MODEL, draft_precision="int4"), folder)
        for size in sizes * arguments.repeats:
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                runs[size].append(process.submit(measure, folder, size, arguments.threads).result())
    usual, long = ([median(column) for column in zip(*runs[size], strict=True)] for size in sizes)
    print(f"{processor_name()}; the median of {arguments.repeats} runs of {NEW_TOKENS} new tokens")
    print(f"{'':16}{'usual':>10}{'long':>10}{'growth':>10}")
    for (name, form), before, after in zip(FIGURES.items(), usual, long, strict=True):
        print(f"{name:16}{form.format(before):>10}{form.format(after):>10}{after / before:9.1f}x")


if __name__ == "__main__":
    main()
