"""The structures of runtime/kernels/cpu/kernels.h, and of recurrence.h, which a GPU shares."""

import ctypes
from ctypes import c_bool, c_float, c_int32, c_int64, c_uint64
from typing import Any

from draftline.backends.cpu.library import MatrixShape


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Linear(ctypes.Structure):
    _fields_ = (
        ("shape", MatrixShape),
        *fields(c_uint64, "packed x norm bias residual"),
        ("epsilon", c_float),
        ("rows", c_int64),
        *fields(c_uint64, "y choices"),
        ("choices_per_input", c_int64),
    )


class Attention(ctypes.Structure):
    _fields_ = (
        *fields(c_int64, "heads kv_heads head_dim rows past cache_pages own_pages"),
        *fields(c_int64, "frequencies window"),
        *fields(c_bool, "sees_all query_angles window_from_last"),
        *fields(c_float, "scale epsilon"),
        *fields(c_uint64, "qkv cos sin query_norm key_norm parents pages keys values y"),
    )


class RowOperation(ctypes.Structure):
    _fields_ = (
        *fields(c_int64, "kind rows x_width other_width width"),
        ("factor", c_float),
        *fields(c_uint64, "x other residual scales y"),
    )


class Slots(ctypes.Structure):
    _fields_ = (*fields(c_uint64, "states logs"), *fields(c_int32, "state_size log_size log_rows"))


class Convolution(ctypes.Structure):
    _fields_ = (
        ("slots", Slots),
        *fields(c_uint64, "x weights bias y"),
        *fields(c_int32, "channels taps gate"),
    )


class DeltaRule(ctypes.Structure):
    _fields_ = (
        ("slots", Slots),
        *fields(c_uint64, "qkv gates rates step_bias y"),
        *fields(c_float, "scale epsilon"),
        *fields(c_int32, "key_heads heads key_dim value_dim"),
    )
