"""Drafts with a small model that has another tokenizer than the target's."""

import numpy as np

from draftline.backends.base import Backend, Logits, Segment
from draftline.cache.pool import Cache, CachePool
from draftline.cache.recurrent import pool_for
from draftline.drafters.cached import CachedSession
from draftline.drafters.proposals import ancestry, beam
from draftline.planning.passes import Steps
from draftline.planning.tree import Node, Tree
from draftline.text.translation import Translation

_NAME = "model"
_CONTENDERS = 8
_PROPOSALS = 4
_CONFIDENCE_TEMPERATURE = 0.75
# Of the later parts of a draft's token that the target splits.
_REST_CONFIDENCE = 0.9
# Text with no spaces, such as Chinese, is one long word, and only its end is spelled again.
_OPEN_TOKENS = 3


class ForeignDrafter:
    name = _NAME

    def __init__(self, backend: Backend, translation: Translation) -> None:
        self.pool = pool_for(backend)
        self._translation = translation

    def open(self, tokens: list[int], target: Cache) -> "ForeignSession":
        return ForeignSession(self.pool, tokens, target, self._translation)


class ForeignSession(CachedSession):
    """Its `_tokens` are the draft's own, up to the last word. That word may still grow, and merge
    differently, so each step spells it again together with the proposals."""

    def __init__(
        self, pool: CachePool, tokens: list[int], target: Cache, translation: Translation
    ) -> None:
        super().__init__(pool, [], target)
        self._translation = translation
        self._target_tokens = tokens
        self._read = 0
        self._last_word = b""
        self._confidences: dict[Node, float] = {}
        self._read_new_text()
        if self._tokens[:1] != (opening := translation.draft.opening):
            self._tokens[:0] = opening

    def lag(self) -> int:
        self._read_new_text()
        return super().lag()

    def reserve(self) -> bool:
        self._read_new_text()
        return super().reserve()

    def frontier(self, tree: Tree) -> list[Node]:
        self._read_new_text()
        most = self._backend.max_rows - 1
        nodes = beam(tree.open_nodes(_NAME), tree.branches and self._backend.supports_trees)
        nodes = [node for node in nodes if len(self._spell(node)) <= most]
        return nodes if nodes and self._tokens and self._has_room(most) else []

    def extend(self, tree: Tree, frontier: list[Node]) -> Steps:
        # Each row, by its parent's row and its token. The first is the last of `_tokens`.
        rows = {(-1, self._tokens[-1]): 0}
        ends: dict[Node, int] = {}
        for node in dict.fromkeys([*frontier, tree.root, *ancestry(frontier)]):
            if _NAME not in node.asked and node.depth >= tree.pinned.depth:
                grown, row = dict(rows), 0
                for token in self._spell(node):
                    row = grown.setdefault((row, token), len(grown))
                if len(grown) <= (self._backend.max_rows if node in frontier else len(rows)):
                    rows, ends[node] = grown, row
        yield from self._catch_up_to_fit(len(rows))
        cache, wanted = self._cache, sorted(set(ends.values()))
        unseen = self._tokens[cache.length : -1]
        shift = len(unseen)
        segment = Segment(
            cache.pages,
            cache.length,
            self._embeddable(unseen + [token for _, token in rows]),
            [*range(-1, shift - 1), *(parent + shift for parent, _ in rows)],
            [row + shift for row in wanted],
        )
        output = yield self._backend, cache.prepare(segment)
        cache.extend(unseen)
        logits = dict(zip(wanted, output.logits, strict=True))
        for node in sorted(ends, key=lambda node: node.depth):
            self._propose(tree, node, logits[ends[node]])

    def _propose(self, tree: Tree, node: Node, logits: Logits) -> None:
        onward: dict[int, float] = {}
        joined: dict[int, float] = {}
        rests: dict[int, tuple[int, ...]] = {}
        may_grow = node in self._confidences and node.depth > tree.pinned.depth
        for token, parts, chance in self._guesses(tree, node, logits):
            whole = self._translation.joined(node.token, token) if may_grow else None
            if whole is not None and whole < self._target.backend.vocab_size:
                joined[whole] = chance
            else:
                onward[parts[0]] = onward.get(parts[0], 0) + chance
                rests.setdefault(parts[0], parts[1:])
        kept = max(1 - sum(joined.values()), 1e-6)
        if joined and node.parent:
            # The node was only the start of a longer token, so it hands its chance to that one.
            own = self._confidences[node]
            node.parent.asked.remove(_NAME)
            longer = {token: own * chance for token, chance in joined.items()}
            self._vote(tree, node.parent, longer | {node.token: own * kept})
        self._vote(tree, node, {token: chance / kept for token, chance in onward.items()})
        for first, rest in rests.items():
            child = node.children[first]
            for token in rest:
                if _NAME in child.asked or child.depth >= tree.max_depth:
                    break
                self._vote(tree, child, {token: _REST_CONFIDENCE})
                child = child.children[token]

    def _guesses(
        self, tree: Tree, node: Node, logits: Logits
    ) -> list[tuple[int, tuple[int, ...], float]]:
        """The draft's best tokens, each with the target's tokens for it, and its chance."""
        ids, scores = logits.top(_CONTENDERS)
        spelled = [self._translation.to_target(token) for token in ids.tolist()]
        firsts = np.array([parts[0] if parts else 0 for parts in spelled])
        scores = tree.sampler.with_noise(scores, firsts, tree.sequence(node))
        weights = np.exp((scores - scores.max()) / _CONFIDENCE_TEMPERATURE)
        guesses = zip(ids.tolist(), spelled, (weights / weights.sum()).tolist(), strict=True)
        known = [g for g in guesses if g[1] and max(g[1]) < self._target.backend.vocab_size]
        return sorted(known, key=lambda guess: -guess[2])[: _PROPOSALS if tree.branches else 1]

    def _vote(self, tree: Tree, parent: Node, confidences: dict[int, float]) -> None:
        tree.propose(parent, _NAME, confidences)
        self._confidences |= {parent.children[token]: c for token, c in confidences.items()}

    def _spell(self, node: Node) -> list[int]:
        """The draft's tokens from its last word to the node."""
        translation = self._translation
        text = self._last_word + translation.text_of(step.token for step in node.path())
        return translation.to_draft(translation.pieces(text))

    def _read_new_text(self) -> None:
        if new := self._target_tokens[self._read :]:
            translation = self._translation
            pieces = translation.pieces(self._last_word + translation.text_of(new))
            settled, word = translation.to_draft(pieces[:-1]), translation.to_draft(pieces[-1:])
            self._tokens += settled + word[:-_OPEN_TOKENS]
            self._last_word = b"".join(map(translation.draft.bytes_of, word[-_OPEN_TOKENS:]))
            self._read += len(new)
            self._confidences = {}

    def _known_length(self) -> int:
        return len(self._tokens) - 1
