"""Train a draft head, or distil the draft model, on the target's answers to your prompts."""

import argparse
from dataclasses import fields
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table

from draftline.errors import needs_extra
from draftline_cli.display import progress_bar

if TYPE_CHECKING:
    from draftline_export.training.job import Outcome

METHODS = ("distill", "medusa", "mtp", "dspark")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("method", choices=METHODS, metavar="METHOD", help=", ".join(METHODS))
    add("bundle", type=Path, metavar="BUNDLE", help="a folder that 'draftline export' wrote")
    add("--prompts", type=Path, required=True, metavar="FILE", help="JSON Lines or text")
    add("--minutes", type=float, required=True, metavar="M", help="for the whole job")
    add("--max-tokens", type=int, metavar="N", help="of each answer; default: 192")
    add("--raw", action="store_true", help="continue each prompt, with no chat template")
    add("--device", help="cpu or cuda, for torch; default: cuda if torch sees a GPU")
    add("--threads", type=int, metavar="N", help="default: the cores that this process may use")
    add("--work-dir", type=Path, metavar="DIR", help="default: BUNDLE.training, beside the bundle")
    add("--engine-cache", type=Path, metavar="DIR", help="for engines that a device builds")
    add("--target", metavar="ID_OR_DIR", help="where the target's checkpoint is now, if it moved")
    add("--draft", metavar="ID_OR_DIR", help="the same for the draft model, for distill")


def run(arguments: argparse.Namespace) -> int:
    began = perf_counter()
    with needs_extra("train"):
        from draftline_export.training.job import TrainingJob
        from draftline_export.training.request import Request

    flags = {field.name: getattr(arguments, field.name) for field in fields(Request)}
    request = Request(**{name: value for name, value in flags.items() if value is not None})
    outcome = TrainingJob(request, progress_bar(), perf_counter, began).run()
    print(
        f"{outcome.steps} steps on {outcome.answer_tokens} tokens of {outcome.answers} answers, "
        f"loss {outcome.first_loss:.3f} to {outcome.last_loss:.3f}, "
        f"in {outcome.seconds / 60:.1f} minutes"
    )
    Console().print(_compare(outcome, request.drafter))
    if outcome.added:
        print(f"added the drafter '{request.drafter}' to {request.bundle}")
        if not outcome.in_auto:
            print(f"'auto' was no faster with it, so only --drafter {request.drafter} uses it")
    else:
        print(f"left {request.bundle} unchanged, since its own '{request.drafter}' is no worse")
    print(f"the checkpoint is in {outcome.checkpoint}, and 'export --{request.role}' takes it")
    return 0


def _compare(outcome: "Outcome", drafter: str) -> Table:
    table = Table(f"on {outcome.after.prompts} held-out prompts", "before", "after", box=None)
    rows = (
        (f"{drafter}: tokens per round", "tokens_per_round", "{:.2f}"),
        (f"{drafter}: first draft accepted", "first_accepted", "{:.1%}"),
        ("auto: speed over plain decoding", "speedup", "{:.2f}x"),
    )
    for title, name, form in rows:
        figures = (getattr(side, name) for side in (outcome.before, outcome.after))
        table.add_row(
            title, *("-" if figure is None else form.format(figure) for figure in figures)
        )
    return table
