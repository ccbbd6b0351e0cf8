"""Qwen4: Qwen3.5's layers, between several residual streams.

Its attention has an indexer, which chooses `indexer_budget` tokens. Up to there it chooses them
all, so that is where a bundle's context ends.
"""

from dataclasses import dataclass, replace
from functools import reduce
from typing import ClassVar

from draftline_export.checkpoints.tensors import SourceMatrix
from draftline_export.models.families.llama import FULL
from draftline_export.models.families.qwen3_5 import LINEAR, Qwen35
from draftline_export.models.layers import Gate, NormSpec, Operators, V
from draftline_export.models.network import Architecture, Block

STREAMS = "several residual streams"


@dataclass(frozen=True)
class _Connection:
    """Between the streams, once they are normalized, and a branch."""

    streams: int
    down: SourceMatrix
    up: SourceMatrix
    shares: SourceMatrix | None
    """Of the branch's result, for each stream. The last connection only reads."""
    feature = STREAMS

    def read(self, ops: Operators[V], normalized: V) -> V:
        gates = ops.linear(ops.silu(ops.linear(normalized, self.down)), self.up)
        gated, width = ops.gate(normalized, gates, "sigmoid"), self.up.outputs // self.streams
        each = (ops.columns(gated, n * width, (n + 1) * width) for n in range(self.streams))
        return ops.multiply(reduce(ops.add, each), 1 / self.streams)

    def write(self, ops: Operators[V], x: V, normalized: V, y: V) -> V:
        assert self.shares
        copies = ops.join(*[ops.multiply(y, 2.0)] * self.streams)
        return ops.add(x, ops.gate(copies, ops.linear(normalized, self.shares), "sigmoid"))


@dataclass(frozen=True, kw_only=True)
class _StreamsBlock(Block):
    to_mixer: _Connection
    to_mlp: _Connection

    def run(self, ops: Operators[V], x: V, layer: int, attended: V | None = None) -> V:
        normalized = ops.normalize(x, self.mixer_norm)
        mixed = self.mixer.mix(ops, self.to_mixer.read(ops, normalized), None, layer)
        x = self.to_mixer.write(ops, x, normalized, ops.linear(mixed, self.mixer.output))
        normalized = ops.normalize(x, self.mlp_norm)
        y = self.mlp.run(ops, self.to_mlp.read(ops, normalized), None)
        return self.to_mlp.write(ops, x, normalized, y)


@dataclass(frozen=True, kw_only=True)
class _WithStreams(Architecture):
    to_head: _Connection

    def first_states(self, ops: Operators[V]) -> V:
        return ops.join(*[super().first_states(ops)] * self.to_head.streams)

    def logits(self, ops: Operators[V]) -> V:
        final = ops.normalize(ops.wanted_rows(self.final_states(ops)), self.final_norm)
        return ops.linear(self.to_head.read(ops, final), self.head)


class Qwen4(Qwen35):
    classes: tuple[str, ...] = ("Qwen4ForCausalLM",)
    defaults: ClassVar = {"max_position_embeddings": 32768, "head_dim": 256}
    layer_kinds = (LINEAR, FULL, "indexed_attention")

    def describe(self, name: str) -> Architecture:
        self.config.expect("ple_layer_ids", [])  # n-gram embeddings
        model = super().describe(name)
        positions = min(model.max_positions, self.config.size("indexer_budget", 2048))
        model = replace(model, max_positions=positions, unused=(r".*\.indexer\..*",))
        last = self._connection("model.hyper_connection_mixer")
        return _WithStreams(**vars(model), to_head=replace(last, shares=None))

    def final_norm(self) -> NormSpec:
        return self._streams_norm("model.hyper_connection_mixer")

    def block(self, index: int, layer: str) -> Block:
        first, second = f"{layer}.attn_hyper_connection", f"{layer}.mlp_hyper_connection"
        return _StreamsBlock(
            self._streams_norm(first),
            self.mixer(index, layer),
            self._streams_norm(second),
            self.feed_forward(index, layer),
            to_mixer=self._connection(first),
            to_mlp=self._connection(second),
        )

    def renormalizes(self) -> bool:
        return self.config.get("norm_topk_prob", bool, True)

    def output_gate(self) -> Gate:
        is_sigmoid = self.config.values.get("output_gate_type") == "sigmoid"
        return "sigmoid" if is_sigmoid else super().output_gate()

    def _streams_norm(self, module: str) -> NormSpec:
        streams = self.config.size("hc_count", 4)
        return replace(self.norm(f"{module}.hc_norm", streams * self.hidden), groups=streams)

    def _connection(self, module: str) -> _Connection:
        streams, rank = self.config.size("hc_count", 4), self.config.size("hc_lowrank", 320)
        matrices = (
            self.stack(module, streams * self.hidden, input_mix_weight_down=rank).scaled(
                1 / streams
            ),
            self.stack(module, rank, input_mix_weight_up=streams * self.hidden),
            self.stack(module, streams * self.hidden, block_inject_weight=streams).scaled(
                1 / streams
            ),
        )
        return _Connection(streams, *(replace(matrix, sensitive=True) for matrix in matrices))


class Qwen4Moe(Qwen4):
    classes = ("Qwen4MoeForCausalLM",)
    has_experts = True
