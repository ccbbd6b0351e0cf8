"""The target's answers on disk, with its states and its likeliest tokens at each position."""

from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from random import Random
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch.nn.utils.rnn import pad_sequence

from draftline.errors import TrainingError
from draftline.system.whole_files import staged_file
from draftline_export.models.network import Architecture
from draftline_export.training.compute import Array
from draftline_export.training.saving import saving

LABELS = 32
"""How many of the target's likeliest tokens are recorded."""

_SORTED_TOGETHER = 64
_RECORDS = ("tokens", "states", "ids", "logprobs")


def recorded_taps(target: Architecture) -> list[int]:
    """Enough for every method, so that they can share their answers."""
    layers = len(target.blocks)
    return sorted({layers // 2, 3 * layers // 4, layers})


class TaughtAnswer(NamedTuple):
    """A prompt and its answer. Each array has a row for each token."""

    prompt_length: int
    tokens: Array
    states: Array
    ids: Array
    logprobs: Array
    """Of `ids` as the next token, from the prompt's last token on."""


class Batch(NamedTuple):
    """Answers, padded on the right."""

    labelled: Array
    tokens: Array
    states: Array
    ids: Array
    logprobs: Array

    @property
    def positions(self) -> Array:
        return torch.arange(self.tokens.shape[1], device=self.tokens.device)[None]

    @property
    def causal(self) -> Array:
        return self.positions[:, :, None] >= self.positions[:, None]


class Corpus:
    """Its files are mapped, so it may be larger than memory."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.answers: list[TaughtAnswer] = []
        self.seconds = 0.0
        """That writing them took."""
        self._files = 0
        folder.mkdir(parents=True, exist_ok=True)
        while self._next_file.is_file():
            self._read_next()

    @property
    def written_tokens(self) -> int:
        return sum(len(answer.tokens) - answer.prompt_length + 1 for answer in self.answers)

    def add(self, answers: Sequence[TaughtAnswer], seconds: float) -> None:
        tensors = {name: torch.cat([getattr(a, name) for a in answers]) for name in _RECORDS}
        tensors["lengths"] = torch.tensor([(a.prompt_length, len(a.tokens)) for a in answers])
        tensors["seconds"] = torch.tensor([seconds])
        with saving(self._next_file), staged_file(self._next_file) as path:
            save_file(tensors, path)
        self._read_next()

    def batches(self, tokens: int, device: str, skipped: int) -> Iterator[Batch]:
        """Endless, and always in the same order, so that a resumed job can skip ahead."""
        groups = (group for epoch in count() for group in self._groups(tokens, Random(epoch)))
        for index, group in enumerate(groups):
            if index >= skipped:
                yield _pad(group, device)

    def _groups(self, tokens: int, random: Random) -> list[list[TaughtAnswer]]:
        """Of about `tokens` each, and of like lengths, so that little is padding."""
        answers = random.sample(self.answers, len(self.answers))
        groups: list[list[TaughtAnswer]] = [[]]
        for start in range(0, len(answers), _SORTED_TOGETHER):
            pool = sorted(answers[start : start + _SORTED_TOGETHER], key=lambda a: len(a.tokens))
            for answer in pool[:: -1 if start // _SORTED_TOGETHER % 2 else 1]:
                if sum(len(member.tokens) for member in groups[-1]) >= tokens:
                    groups.append([])
                groups[-1].append(answer)
        return random.sample(groups, len(groups))

    @property
    def _next_file(self) -> Path:
        return self.folder / f"{self._files:05}.safetensors"

    def _read_next(self) -> None:
        try:
            tensors = load_file(self._next_file)
        except SafetensorError as error:
            raise TrainingError(f"{self._next_file} is damaged ({error}); delete it") from error
        prompts, lengths = tensors["lengths"].T.tolist()
        records = (tensors[name].split(lengths) for name in _RECORDS)
        self.answers += [TaughtAnswer(*fields) for fields in zip(prompts, *records, strict=True)]
        self.seconds += tensors["seconds"].item()
        self._files += 1


def _pad(answers: list[TaughtAnswer], device: str) -> Batch:
    labelled = [torch.arange(1, len(a.tokens) + 1) >= a.prompt_length for a in answers]
    records = [labelled, *([getattr(answer, name) for answer in answers] for name in _RECORDS)]
    return Batch(*(pad_sequence(record, batch_first=True).to(device) for record in records))
