"""Runs every mode on each prompt in turn, so that a slow minute hits them all alike."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, runtime_checkable

from draftline.api.loading import Loaded
from draftline.backends.base import Backend
from draftline.bench.power import find_power_meter
from draftline.engine.results import Result
from draftline.engine.stats import Stats
from draftline.errors import PromptError
from draftline.inputs.options import Options
from draftline.inputs.prompt_files import PromptEntry

BASELINE = "plain"
_WARM_UP_TOKENS = 8


@runtime_checkable
class _Padding(Protocol):
    pads_passes: bool


@dataclass(frozen=True)
class Run:
    line: int
    task: str
    mode: str
    stats: Stats
    same_ids: bool | None
    """As `drafter="none"`. None where nothing is promised."""
    decode_joules: float | None = None
    """The run's mean power, times its decode time."""


class Benchmark:
    def __init__(
        self, loaded: Loaded, options: Options, drafters: Sequence[str], *, raw: bool
    ) -> None:
        self._loaded = loaded
        self._raw = raw
        self._target = loaded.backends["target"]
        self.meter = find_power_meter(loaded.bundle.manifest.device)
        # One seed, so that every mode writes the same text.
        self.options = options = replace(options, seed=options.seed or 0)
        self._comparable = options.acceptance == "coupled" or not options.temperature
        plain = replace(options, drafter="none", draft_length=None)
        self.modes = {BASELINE: plain}
        if isinstance(self._target, _Padding) or "none" in drafters:
            self.modes["none"] = plain
        self.modes |= {name: replace(options, drafter=name) for name in drafters if name != "none"}

    def prepare(self, prompts: Sequence[PromptEntry]) -> None:
        """Refuses any prompt that won't run, and then pays each mode's first-call costs."""
        for entry in prompts:
            try:
                self._loaded.pipeline.stream(self._encode(entry), self.modes[BASELINE]).close()
            except PromptError as error:
                raise PromptError(f"the prompt on line {entry.line}: {error}") from error
        for mode, options in self.modes.items():
            short = replace(options, max_tokens=_WARM_UP_TOKENS)
            self._generate(self._encode(prompts[0])[-_WARM_UP_TOKENS:], mode, short)

    def measure(self, entry: PromptEntry, turn: int) -> list[Run]:
        """`turn` rotates the order, so that no mode always follows the prefill."""
        tokens, names = self._encode(entry), list(self.modes)
        order = names[turn % len(names) :] + names[: turn % len(names)]
        results: dict[str, Result] = {}
        joules: dict[str, float] = {}
        for mode in order:
            generate = partial(self._generate, tokens, mode, self.modes[mode])
            if self.meter:
                results[mode], watts = self.meter.measure(generate)
                joules[mode] = watts * results[mode].stats.decode_seconds
            else:
                results[mode] = generate()
        exact = results.get("none", results[BASELINE]).token_ids
        runs = []
        for mode in names:
            promised = self._comparable and mode not in (BASELINE, "none")
            same = results[mode].token_ids == exact if promised else None
            stats = results[mode].stats
            runs.append(Run(entry.line, entry.task, mode, stats, same, joules.get(mode)))
        return runs

    def _encode(self, entry: PromptEntry) -> list[int]:
        prompt = entry.text if self._raw else [{"role": "user", "content": entry.text}]
        return self._loaded.tokenizer.encode_prompt(prompt)

    def _generate(self, tokens: list[int], mode: str, options: Options) -> Result:
        with _padding(self._target, mode != BASELINE):
            return self._loaded.pipeline.generate(tokens, options)


@contextmanager
def _padding(backend: Backend, enabled: bool) -> Iterator[None]:
    """The baseline is the fastest plain decoding, without the padding that keeps stock exact."""
    if enabled or not isinstance(backend, _Padding):
        yield
        return
    backend.pads_passes = False
    try:
        yield
    finally:
        backend.pads_passes = True
