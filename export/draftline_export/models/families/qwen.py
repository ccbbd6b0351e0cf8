"""Qwen2 and 2.5, MiMo, and Qwen3."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from draftline_export.models.families.llama import Llama
from draftline_export.models.layers import Attention


class Qwen2(Llama):
    """Llama with biases on queries, keys and values, and optional windows in the upper layers."""

    classes: tuple[str, ...] = ("Qwen2ForCausalLM",)
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
    }

    def has_bias(self, projection: str) -> bool:
        return projection in ("q_proj", "k_proj", "v_proj")

    def slides(self, index: int) -> bool:
        config = self.config
        enabled = config.get("use_sliding_window", bool, False) and config.has("sliding_window")
        upper = index >= config.get("max_window_layers", int, 28)
        slides = self.stated_to_slide(index, enabled and upper)
        if slides and not enabled:
            raise config.error("layer_types has sliding layers, and use_sliding_window is off")
        return slides


class MiMo(Qwen2):
    """Qwen2, plus an MTP module, which is a head and plays no part in its text."""

    classes = ("MiMoForCausalLM",)


class Qwen3(Qwen2):
    """Qwen2 with normalized queries and keys in place of the biases."""

    classes = ("Qwen3ForCausalLM",)
    defaults: ClassVar = {**Qwen2.defaults, "head_dim": 128}

    def has_bias(self, projection: str) -> bool:
        return Llama.has_bias(self, projection)

    def attention(self, index: int, module: str) -> Attention:
        return replace(
            super().attention(index, module),
            query_norm=self.norm(f"{module}.q_norm", self.head_dim),
            key_norm=self.norm(f"{module}.k_norm", self.head_dim),
        )
