"""What transformers makes of a config that no family describes."""

import sys
from typing import Any

import torch
import transformers

from draftline_export.checkpoints.config import Config
from draftline_export.checkpoints.sources import Source
from draftline_export.models.rope import rope_type

_LIMIT_KEYS = ("max_position_embeddings", "max_seq_len")
_LEAST_CHECKED = 96


def read_settings(source: Source, config: Config) -> Any:
    try:
        settings = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    except Exception as error:  # each model's config fails in its own way
        raise config.error(f"transformers can't read it: {error}") from error
    if transformers.__version__.startswith("4."):
        _check_rope_parameters(config.section("rope_parameters"), settings)
    return settings


def outline_model(settings: Any, config: Config) -> Any:
    """The model's modules and shapes, with no memory behind them."""
    try:
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(
                settings, trust_remote_code=False, attn_implementation="eager"
            )
    except Exception as error:  # each model's code fails in its own way
        raise config.error(f"transformers can't build a decoder from it: {error}") from error


def max_positions(settings: Any) -> int:
    """LongRoPE changes with the text's length, which a trace and a cache can't follow."""
    limits = [getattr(settings, key, None) for key in _LIMIT_KEYS]
    if "long_factor" in (getattr(settings, "rope_scaling", None) or {}):
        limits.append(getattr(settings, "original_max_position_embeddings", None))
    return min(filter(None, limits), default=sys.maxsize)


def length_to_check(settings: Any, context: int) -> int:
    """Far enough to cross every attention window that a text can cross."""
    stated = settings.to_dict().items()
    windows = [size for key, size in stated if "window" in key and type(size) is int]
    return min(context, _LEAST_CHECKED + max([0, *(size for size in windows if size < context)]))


def _check_rope_parameters(section: Config, settings: Any) -> None:
    """transformers 4 would pass over what version 5 wrote here, and use its defaults."""
    for key, value in section.values.items():
        if key in ("rope_type", "type"):
            agrees = rope_type(section) == "default"
        else:
            agrees = getattr(settings, key, None) == value
        if not agrees:
            raise section.error(
                f"Optimum's transformers {transformers.__version__} would ignore {key} = "
                f"{value!r:.60}; state it in config.json as transformers 4 does for this model"
            )
