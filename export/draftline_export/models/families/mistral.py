"""Mistral: Llama with a sliding window. Ministral 3 also scales its queries by position."""

from dataclasses import replace
from typing import ClassVar

from draftline.program.rotation import QueryAngles
from draftline_export.checkpoints.config import Config
from draftline_export.models.families.llama import Llama
from draftline_export.models.layers import AttentionSpec


class Mistral(Llama):
    classes = ("MistralForCausalLM", "MinistralForCausalLM")
    defaults: ClassVar = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }

    def slides(self, index: int) -> bool:
        return self.stated_to_slide(index, self.config.has("sliding_window"))


class Ministral3(Llama):
    classes = ("Ministral3ForCausalLM",)
    defaults: ClassVar = {
        "max_position_embeddings": 262144,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
    }

    def slides(self, index: int) -> bool:
        return self.config.has("sliding_window")

    def attention(self, index: int, module: str) -> AttentionSpec:
        section = super().rope_section(index)
        growth = section.get("llama_4_scaling_beta", float)
        queries = QueryAngles(0, growth, section.size("original_max_position_embeddings"))
        return replace(super().attention(index, module), queries=queries)

    def rope_section(self, index: int) -> Config:
        return (
            super().rope_section(index).without("llama_4_scaling_beta", "max_position_embeddings")
        )
