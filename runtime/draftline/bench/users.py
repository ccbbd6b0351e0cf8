"""Many users at once: each sends its next prompt as soon as its last answer ends."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from statistics import median
from time import perf_counter

from rich import box
from rich.table import Table

from draftline.bench.runner import BASELINE, Benchmark
from draftline.engine.results import Result
from draftline.inputs.prompt_files import PromptEntry

# Modes take turns on this many prompts for each user, so that a slow minute hits them all alike.
_PROMPTS_IN_A_TURN = 4


@dataclass(frozen=True)
class Turn:
    """One mode on one run of prompts, from an empty cache."""

    users: int
    mode: str
    seconds: float
    results: list[Result]
    speeds: list[float]
    same_ids: list[bool]
    """As `drafter="none"`. Empty where nothing is promised."""


@dataclass(frozen=True)
class LoadFigures:
    users: int
    mode: str
    total_tokens_per_second: float
    """All the new tokens over the wall time, with prefill."""
    speedup: float
    user_tokens_per_second: float
    """The median answer's tokens, over the time from its request to its end."""
    first_token_seconds: float
    longest_first_token_seconds: float
    tokens_per_round: float


def split_prompts(prompts: Sequence[PromptEntry], users: int) -> list[Sequence[PromptEntry]]:
    """Into runs of about equal length. With more users than prompts, the prompts repeat."""
    enough = [prompts[index % len(prompts)] for index in range(max(users, len(prompts)))]
    count = max(1, len(enough) // (_PROMPTS_IN_A_TURN * users))
    return [enough[index::count] for index in range(count)]


def measure_users(
    benchmark: Benchmark, prompts: Sequence[PromptEntry], users: int, turn: int
) -> Iterator[Turn]:
    texts, timed = [benchmark.encode(entry) for entry in prompts], {}
    for mode in benchmark.modes_in_order(turn):
        benchmark.forget_texts()
        with benchmark.generator(mode) as generate, ThreadPoolExecutor(users) as clients:
            began = perf_counter()
            answers = list(clients.map(partial(_timed, generate), texts))
            timed[mode] = perf_counter() - began, answers
    exact = [result for result, _ in timed.get("none", timed[BASELINE])[1]]
    for mode in benchmark.modes:
        seconds, answers = timed[mode]
        results, speeds = [result for result, _ in answers], [speed for _, speed in answers]
        same = [a.token_ids == b.token_ids for a, b in zip(results, exact, strict=True)]
        yield Turn(
            users, mode, seconds, results, speeds, same if benchmark.is_promised(mode) else []
        )


def summarize_users(turns: Sequence[Turn]) -> list[LoadFigures]:
    groups: dict[tuple[int, str], list[Turn]] = {}
    for turn in turns:
        groups.setdefault((turn.users, turn.mode), []).append(turn)
    figures = []
    for (users, mode), group in groups.items():
        stats = [result.stats for turn in group for result in turn.results]
        waits = [each.first_token_seconds for each in stats]
        figures.append(
            LoadFigures(
                users,
                mode,
                total_tokens_per_second=_total_speed(group),
                speedup=_total_speed(group) / _total_speed(groups[users, BASELINE]),
                user_tokens_per_second=median(speed for turn in group for speed in turn.speeds),
                first_token_seconds=median(waits),
                longest_first_token_seconds=max(waits),
                tokens_per_round=sum(s.new_tokens for s in stats) / sum(s.rounds for s in stats),
            )
        )
    return figures


def make_users_table(figures: Sequence[LoadFigures]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, caption="speeds include prefill; waits are in seconds")
    headings = ("total tokens/s", "over plain", "each user's", "first token", "longest wait")
    for heading in ("users", "mode", *headings):
        table.add_column(heading, justify="right")
    for row in figures:
        table.add_row(
            str(row.users),
            row.mode,
            f"{row.total_tokens_per_second:.1f}",
            f"{row.speedup:.2f}x",
            f"{row.user_tokens_per_second:.1f}",
            f"{row.first_token_seconds:.2f}",
            f"{row.longest_first_token_seconds:.2f}",
        )
    return table


def _timed(generate: Callable[[list[int]], Result], prompt: list[int]) -> tuple[Result, float]:
    began = perf_counter()
    result = generate(prompt)
    return result, result.stats.new_tokens / (perf_counter() - began)


def _total_speed(turns: Sequence[Turn]) -> float:
    tokens = sum(result.stats.new_tokens for turn in turns for result in turn.results)
    return tokens / sum(turn.seconds for turn in turns)
