"""A request in progress."""

from collections.abc import Callable, Iterator
from itertools import chain
from time import perf_counter

from draftline.api.turns import Turns
from draftline.engine.loop import Loop
from draftline.engine.results import Chunk, Result
from draftline.engine.stats import Stats
from draftline.errors import DraftlineError


class Stream:
    """An iterator of chunks, one for each token. It works only while it is being read."""

    def __init__(
        self,
        loop: Loop,
        seed: int,
        with_logprobs: bool,
        turns: Turns,
        check_open: Callable[[], None],
    ) -> None:
        self._loop = loop
        self._answer = loop.answer
        self._seed = seed
        self._with_logprobs = with_logprobs
        self._turns = turns
        self._check_open = check_open
        self._closed = False

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Chunk:
        answer = self._answer
        if not (answer.unread or answer.finish_reason or self._closed):
            try:
                with self._turns.take(self):
                    self._advance()
            except BaseException:
                self.close()
                raise
            if answer.finish_reason or self._closed:
                self._turns.give_up(self)
        if self._closed or not answer.unread:
            raise StopIteration
        return answer.unread.popleft()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the request, from any thread, within a round or a prefill chunk."""
        self._closed = True
        self._turns.give_up(self)

    @property
    def result(self) -> Result:
        answer = self._answer
        if not (answer.finish_reason or self._closed):
            raise DraftlineError("a stream has no result until it is read to its end, or closed")
        chunks = answer.chunks
        return Result(
            text="".join(chunk.text for chunk in chunks),
            token_ids=[chunk.token_id for chunk in chunks],
            finish_reason=answer.finish_reason or "cancelled",
            seed=self._seed,
            logprobs=[c.logprob for c in chunks if c.logprob] if self._with_logprobs else None,
            stats=answer.stats,
        )

    def _advance(self) -> None:
        self._check_open()
        stats, began = self._answer.stats, perf_counter()
        first = not stats.rounds
        prefix = self._answer.tokens[:-1]
        # After the first round there is work here only if another request took the cache.
        if not self._closed and (first or self._loop.target.tokens != prefix):
            if first:
                stats.cached_tokens = self._loop.target.rewind(prefix)
            drafters = (drafter.prefill(prefix) for drafter in self._loop.drafters)
            for _ in chain(self._loop.target.prefill(prefix), *drafters):
                if self._closed:
                    break
            stats.prefill_seconds += perf_counter() - began
        if not self._closed:
            self._loop.run_round()
            if first:
                stats.first_token_seconds = perf_counter() - began


def by_round(stream: Stream) -> Iterator[tuple[list[Chunk], Stats]]:
    """Each round's chunks together, and the statistics so far, which the next round changes."""
    answer = stream._answer
    for first in stream:
        chunks = [first, *answer.unread]
        answer.unread.clear()
        yield chunks, answer.stats
