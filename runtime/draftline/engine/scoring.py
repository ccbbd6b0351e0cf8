"""A request for the log-probability of each token of a given text, and for no answer."""

from draftline.engine.request import Request
from draftline.engine.stats import Stats


class Scoring(Request):
    def __init__(self, tokens: list[int], top_count: int) -> None:
        super().__init__(tokens, Stats(prompt_tokens=len(tokens)))
        self.score_prompt(top_count)

    @property
    def is_complete(self) -> bool:
        return self.scored_until is None

    def reusable_prefix(self) -> list[int]:
        return self.tokens[: len(self.scores)]
