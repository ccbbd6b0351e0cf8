"""LFM2 and LFM3: short convolutions take the place of most layers' attention."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from draftline_export.checkpoints.config import Config
from draftline_export.checkpoints.tensors import SourceMatrix, Tensor
from draftline_export.models.branches import FeedForward, Mixer, Mlp, SelfAttention
from draftline_export.models.families.llama import FULL, SLIDING, Llama
from draftline_export.models.layers import AttentionSpec, NormSpec
from draftline_export.models.network import Block
from draftline_export.models.recurrent_layers import ConvolutionSpec, ShortConvolution

_CONVOLUTION = "conv"
_OLDER_KEYS = {"norm_eps": "rms_norm_eps", "tie_embedding": "tie_word_embeddings"}


class Lfm2(Llama):
    classes: tuple[str, ...] = ("Lfm2ForCausalLM",)
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 128000,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "conv_L_cache": 3,
        "block_ffn_dim_multiplier": 1.0,
    }
    layer_kinds: tuple[str, ...] = (_CONVOLUTION, FULL)

    def __init__(self, config: Config, context: int | None) -> None:
        usual = {new: config.values[old] for old, new in _OLDER_KEYS.items() if config.has(old)}
        super().__init__(Config({**config.values, **usual}, config.where), context)

    def final_norm(self) -> NormSpec:
        return self.norm("model.embedding_norm")

    def block(self, index: int, layer: str) -> Block:
        block = super().block(index, layer)
        return replace(
            block,
            mixer_norm=self.norm(f"{layer}.operator_norm"),
            mlp_norm=self.norm(f"{layer}.ffn_norm"),
        )

    def kind(self, index: int) -> str:
        attends = index in self.config.listed("full_attn_idxs", int) or not self.config.has(
            "full_attn_idxs"
        )
        return self.stated_kind(index, FULL if attends else _CONVOLUTION)

    def mixer(self, index: int, layer: str) -> Mixer:
        if self.kind(index) != _CONVOLUTION:
            return super().mixer(index, layer)
        module, hidden = f"{layer}.conv", self.hidden
        taps = Tensor(f"{module}.conv.weight", (hidden, 1, self.config.size("conv_L_cache")))
        bias = (
            Tensor(f"{module}.conv.bias", (hidden,))
            if self.config.get("conv_bias", bool, False)
            else None
        )
        return ShortConvolution(
            projection=self.stack(module, hidden, bias=bool(bias), in_proj=3 * hidden),
            convolution=ConvolutionSpec(taps, bias),
            output=self.stack(module, hidden, bias=bool(bias), out_proj=hidden),
        )

    def self_attention(self, index: int, module: str) -> SelfAttention:
        mixer = super().self_attention(index, module)
        return replace(mixer, output=self.stack(module, mixer.output.inputs, out_proj=self.hidden))

    def attention(self, index: int, module: str) -> AttentionSpec:
        attention = super().attention(index, module)
        return self.with_head_norms(attention, f"{module}.q_layernorm", f"{module}.k_layernorm")

    def feed_forward(self, index: int, layer: str) -> FeedForward:
        module, inner = f"{layer}.feed_forward", self.inner_width()
        return Mlp(
            self.stack(module, self.hidden, w1=inner, w3=inner),
            self.stack(module, inner, w2=self.hidden),
        )

    def inner_width(self) -> int:
        config = self.config
        width = config.size("block_ff_dim" if config.has("block_ff_dim") else "intermediate_size")
        if not config.get("block_auto_adjust_ff_dim", bool, True):
            return width
        if not config.has("block_ffn_dim_multiplier"):
            return 2 * width // 3
        multiple = config.size("block_multiple_of", 256)
        return (
            -(-int(2 * width // 3 * config.positive("block_ffn_dim_multiplier")) // multiple)
            * multiple
        )


class Lfm3(Lfm2):
    classes = ("Lfm3ForCausalLM",)
    defaults: ClassVar = {
        **Lfm2.defaults,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "conv_L_cache": 7,
        "sliding_window": 256,
        "rope_parameters": {
            SLIDING: {"rope_theta": 1e4},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6},
        },
    }
    layer_kinds = (_CONVOLUTION, SLIDING, FULL)

    def block(self, index: int, layer: str) -> Block:
        block = super().block(index, layer)
        if not self.config.get("use_sandwich_norm", bool, True):
            return block
        return replace(
            block,
            after_mixer=self.norm(f"{layer}.post_operator_norm"),
            after_mlp=self.norm(f"{layer}.post_ffn_norm"),
        )

    def kind(self, index: int) -> str:
        usual = (SLIDING if index else _CONVOLUTION, _CONVOLUTION, FULL, _CONVOLUTION)[index % 4]
        return self.stated_kind(index, usual)

    def self_attention(self, index: int, module: str) -> SelfAttention:
        mixer = Llama.self_attention(self, index, module)
        if not self.config.get("use_attention_gate", bool, True):
            return mixer
        gate = Tensor(
            f"{module}.gate_proj.weight", (self.heads, self.hidden), f"{module}.g_proj.weight"
        )
        return replace(mixer, gate=SourceMatrix(f"{module}.gate", (gate,), sensitive=True))

    def attention(self, index: int, module: str) -> AttentionSpec:
        attention = Llama.attention(self, index, module)
        return self.with_head_norms(attention, f"{module}.q_norm", f"{module}.k_norm")

    def slides(self, index: int) -> bool:
        return self.kind(index) == SLIDING

    def rope_section(self, index: int) -> Config:
        return self.rope_by_layer(index).with_defaults({"rope_theta": 1e6})

    def inner_width(self) -> int:
        return self.config.size("intermediate_size")
