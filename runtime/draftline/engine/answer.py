"""The answer as it grows. Drafted or not, every token passes through here alone."""

from collections.abc import Collection

from draftline.backends.base import Logits
from draftline.engine.results import Chunk, logprob_of
from draftline.engine.stats import Stats
from draftline.inputs.options import Options
from draftline.text.detokenizer import Detokenizer
from draftline.text.stops import StopScanner


class Answer:
    def __init__(
        self,
        prompt: list[int],
        options: Options,
        detokenizer: Detokenizer,
        end_tokens: Collection[int],
        max_context: int,
    ) -> None:
        self.tokens = list(prompt)
        """The prompt, then the answer."""
        self.chunks: list[Chunk] = []
        self.finish_reason: str | None = None
        self.stats = Stats(prompt_tokens=len(prompt))
        self._max_length = min(max_context, len(prompt) + (options.max_tokens or max_context))
        self.top_count = options.logprobs
        self._detokenizer = detokenizer
        self._stops = StopScanner(options.stop or ())
        self._end_tokens = end_tokens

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
        text = self._stops.push(text + self._detokenizer.flush() if is_last else text)
        if is_last or self._stops.stopped:
            text += self._stops.flush()
            self.finish_reason = "stop" if is_end or self._stops.stopped else "length"

        detail = None if self.top_count is None else logprob_of(token, logits, self.top_count)
        self.chunks.append(Chunk(text, token, source, detail))
