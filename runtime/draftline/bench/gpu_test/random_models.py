"""Programs with random weights, which need no download and no export."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from draftline.arrays import Floats
from draftline.bundle.kernel_format import GATES
from draftline.bundle.manifest import CacheShape
from draftline.bundle.program import (
    Attention,
    Copy,
    Embed,
    Gain,
    Linear,
    Matrix,
    Part,
    Program,
    Rotation,
    Step,
    Value,
)
from draftline.bundle.rotation import rotation_tables

_POOL_BYTES = 1 << 20


@dataclass(frozen=True)
class Shape:
    name: str
    layers: int
    width: int
    inner_width: int
    heads: int
    kv_heads: int
    vocabulary: int


TARGET = Shape("1.7B", 24, 2048, 8192, 32, 32, 49152)
DRAFT = Shape("135M", 30, 576, 1536, 9, 3, 49152)
"""SmolLM2's."""
LARGE = Shape("8B", 32, 4096, 14336, 32, 8, 128256)
"""Llama 3's, for the benchmarks."""


class RandomWeights:
    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._pool = self._random.integers(0, 256, _POOL_BYTES, np.uint8)

    def normal(self, *shape: int) -> Floats:
        return self._random.standard_normal(shape, np.float32)

    def gain(self, width: int) -> Gain:
        return Gain(1 + self.normal(width) / 5, 1e-5)

    def matrix(
        self,
        outputs: int,
        inputs: int,
        bits: int,
        block: int,
        gain: float = 1,
        uneven: bool = False,
        experts: int = 1,
    ) -> Matrix:
        """Each row is a window on one pool of bytes, so that it needn't be stored."""
        blocks = -(-inputs // block)
        if bits == 32:
            values = self.normal(experts * outputs, blocks * block) * np.float32(gain / inputs**0.5)
            values[:, inputs:] = 0

            def read_floats(first: int, end: int) -> tuple[NDArray[np.uint8], Floats]:
                return values[first:end].view(np.uint8), np.ones((end - first, blocks), np.float32)

            return Matrix(outputs, inputs, bits, block, read_floats, experts=experts)
        windows = sliding_window_view(self._pool, blocks * block * bits // 8)
        starts = self._random.integers(0, len(windows), experts * outputs)
        step = np.float32(gain * (12 / inputs) ** 0.5 / (64 if uneven else 2**bits))

        def read(first: int, end: int) -> tuple[NDArray[np.uint8], Floats]:
            levels = windows[starts[first:end]]
            # Both signs, or the levels' mean of minus a half would swamp a row's sum.
            spread = (levels[:, :blocks] / np.float32(256) + np.float32(0.5)) * step
            scales = np.where(levels[:, -blocks:] & 1, spread, -spread)
            return levels, (scales.view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)

        return Matrix(outputs, inputs, bits, block, read, uneven, experts)


def rotation(frequencies: int) -> Rotation:
    turns = [1e-5 ** (index / frequencies) for index in range(frequencies)]
    return Rotation(frequencies, partial(rotation_tables, turns, 1.0))


def ending_in_logits(states: Value | None, steps: list[Step], *caches: CacheShape) -> Program:
    """The last step's result is both the hidden states and, for the wanted rows, the logits."""
    result = steps[-1].y
    logits = Copy(Value(result.width, wanted_only=True), (Part(result, 0, result.width),))
    return Program([*steps, logits], logits.y, result, states, caches)


def random_model(shape: Shape, bits: int) -> Program:
    """A Llama with a tied table, in the formats that an export would choose."""
    weights, width, head_dim = RandomWeights(shape.layers), shape.width, shape.width // shape.heads
    turns, steps = rotation(head_dim // 2), list[Step]()

    def matrix(outputs: int, inputs: int, bits: int = bits, gain: float = 1) -> Matrix:
        block = next(n for n in (16 * bits, 64, 32) if inputs % n == 0)
        return weights.matrix(outputs, inputs, bits, block, gain, uneven=bits == 4)

    def add(step: Step) -> Value:
        steps.append(step)
        return step.y

    table = matrix(shape.vocabulary, width, bits=8, gain=3)
    x = add(Embed(Value(width), table))
    for layer in range(shape.layers):
        columns = (shape.heads + 2 * shape.kv_heads) * head_dim
        qkv = add(Linear(Value(columns), x, matrix(columns, width), weights.gain(width)))
        mixed = add(Attention(Value(width), qkv, layer, shape.heads, head_dim**-0.5, turns))
        if last := layer + 1 == shape.layers:
            x, mixed = (add(Copy(Value(width, True), (Part(v, 0, width),))) for v in (x, mixed))
        x = add(Linear(Value(width, last), mixed, matrix(width, width), residual=x))
        gate_up, norm = matrix(2 * shape.inner_width, width), weights.gain(width)
        inner = add(
            Linear(Value(shape.inner_width, last), x, gate_up, norm, gate=GATES.index("silu"))
        )
        x = add(Linear(Value(width, last), inner, matrix(width, shape.inner_width), residual=x))
    logits = add(Linear(Value(shape.vocabulary, True), x, table, weights.gain(width)))
    return Program(steps, logits, None, None, [CacheShape(shape.layers, shape.kv_heads, head_dim)])
