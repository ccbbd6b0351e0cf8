"""Runs a program on the CPU's kernels, with no ONNX Runtime. A GPU must give these bits.

It holds one matrix at a time, so that it fits beside the GPU's copy on a Jetson.
"""

import ctypes
from collections.abc import Sequence
from ctypes import c_bool, c_float, c_int64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftline.arrays import Floats
from draftline.backends.cpu.library import MatrixShape, find_library
from draftline.bundle.kernel_format import PAGE
from draftline.bundle.program import (
    Attention,
    Copy,
    Elementwise,
    Embed,
    Gain,
    Linear,
    Norm,
    Program,
    Step,
    Value,
    with_spent_values,
)
from draftline.errors import DeviceError


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Linear(ctypes.Structure):
    _fields_ = (
        ("shape", MatrixShape),
        *_fields(c_void_p, "packed x norm bias residual"),
        ("epsilon", c_float),
        ("rows", c_int64),
        ("y", c_void_p),
    )


class _Attention(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "heads kv_heads head_dim rows past cache_pages own_pages"),
        *_fields(c_int64, "frequencies window"),
        ("sees_all", c_bool),
        *_fields(c_float, "scale epsilon"),
        *_fields(c_void_p, "qkv cos sin query_norm key_norm parents pages keys values y"),
    )


def run_text(
    program: Program, tokens: Sequence[int], states: Floats | None = None
) -> tuple[Floats, Floats]:
    """The logits and the hidden states of every token of a text, from its start."""
    run = _Run(program, tokens)
    if program.states and states is not None:
        run.values[program.states] = np.ascontiguousarray(states, np.float32)
    for step, spent in with_spent_values(program):
        run.values[step.y] = run.result_of(step)
        for value in spent:
            del run.values[value]
    no_columns = np.zeros((len(tokens), 0), np.float32)
    return run.values[program.logits], run.values[program.hidden] if program.hidden else no_columns


class _Run:
    def __init__(self, program: Program, tokens: Sequence[int]) -> None:
        if (library := find_library()) is None:
            raise DeviceError(
                "a GPU is checked against the CPU kernels, and Draftline was installed without "
                "them; install GCC or Clang, and reinstall it"
            )
        self._library = library
        self._program = program
        self._tokens = tokens
        self.values: dict[Value, Floats] = {}

    def result_of(self, step: Step) -> Floats:
        values, y = self.values, np.empty((len(self._tokens), step.y.width), np.float32)
        match step:
            case Embed(table=table):
                for row, token in enumerate(self._tokens):
                    levels, scales = table.read(token, token + 1)
                    centred = levels[0].astype(np.float32) - 128
                    y[row] = (centred * scales[0].repeat(table.block))[: table.inputs]
            case Linear():
                self._multiply(step, y)
            case Attention():
                self._attend(step, y)
            case Norm(x=x, gain=gain):
                pointers = map(c_void_p, map(_address, (values[x], gain, self._residual(step))))
                sizes = (c_float(gain.epsilon), *map(c_int64, y.shape))
                self._library.c.draftline_normalize(*pointers, *sizes, y.ctypes)
            case Elementwise(kind="silu", a=a):
                self._library.c.draftline_silu(values[a].ctypes, c_int64(y.size), y.ctypes)
            case Elementwise(kind=kind, a=a, b=b):
                operation = np.add if kind == "add" else np.multiply
                operation(values[a], values[b] if isinstance(b, Value) else np.float32(b), out=y)
            case Copy(parts=parts):
                y[:] = np.hstack([values[p.x][:, p.first : p.first + p.width] for p in parts])
        return y

    def _residual(self, step: Linear | Norm) -> Floats | None:
        return self.values[step.residual] if step.residual else None

    def _multiply(self, step: Linear, y: Floats) -> None:
        matrix, library = step.matrix, self._library
        shape = MatrixShape(
            matrix.outputs, matrix.inputs, matrix.bits, matrix.block, step.gate, matrix.uneven
        )
        packed = np.empty(library.packed_bytes(shape), np.uint8)
        library.pack(shape, *matrix.read(0, matrix.outputs), packed)
        arrays = (packed, self.values[step.x], step.norm, step.bias, self._residual(step))
        epsilon = step.norm.epsilon if step.norm else 0
        call = _Linear(shape, *map(_address, arrays), epsilon, len(y), _address(y))
        _check(library.c.draftline_linear(ctypes.byref(call)))

    def _attend(self, step: Attention, y: Floats) -> None:
        rows, kv_heads, dim = len(y), self._program.kv_heads, self._program.head_dim
        pages = np.arange(-(-rows // PAGE), dtype=np.int32)
        parents = np.arange(-1, rows - 1, dtype=np.int32)
        keys, values = np.zeros((2, kv_heads, len(pages), PAGE, dim), np.float16)
        cos, sin = step.rotation.tables(rows) if step.rotation else (None, None)
        inputs = (self.values[step.qkv], cos, sin, step.query_norm, step.key_norm)
        call = _Attention(
            *(step.heads, kv_heads, dim, rows, 0, len(pages), len(pages)),
            *(step.rotation.frequencies if step.rotation else 0, step.window, step.sees_all),
            *(step.scale, step.epsilon),
            *map(_address, (*inputs, parents, pages, keys, values, y)),
        )
        _check(self._library.c.draftline_attention(ctypes.byref(call)))


def _address(array: NDArray[Any] | Gain | None) -> int | None:
    array = array.values if isinstance(array, Gain) else array
    return None if array is None else array.ctypes.data


def _check(fault: bytes | None) -> None:
    if fault:
        raise DeviceError(f"the CPU's kernels failed: {fault.decode()}")
