"""A request for the log-probability of each token of a given text."""

from collections.abc import Sequence

from draftline.backends.base import Output, Segment
from draftline.engine.request import Request
from draftline.engine.results import Logprob, logprob_of
from draftline.engine.stats import Stats


class Scoring(Request):
    """It reads its prompt as any request does, and holds one chunk's logits at a time."""

    def __init__(self, tokens: list[int], top_count: int) -> None:
        super().__init__(tokens, Stats(prompt_tokens=len(tokens)))
        self.entries: list[Logprob] = []
        self._top_count = top_count

    @property
    def is_complete(self) -> bool:
        return len(self.entries) == len(self.tokens) - 1

    def reusable_prefix(self) -> list[int]:
        return self.tokens[: len(self.entries)]  # a cache holds no logits

    def next_chunk(self, rows: int, wanted: Sequence[int] = ()) -> Segment:
        if not (backend := self.cache.backend).is_paged:
            rows = min(rows, backend.max_rows)
        return super().next_chunk(rows, range(len(self.entries) - self.cache.length, rows))

    def accept_chunk(self, chunk: Segment, output: Output) -> None:
        super().accept_chunk(chunk, output)
        for logits in output.logits:
            token = self.tokens[len(self.entries) + 1]
            self.entries.append(logprob_of(token, logits, self._top_count))
