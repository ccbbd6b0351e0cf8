"""The forms in which a matrix is stored."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from draftline.arrays import Floats

Codes = NDArray[np.uint8]


@dataclass(frozen=True)
class WeightFormat:
    """A row is cut into blocks. A weight is its block's scale, times the level that its code names.

    Two codes of four bits share a byte, the first in its low half. In float32, the codes are the
    weights themselves.
    """

    name: str
    bits: int
    block: int
    levels: tuple[int, ...] = ()
    """By code. The kernels take any 16 from -32 to 31, and for 8 bits, -128 to 127 in order."""
    scale_type: str = "bfloat16"
    """Every scale is a value of this type."""

    @property
    def is_quantized(self) -> bool:
        return bool(self.levels)

    @cached_property
    def is_even(self) -> bool:
        """Whether its levels are consecutive integers."""
        return self.is_quantized and sorted(self.levels) == list(_integers(self.bits))

    def blocks(self, inputs: int) -> int:
        return -(-inputs // self.block)

    def row_bytes(self, inputs: int) -> int:
        """Of the codes, whose last block is padded."""
        return self.blocks(inputs) * self.block * self.bits // 8

    def dequantize(self, codes: Codes, scales: Floats, inputs: int) -> Floats:
        """[rows, inputs], from those rows' codes and scales."""
        if not self.is_quantized:
            return codes.view(np.float32)[:, :inputs]
        levels = self.levels_by_byte.take(codes, axis=0).reshape(*scales.shape, self.block)
        weights: Floats = (levels * scales[..., None]).reshape(len(codes), -1)[:, :inputs]
        return weights

    @cached_property
    def levels_by_byte(self) -> Floats:
        codes = np.arange(256)[:, None] >> np.arange(0, 8, self.bits) & (len(self.levels) - 1)
        return np.take(np.array(self.levels, np.float32), codes)


def _integers(bits: int) -> range:
    return range(-(1 << (bits - 1)), 1 << (bits - 1))


def _family(
    kind: str, bits: int, blocks: tuple[int, ...], levels: tuple[int, ...]
) -> dict[int, WeightFormat]:
    return {block: WeightFormat(f"{kind}_b{block}", bits, block, levels) for block in blocks}


FLOAT32 = WeightFormat("float32", 32, 32)
INT8 = _family("int8", 8, (128, 64, 32), tuple(_integers(8)))
INT4 = _family("int4", 4, (64, 32), tuple(_integers(4)))
UNEVEN4 = _family(
    "uneven4", 4, (64, 32), (-32, -26, -21, -16, -12, -9, -6, -3, 0, 3, 6, 9, 13, 17, 22, 28)
)
"""Its levels are closer near zero, where most weights are."""

FORMATS = {form.name: form for form in (*INT8.values(), *INT4.values(), *UNEVEN4.values(), FLOAT32)}
"""Those that the kernels run."""
