"""A request's share of a pass: the segment that it adds, and what it makes of the output."""

from typing import NamedTuple

from draftline.devices.base import Output, Segment
from draftline.engine.request import Request
from draftline.engine.sequence import Sequence
from draftline.engine.stats import Stats
from draftline.planning.round_plan import RoundPlan
from draftline.planning.tree import Node, depth_first, parent_rows
from draftline.sampling.acceptance import next_token


class Times(NamedTuple):
    """Of one step, on the engine's clock."""

    began: float
    drafted: float
    verified: float
    ended: float


class Prefill:
    def __init__(self, request: Request, rows: int) -> None:
        self.request = request
        self.segment = request.next_chunk(rows)

    def accept(self, output: Output) -> None:
        self.request.accept_chunk(self.segment, output)


class Round:
    """Verifies a draft. Plain decoding is the round whose tree is only its root."""

    def __init__(self, sequence: Sequence, plan: RoundPlan) -> None:
        self.request = sequence
        self._plan = plan
        self._nodes = nodes = depth_first(plan.tree.root, plan.nodes)
        cache, tokens = sequence.cache, [node.token for node in nodes]
        every_row, noise = range(len(nodes)), sequence.sampler.device_noise(sequence.tokens)
        self.segment = cache.prepare(
            Segment(cache.pages, cache.length, tokens, parent_rows(nodes), every_row, noise=noise)
        )

    def accept(self, output: Output) -> None:
        """Walks down from the root for as long as the target picks a token that was drafted."""
        sequence, answer, path = self.request, self.request.answer, self._plan.outcome
        rows = {node: row for row, node in enumerate(self._nodes)}
        node, accepted = self._plan.tree.root, list[Node]()
        while not answer.finish_reason:
            logits = output.logits[rows[node]]
            path[node] = token = next_token(sequence.sampler, logits, answer.tokens, node.sample)
            child = node.children.get(token)
            if child is None or child not in rows:
                answer.append(token, logits, "target")
                break
            answer.append(token, logits, child.source)
            accepted.append(node := child)
        sequence.cache.keep([rows[n] for n in path], [n.token for n in path], output.hidden)
        for session in sequence.sessions.values():
            session.follow()
        _count_round(answer.stats, self._nodes[1:], accepted)

    def record_times(self, times: Times) -> None:
        stats = self.request.stats
        stats.draft_seconds += times.drafted - times.began
        stats.verify_seconds += times.verified - times.drafted
        stats.decode_seconds += times.ended - times.began
        if stats.rounds == 1 and self.request.arrived_at is not None:
            stats.first_token_seconds = times.ended - self.request.arrived_at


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
