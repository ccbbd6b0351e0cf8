"""Proposes the text that a request says it expects, such as a file before an edit."""

from draftline.cache.pool import Cache
from draftline.planning.drafter import Session
from draftline.planning.passes import Steps
from draftline.planning.tree import Node, Tree

_MAX_MATCH = 16
_SURE_MATCH = 4
_MOST_CONFIDENCE = 0.98


class PredictionDrafter(Session):
    """It serves one request, so it is its own session. A cursor follows the answer through the
    prediction, and after an edit finds its place again, so a line that appears twice continues
    from the right copy."""

    name = "prediction"
    pool = None

    def __init__(self, prediction: list[int], prompt_length: int) -> None:
        self._text = "".join(map(chr, prediction))  # one character a token, so searches run in C
        self._prompt_length = prompt_length
        self._written = ""
        self._cursor = 0
        self._matched = _SURE_MATCH
        """How many tokens before the cursor agree with the answer. The start is trusted."""
        self._anchor = 0
        """The cursor's last sure place."""

    def open(self, tokens: list[int], target: Cache) -> Session:
        return self

    def frontier(self, tree: Tree) -> list[Node]:
        return [node for node in tree.open_nodes(self.name) if node is tree.root]

    def extend(self, tree: Tree, frontier: list[Node]) -> Steps:
        for token in tree.tokens[self._prompt_length + len(self._written) :]:
            self._follow(chr(token))
        node = tree.root
        ahead = self._text[self._cursor : self._cursor + tree.max_depth]
        if not ahead:
            tree.propose(node, self.name, {})
        for matched, token in enumerate(map(ord, ahead), self._matched):
            confidence = min((matched + 0.2) / (matched + 1.5), _MOST_CONFIDENCE)
            tree.propose(node, self.name, {token: confidence})
            node = node.children[token]
        yield from ()

    def _follow(self, token: str) -> None:
        self._written += token
        if self._text.startswith(token, self._cursor):
            self._cursor += 1
            self._matched += 1
        else:
            self._cursor, self._matched = self._find_place()
        if self._matched >= _SURE_MATCH:
            self._anchor = self._cursor

    def _find_place(self) -> tuple[int, int]:
        """After the longest match of the answer's ending: the next one, or else the last before."""
        place = self._anchor, 0
        for size in range(1, min(_MAX_MATCH, len(self._written)) + 1):
            ending = self._written[-size:]
            start = self._text.find(ending, max(0, self._anchor - size))
            if start < 0 and (start := self._text.rfind(ending)) < 0:
                break
            place = start + size, size
        return place
