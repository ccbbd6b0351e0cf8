"""Each kernel's one argument, and the constants of runtime/kernels/cuda that the host needs."""

import ctypes
from ctypes import c_float, c_int32, c_uint64
from typing import Any

MOST_ROWS, MOST_SEGMENT_ROWS, QUERY_TILE = 256, 128, 8
WARP, PANEL, STEP, UNIT, TOP = 32, 16, 32, 64, 32
ROW_THREADS, ATTENTION_THREADS, MOVE_THREADS = 256, 128, 64

FORMATS = ((8, 128), (8, 64), (8, 32), (4, 64), (4, 32))
"""Bits, and inputs in a block."""
TILES = (1, 2, 4)
"""Of eight rows, in one block of a product."""
HEAD_DIMS = (64, 128, 256, 512)
ELEMENTWISE_KINDS = ("copy", "add", "multiply", "silu")


def linear_kernel(bits: int, block: int, tiles: int) -> str:
    return f"linear_int{bits}_block{block}_tiles{tiles}"


def attention_kernel(head_dim: int) -> str:
    return f"attention_dim{next(most for most in HEAD_DIMS if head_dim <= most)}"


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Matrix(ctypes.Structure):
    _fields_ = (
        *_fields(c_uint64, "levels scales"),
        *_fields(c_int32, "outputs inputs block gated"),
    )


class Quantized(ctypes.Structure):
    _fields_ = (
        *_fields(c_uint64, "levels scales norm"),
        ("epsilon", c_float),
        *_fields(c_int32, "inputs bits block"),
    )


class Heads(ctypes.Structure):
    _fields_ = (
        *_fields(c_uint64, "keys values cos sin query_norm key_norm"),
        *_fields(c_float, "scale epsilon"),
        *_fields(c_int32, "heads kv_heads dim cache_pages frequencies window sees_all"),
    )


class Moves(ctypes.Structure):
    _fields_ = (("table", c_uint64), ("cache", Heads))


class Embed(ctypes.Structure):
    _fields_ = (("table", c_uint64), ("matrix", Matrix), ("y", c_uint64))


class Linear(ctypes.Structure):
    _fields_ = (
        ("table", c_uint64),
        ("matrix", Matrix),
        *_fields(Quantized, "x next_product"),
        ("next_attention", Heads),
        *_fields(c_uint64, "bias residual y counters"),
        ("row_kind", c_int32),
    )


class Attention(ctypes.Structure):
    _fields_ = (
        ("table", c_uint64),
        ("heads", Heads),
        ("next_product", Quantized),
        *_fields(c_uint64, "qkv y counters"),
    )


class Normalize(ctypes.Structure):
    _fields_ = (
        ("table", c_uint64),
        ("next_product", Quantized),
        *_fields(c_uint64, "x gain residual y"),
        ("epsilon", c_float),
        *_fields(c_int32, "width row_kind"),
    )


class Elementwise(ctypes.Structure):
    _fields_ = (
        *_fields(c_uint64, "table a b y"),
        ("factor", c_float),
        *_fields(c_int32, "kind width a_width b_width y_width row_kind selects"),
    )


class Summarize(ctypes.Structure):
    _fields_ = (*_fields(c_uint64, "table logits summaries"), ("vocabulary", c_int32))


KERNELS: dict[str, type[ctypes.Structure]] = {
    **{linear_kernel(*form, tiles): Linear for form in FORMATS for tiles in TILES},
    **{attention_kernel(dim): Attention for dim in HEAD_DIMS},
    "move_rows": Moves,
    "embed": Embed,
    "normalize": Normalize,
    "elementwise": Elementwise,
    "summarize": Summarize,
}
