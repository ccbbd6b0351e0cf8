"""MTP and EAGLE-3: one layer that reads a state and the next token, and predicts the one after.

The state is the target's where it has verified the text, and the head's own last output beyond.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from draftline.arrays import Floats
from draftline.bundle.head_format import RECURRENT, stacked_rows
from draftline_export.checkpoints.tensors import SourceMatrix
from draftline_export.models.families import family_of, text_config
from draftline_export.models.families.llama import SLIDING, Llama
from draftline_export.models.families.qwen import MiMo, Qwen3
from draftline_export.models.families.qwen3_5 import Qwen35
from draftline_export.models.heads.base import Head, Setting, matrix, project_residuals
from draftline_export.models.heads.configs import is_from_speculators
from draftline_export.models.layers import NormSpec, Operators, V

MTP_PREFIX = "model.mtp_layers.0"
QWEN_MTP = "mtp.fc.weight"


@dataclass(frozen=True, kw_only=True)
class RecurrentHead(Head):
    kind = RECURRENT
    embedding: SourceMatrix
    projection: SourceMatrix
    hidden_norm: NormSpec

    @abstractmethod
    def step(self, ops: Operators[V], states: V, own: V) -> tuple[V, V]:
        """What the output matrix reads, and the state for the next step."""

    def logits(self, ops: Operators[V]) -> V:
        final, state = self.step(ops, *self.inputs(ops))
        ops.emit(state)
        return ops.linear(ops.wanted_rows(final), self.head)

    def example(self, tokens: list[int], states: Floats) -> tuple[list[int], Floats]:
        return tokens[1:], stacked_rows(states[:-1], np.empty((0, self.own_columns), np.float32))


@dataclass(frozen=True, kw_only=True)
class Mtp(RecurrentHead):
    token_norm: NormSpec
    final_norm: NormSpec
    target_norm: NormSpec | None
    token_first: bool = False

    def step(self, ops: Operators[V], states: V, own: V) -> tuple[V, V]:
        if self.target_norm:
            states = ops.normalize(states, self.target_norm)
        state = ops.normalize(ops.add(states, own), self.hidden_norm)
        token = ops.normalize(ops.embed(self.embedding, 1.0), self.token_norm)
        # Joining one part is what turns a GPU's float16 product into a float32 residual.
        both = ops.join(token, state) if self.token_first else ops.join(state, token)
        x = ops.join(ops.linear(both, self.projection))
        final = ops.normalize(self.blocks[0].run(ops, x, 0), self.final_norm)
        return final, final


@dataclass(frozen=True, kw_only=True)
class Eagle3(RecurrentHead):
    final_norm: NormSpec | None
    tap_norms: tuple[NormSpec, ...] = ()
    """Each for an equal share of the target's states."""
    normalizes_residual: bool = False
    normalizes_state: bool = False

    def step(self, ops: Operators[V], states: V, own: V) -> tuple[V, V]:
        block = self.blocks[0]
        if self.tap_norms:
            width = self.tapped_columns // len(self.tap_norms)
            shares = (
                ops.columns(states, at, at + width) for at in range(0, self.tapped_columns, width)
            )
            states = ops.join(*map(ops.normalize, shares, self.tap_norms))
        x = ops.add(project_residuals(ops, states, self.projection), own)
        token = ops.normalize(ops.embed(self.embedding, 1.0), block.mixer_norm)
        state = ops.normalize(x, self.hidden_norm)
        x = block.run(ops, state if self.normalizes_residual else x, 0, ops.join(token, state))
        final = ops.normalize(x, self.final_norm)
        return final, final if self.normalizes_state else x


def describe_qwen_mtp(setting: Setting) -> tuple[Mtp]:
    config, hidden = setting.config, setting.hidden
    kind = family_of(config)
    if not (kind and issubclass(kind, Qwen35)):
        raise config.error(f"these weights hold '{QWEN_MTP}', and this is not a config of Qwen3.5")
    family = kind(text_config(config), setting.context)
    family.check()
    family.config.expect("mtp_use_dedicated_embeddings", False)
    targets_tables = replace(setting, shapes={})  # so that a tied one is stored once
    mtp = Mtp(
        name="mtp",
        hidden=hidden,
        taps=(len(setting.target.blocks),),
        depth=setting.max_draft,
        own_columns=hidden,
        target_norm=setting.final_norm(),
        token_first=True,
        embedding=targets_tables.embedding(""),
        hidden_norm=family.norm("mtp.pre_fc_norm_hidden"),
        token_norm=family.norm("mtp.pre_fc_norm_embedding"),
        projection=matrix("mtp.fc", hidden, 2 * hidden),
        blocks=(family.block(family.layers, "mtp.layers.0"),),
        final_norm=family.norm("mtp.norm"),
        head=targets_tables.output(""),
    )
    return (mtp,)


def describe_mimo_mtp(setting: Setting) -> tuple[Mtp]:
    config, hidden = setting.config, setting.hidden
    if f"{MTP_PREFIX}.input_proj.weight" not in setting.shapes:
        raise config.error(
            f"these weights hold no MTP module: neither '{MTP_PREFIX}' nor '{QWEN_MTP}'"
        )
    family = MiMo(config, setting.context)
    family.check()
    normalized = config.get("normalized_hidden_state", bool, False)
    mtp = Mtp(
        name="mtp",
        hidden=hidden,
        taps=(len(setting.target.blocks),),
        depth=setting.max_draft,
        own_columns=hidden,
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
    config.expect("draft_vocab_size", setting.outputs)
    normalizes_heads = f"{layer}.self_attn.q_norm.weight" in shapes
    family = (Qwen3 if normalizes_heads else Llama)(config.without("layer_types"), setting.context)
    family.check()
    block, taps, width = family.block(0, layer), _eagle3_taps(setting), family.hidden
    mixer, slides = block.self_attention, config.listed("layer_types", str) == [SLIDING]
    doubled = tuple(replace(part, shape=(part.shape[0], 2 * width)) for part in mixer.qkv.parts)
    attention = replace(mixer.attention, window=config.size("sliding_window") if slides else None)
    mixer = replace(mixer, qkv=replace(mixer.qkv, parts=doubled), attention=attention)
    tap_norms = []
    if config.get("norm_before_fc", bool, False):
        tap_norms = [family.norm("input_norm", len(taps) * hidden)]
    elif config.get("fc_norm", bool, False):
        tap_norms = [family.norm(f"fc_norm.{index}", hidden) for index in range(len(taps))]
    # To speculators this key means the state for the next step, and to SpecForge the logits' input.
    of_state = is_from_speculators(config)
    normalized = config.get("norm_output", bool, not of_state)
    eagle = Eagle3(
        name="eagle3",
        hidden=hidden,
        taps=taps,
        depth=setting.max_draft,
        own_columns=width,
        embedding=setting.embedding("embed_tokens", width),
        hidden_norm=family.norm(f"{layer}.hidden_norm"),
        projection=matrix("fc", width, len(taps) * hidden, sensitive=True),
        blocks=(replace(block, mixer=mixer),),
        final_norm=family.norm("norm") if of_state or normalized else None,
        head=setting.output("lm_head", width),
        tap_norms=tuple(tap_norms),
        normalizes_residual=config.get("norm_before_residual", bool, False),
        normalizes_state=of_state and normalized,
    )
    return (eagle,)


def _eagle3_taps(setting: Setting) -> tuple[int, ...]:
    config, layers = setting.config, len(setting.target.blocks)
    section = config.section("eagle_config")
    section.expect("use_aux_hidden_state", True)
    if config.has("target_layer_ids"):
        return setting.taps(config, "target_layer_ids")
    if section.has("eagle_aux_hidden_state_layer_ids"):
        return setting.taps(section, "eagle_aux_hidden_state_layer_ids")
    if config.has("eagle_aux_hidden_state_layer_ids"):
        return setting.taps(config, "eagle_aux_hidden_state_layer_ids", at_inputs=True)
    taps = sorted({2, layers // 2, layers - 3})
    if layers < 7:
        raise config.error(
            "this head was made for another target: it reads the inputs of layers 2, L/2 and "
            f"L-3, and the target has only {layers} layers"
        )
    return tuple(taps)
