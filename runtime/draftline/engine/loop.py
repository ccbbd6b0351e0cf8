"""The round: draft, verify, accept. Plain decoding is the round with no drafts."""

from dataclasses import dataclass

from draftline.cache.cached_model import CachedModel
from draftline.engine.answer import Answer
from draftline.engine.stats import Stats
from draftline.planning.drafter import Drafter
from draftline.planning.planner import Clock, Planner, Timing
from draftline.planning.tree import Node, Tree, depth_first
from draftline.sampling.acceptance import next_token
from draftline.sampling.sampler import Sampler


@dataclass(frozen=True)
class Loop:
    """One request's decoding. Between rounds, the target has cached all but the last token."""

    target: CachedModel
    drafters: list[Drafter]
    planner: Planner
    sampler: Sampler
    answer: Answer
    max_draft: int
    branches: bool
    clock: Clock

    def run_round(self) -> None:
        answer, began = self.answer, self.clock()
        start = len(answer.tokens) - 1
        tree = self._new_tree()
        nodes = depth_first(tree.root, self.planner.plan(tree))
        rows = {node: row for row, node in enumerate(nodes)}
        parents = [rows[node.parent] if node.parent else -1 for node in nodes]

        drafted = self.clock()
        logits = self.target.run(start, [n.token for n in nodes], parents, range(len(nodes)))
        verified = self.clock()

        path, accepted = [tree.root], list[Node]()
        while True:
            node = path[-1]
            token = next_token(self.sampler, logits[rows[node]], answer.tokens, node.sample)
            child = node.children.get(token)
            if child is None or child not in rows:
                answer.append(token, logits[rows[node]], "target")
                break
            answer.append(token, logits[rows[node]], child.source)
            accepted.append(child)
            if answer.finish_reason:
                break
            path.append(child)
        self.target.keep([rows[node] for node in path])

        timing = Timing(len(nodes), start, verified - drafted, self.clock() - began)
        self.planner.learn(path, answer.tokens[start + 1 :], timing)
        _count_round(answer.stats, nodes[1:], accepted)
        answer.stats.draft_seconds += drafted - began
        answer.stats.verify_seconds += verified - drafted
        answer.stats.decode_seconds += self.clock() - began

    def _new_tree(self) -> Tree:
        tokens = self.answer.tokens
        return Tree(
            tokens,
            self.sampler,
            self.planner.calibration,
            max_nodes=min(self.max_draft, self.target.backend.max_context - len(tokens)),
            max_depth=self.answer.remaining - 1,  # the target adds a token of its own
            branches=self.branches,
        )


def _count_round(stats: Stats, drafted: list[Node], accepted: list[Node]) -> None:
    stats.rounds += 1
    for node in drafted:
        stats.drafted_by_drafter[node.source] += 1
    for node in accepted:
        stats.accepted_by_drafter[node.source] += 1
    for position in range(max([node.depth for node in drafted], default=0)):
        if position == len(stats.drafted_by_position):
            stats.drafted_by_position.append(0)
            stats.accepted_by_position.append(0)
        stats.drafted_by_position[position] += 1
        stats.accepted_by_position[position] += position < len(accepted)
