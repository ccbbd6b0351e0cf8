"""DSpark and DFlash: a few layers that draft a whole block in one pass.

Every layer makes its keys and values for the text from the target's states. The block is the last
token and then mask tokens, and sees the text and all of itself.
"""

from dataclasses import dataclass, replace

import numpy as np

from draftline.arrays import Floats
from draftline.bundle.head_format import BLOCK, MARKOV, stacked_rows
from draftline_export.checkpoints.tensors import Matrix
from draftline_export.models.families.qwen import Qwen3
from draftline_export.models.heads.base import Columns, Head, Setting, matrix, project_residuals
from draftline_export.models.layers import HeadLowering, Norm, V

CONFIDENCE = "confidence_head.proj"
MARKOV_IN, MARKOV_OUT = "markov_head.markov_w1", "markov_head.markov_w2"


@dataclass(frozen=True, kw_only=True)
class BlockHead(Head):
    kind = BLOCK
    size: int
    """Of the block, whose last `depth` rows predict."""
    mask_token: int
    embedding: Matrix
    projection: Matrix
    hidden_norm: Norm
    final_norm: Norm
    confidence: Matrix | None

    @property
    def matrices(self) -> list[Matrix]:
        inner = [matrix for block in self.blocks for matrix in block.matrices]
        matrices = [self.embedding, self.projection, *inner, self.confidence, self.head]
        return list(dict.fromkeys(filter(None, matrices)))

    @property
    def norms(self) -> list[Norm]:
        return [self.hidden_norm, self.final_norm, *(n for b in self.blocks for n in b.norms)]

    def context(self, ops: HeadLowering[V], states: V) -> V:
        return ops.normalize(project_residuals(ops, states, self.projection), self.hidden_norm)

    def final_states(self, ops: HeadLowering[V], text: V, in_block: V) -> V:
        """Only the block's rows mean anything. The text's are there for their keys and values."""
        x = ops.embed(self.embedding, 1.0)
        for layer, block in enumerate(self.blocks):
            own = ops.multiply(ops.normalize(x, block.attention_norm), in_block)
            x = block.run(ops, x, layer, ops.add(text, own))
        return ops.normalize(x, self.final_norm)

    def logits(self, ops: HeadLowering[V]) -> V:
        states, in_block = self.inputs(ops)
        final = self.final_states(ops, self.context(ops, states), in_block)
        if self.confidence:
            ops.emit(ops.linear(final, self.confidence), 1)
        return ops.linear(ops.wanted_rows(final), self.head)

    def example(self, tokens: list[int], states: Floats) -> tuple[list[int], Floats]:
        rows = stacked_rows(states[:-1], np.ones((self.size, 1), np.float32))
        return tokens + [self.mask_token] * (self.size - 1), rows


@dataclass(frozen=True, kw_only=True)
class Markov(Head):
    """From the token before, what to add to a block row's logits, and to its confidence."""

    kind = MARKOV
    embedding: Matrix
    confidence: Matrix | None

    @property
    def matrices(self) -> list[Matrix]:
        return list(filter(None, (self.embedding, self.confidence, self.head)))

    @property
    def norms(self) -> list[Norm]:
        return []

    def logits(self, ops: HeadLowering[V]) -> V:
        x = ops.embed(self.embedding, 1.0)
        if self.confidence:
            ops.emit(ops.linear(x, self.confidence), 1)
        return ops.linear(ops.wanted_rows(x), self.head)

    def example(self, tokens: list[int], states: Floats) -> tuple[list[int], Floats]:
        return tokens[1:], np.empty((len(tokens) - 1, 0), np.float32)


def describe_dspark(setting: Setting) -> list[Head]:
    head, rank = describe_block_head(setting), setting.config.get("markov_rank", int, 0)
    if rank < 1:
        return [head]
    setting.config.expect("markov_head_type", "vanilla")
    markov_share = _confidence_shares(setting, rank)[1]
    markov = Markov(
        name="markov",
        hidden=setting.hidden,
        taps=(),
        depth=head.depth,
        states_out=1 if markov_share else 0,
        embedding=matrix(MARKOV_IN, setting.target.embedding.outputs, rank, sensitive=True),
        confidence=markov_share,
        head=matrix(MARKOV_OUT, setting.outputs, rank, sensitive=True),
    )
    return [head, markov]


def describe_block_head(setting: Setting) -> BlockHead:
    """DeepSpec states its settings at the top level, and z-lab's DFlash in a section."""
    config, hidden = setting.config, setting.hidden
    is_z_lab = config.has("dflash_config")
    section = config.section("dflash_config") if is_z_lab else config
    if not section.has("mask_token_id"):
        raise section.error("this is neither DSpark nor DFlash: 'mask_token_id' is missing")
    config.expect("model_type", "qwen3")
    family = Qwen3(config, setting.context)
    family.check()
    blocks = [family.block(i, f"layers.{i}") for i in range(family.layers)]
    if any(block.attention.window for block in blocks):
        raise config.error("a block head with sliding layers is not supported")
    size, mask = config.size("block_size"), section.get("mask_token_id", int)
    depth = size - 1 if is_z_lab else size  # there, the last token's row predicts nothing
    if depth < 1:
        raise config.error("'block_size' leaves no row to predict with")
    if not 0 <= mask < setting.target.embedding.outputs:
        raise section.error(f"mask_token_id {mask} is not one of the target's tokens")
    taps, rank = setting.taps_after(section, "target_layer_ids"), config.get("markov_rank", int, 0)
    own_share = _confidence_shares(setting, rank)[0]
    return BlockHead(
        name="dspark" if rank or own_share else "dflash",
        hidden=hidden,
        taps=taps,
        size=size,
        depth=depth,
        own_columns=1,
        states_out=1 if own_share else 0,
        mask_token=mask,
        embedding=setting.embedding("embed_tokens"),
        projection=matrix("fc", hidden, len(taps) * hidden, sensitive=True),
        hidden_norm=family.norm("hidden_norm"),
        blocks=tuple(replace(b, attention=replace(b.attention, causal=False)) for b in blocks),
        final_norm=family.norm("norm"),
        confidence=own_share,
        head=setting.output("lm_head"),
    )


def _confidence_shares(setting: Setting, rank: int) -> tuple[Matrix | None, Matrix | None]:
    """The confidence head is linear, so each graph computes the share of its own input."""
    config, hidden = setting.config, setting.hidden
    if not config.get("enable_confidence_head", bool, False):
        return None, None
    with_markov = config.get("confidence_head_with_markov", bool) and rank > 0
    whole = matrix(CONFIDENCE, 1, hidden + rank * with_markov, bias=True, sensitive=True)

    def share(start: int, width: int) -> Matrix:
        name = f"{CONFIDENCE}.from.{start}"
        part = Columns(name, (1, width), whole=whole.parts[0], start=start)
        return Matrix(name, (part,), () if start else whole.biases, sensitive=True)

    return share(0, hidden), share(hidden, rank) if with_markov else None
