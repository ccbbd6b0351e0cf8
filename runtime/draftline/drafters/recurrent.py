"""Drafts with an MTP or EAGLE-3 head, a level of the tree in each step."""

from collections.abc import Iterator

import numpy as np

from draftline.arrays import Floats
from draftline.bundle.head_format import stacked_rows
from draftline.drafters.head import HeadGraph
from draftline.drafters.proposals import ancestry, beam, propose
from draftline.drafters.target_states import StateReader
from draftline.planning.tree import Node, Tree, depth_first


class RecurrentDrafter:
    """Row p of its cache is the target's state at p with token p + 1. Drafted rows never stay:
    once accepted, they are run again with the target's true states."""

    def __init__(self, head: HeadGraph, states: StateReader) -> None:
        self.name = head.name
        self._head = head
        self._states = states
        self._tree: Tree | None = None
        self._outputs: dict[Node, Floats] = {}
        """The head's state at each node of this round that it has run."""

    def prefill(self, tokens: list[int]) -> Iterator[None]:
        states, chunk, last = self._states, self._head.backend.prefill_chunk, len(tokens) - 1
        for start in range(self._cached, last, chunk):
            end = min(start + chunk, last)
            self._head.prefill(states.slot, start, *self._text_rows(tokens, start, end))
            states.advance(end + 1)
            yield

    def frontier(self, tree: Tree) -> list[Node]:
        if len(tree.tokens) < 2:  # the target has no state yet
            return []
        known = self._outputs if tree is self._tree else {}
        nodes = [n for n in tree.open_nodes(self.name) if n.parent is None or n.parent in known]
        return beam(nodes, tree.branches and self._head.backend.supports_trees)

    def extend(self, tree: Tree, frontier: list[Node]) -> None:
        head, root = self._head, len(tree.tokens) - 1
        if tree is not self._tree:
            self._start(tree)
            return
        nodes = depth_first(tree.root, ancestry(frontier))[1:]
        ups = [node.parent or tree.root for node in nodes]
        parents = [-1 if up is tree.root else nodes.index(up) for up in ups]
        rows = stacked_rows(self._states.rows(0, 0), np.stack([self._outputs[up] for up in ups]))
        wanted = [nodes.index(node) for node in frontier]
        tokens = [node.token for node in nodes]
        results = head.run(self._states.slot, root, tokens, rows, wanted, parents)
        for row, logits in zip(wanted, results, strict=True):
            self._outputs[nodes[row]] = head.backend.hidden[row].copy()
            propose(tree, nodes[row], self.name, head.for_target(logits))

    def _start(self, tree: Tree) -> None:
        """Takes in what the target has verified since, and extends the root, in one pass."""
        head, root = self._head, len(tree.tokens) - 1
        if root - self._cached > head.backend.max_rows:
            for _ in self.prefill(tree.tokens[:-1]):
                pass
        start = self._cached
        last = root - start - 1
        text = self._text_rows(tree.tokens, start, root)
        (logits,) = head.run(self._states.slot, start, *text, [last])
        self._states.advance(root)
        self._tree, self._outputs = tree, {tree.root: head.backend.hidden[last].copy()}
        propose(tree, tree.root, self.name, head.for_target(logits))

    @property
    def _cached(self) -> int:
        """The root's row doesn't count, since the next request may put another token there."""
        return max(0, self._states.position - 1)

    def _text_rows(self, tokens: list[int], start: int, end: int) -> tuple[list[int], Floats]:
        no_outputs = self._head.backend.hidden[:0]
        return tokens[start + 1 : end + 1], stacked_rows(self._states.rows(start, end), no_outputs)
