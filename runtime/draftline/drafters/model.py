"""Drafts with a small model that shares the target's tokenizer."""

from collections import deque
from collections.abc import Iterator, Sequence

from draftline.backends.base import Backend, Logits
from draftline.cache.cached_model import CachedModel, shared_length
from draftline.drafters.proposals import ancestry, beam, propose
from draftline.planning.tree import Node, Tree, depth_first

# The target's choice follows a draft's ranking more closely than the draft's own softmax says.
_CONFIDENCE_TEMPERATURE = 0.75


class ModelDrafter:
    """A step reads the weights once, so it extends several nodes, and scores on the way whatever
    other drafters proposed above them."""

    name = "model"

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._model = CachedModel(backend)
        self._tree: Tree | None = None

    def prefill(self, tokens: list[int]) -> Iterator[None]:
        if len(tokens) < self._backend.max_context:
            yield from self._model.prefill(tokens)

    def frontier(self, tree: Tree) -> list[Node]:
        nodes = beam(tree.open_nodes(self.name), tree.branches and self._backend.supports_trees)
        room = self._backend.max_context - len(tree.tokens)
        return nodes if room >= tree.max_nodes or len(ancestry(nodes)) <= room else []

    def extend(self, tree: Tree, frontier: list[Node]) -> None:
        if len(frontier) == 1:
            nodes = [tree.root, *frontier[0].path()]
        else:
            nodes = depth_first(tree.root, ancestry(frontier))
        wanted = [row for row, node in enumerate(nodes) if self.name not in node.asked]
        if tree.sampler.uses_rejection:
            # A sample above the frontier would displace what follows it, and bias the output.
            del wanted[:-1]
        for row, logits in zip(wanted, self._run(tree, nodes, wanted), strict=True):
            self._propose(tree, nodes[row], logits)

    def _propose(self, tree: Tree, node: Node, logits: Logits) -> None:
        propose(tree, node, self.name, logits, _CONFIDENCE_TEMPERATURE)

    def _run(self, tree: Tree, nodes: list[Node], wanted: list[int]) -> Sequence[Logits]:
        """Runs, in one pass, the nodes and the end of the text that the cache doesn't hold."""
        model, root = self._model, len(tree.tokens) - 1
        if tree is not self._tree:
            self._tree, text = tree, tree.tokens[:-1]
            if root - model.rewind(text) + len(nodes) > self._backend.max_rows:
                deque(model.prefill(text), maxlen=0)
        tokens = [node.token for node in nodes]
        parents = [nodes.index(node.parent) if node.parent else -1 for node in nodes]
        fork = min([up + 1 for row, up in enumerate(parents) if up != row - 1], default=len(nodes))
        cached = min(wanted[0], fork, shared_length(model.tokens[root:], tokens))
        unseen = tree.tokens[len(model.tokens) : root]

        shift = len(unseen) - cached  # from a node's index to its row
        rows = [*range(-1, len(unseen) - 1), *[up + shift for up in parents[cached:]]]
        logits = model.run(
            root - shift, unseen + tokens[cached:], rows, [w + shift for w in wanted]
        )
        model.keep(range(fork + shift))
        return logits
