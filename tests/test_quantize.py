import ml_dtypes
import numpy as np
import pytest

from draftline.program.formats import INT4, INT8, UNEVEN4
from draftline_export.weights.quantize import quantize
from draftline_export.weights.uneven import Inputs, UnevenQuantizer


def round_trip(rows, form, importance=None):
    levels, scales = quantize(rows, form, importance)
    assert np.array_equal(scales.astype(ml_dtypes.bfloat16).astype(np.float32), scales)
    return form.dequantize(levels, scales, rows.shape[1])


def weights(inputs):
    return np.random.default_rng(0).standard_t(6, (64, inputs)).astype(np.float32)


@pytest.mark.parametrize(("inputs", "block"), [(256, 128), (192, 64), (50, 32)])
def test_int8_is_within_half_a_step(inputs, block):
    rows = weights(inputs)
    error = np.abs(round_trip(rows, INT8[block]) - rows)
    assert (error.max(axis=1) <= 0.505 * np.abs(rows).max(axis=1) / 127).all()


def test_int4_is_closer_than_scaling_each_block_by_its_peak():
    rows = weights(1024)
    blocks = rows.reshape(-1, 32)
    step = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1)[:, None], axis=1) / -8
    by_peak = np.clip(np.rint(blocks / step), -8, 7) * step
    error = np.square(round_trip(rows, INT4[32]) - rows).mean()
    assert error < 0.93 * np.square(by_peak - blocks).mean()


def test_int4_protects_the_inputs_that_matter():
    rows, importance = weights(200), np.ones(200, np.float32)
    importance[5::32] = 100
    weighed, even = (
        np.square(round_trip(rows, INT4[32], given) - rows)[:, 5::32].mean()
        for given in (importance, None)
    )
    assert weighed < even / 2


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("value", [0.0, 1e-42])
def test_an_empty_block_stays_zero(bits, value):
    with np.errstate(divide="raise", invalid="raise", over="raise"):
        restored = round_trip(
            np.full((2, 64), value, np.float32), (INT4 if bits == 4 else INT8)[32]
        )
    assert not restored.any()


def uneven_round_trip(rows, block=64, inputs=None):
    levels, scales = UnevenQuantizer(rows.shape[1], UNEVEN4[block], inputs)(rows)
    assert np.array_equal(scales.astype(ml_dtypes.bfloat16).astype(np.float32), scales)
    return UNEVEN4[block].dequantize(levels, scales, rows.shape[1])


def test_uneven_levels_are_closer_than_even_ones():
    rows = weights(1024)
    even = np.square(round_trip(rows, INT4[64]) - rows).mean()
    assert np.square(uneven_round_trip(rows) - rows).mean() < 0.8 * even


@pytest.mark.parametrize(("width", "block"), [(1024, 64), (500, 32)])
def test_errors_cancel_along_the_directions_that_inputs_take(width, block):
    rows, directions = weights(width), np.random.default_rng(1).normal(size=(width, 8))
    alone, together = (
        uneven_round_trip(rows, block, inputs) - rows
        for inputs in (None, Inputs(np.ones(width), directions))
    )
    assert np.square(together @ directions).mean() < 0.05 * np.square(alone @ directions).mean()
    assert np.square(together).mean() < 1.2 * np.square(alone).mean()


@pytest.mark.parametrize("value", [0.0, 1e-42])
def test_an_empty_uneven_block_stays_zero(value):
    with np.errstate(divide="raise", invalid="raise", over="raise"):
        assert not uneven_round_trip(np.full((2, 64), value, np.float32)).any()
