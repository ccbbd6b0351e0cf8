"""A model's weights file. Each tensor is written when a graph first asks, and shared after that."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike, NDArray
from threadpoolctl import threadpool_limits

from draftline.arrays import Floats
from draftline.bundle.kernel_format import FLOAT_BLOCK
from draftline.errors import ExportError
from draftline_export.checkpoints.checkpoint import TensorReader
from draftline_export.checkpoints.tensors import Matrix, Tensor
from draftline_export.models.layers import Norm
from draftline_export.models.rope import Rope
from draftline_export.weights.quantize import Scheme, choose_scheme, quantize
from draftline_export.weights.uneven import Inputs, UnevenQuantizer

_ALIGNMENT = 4096
# The uneven quantizer takes a step in Python for each column, however few the rows.
_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Quantized:
    scheme: Scheme
    levels: ir.ExternalTensor
    scales: ir.ExternalTensor


class Weights:
    def __init__(
        self,
        path: Path,
        checkpoint: TensorReader,
        precision: str,
        advance: Callable[[int], None],
        calibration: Callable[[Matrix], Inputs | None] | None = None,
        threads: int = 1,
        for_kernels: bool = False,
    ) -> None:
        """`advance` hears how many more of the matrices' values are written. `calibration` is
        asked only for int4."""
        self.path = path
        self.precision = precision
        self.is_quantized = precision in ("int8", "int4")
        self._checkpoint = checkpoint
        self._advance = advance
        self._threads = threads
        self._calibration = calibration
        self._for_kernels = for_kernels
        self._written: dict[str, ir.ExternalTensor] = {}
        self._ropes: list[Rope] = []
        self.rounded: dict[Matrix, Quantized] = {}

    def vector(self, *parts: Tensor) -> ir.ExternalTensor:
        name = "+".join(part.name for part in parts)
        return self.store(name, lambda: [self._checkpoint.read(*parts)])

    def gain(self, norm: Norm) -> ir.ExternalTensor:
        return self.store(
            norm.weight.name, lambda: [self._checkpoint.read(norm.weight) + norm.offset]
        )

    def dense(self, matrix: Matrix) -> ir.ExternalTensor:
        """[outputs, inputs]"""
        return self.store(matrix.name, lambda: self.pieces(matrix))

    def float_blocks(self, matrix: Matrix) -> ir.ExternalTensor:
        """[rows, blocks, values], as the kernels take float32."""
        padding = ((0, 0), (0, -matrix.inputs % FLOAT_BLOCK))
        blocks = (np.pad(p, padding).reshape(len(p), -1, FLOAT_BLOCK) for p in self.pieces(matrix))
        return self.store(f"{matrix.name}.levels", lambda: blocks)

    def quantized(self, matrix: Matrix, *, for_tensorrt: bool = False) -> Quantized:
        scheme = choose_scheme(
            self.precision,
            matrix.inputs,
            sensitive=matrix.sensitive,
            calibrated=self._calibration is not None,
            for_kernels=self._for_kernels,
            for_tensorrt=for_tensorrt,
        )
        scales: list[NDArray[Any]] = []

        def level_pieces() -> Iterable[NDArray[Any]]:
            convert = self._quantizer(matrix, scheme)
            with ThreadPoolExecutor(threads := self._threads) as pool, threadpool_limits(1):
                for piece in _in_runs(self.pieces(matrix), _ROWS_AT_ONCE if scheme.uneven else 1):
                    if for_tensorrt:  # it dequantizes to float16
                        check_fits_half(piece, matrix)
                    shares = np.array_split(piece, min(threads, len(piece)))
                    for levels, scale in pool.map(convert, shares):
                        scales.append(scale.astype(np.float16) if for_tensorrt else scale)
                        yield levels

        levels = self.store(f"{matrix.name}.levels", level_pieces)
        stored = Quantized(scheme, levels, self.store(f"{matrix.name}.scales", lambda: scales))
        self.rounded[matrix] = stored
        return stored

    def _quantizer(
        self, matrix: Matrix, scheme: Scheme
    ) -> Callable[[Floats], tuple[NDArray[np.uint8], Floats]]:
        inputs = self._calibration(matrix) if self._calibration and scheme.bits == 4 else None
        if scheme.uneven:
            return UnevenQuantizer(matrix.inputs, scheme, inputs)
        return partial(quantize, scheme=scheme, importance=inputs.importance if inputs else None)

    def rope(
        self, rope: Rope, max_context: int, dtype: DTypeLike = np.float32
    ) -> list[ir.ExternalTensor]:
        """Cosines and sines, with one spare position for a padded pass."""
        if rope not in self._ropes:
            self._ropes.append(rope)
        name, positions = f"rope.{self._ropes.index(rope)}", max_context + 1
        return [
            self.store(f"{name}.cos", lambda: [rope.tables(positions)[0].astype(dtype)]),
            self.store(f"{name}.sin", lambda: [rope.tables(positions)[1].astype(dtype)]),
        ]

    def store(self, name: str, pieces: Callable[[], Iterable[NDArray[Any]]]) -> ir.ExternalTensor:
        """The tensor called `name`, made of `pieces` along its first axis if it is new."""
        if name not in self._written:
            with self.path.open("ab") as file:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                offset, rows = file.tell(), 0
                for piece in pieces():
                    file.write(piece.tobytes())
                    rows += len(piece)
                self._written[name] = ir.ExternalTensor(
                    self.path.name,
                    offset,
                    file.tell() - offset,
                    ir.DataType.from_numpy(piece.dtype),
                    shape=ir.Shape((rows, *piece.shape[1:])),
                    name=name,
                    base_dir=self.path.parent,
                )
        return self._written[name]

    def pieces(self, matrix: Matrix) -> Iterable[NDArray[Any]]:
        """Runs of the matrix's rows, in float32."""
        for piece in self._checkpoint.matrix_pieces(matrix):
            yield piece
            self._advance(piece.size)


def _in_runs(pieces: Iterable[Floats], rows: int) -> Iterable[Floats]:
    """Joined until they have so many rows."""
    run: list[Floats] = []
    for piece in pieces:
        run.append(piece)
        if sum(map(len, run)) >= rows:
            yield np.concatenate(run) if run[1:] else piece
            run = []
    if run:
        yield np.concatenate(run)


def check_fits_half(values: Floats, matrix: Matrix) -> None:
    if np.abs(values).max() > np.finfo(np.float16).max:
        raise ExportError(
            f"'{matrix.name}' holds a weight that overflows float16; export for the cpu device"
        )
