"""Measure each drafter against plain decoding, interleaved."""

import argparse
import json
import sys
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rich.console import Console

import draftline.bench
from draftline.api.loading import Loaded
from draftline.bench.plot import draw_ratios
from draftline.bench.report import Summary, make_table, summarize
from draftline.bench.runner import BASELINE, Benchmark
from draftline.bundle.head_format import MARKOV
from draftline.cli.arguments import (
    add_bundle_arguments,
    add_option_arguments,
    load_bundle,
    read_options,
)
from draftline.cli.display import progress_bar
from draftline.inputs.prompt_files import read_prompts
from draftline.inputs.validation import check_integer
from draftline.system import jetson
from draftline.system.machine import processor_name

BUILT_IN_PROMPTS = Path(draftline.bench.__file__).with_name("prompts.jsonl")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_bundle_arguments(parser)
    add_option_arguments(parser, max_tokens=128)
    add = parser.add_argument
    add("--prompts", type=Path, default=BUILT_IN_PROMPTS, metavar="FILE", help="JSON Lines or text")
    add("--limit", type=int, metavar="N", help="use the first N prompts")
    add("--raw", action="store_true", help="continue each prompt, with no chat template")
    add("--drafter", dest="drafters", action="append", metavar="NAME", help="default: each one")
    add("--json", action="store_true", help="print the JSON instead of the table")
    add(
        "-o",
        "--output",
        type=Path,
        default=Path("bench-results"),
        metavar="DIR",
        help="the folder for the JSON and the plot; default: %(default)s",
    )


def run(arguments: argparse.Namespace) -> int:
    options = read_options(arguments)
    limit = None if arguments.limit is None else check_integer("--limit", arguments.limit, 1)
    prompts = read_prompts(arguments.prompts)[:limit]
    loaded = load_bundle(arguments)
    with loaded.pipeline as pipeline:
        drafters = arguments.drafters or [*pipeline.drafters, "auto"]
        benchmark = Benchmark(loaded, options, drafters, raw=arguments.raw)
        benchmark.prepare(prompts)
        stem = _unused_stem(arguments.output, loaded.bundle.folder.name)
        progress = progress_bar()
        progress.live.auto_refresh = False  # a drawing thread would take time from the runs
        with progress:
            task, runs = progress.add_task("prompts", total=len(prompts)), []
            for turn, entry in enumerate(prompts):
                runs += benchmark.measure(entry, turn)
                progress.update(task, advance=1, refresh=True)

    summary, setup = summarize(runs), _describe(loaded, benchmark)
    each_run = [vars(run) | {"stats": run.stats.to_dict()} for run in runs]
    fields = {**setup, "options": asdict(benchmark.options), **asdict(summary), "runs": each_run}
    report = json.dumps(fields, indent=2)
    if arguments.json:
        print(report)
    else:
        _print_summary(summary, setup)
    Path(f"{stem}.json").write_text(report + "\n")
    Path(f"{stem}.svg").write_text(_plot(summary, setup), encoding="utf-8")
    print(f"wrote {stem}.json and {stem}.svg", file=sys.stderr)
    return 0


def _unused_stem(folder: Path, name: str) -> Path:
    """An earlier result is never overwritten."""
    folder.mkdir(parents=True, exist_ok=True)
    stem, number = folder / name, 1
    while any(Path(f"{stem}.{suffix}").exists() for suffix in ("json", "svg")):
        number += 1
        stem = folder / f"{name}-{number}"
    return stem


def _describe(loaded: Loaded, benchmark: Benchmark) -> dict[str, Any]:
    models = {
        role: f"{Path(model.source).name} in {model.precision}"
        for role, model in loaded.bundle.manifest.models.items()
        if not (model.head and model.head.kind == MARKOV)
    }
    return {
        "draftline": version("draftline"),
        "processor": processor_name(),
        "backend": loaded.backends["target"].description,
        "power_mode": jetson.power_mode(),
        "energy_source": benchmark.meter.source if benchmark.meter else None,
        "models": models,
    }


def _print_summary(summary: Summary, setup: dict[str, Any]) -> None:
    target, *drafts = setup["models"].values()
    print(f"{target}, drafted by {', '.join(drafts)}" if drafts else target)
    print(f"{setup['processor']}; {setup['backend']}")
    Console().print(make_table(summary))
    print(f"prefill, which these speeds exclude: {summary.prefill_tokens_per_second:.0f} tokens/s")
    if setup["energy_source"]:
        joules = (f"{mode} {each.joules_per_token:.3g}" for mode, each in summary.overall.items())
        print(f"joules per token ({setup['energy_source']}): {', '.join(joules)}")
    if summary.compared_runs:
        print(f"same ids as plain decoding: {summary.same_runs} of {summary.compared_runs} runs")


def _plot(summary: Summary, setup: dict[str, Any]) -> str:
    groups = [
        (task, {mode: figure.speedup for mode, figure in figures.items() if mode != BASELINE})
        for task, figures in summary.rows()
    ]
    title = f"Speed-up over plain decoding: {setup['models']['target']}"
    return draw_ratios(title, f"{setup['processor']}; {setup['backend']}", groups)
