"""MTP and EAGLE-3: one layer that reads a state and the next token, and predicts the one after.

The state is the target's where it has verified the text, and the head's own last output beyond.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from draftline.arrays import Floats
from draftline.bundle.head_format import RECURRENT, stacked_rows
from draftline_export.checkpoints.tensors import Matrix
from draftline_export.models.families.llama import Llama
from draftline_export.models.families.qwen import MiMo, Qwen3
from draftline_export.models.heads.base import Head, Setting, matrix, project_residuals
from draftline_export.models.layers import HeadLowering, Norm, V

MTP_PREFIX = "model.mtp_layers.0"


@dataclass(frozen=True, kw_only=True)
class Recurrent(Head):
    kind = RECURRENT
    embedding: Matrix
    projection: Matrix
    hidden_norm: Norm
    final_norm: Norm

    @property
    def matrices(self) -> list[Matrix]:
        matrices = [self.embedding, self.projection, *self.blocks[0].matrices, self.head]
        return list(dict.fromkeys(matrices))

    @property
    def norms(self) -> list[Norm]:
        return [self.hidden_norm, self.final_norm, *self.blocks[0].norms]

    @abstractmethod
    def step(self, ops: HeadLowering[V], states: V, own: V) -> tuple[V, V]:
        """What the output matrix reads, and the state for the next step."""

    def logits(self, ops: HeadLowering[V]) -> V:
        final, state = self.step(ops, *self.inputs(ops))
        ops.emit(state, self.hidden)
        return ops.linear(ops.wanted_rows(final), self.head)

    def example(self, tokens: list[int], states: Floats) -> tuple[list[int], Floats]:
        return tokens[1:], stacked_rows(states[:-1], np.empty((0, self.hidden), np.float32))


@dataclass(frozen=True, kw_only=True)
class Mtp(Recurrent):
    token_norm: Norm
    target_norm: Norm | None

    @property
    def norms(self) -> list[Norm]:
        return [*super().norms, *filter(None, (self.token_norm, self.target_norm))]

    def step(self, ops: HeadLowering[V], states: V, own: V) -> tuple[V, V]:
        if self.target_norm:
            states = ops.normalize(states, self.target_norm)
        state = ops.normalize(ops.add(states, own), self.hidden_norm)
        token = ops.normalize(ops.embed(self.embedding, 1.0), self.token_norm)
        # Joining one part is what turns a GPU's float16 product into a float32 residual.
        x = ops.join(ops.linear(ops.join(state, token), self.projection))
        final = ops.normalize(self.blocks[0].run(ops, x, 0), self.final_norm)
        return final, final


@dataclass(frozen=True, kw_only=True)
class Eagle3(Recurrent):
    def step(self, ops: HeadLowering[V], states: V, own: V) -> tuple[V, V]:
        block = self.blocks[0]
        x = ops.add(project_residuals(ops, states, self.projection), own)
        token = ops.normalize(ops.embed(self.embedding, 1.0), block.attention_norm)
        x = block.run(ops, x, 0, ops.join(token, ops.normalize(x, self.hidden_norm)))
        return ops.normalize(x, self.final_norm), x


def describe_mtp(setting: Setting) -> tuple[Mtp]:
    config, hidden = setting.config, setting.hidden
    if f"{MTP_PREFIX}.input_proj.weight" not in setting.shapes:
        raise config.error(f"these weights hold no MTP module in MiMo's layout, as '{MTP_PREFIX}'")
    family = MiMo(config, setting.context)
    family.check()
    normalized = config.get("normalized_hidden_state", bool, False)
    mtp = Mtp(
        name="mtp",
        hidden=hidden,
        taps=(len(setting.target.blocks),),
        depth=setting.max_draft,
        own_columns=hidden,
        states_out=hidden,
        target_norm=setting.final_norm() if normalized else None,
        embedding=setting.embedding("model.embed_tokens"),
        hidden_norm=family.norm(f"{MTP_PREFIX}.hidden_layernorm"),
        token_norm=family.norm(f"{MTP_PREFIX}.token_layernorm"),
        projection=matrix(f"{MTP_PREFIX}.input_proj", hidden, 2 * hidden),
        blocks=(family.block(0, MTP_PREFIX),),
        final_norm=family.norm(f"{MTP_PREFIX}.final_layernorm"),
        head=setting.output("lm_head"),
    )
    return (mtp,)


def describe_eagle3(setting: Setting) -> tuple[Eagle3]:
    config, shapes, hidden = setting.config, setting.shapes, setting.hidden
    layer = "midlayer" if "midlayer.hidden_norm.weight" in shapes else "layers.0"
    if f"{layer}.hidden_norm.weight" not in shapes:
        raise config.error("these weights are not EAGLE-3's: they lack 'midlayer.hidden_norm'")
    config.expect("num_hidden_layers", 1)
    config.expect("norm_before_residual", False)
    config.expect("draft_vocab_size", setting.outputs)
    normalizes_heads = f"{layer}.self_attn.q_norm.weight" in shapes
    family = (Qwen3 if normalizes_heads else Llama)(config, setting.context)
    family.check()
    block, taps = family.block(0, layer), _eagle3_taps(setting)
    doubled = tuple(replace(part, shape=(part.shape[0], 2 * hidden)) for part in block.qkv.parts)
    eagle = Eagle3(
        name="eagle3",
        hidden=hidden,
        taps=taps,
        depth=setting.max_draft,
        own_columns=hidden,
        states_out=hidden,
        embedding=setting.embedding("embed_tokens"),
        hidden_norm=family.norm(f"{layer}.hidden_norm"),
        projection=matrix("fc", hidden, len(taps) * hidden, sensitive=True),
        blocks=(replace(block, qkv=replace(block.qkv, parts=doubled)),),
        final_norm=family.norm("norm"),
        head=setting.output("lm_head"),
    )
    return (eagle,)


def _eagle3_taps(setting: Setting) -> tuple[int, ...]:
    config, layers = setting.config, len(setting.target.blocks)
    section = config.section("eagle_config")
    section.expect("use_aux_hidden_state", True)
    if config.has("target_layer_ids"):
        return setting.taps_after(config, "target_layer_ids")
    if section.has("eagle_aux_hidden_state_layer_ids"):
        return setting.taps_after(section, "eagle_aux_hidden_state_layer_ids")
    taps = sorted({2, layers // 2, layers - 3})
    if layers < 7:
        raise config.error(
            "this head was made for another target: it reads the inputs of layers 2, L/2 and "
            f"L-3, and the target has only {layers} layers"
        )
    return tuple(taps)
