"""Gemma 3's text model: local and global layers, each with its RoPE, and a norm on every branch."""

from dataclasses import replace
from typing import ClassVar

from draftline_export.checkpoints.config import Config
from draftline_export.models.families.llama import FULL, SLIDING, Llama
from draftline_export.models.layers import Architecture, Attention, Block


class Gemma3Text(Llama):
    classes = ("Gemma3ForCausalLM",)
    # The larger models' configs state only what differs from these.
    defaults: ClassVar = {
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

    def describe(self, name: str) -> Architecture:
        return replace(super().describe(name), embedding_scale=self.hidden**0.5)

    def check_activation(self) -> None:
        self.config.expect("hidden_activation", "gelu_pytorch_tanh")

    def block(self, index: int, layer: str) -> Block:
        return replace(
            super().block(index, layer),
            output_norm=self.norm(f"{layer}.post_attention_layernorm"),
            mlp_norm=self.norm(f"{layer}.pre_feedforward_layernorm"),
            down_norm=self.norm(f"{layer}.post_feedforward_layernorm"),
            activation="gelu_tanh",
        )

    def attention(self, index: int, module: str) -> Attention:
        return replace(
            super().attention(index, module),
            scale=self.config.positive("query_pre_attn_scalar") ** -0.5,
            query_norm=self.norm(f"{module}.q_norm", self.head_dim),
            key_norm=self.norm(f"{module}.k_norm", self.head_dim),
        )

    def slides(self, index: int) -> bool:
        period = self.config.size("sliding_window_pattern", 6)
        return self.stated_to_slide(index, (index + 1) % period != 0)

    def rope_section(self, index: int) -> Config:
        config, by_layer = self.config, self.config.section("rope_parameters")
        for key in sorted(by_layer.values.keys() - {SLIDING, FULL}):
            by_layer.expect(key)
        if self.slides(index):
            theta = config.positive("rope_local_base_freq", 1e4)
            return by_layer.section(SLIDING).with_defaults({"rope_theta": theta})
        theta = config.positive("rope_theta", 1e6)
        section = by_layer.section(FULL).with_defaults({"rope_theta": theta})
        scaling = config.section("rope_scaling")
        return scaling.with_defaults(section.values) if scaling.values else section


class Gemma3(Gemma3Text):
    """The 4B and larger checkpoints, less their vision tower."""

    def __init__(self, config: Config, context: int | None) -> None:
        config.expect("architectures", ["Gemma3ForConditionalGeneration"])
        tied = config.get("tie_word_embeddings", bool, True)
        text = config.section("text_config")
        super().__init__(Config({**text.values, "tie_word_embeddings": tied}, text.where), context)
