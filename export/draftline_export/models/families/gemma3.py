"""Gemma 3's text model: local and global layers, each with its RoPE, and a norm on every branch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from draftline_export.checkpoints.config import Config
from draftline_export.models.families.llama import Llama
from draftline_export.models.layers import AttentionSpec
from draftline_export.models.network import Architecture, Block


class Gemma3(Llama):
    classes: tuple[str, ...] = ("Gemma3ForCausalLM",)
    # The larger models' configs state only what differs from these.
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    }
    norm_offset = 1.0
    activation = "gelu_tanh"

    def describe(self, name: str) -> Architecture:
        return replace(super().describe(name), embedding_scale=self.hidden**0.5)

    def check_activation(self) -> None:
        self.config.expect("hidden_activation", "gelu_pytorch_tanh")

    def block(self, index: int, layer: str) -> Block:
        return replace(
            super().block(index, layer),
            after_mixer=self.norm(f"{layer}.post_attention_layernorm"),
            mlp_norm=self.norm(f"{layer}.pre_feedforward_layernorm"),
            after_mlp=self.norm(f"{layer}.post_feedforward_layernorm"),
        )

    def attention(self, index: int, module: str) -> AttentionSpec:
        scale = self.config.positive("query_pre_attn_scalar") ** -0.5
        attention = replace(super().attention(index, module), scale=scale)
        return self.with_head_norms(attention, f"{module}.q_norm", f"{module}.k_norm")

    def slides(self, index: int) -> bool:
        period = self.config.size("sliding_window_pattern", 6)
        return self.stated_to_slide(index, (index + 1) % period != 0)

    def rope_section(self, index: int) -> Config:
        config, section = self.config, self.rope_by_layer(index)
        if self.slides(index):
            return section.with_defaults(
                {"rope_theta": config.positive("rope_local_base_freq", 1e4)}
            )
        section = section.with_defaults({"rope_theta": config.positive("rope_theta", 1e6)})
        scaling = config.section("rope_scaling")
        return scaling.with_defaults(section.values) if scaling.values else section
