"""What the planner and a sequence tell each other."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from draftline.planning.calibration import Calibration
from draftline.planning.drafter import Session
from draftline.planning.tree import Node, Tree

_SMOOTHING = 0.05


@dataclass
class Pace:
    """Recent averages for a round. Time is in plain passes, so that they survive throttling."""

    tokens: float = 1.5
    passes: float = 1.0

    @property
    def speedup(self) -> float:
        return max(1.0, self.tokens / self.passes)

    def record(self, tokens: int, passes: float) -> None:
        self.tokens += _SMOOTHING * (tokens - self.tokens)
        self.passes += _SMOOTHING * (min(passes, 3 * self.passes) - self.passes)


@dataclass(eq=False)
class Style:
    """What has been learned from requests that draft and sample alike."""

    calibration: Calibration = field(default_factory=Calibration)
    paces: defaultdict[int, Pace] = field(default_factory=lambda: defaultdict(Pace))
    """By the band of the load."""


@dataclass(eq=False)
class RoundPlan:
    """One sequence's round."""

    tree: Tree
    sessions: Mapping[str, Session]
    style: Style | None
    """None where K is fixed."""
    remaining: int
    """The most tokens that the sequence may still write."""
    nodes: list[Node] = field(default_factory=list)
    """What the planner chose to verify."""
    error: BaseException | None = None
    outcome: dict[Node, int] = field(default_factory=dict)
    """The token that followed each node of the accepted path."""
