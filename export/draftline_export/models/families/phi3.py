"""Phi-3 and Phi-4-mini: Llama with its projections already stacked, and partial rotary."""

from dataclasses import replace
from typing import ClassVar

from draftline_export.checkpoints.config import Config
from draftline_export.models.families.llama import Llama
from draftline_export.models.layers import Block
from draftline_export.models.rope import rope_type


class Phi3(Llama):
    classes = ("Phi3ForCausalLM",)
    defaults: ClassVar = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }

    def block(self, index: int, layer: str) -> Block:
        block = super().block(index, layer)
        return replace(
            block,
            qkv=self.stack(f"{layer}.self_attn", self.hidden, qkv_proj=block.qkv.outputs),
            gate_up=self.stack(f"{layer}.mlp", self.hidden, gate_up_proj=block.gate_up.outputs),
        )

    def has_bias(self, projection: str) -> bool:
        return False

    def slides(self, index: int) -> bool:
        return self.config.has("sliding_window")

    def rope_section(self, index: int) -> Config:
        section = super().rope_section(index)
        if rope_type(section) in ("su", "yarn"):  # this family's early names for LongRoPE
            return Config({**section.values, "rope_type": "longrope"}, section.where)
        return section

    def rotated_fraction(self, section: Config) -> float:
        return section.positive("partial_rotary_factor", 1.0)
