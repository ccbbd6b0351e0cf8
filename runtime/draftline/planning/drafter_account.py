"""What a drafter's steps have cost, and won, lately."""

from draftline.planning.drafter import Drafter

# The share of time that a drafter which doesn't pay may spend on finding out whether it now does.
_PROBE_SHARE = 0.015
_MOST_SAVED_STEPS = 8
_SMOOTHING = 0.05
_WARM_UP_STEPS = 3
_TOKENS_IN_A_STEP = 8  # catching up by this many costs about as much as a step


class DrafterAccount:
    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter
        self.step_seconds = 0.0
        self.probe_credit = 0.0
        self._steps = 0
        # Averages for a step: the chance that the round would have ended on the nodes that it
        # extended, and the expected tokens that it added.
        self._offered = self._won = 0.1
        self._catch_up_seconds_per_token: float | None = None
        self._tokens: list[int] = []
        self._seen = 0
        self._idle_rounds = 0

    @property
    def payoff(self) -> float:
        """The tokens that a step adds at a node where the round was certain to end."""
        return self._won / self._offered

    @property
    def is_behind(self) -> bool:
        return self._idle_rounds > 1 and len(self._tokens) - self._seen > _TOKENS_IN_A_STEP

    def can_probe(self) -> bool:
        """Once a round, and only when the cost of catching up too has been saved."""
        per_token = self._catch_up_seconds_per_token or self.step_seconds / _TOKENS_IN_A_STEP
        cost = self.step_seconds + per_token * (len(self._tokens) - self._seen)
        return self._idle_rounds > 0 and (self.probe_credit >= cost or self._steps < _WARM_UP_STEPS)

    def begin_round(self, tokens: list[int]) -> None:
        if tokens is not self._tokens:  # a new request, which every drafter has just prefilled
            self._tokens, self._seen, self._idle_rounds = tokens, len(tokens), 0
        self._idle_rounds += 1

    def end_round(self, seconds: float, saved_seconds: float) -> None:
        """A probe that hits earns the next one at once."""
        earned = _PROBE_SHARE * seconds + saved_seconds / 2
        most = _MOST_SAVED_STEPS * self.step_seconds + _PROBE_SHARE * seconds
        self.probe_credit = min(self.probe_credit + earned, most)

    def record_catch_up(self, seconds: float) -> None:
        tokens = len(self._tokens) - self._seen
        # Every pass costs about a step, however few its tokens.
        self._catch_up_seconds_per_token = max(0.0, seconds - self.step_seconds) / tokens

    def record_step(self, seconds: float, offered: float, won: float) -> None:
        self._steps += 1
        if self._steps <= _WARM_UP_STEPS:  # first calls are slow, and would shut a good drafter out
            self.step_seconds = min(seconds, self.step_seconds or seconds)
        else:
            bounded = min(seconds, 2 * self.step_seconds)
            self.step_seconds += _SMOOTHING * (bounded - self.step_seconds)
        self._offered += _SMOOTHING * (offered - self._offered)
        self._won += _SMOOTHING * (won - self._won)
        self._seen, self._idle_rounds = len(self._tokens), 0
