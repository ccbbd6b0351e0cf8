"""Runs a program on the CPU's kernels, with no ONNX Runtime. A GPU must give these bits.

It holds one matrix at a time, so that it fits beside the GPU's copy on a Jetson.
"""

import ctypes
from collections.abc import Sequence
from ctypes import c_float, c_int64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftline.arrays import Floats
from draftline.backends.base import NO_SLOT, Recurrence, Segment
from draftline.backends.cpu import structures
from draftline.backends.cpu.library import MatrixShape, find_library
from draftline.backends.history import history_words
from draftline.bundle.kernel_format import PAGE, ROW_OPERATIONS
from draftline.bundle.program import (
    Attention,
    Convolution,
    Copy,
    DeltaRule,
    Elementwise,
    Embed,
    Gain,
    Gathered,
    Linear,
    Norm,
    Program,
    RowOperation,
    Step,
    Value,
    with_spent_values,
)
from draftline.errors import DeviceError


def run_text(
    program: Program, tokens: Sequence[int], states: Floats | None = None
) -> tuple[Floats, Floats]:
    """The logits and the hidden states of every token of a text, from its start."""
    run = _Run(program, tokens)
    if program.states and states is not None:
        run.values[program.states] = np.ascontiguousarray(states, np.float32)
    for step, spent in with_spent_values(program):
        run.compute(step)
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

    def compute(self, step: Step) -> None:
        values, c = self.values, self._library.c
        y = values[step.y] = np.empty((len(self._tokens), step.y.width), np.float32)
        match step:
            case Embed(table=table):
                for row, token in enumerate(self._tokens):
                    levels, scales = table.read(token, token + 1)
                    if table.bits == 32:
                        y[row] = levels[0].view(np.float32)[: table.inputs]
                    else:
                        centred = levels[0].astype(np.float32) - 128
                        y[row] = (centred * scales[0].repeat(table.block))[: table.inputs]
            case Linear() | Gathered():
                self._multiply(step)
            case Attention():
                self._attend(step)
            case Convolution() | DeltaRule():
                self._recur(step)
            case Norm(gain=gain):
                *inputs, out = map(c_void_p, self._addresses(step.x, gain, step.residual, y))
                sizes = map(c_int64, (*y.shape, step.groups))
                c.draftline_normalize(*inputs, c_float(gain.epsilon), *sizes, out)
            case RowOperation(other=other):
                call = structures.RowOperation(
                    *(ROW_OPERATIONS.index(step.kind), len(y), step.x.width),
                    *(other.width if other else 0, step.y.width, step.factor),
                    *self._addresses(step.x, other, step.residual, step.scales, y),
                )
                _check(c.draftline_row_operation(ctypes.byref(call)))
            case Elementwise(kind="silu", a=a):
                c.draftline_silu(values[a].ctypes, c_int64(y.size), y.ctypes)
            case Elementwise(kind=kind, a=a, b=b):
                operation = np.add if kind == "add" else np.multiply
                operation(values[a], values[b] if isinstance(b, Value) else np.float32(b), out=y)
            case Copy(parts=parts):
                y[:] = np.hstack([values[p.x][:, p.first : p.first + p.width] for p in parts])

    def _multiply(self, step: Linear | Gathered) -> None:
        matrix, library, outputs = step.matrix, self._library, step.matrix.outputs
        shape = MatrixShape(
            outputs, matrix.inputs, matrix.bits, matrix.block, step.gate, matrix.uneven
        )
        packed = np.empty((matrix.experts, library.packed_bytes(shape)), np.uint8)
        for expert, out in enumerate(packed):
            library.pack(
                shape, *matrix.read(expert * outputs, (expert + 1) * outputs), out, interleaved=True
            )
        norm = step.norm if isinstance(step, Linear) else None
        *inputs, y = self._addresses(packed, step.x, norm, step.bias, step.residual, step.y)
        call = structures.Linear(shape, *inputs, norm.epsilon if norm else 0, len(self._tokens), y)
        if isinstance(step, Gathered) and step.routes:
            call.choices_per_input = step.choices_per_input
            routes = (self.values[step.routes].ctypes, c_int64(step.count), c_int64(matrix.experts))
            _check(library.c.draftline_experts(ctypes.byref(call), *routes))
        else:
            _check(library.c.draftline_linear(ctypes.byref(call)))

    def _attend(self, step: Attention) -> None:
        rows, cache, rotation = len(self._tokens), self._program.caches[step.cache], step.rotation
        pages = np.arange(-(-rows // PAGE), dtype=np.int32)
        parents = np.arange(-1, rows - 1, dtype=np.int32)
        keys, values = np.zeros((2, cache.kv_heads, len(pages), PAGE, cache.head_dim), np.float16)
        cos, sin = rotation.tables(rows) if rotation else (None, None)
        inputs = (step.qkv, cos, sin, step.query_norm, step.key_norm)
        call = structures.Attention(
            *(step.heads, cache.kv_heads, cache.head_dim, rows, 0, len(pages), len(pages)),
            *(rotation.frequencies if rotation else 0, step.window, step.sees_all),
            *(bool(rotation and rotation.query_angles), step.window_from_last),
            *(step.scale, step.epsilon),
            *self._addresses(*inputs, parents, pages, keys, values, step.y),
        )
        _check(self._library.c.draftline_attention(ctypes.byref(call)))

    def _recur(self, step: Convolution | DeltaRule) -> None:
        sizes, c = (self._program.state_size, self._program.log_size), self._library.c
        state, log = (np.empty(size, np.float32) for size in sizes)
        slots = structures.Slots(*self._addresses(state, log), *sizes, 1)
        text = Segment.chain((), 0, self._tokens)._replace(recurrence=Recurrence(NO_SLOT, (), 0))
        history = np.array(history_words([text]), np.int32)
        if isinstance(step, Convolution):
            arrays = self._addresses(step.x, step.weights, step.bias, step.y)
            shape = (step.x.width, len(step.weights), step.gate)
            convolution = structures.Convolution(slots, *arrays, *shape)
            _check(c.draftline_convolution(ctypes.byref(convolution), history.ctypes))
        else:
            arrays = self._addresses(step.qkv, step.gates, step.rates, step.step_bias, step.y)
            rule = structures.DeltaRule(slots, *arrays, step.scale, step.epsilon, *step.sizes)
            _check(c.draftline_delta_rule(ctypes.byref(rule), history.ctypes))

    def _addresses(self, *operands: NDArray[Any] | Value | Gain | None) -> list[int]:
        held = (self.values[each] if isinstance(each, Value) else each for each in operands)
        arrays = (each.values if isinstance(each, Gain) else each for each in held)
        return [0 if array is None else array.ctypes.data for array in arrays]


def _check(fault: bytes | None) -> None:
    if fault:
        raise DeviceError(f"the CPU's kernels failed: {fault.decode()}")
