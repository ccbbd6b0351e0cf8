"""The answer as it grows. Drafted or not, every token passes through here alone."""

from collections.abc import Collection
from typing import Protocol

from draftline.devices.base import Logits
from draftline.engine.results import Chunk, Parts, logprob_of
from draftline.engine.stats import Stats
from draftline.inputs.options import Options
from draftline.text.detokenizer import Detokenizer


class Reader(Protocol):
    """Sorts an answer's text into its parts, and finds its stop."""

    @property
    def stopped(self) -> str | None: ...

    @property
    def ended_on_call(self) -> bool: ...

    def push(self, text: str, *, is_last: bool, may_stop: bool) -> Parts: ...


class Answer:
    def __init__(
        self,
        prompt: list[int],
        options: Options,
        detokenizer: Detokenizer,
        end_tokens: Collection[int],
        max_context: int,
        reader: Reader,
    ) -> None:
        self.tokens = list(prompt)
        """The prompt, then the answer."""
        self.chunks: list[Chunk] = []
        self.finish_reason: str | None = None
        self.stats = Stats(prompt_tokens=len(prompt))
        self._max_length = min(max_context, len(prompt) + (options.max_tokens or max_context))
        self.top_count = options.logprobs
        self._detokenizer = detokenizer
        self.reader = reader
        self._end_tokens = () if options.ignore_eos else end_tokens
        self._min_tokens = options.min_tokens

    @property
    def remaining(self) -> int:
        return self._max_length - len(self.tokens)

    def append(self, token: int, logits: Logits, source: str) -> None:
        logprob = logits.logprob(token)
        self.tokens.append(token)
        self.stats.new_tokens += 1
        self.stats.log_likelihood += logprob

        is_end = token in self._end_tokens
        text = "" if is_end else self._detokenizer.push(token)
        is_last = is_end or not self.remaining
        text += self._detokenizer.flush() if is_last else ""
        reader, may_stop = self.reader, self.stats.new_tokens > self._min_tokens
        parts = reader.push(text, is_last=is_last, may_stop=may_stop)
        if is_end or reader.stopped:
            self.finish_reason = "tool_calls" if reader.ended_on_call else "stop"
        elif is_last:
            self.finish_reason = "length"

        detail = None if self.top_count is None else logprob_of(token, logits, self.top_count)
        self.chunks.append(
            Chunk(parts.text, token, source, detail, parts.reasoning, parts.tool_calls)
        )
