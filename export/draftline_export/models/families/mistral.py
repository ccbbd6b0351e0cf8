"""Mistral: Llama with a sliding window."""

from typing import ClassVar

from draftline_export.models.families.llama import Llama


class Mistral(Llama):
    classes = ("MistralForCausalLM", "MinistralForCausalLM")
    defaults: ClassVar = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }

    def slides(self, index: int) -> bool:
        return self.stated_to_slide(index, self.config.has("sliding_window"))
