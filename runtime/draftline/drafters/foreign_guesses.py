"""What a draft with another tokenizer expects next, spelled in the target's tokens."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from draftline.devices.base import Logits
from draftline.text.translation import Translation

_CONTENDERS = 8
# A completion this far below a certain token, as a logarithm, isn't worth spelling.
_LEAST_SCORE = -5.0


class Guess(NamedTuple):
    score: float
    """The logarithm of its odds against the draft's own spelling of the text so far."""
    tokens: tuple[int, ...]
    joined: int | None = None
    """The token that it would merge into with the target's last one."""


def next_tokens(translation: Translation, last: int, logits: Logits) -> Iterator[Guess]:
    """`last` is the target's token."""
    ids, scores = logits.top(_CONTENDERS)
    scores = scores - scores[0] + logits.logprob(int(ids[0]))
    for token, score in zip(ids.tolist(), scores.tolist(), strict=True):
        yield Guess(score, translation.to_target(token), translation.joined(last, token))


def completions(
    translation: Translation, last: int, spelled: Sequence[tuple[Logits, int]]
) -> Iterator[Guess]:
    """The target may stop inside one of the draft's tokens, as at " h" in " hobbit". Only the
    logits from before `spelled`, the draft's last tokens, can name that one."""
    written, log_chance = b"", 0.0
    for logits, token in reversed(spelled):
        written = translation.draft.bytes_of(token) + written
        log_chance += logits.logprob(token)
        row, ids = logits.full(), translation.draft.longer_than(written)
        ids = ids[ids < len(row)]
        scores = row[ids] - row[token] + (logits.logprob(token) - log_chance)
        likely = np.flatnonzero(scores > _LEAST_SCORE)
        for index in likely[np.argsort(-scores[likely])[:_CONTENDERS]]:
            rest = translation.draft.bytes_of(int(ids[index]))[len(written) :]
            yield Guess(float(scores[index]), translation.after(last, rest))
