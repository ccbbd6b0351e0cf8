"""Phi-3 and Phi-4-mini: Llama with its projections already stacked, and partial rotary."""

from dataclasses import replace
from typing import ClassVar

from draftline_export.checkpoints.config import Config
from draftline_export.models.branches import Mlp, SelfAttention
from draftline_export.models.families.llama import Llama
from draftline_export.models.rope import rope_type


class Phi3(Llama):
    classes = ("Phi3ForCausalLM",)
    defaults: ClassVar = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }

    def self_attention(self, index: int, module: str) -> SelfAttention:
        mixer = super().self_attention(index, module)
        return replace(mixer, qkv=self.stack(module, self.hidden, qkv_proj=mixer.qkv.outputs))

    def mlp(self, module: str, inner: int) -> Mlp:
        gate_up = self.stack(module, self.hidden, gate_up_proj=2 * inner)
        return replace(super().mlp(module, inner), gate_up=gate_up)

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
