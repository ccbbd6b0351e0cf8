"""The interface of a drafter."""

from collections.abc import Iterator
from typing import Protocol

from draftline.planning.tree import Node, Tree


class Drafter(Protocol):
    """Extends a round's tree one step at a time, for as long as the planner finds that it pays.

    `tree.tokens` tells it what was kept. It may serve another request in the next round.
    """

    name: str

    def prefill(self, tokens: list[int]) -> Iterator[None]:
        """Catches up with `tokens`, yielding now and then so that the caller can give up."""

    def frontier(self, tree: Tree) -> list[Node]:
        """The nodes, from `tree.open_nodes`, that its next step would extend. It costs little."""

    def extend(self, tree: Tree, frontier: list[Node]) -> None:
        """Takes the step, and calls `tree.propose` for each of these nodes, and maybe others."""
