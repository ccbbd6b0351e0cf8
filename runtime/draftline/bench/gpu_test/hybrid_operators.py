"""Small programs for experts, recurrent layers and the other operators that Llama lacks."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from draftline.backends.gpu_kernels.arguments import FORMATS
from draftline.bench.gpu_test.random_models import RandomWeights, ending_in_logits, rotation
from draftline.bundle.kernel_format import FLOAT_BLOCK, GATES
from draftline.bundle.manifest import CacheShape
from draftline.bundle.program import (
    Attention,
    Convolution,
    Copy,
    DeltaRule,
    Gathered,
    Norm,
    Part,
    Program,
    Rotation,
    RowOperation,
    Step,
    Value,
)
from draftline.bundle.rotation import QueryAngles, kernel_tables

_EXPERTS, _CHOSEN = 37, 3
_SILU = GATES.index("silu")


def _side_by_side(states: Value, steps: list[Step], *caches: CacheShape) -> Program:
    parts = tuple(Part(step.y, 0, step.y.width) for step in steps)
    joined = Copy(Value(sum(part.width for part in parts)), parts)
    return ending_in_logits(states, [*steps, joined], *caches)


def _columns(x: Value, first: int, width: int) -> Copy:
    return Copy(Value(width), (Part(x, first, width),))


def _gates(weights: RandomWeights) -> Program:
    x = Value(300)
    few, gelu = _columns(x, 7, 5), GATES.index("gelu_tanh")
    dense = Gathered(
        Value(300), x, weights.matrix(300, 300, 32, FLOAT_BLOCK), None, weights.normal(300), x
    )
    steps: list[Step] = [
        few,
        dense,
        Gathered(Value(9), x, weights.matrix(18, 300, 32, FLOAT_BLOCK), gate=gelu),
        RowOperation(Value(300), "times_silu", x, dense.y),
        RowOperation(Value(300), "times_gelu_tanh", dense.y, x),
        RowOperation(Value(300), "times_sigmoid", x, few.y),
        RowOperation(Value(300), "cap", x, factor=1.5),
        Norm(Value(300), x, weights.gain(300), dense.y, groups=5),
    ]
    return _side_by_side(x, steps)


def _experts(bits: int, block: int, weights: RandomWeights) -> Program:
    width, inner = (2 * block, block) if block > 32 else (76, 44)
    matrix = partial(weights.matrix, bits=bits, block=block, uneven=bits == 4, experts=_EXPERTS)
    x, routes = Value(width), Value(2 * _CHOSEN)
    scores = _columns(x, 1, _EXPERTS)
    kind, scales = (
        ("route", weights.normal(_EXPERTS)) if bits == 4 else ("route_renormalized", None)
    )
    hidden = Gathered(Value(_CHOSEN * inner), x, matrix(2 * inner, width), routes, gate=_SILU)
    results = Gathered(Value(_CHOSEN * width), hidden.y, matrix(width, inner), routes)
    steps: list[Step] = [
        scores,
        RowOperation(routes, kind, scores.y, scales=scales),
        hidden,
        results,
        RowOperation(Value(width), "combine", results.y, routes, x),
        RowOperation(Value(_EXPERTS * inner), "spread", hidden.y, routes, factor=-9),
    ]
    return _side_by_side(x, steps)


def _recurrent(key_dim: int, value_dim: int, weights: RandomWeights) -> Program:
    key_heads, heads = 2, 4
    x = Value(channels := 2 * key_heads * key_dim + heads * value_dim)
    gates = _columns(x, 3, 2 * heads)
    short = Convolution(Value(channels), x, 0, 0, weights.normal(4, channels), gate=_SILU)
    taps, bias = weights.normal(7, channels), weights.normal(channels)
    long = Convolution(Value(channels), x, 3 * channels, channels, taps, bias)
    rates, step_bias = abs(weights.normal(heads)) / 8, weights.normal(heads)
    constants = (key_dim**-0.5, 1e-6 / key_dim, key_heads, key_dim)
    y, state_at, log_at = Value(heads * value_dim), 9 * channels, 2 * channels
    rule = DeltaRule(y, short.y, state_at, log_at, gates.y, rates, step_bias, *constants)
    return replace(
        _side_by_side(x, [gates, short, long, rule]),
        state_size=state_at + heads * key_dim * value_dim,
        log_size=log_at + heads * (key_dim + value_dim + 1),
    )


def _two_caches(weights: RandomWeights) -> Program:
    x = Value(4 * 48)
    entry = {
        "frequencies": [1, 0.1, 0.01, 0] * 2,
        "magnitude": 1,
        "queries": QueryAngles(1, 0.3, 9),
    }
    ahead = Rotation(8, partial(kernel_tables, entry), query_angles=True)
    steps: list[Step] = [
        Attention(Value(8 * 16), x, 0, 8, 0.25, ahead),
        Attention(Value(2 * 48), x, 1, 2, 0.125, rotation(24), cache=1),
    ]
    return _side_by_side(x, steps, CacheShape(1, 2, 16), CacheShape(2, 1, 48))


HYBRID_CASES: dict[str, Callable[[RandomWeights], Program]] = {
    "gates, norms of groups and float32 matrices": _gates,
    **{
        f"experts in {bits} bits, blocks of {n}": partial(_experts, bits, n)
        for bits, n in (*FORMATS, (32, FLOAT_BLOCK))
    },
    "recurrent layers, heads of 24 by 32": partial(_recurrent, 24, 32),
    "recurrent layers, heads of 128 by 64": partial(_recurrent, 128, 64),
    "attention in two caches, with query angles": _two_caches,
}
