"""What a request returns."""

from dataclasses import dataclass

from draftline.backends.base import Logits
from draftline.engine.stats import Stats


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the target, before penalties, bias and temperature."""

    token_id: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens at this position, best first."""


def logprob_of(token: int, logits: Logits, top_count: int) -> Logprob:
    top = logits.top(top_count)[0].tolist() if top_count else []
    return Logprob(token, logits.logprob(token), {other: logits.logprob(other) for other in top})


@dataclass(frozen=True)
class Chunk:
    """One new token. `text` is empty while a character or a possible stop is incomplete."""

    text: str
    token_id: int
    source: str
    """The drafter that proposed the token, or "target"."""
    logprob: Logprob | None = None


@dataclass(frozen=True)
class Result:
    text: str
    token_ids: list[int]
    """The new tokens, with the end token or the tokens of the stop string."""
    finish_reason: str
    """One of "stop", "length" and "cancelled"."""
    seed: int
    logprobs: list[Logprob] | None
    stats: Stats
