"""The scales that go with weights in eight-bit floats."""

import numpy as np

from draftline.arrays import Floats
from draftline_export.checkpoints.config import Config

SCALE_SUFFIX = "_scale_inv"
"""Despite its name, the weights are multiplied by that tensor."""


def is_float8(config: Config) -> bool:
    return config.section("quantization_config").values.get("quant_method") == "fp8"


def scales_of(
    config: Config, scales: Floats, shape: tuple[int, ...], first: int, end: int
) -> Floats:
    """For each value in a range of the first axis of a tensor of that shape."""
    if scales.size == 1:
        return scales.reshape(1)
    section = config.section("quantization_config")
    blocks = [1] * (len(shape) - 2) + section.items("weight_block_size", int, 2)
    if min(blocks) < 1 or scales.shape != tuple(
        -(-n // b) for n, b in zip(shape, blocks, strict=True)
    ):
        raise section.error(f"weight_block_size doesn't give {scales.shape} scales for {shape}")
    places = [np.arange(first, end), *map(np.arange, shape[1:])]
    return scales[np.ix_(*(place // block for place, block in zip(places, blocks, strict=True)))]
