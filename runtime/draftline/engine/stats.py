"""The statistics of one request."""

import math
from collections import Counter
from dataclasses import dataclass, field, fields
from typing import Any


@dataclass
class Stats:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Prompt tokens that another request had computed."""
    new_tokens: int = 0
    rounds: int = 0
    drafted_by_drafter: Counter[str] = field(default_factory=Counter)
    accepted_by_drafter: Counter[str] = field(default_factory=Counter)
    drafted_by_position: list[int] = field(default_factory=list)
    """The number of rounds that verified a first drafted token, a second, and so on."""
    accepted_by_position: list[int] = field(default_factory=list)
    prefill_seconds: float = 0.0
    first_token_seconds: float = 0.0
    decode_seconds: float = 0.0
    """Time in rounds: neither prefill, nor time that the caller spends between chunks."""
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0
    log_likelihood: float = 0.0

    @property
    def drafted(self) -> int:
        return sum(self.drafted_by_drafter.values())

    @property
    def accepted(self) -> int:
        return sum(self.accepted_by_drafter.values())

    @property
    def acceptance_by_position(self) -> list[float]:
        pairs = zip(self.accepted_by_position, self.drafted_by_position, strict=True)
        return [accepted / drafted for accepted, drafted in pairs]

    @property
    def acceptance_by_drafter(self) -> dict[str, float]:
        accepted = self.accepted_by_drafter
        return {name: accepted[name] / count for name, count in self.drafted_by_drafter.items()}

    @property
    def tokens_per_round(self) -> float:
        return self.new_tokens / self.rounds if self.rounds else 0.0

    @property
    def tokens_per_second(self) -> float:
        return self.new_tokens / self.decode_seconds if self.decode_seconds else 0.0

    @property
    def host_seconds(self) -> float:
        return self.decode_seconds - self.draft_seconds - self.verify_seconds

    @property
    def perplexity(self) -> float:
        """Of the answer, under the target."""
        # Capped where the exponential would overflow, which a large logit bias can cause.
        return math.exp(min(-self.log_likelihood / max(self.new_tokens, 1), 700))

    def to_dict(self) -> dict[str, Any]:
        """Every field and property, ready for JSON."""
        derived = [name for name, member in vars(Stats).items() if isinstance(member, property)]
        return {name: getattr(self, name) for name in [*(f.name for f in fields(self)), *derived]}
