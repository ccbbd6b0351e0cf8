"""The kernels' own source, emulated, against the portable C reference."""

import ctypes
import os
import re
import subprocess
import sys
from contextlib import suppress
from itertools import chain, product
from pathlib import Path

import numpy as np
import pytest

from draftline.arrays import top_ids
from draftline.devices.base import Noise, Segment
from draftline.devices.cpu.library import find_library
from draftline.devices.cpu.structures import MatrixShape
from draftline.devices.cuda import arguments, compiler
from draftline.devices.cuda.kernels import WARPS_IN_A_BLOCK
from draftline.devices.cuda.layout import kernel_definitions
from draftline.errors import NumericalError
from draftline.program.formats import FLOAT32, FORMATS, INT4, WeightFormat
from draftline.program.operands import Matrix, Value
from draftline.program.program import Program
from draftline.program.steps import (
    GATES,
    MAX_HEAD_DIM,
    ROW_KINDS,
    STEPS,
    Copy,
    Linear,
    Part,
    RowOperation,
)
from draftline.sampling.noise import gumbel_noise, noise_stream
from draftline.verify.gpu_report.operators import gives_the_cpus_bits
from draftline.verify.gpu_report.random_models import RandomModel, RandomWeights
from gpu import emulator
from gpu.double import MisuseError
from gpu.emulator import ORDERS, emulated_gpu, needs_emulator
from gpu_kernels.helpers import MODELS, loaded_model, operator_is_right

pytestmark = needs_emulator
ROOT = Path(__file__).parents[2]
WITH_NORMS = "attention, heads of 80 with norms"


@pytest.fixture(autouse=True)
def portable_reference():
    library = find_library()
    selected = library.selected
    library.selected = "portable"
    yield
    library.selected = selected


@pytest.mark.parametrize(
    "order", [*(pytest.param(o, marks=pytest.mark.long) for o in ORDERS[:2]), "shuffled"]
)
@pytest.mark.parametrize("name", MODELS)
def test_each_operator_gives_the_cpus_bits(name, order):
    with emulated_gpu(order):
        assert operator_is_right(name)


@pytest.mark.parametrize("multiprocessors", [1, 132])
@pytest.mark.parametrize("warps", WARPS_IN_A_BLOCK)
def test_how_a_product_is_divided_changes_no_bit(warps, multiprocessors):
    with emulated_gpu(warps=warps, multiprocessors=multiprocessors):
        assert all(operator_is_right(name) for name in MODELS if "products, " in name)


@pytest.mark.parametrize("multiprocessors", [1, 132])
def test_spans_in_turn_or_at_once_give_the_same_bits(multiprocessors):
    with emulated_gpu(multiprocessors=multiprocessors):
        assert all(operator_is_right(name) for name in MODELS if "attention" in name)


def waits_in_time(name, **fault):
    with emulated_gpu(sm=90, **fault) as driver, loaded_model(MODELS[name]) as device:
        buffers = device._buffers
        written = {*buffers.values.values(), *chain(*buffers.quantized), *chain(*buffers._caches)}
        written |= {buffers._states, buffers._logs, buffers.counters, buffers.span_counters}
        driver.kernels.unready = [driver.device.live[address] for address in written if address]
        with suppress(NumericalError):
            return gives_the_cpus_bits(device, MODELS[name])


@pytest.mark.parametrize(
    "name",
    [
        "embedding",
        "norm, sums, products and columns",
        "int4 products, blocks of 64",
        WITH_NORMS,
        "experts in 4 bits, blocks of 64",
        "recurrent layers, heads of 24 by 32",
    ],
)
def test_no_kernel_touches_a_result_before_it_has_waited_for_it(name):
    assert waits_in_time(name)


def test_a_wait_that_comes_late_is_caught():
    wait, load = "    wait_for_earlier_launches();\n", "    BlockShare next = load(index);\n"
    compiled = emulator.library(("quantize.cuh", wait + load, load + wait))
    assert not waits_in_time("int4 products, blocks of 64", compiled=compiled)


def test_kernels_with_a_models_shapes_as_constants_give_the_same_bits(tmp_path):
    definitions = kernel_definitions(MODELS[WITH_NORMS].program)
    assert "a.heads.dim = 80;" in definitions
    library = emulator.compile_library(tmp_path / "own.so", ["-O0"], definitions=definitions)
    with emulated_gpu(compiled=ctypes.CDLL(library)):
        assert operator_is_right(WITH_NORMS)


def test_the_gpu_has_every_operator_and_format_of_the_cpu():
    programs = [model.program for model in MODELS.values()]
    steps = [step for program in programs for step in program.steps]
    assert {type(step) for step in steps} == set(STEPS)
    assert {step.kind for step in steps if isinstance(step, RowOperation)} == set(ROW_KINDS)

    def is_packed(bits, block):
        matrix = Matrix("", 64, 1024, WeightFormat("", bits, block, INT4[32].levels))
        return find_library().packed_bytes(MatrixShape.of(matrix, None))

    taken = {layout for layout in product(range(1, 17), range(1, 1025)) if is_packed(*layout)}
    products = [s for s in steps if isinstance(s, Linear) and s.matrix.format.is_quantized]
    assert {s.matrix.format for s in products} == set(FORMATS.values()) - {FLOAT32}
    tested = {(s.matrix.format.bits, s.matrix.format.block, s.gate) for s in products}
    assert tested == {(*layout, gate) for layout in taken for gate in GATES}
    assert max(cache.head_dim for program in programs for cache in program.caches) == MAX_HEAD_DIM


def test_each_argument_has_the_size_that_its_kernel_reads():
    kernels = emulator.Emulator(emulator.library(), "forward")
    sizes = {name: ctypes.sizeof(kind) for name, (kind, *_) in arguments.KERNELS.items()}
    assert sizes == {name: kernels.argument_size(name) for name in sizes}


def summarized(logits, noise=None):
    """Each row's ids and logits, its best logprob, whether it was copied, and its pick."""
    states = Value(logits.shape[1])
    step = Copy(Value(states.width, wanted_only=True), (Part(states, 0, states.width),))
    with loaded_model(
        RandomModel(Program([step], step.y, states=states), RandomWeights(0))
    ) as device:
        rows = range(len(logits))
        segment = Segment((), 0, [0] * len(rows), range(-1, len(rows) - 1), rows, logits, noise)
        return [
            (*row.top(5), row.logprob(int(whole.argmax())), row._fetched, row.sampled())
            for row, whole in zip(device.submit([segment]).wait()[0].logits, logits, strict=True)
        ]


def summary_is_right(vocabulary=1000, temperature=0.8):
    logits = 3 * np.random.default_rng(0).standard_normal((12, vocabulary), np.float32)
    logits[1] = np.round(logits[1])  # ties
    noise, same = Noise(temperature, lambda depth: noise_stream(5, 10 + depth)), True
    for depth, (ids, best, logprob, copied, pick) in enumerate(summarized(logits, noise)):
        row = logits[depth].astype(np.float64)
        same &= ids.tolist() == top_ids(row, 5).tolist() and (best == row[ids]).all()
        same &= abs(logprob + np.log(np.exp(row - row.max()).sum())) < 1e-5
        scores = row / temperature + gumbel_noise(5, 10 + depth, np.arange(vocabulary))
        same &= pick == scores.argmax() and (depth == 1 or not copied)
    return same


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("vocabulary", "temperature"), [(7, 1), (33, 100), (49152, 0.7)])
def test_a_rows_best_tokens_and_its_sample_are_the_hosts(order, vocabulary, temperature):
    with emulated_gpu(order):
        assert summary_is_right(vocabulary, temperature)


def test_a_row_that_the_device_cant_settle_is_left_to_the_host(driver):
    crowded = np.zeros((1, 20_000), np.float32)
    crowded[0, np.arange(20_000) % 1024 < 32] = 1  # the best all belong to a few threads
    assert summarized(crowded)[0][0].tolist() == [0, 1, 2, 3, 4]
    level = -gumbel_noise(1, 0, np.arange(100)).astype(np.float32)[None]
    assert summarized(level, Noise(1.0, lambda depth: noise_stream(1, 0)))[0][-1] is None


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_logit_that_is_not_finite_is_an_error(driver, value):
    logits = np.arange(1000, dtype=np.float32)[None]
    logits[0, 77] = value
    with pytest.raises(NumericalError):
        summarized(logits)


SANITIZED_RUN = """
import ctypes, sys
from gpu.emulator import emulated_gpu
from gpu_kernels.helpers import MODELS, operator_is_right
from gpu_kernels.test_operators import summary_is_right
with emulated_gpu(compiled=ctypes.CDLL(sys.argv[1])):
    assert all(map(operator_is_right, MODELS)) and summary_is_right() and summary_is_right(7)
"""


def test_no_access_is_out_of_bounds_or_misaligned(tmp_path):
    library = emulator.compile_library(tmp_path / "sanitized.so", emulator.SANITIZED)
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
        "PYTHONPATH": str(ROOT / "tests"),
    }
    command = [sys.executable, "-c", SANITIZED_RUN, library]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def is_caught(file, **fault):
    """By the checks of that file's kernels, in some order of the threads."""
    words = {"attention.cuh": "attention", "rows.cuh": "norm|experts", "tile.cuh": "heads of 64"}
    words |= {"gathered.cuh": "experts", "recurrent.cuh": "recurrent"}
    names = [name for name in MODELS if re.search(words.get(file, "products, "), name)]
    for order in ORDERS:
        with emulated_gpu(order, warps=8, **fault):
            try:
                right = (
                    summary_is_right()
                    if file == "summary.cuh"
                    else all(map(operator_is_right, names))
                )
            except (MisuseError, NumericalError):
                return True
        if not right:
            return True
    return False


BARRIERS = [
    f"{file}:{number}"
    for file, text in compiler.sources().items()
    for number, line in enumerate(text.splitlines(), 1)
    if "__syncthreads()" in line
]


@pytest.mark.parametrize("barrier", BARRIERS)
def test_removing_any_barrier_is_caught(barrier):
    assert is_caught(barrier.partition(":")[0], ignored_barrier=barrier)


@pytest.mark.parametrize(
    "change",
    [
        ("matrix.cuh", "w.x, w.z, w.y, w.w, b0, b1", "w.x, w.y, w.z, w.w, b0, b1"),
        (
            "tile.cuh",
            "value * __ldg(h.cos + angle) + partner * __ldg(h.sin + angle)",
            "fused_float(value, __ldg(h.cos + angle), partner * __ldg(h.sin + angle))",
        ),
    ],
    ids=["a swapped fragment", "a fused multiply-add"],
)
def test_a_changed_kernel_is_caught(change):
    assert is_caught(change[0], compiled=emulator.library(change))
