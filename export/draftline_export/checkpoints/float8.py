"""Reads weights in eight-bit floats, which safetensors doesn't hand to numpy."""

import json
from math import prod
from pathlib import Path

import ml_dtypes
import numpy as np

from draftline.arrays import Floats
from draftline_export.checkpoints.config import Config

FLOAT8 = "F8_E4M3"
SCALE_SUFFIX = "_scale_inv"
"""Despite its name, the weights are multiplied by that tensor."""
_LENGTH_BYTES = 8


def is_float8(config: Config) -> bool:
    return config.section("quantization_config").values.get("quant_method") == "fp8"


def read_float8(path: Path, name: str, first: int, end: int) -> Floats:
    """A range of the first axis, unscaled."""
    with path.open("rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))[name]
        inner = entry["shape"][1:]
        offset = entry["data_offsets"][0] + first * prod(inner)
        values = np.fromfile(
            file, ml_dtypes.float8_e4m3fn, (end - first) * prod(inner), offset=offset
        )
    return values.astype(np.float32).reshape(-1, *inner)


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
