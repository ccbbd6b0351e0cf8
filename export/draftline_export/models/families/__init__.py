"""The architectures that Draftline builds graphs for, by their config's `model_type`."""

import re

from draftline_export.checkpoints.config import Config
from draftline_export.checkpoints.sources import Source
from draftline_export.models.families.gemma3 import Gemma3, Gemma3Text
from draftline_export.models.families.granite import Granite
from draftline_export.models.families.llama import Llama
from draftline_export.models.families.mistral import Mistral
from draftline_export.models.families.phi3 import Phi3
from draftline_export.models.families.qwen import MiMo, Qwen2, Qwen3
from draftline_export.models.families.smollm3 import SmolLM3
from draftline_export.models.layers import Architecture

FAMILIES: dict[str, type[Llama]] = {
    "gemma3": Gemma3,
    "gemma3_text": Gemma3Text,
    "granite": Granite,
    "llama": Llama,
    "mimo": MiMo,
    "ministral": Mistral,
    "mistral": Mistral,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "smollm3": SmolLM3,
}
_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
_EXPERT_COUNT = re.compile(r"(moe_)?(num|n)_(local_|routed_)?experts")


def read_config(source: Source) -> Config:
    """Refuses the kinds of checkpoint that neither a family nor Optimum may take."""
    config = Config(source.read_json("config.json"), f"{source.name}, config.json")
    config.expect("is_encoder_decoder", False)
    config.expect("transformers_weights")  # it would send transformers to other weights than ours
    for key in _QUANTIZATION_KEYS:
        if config.values.get(key):
            raise config.error(
                f"this checkpoint is already quantized ({key}); export the original, "
                "and choose --precision"
            )
    for level in (config, config.section("text_config"), config.section("ffn_config")):
        for key, value in level.values.items():
            if _EXPERT_COUNT.fullmatch(key) and value not in (None, 0, 1):
                raise level.error(
                    f"mixture-of-experts models are not supported ({key} = {value}); "
                    "choose a dense model"
                )
    return config


def describe(source: Source, context: int | None = None) -> Architecture:
    """`context` is the max_context that was asked for, if any."""
    config = read_config(source)
    if (name := config.get("model_type", str)) not in FAMILIES:
        raise config.error(
            f"heads and training need one of Draftline's own families ({', '.join(FAMILIES)}), "
            f"not '{name}'"
        )
    return FAMILIES[name](config, context).describe(name)
