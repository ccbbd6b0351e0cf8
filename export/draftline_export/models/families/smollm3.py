"""SmolLM3: Llama with no RoPE in every fourth layer."""

from typing import ClassVar

from draftline_export.models.families.llama import Llama
from draftline_export.models.rope import Rope


class SmolLM3(Llama):
    classes = ("SmolLM3ForCausalLM",)
    defaults: ClassVar = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }

    def rope(self, index: int) -> Rope | None:
        return super().rope(index) if self._rotates(index) else None

    def slides(self, index: int) -> bool:
        config = self.config
        enabled = config.get("use_sliding_window", bool, False) and config.has("sliding_window")
        return self.stated_to_slide(index, enabled and not self._rotates(index))

    def _rotates(self, index: int) -> bool:
        if self.config.has("no_rope_layers"):  # despite its name, 1 means that a layer has RoPE
            return bool(self.config.items("no_rope_layers", int, self.layers)[index])
        return (index + 1) % self.config.size("no_rope_layer_interval", 4) != 0
