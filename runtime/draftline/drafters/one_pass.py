"""Drafts with the heads that predict every depth in one pass: Medusa, DSpark and DFlash."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from draftline.arrays import Floats
from draftline.backends.base import Logits
from draftline.backends.host_logits import HostLogits
from draftline.bundle.head_format import parallel_rows, stacked_rows
from draftline.drafters.head import HeadGraph
from draftline.drafters.proposals import propose
from draftline.drafters.target_states import StateReader
from draftline.planning.tree import Node, Tree

# Below this, what follows a node would seldom be worth verifying.
_WORTH_EXTENDING = 0.1


class _OnePassDrafter(ABC):
    """Its one step in a round grows the whole tree, other drafters' branches too.

    A sample must be verified, so under `rejection` the planner buys them one step at a time.
    """

    def __init__(self, head: HeadGraph, states: StateReader) -> None:
        self.name = head.name
        self._head = head
        self._states = states
        self._tree: Tree | None = None
        self._by_depth: Sequence[Logits] = ()

    def frontier(self, tree: Tree) -> list[Node]:
        samples = tree.sampler.uses_rejection
        if len(tree.tokens) < 2 or (tree is self._tree and not samples):
            return []
        nodes = [node for node in tree.open_nodes(self.name) if node.depth < self._head.info.depth]
        return nodes[:1] if samples else nodes

    def extend(self, tree: Tree, frontier: list[Node]) -> None:
        if tree is not self._tree:
            self._by_depth, self._tree = self._run(tree.tokens), tree
        if tree.sampler.uses_rejection:
            self._propose(tree, frontier, self._by_depth[frontier[0].depth])
            return
        for depth, logits in enumerate(self._by_depth):
            nodes = [node for node in tree.open_nodes(self.name) if node.depth == depth]
            if tree.branches:
                nodes = [node for node in nodes if node.reach >= _WORTH_EXTENDING]
            if nodes:
                self._propose(tree, nodes, logits)

    @abstractmethod
    def _run(self, tokens: list[int]) -> Sequence[Logits]:
        """The logits for each depth."""

    def _propose(self, tree: Tree, nodes: list[Node], logits: Logits) -> None:
        mapped = self._head.for_target(logits)
        for node in nodes:
            propose(tree, node, self.name, mapped)


class ParallelDrafter(_OnePassDrafter):
    def prefill(self, tokens: list[int]) -> Iterator[None]:
        """It has no cache."""
        yield

    def _run(self, tokens: list[int]) -> Sequence[Logits]:
        root, heads = len(tokens) - 1, self._head.info.depth
        rows = parallel_rows(self._states.rows(root - 1, root), heads)
        return self._head.run(0, 0, [0] * heads, rows, range(heads))


class BlockDrafter(_OnePassDrafter):
    """Row p of its cache comes from the target's states at p. The block's rows never stay."""

    def __init__(self, head: HeadGraph, states: StateReader, markov: HeadGraph | None) -> None:
        super().__init__(head, states)
        self._markov = markov
        self._confidences: Floats = np.zeros((0, 0))
        """This round's, as log-odds by depth. It has no column without a confidence head."""

    def prefill(self, tokens: list[int]) -> Iterator[None]:
        states, chunk = self._states, self._head.backend.prefill_chunk
        for start in range(states.position, len(tokens), chunk):
            end = min(start + chunk, len(tokens))
            self._head.prefill(states.slot, start, tokens[start:end], self._rows(start, end, 0))
            states.advance(end)
            yield

    def _run(self, tokens: list[int]) -> Sequence[Logits]:
        head, info, root = self._head, self._head.info, len(tokens) - 1
        if root - self._states.position + info.block > head.backend.max_rows:
            for _ in self.prefill(tokens[:-1]):
                pass
        start = self._states.position
        fed = tokens[start:] + [info.mask_token] * (info.block - 1)
        wanted = range(len(fed) - info.depth, len(fed))
        logits = head.run(
            self._states.slot, start, fed, self._rows(start, root, info.block), wanted
        )
        self._states.advance(root)
        self._confidences = head.backend.hidden[wanted]
        return logits

    def _propose(self, tree: Tree, nodes: list[Node], logits: Logits) -> None:
        rows = [logits] * len(nodes)
        odds = np.tile(self._confidences[nodes[0].depth], (len(nodes), 1))
        if markov := self._markov:
            tokens = [node.token for node in nodes]
            biases = markov.run(0, 0, tokens, markov.backend.states[:1], range(len(nodes)))
            rows = [HostLogits(logits.full() + bias.full(), self.name) for bias in biases]
            if markov.backend.hidden.size:
                odds += markov.backend.hidden[: len(nodes)]
        for node, row, odd in zip(nodes, rows, odds.tolist(), strict=True):
            confidence = 0.5 + 0.5 * math.tanh(odd[0] / 2) if odd else None
            propose(tree, node, self.name, self._head.for_target(row), confidence=confidence)

    def _rows(self, start: int, end: int, block: int) -> Floats:
        return stacked_rows(self._states.rows(start, end), np.ones((block, 1), np.float32))
