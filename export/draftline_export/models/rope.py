"""Rotary position embeddings, in each way that a config can state them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from draftline.arrays import Floats
from draftline_export.checkpoints.config import Config

_ORIGINAL = "original_max_position_embeddings"
_COMMON_KEYS = ("type", "rope_type", "rope_theta", "partial_rotary_factor", "finetuned", _ORIGINAL)


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    magnitude: float = 1.0
    switch: int | None = None
    """The length of text beyond which the model changes its frequencies, as LongRoPE does."""


@dataclass(frozen=True)
class _Unscaled:
    frequencies: Floats
    theta: float
    trained_positions: int
    max_positions: int
    context: int | None


def rope_section(config: Config) -> Config:
    """transformers 4 writes `rope_scaling` beside `rope_theta`, and 5 one `rope_parameters`."""
    key = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    outer = ("rope_theta", "partial_rotary_factor")
    return config.section(key).with_defaults({name: config.values.get(name) for name in outer})


def rope_type(section: Config) -> str:
    return section.get("rope_type", str, section.get("type", str, "default"))


def read_rope(config: Config, section: Config, rotated: int, context: int | None) -> Rope:
    """For `rotated` values of each head, in a bundle whose max_context was asked as `context`."""
    kind = rope_type(section)
    if kind not in _SCALINGS:
        raise section.error(f"RoPE type '{kind}' is not supported, only {', '.join(_SCALINGS)}")
    scale, keys = _SCALINGS[kind]
    for key in sorted(section.values.keys() - {*keys, *_COMMON_KEYS}):
        section.expect(key)
    theta = section.positive("rope_theta")
    exponents = np.arange(0, rotated, 2, dtype=np.float32) / np.float32(rotated)
    frequencies = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
    positions = config.size("max_position_embeddings")
    trained = config.size(_ORIGINAL, section.size(_ORIGINAL, positions))
    return scale(_Unscaled(frequencies, theta, trained, positions, context), section)


def _rope(frequencies: Floats, magnitude: float = 1.0, switch: int | None = None) -> Rope:
    return Rope(tuple(frequencies.astype(np.float32).tolist()), magnitude, switch)


def _plain(base: _Unscaled, section: Config) -> Rope:
    return _rope(base.frequencies)


def _linear(base: _Unscaled, section: Config) -> Rope:
    return _rope(base.frequencies / section.positive("factor"))


def _proportional(base: _Unscaled, section: Config) -> Rope:
    """The whole head is paired, and only the fastest pairs turn."""
    count = len(base.frequencies)
    turning = np.arange(count) < int(section.positive("partial_rotary_factor", 1.0) * count)
    return _rope(base.frequencies * turning / section.positive("factor", 1.0))


def _llama3(base: _Unscaled, section: Config) -> Rope:
    """Slow rotations are stretched, fast ones are kept, and those between are blended."""
    low, high = section.positive("low_freq_factor"), section.positive("high_freq_factor")
    turns = base.trained_positions * base.frequencies / (2 * math.pi)
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return _rope(base.frequencies * (kept + (1 - kept) / section.positive("factor")))


def _yarn(base: _Unscaled, section: Config) -> Rope:
    """Like llama3, but blended by index, and with sharper attention."""
    factor = section.positive("factor", base.max_positions / base.trained_positions)
    count = len(base.frequencies)

    def index_of(turns: float) -> float:
        return count * math.log(base.trained_positions / (2 * math.pi * turns), base.theta)

    def sharpening(key: str | None = None) -> float:
        return 1 + 0.1 * (section.positive(key) if key else 1) * math.log(max(factor, 1))

    first = index_of(section.positive("beta_fast", 32))
    last = index_of(section.positive("beta_slow", 1))
    if section.get("truncate", bool, True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * count - 1)
    stretched = np.clip((np.arange(count) - first) / (last - first or 1e-3), 0, 1)
    magnitude = sharpening()
    if section.values.get("mscale") and section.values.get("mscale_all_dim"):
        magnitude = sharpening("mscale") / sharpening("mscale_all_dim")
    magnitude *= section.positive("attn_factor", 1.0)  # as its authors' runtime has it
    frequencies = base.frequencies * (1 - stretched + stretched / factor)
    return _rope(frequencies, section.positive("attention_factor", magnitude))


def _longrope(base: _Unscaled, section: Config) -> Rope:
    """Cached keys are already rotated, so a bundle holds one set of factors: its context's."""
    trained = base.trained_positions
    key = "long_factor" if (base.context or 0) > trained else "short_factor"
    factors = np.array(section.items(key, float, len(base.frequencies)), np.float32)
    if not (factors > 0).all():
        raise section.error(f"'{key}' must hold positive numbers")
    stretch = max(section.positive("factor", base.max_positions / trained), 1)
    magnitude = section.positive("attention_factor", math.sqrt(1 + math.log(stretch, trained)))
    return _rope(base.frequencies / factors, magnitude, trained)


_YARN_KEYS = ("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim", "attn_factor")
_SCALINGS: dict[str, tuple[Callable[[_Unscaled, Config], Rope], tuple[str, ...]]] = {
    "default": (_plain, ("factor",)),
    # It changes nothing up to max_position_embeddings, where a bundle's context ends.
    "dynamic": (_plain, ("factor",)),
    "linear": (_linear, ("factor",)),
    "proportional": (_proportional, ("factor",)),
    "llama3": (_llama3, ("factor", "low_freq_factor", "high_freq_factor")),
    "yarn": (_yarn, ("factor", "attention_factor", *_YARN_KEYS)),
    "longrope": (_longrope, ("factor", "attention_factor", "short_factor", "long_factor")),
}
