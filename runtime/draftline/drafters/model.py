"""Drafts with a small model that shares the target's tokenizer."""

from draftline.cache.pages import shared_length
from draftline.cache.pool import Cache, CachePool
from draftline.cache.recurrent import pool_for
from draftline.devices.base import Device, Logits, Segment
from draftline.drafters.cached import CachedSession
from draftline.drafters.proposals import ancestry, beam, propose
from draftline.planning.passes import Steps
from draftline.planning.tree import Node, Tree, depth_first, parent_rows

_NAME = "model"
# The target's choice follows a draft's ranking more closely than the draft's own softmax says.
_CONFIDENCE_TEMPERATURE = 0.75


class ModelDrafter:
    name = _NAME

    def __init__(self, device: Device) -> None:
        self.pool = pool_for(device)

    def open(self, tokens: list[int], target: Cache) -> "ModelSession":
        return ModelSession(self.pool, tokens, target)


class ModelSession(CachedSession):
    """A step reads the weights once, so it extends several nodes, and scores on the way whatever
    other drafters proposed above them."""

    def __init__(self, pool: CachePool, tokens: list[int], target: Cache) -> None:
        super().__init__(pool, tokens, target)
        self._trunk: list[int] = []
        """The root and the drafts whose rows lie in order after the cache's end."""

    def follow(self) -> None:
        """The part of the trunk that the target accepted joins the cache."""
        if self._trunk:
            written = self._tokens[self._cache.length : -1]
            self._cache.extend(written[: shared_length(self._trunk, written)])
            self._trunk = []

    def frontier(self, tree: Tree) -> list[Node]:
        nodes = beam(tree.open_nodes(_NAME), tree.branches and self._limits.trees)
        return nodes if nodes and self._has_room(len(ancestry(nodes))) else []

    def extend(self, tree: Tree, frontier: list[Node]) -> Steps:
        nodes = depth_first(tree.root, ancestry(frontier))
        wanted = [index for index, node in enumerate(nodes) if _NAME not in node.asked]
        if tree.sampler.uses_rejection:
            # A sample above the frontier would displace what follows it, and bias the output.
            del wanted[:-1]
        yield from self._catch_up_to_fit(len(nodes))
        #   | cache | unseen text | root, a, b, | c, d    the nodes, depth first
        #                         |--- trunk ---|         one chain, which stays in place
        #                         |- reused -|            what an earlier step left of that
        # The pass runs the unseen text, or else starts after what is reused. There is never both.
        cache, root = self._cache, len(self._tokens) - 1
        tokens, parents = [node.token for node in nodes], parent_rows(nodes)
        trunk = next((i for i, parent in enumerate(parents) if parent != i - 1), len(nodes))
        fork = min([parent + 1 for parent in parents[trunk:]], default=trunk)
        reused = min(wanted[0], fork, shared_length(self._trunk, tokens))
        unseen = self._tokens[cache.length : root]
        to_row = len(unseen) - reused  # from a node's index
        segment = Segment(
            cache.pages,
            cache.length + reused,
            self._embeddable(unseen + tokens[reused:]),
            [*range(-1, len(unseen) - 1), *(parent + to_row for parent in parents[reused:])],
            [index + to_row for index in wanted],
        )
        output = yield self._device, cache.prepare(segment)
        cache.extend(unseen)
        if not self._limits.recurrent_slots:  # the next step overwrites their log
            self._trunk = tokens[:trunk]
        for index, logits in zip(wanted, output.logits, strict=True):
            self._propose(tree, nodes[index], logits)

    def _propose(self, tree: Tree, node: Node, logits: Logits) -> None:
        propose(tree, node, _NAME, logits, _CONFIDENCE_TEMPERATURE)
