"""The kernels' own source, emulated, against the portable C reference."""

import ctypes
import os
import re
import subprocess
import sys
from contextlib import suppress
from itertools import chain, product
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

from draftline.arrays import top_ids
from draftline.backends.base import Noise, Segment
from draftline.backends.cpu.library import MatrixShape, find_library
from draftline.backends.gpu_kernels import arguments, compiler
from draftline.backends.gpu_kernels.kernels import WARPS_IN_A_BLOCK
from draftline.backends.gpu_kernels.layout import kernel_definitions
from draftline.bench.gpu_test.operators import gives_the_cpus_bits
from draftline.bundle.kernel_format import GATES, MAX_HEAD_DIM
from draftline.bundle.program import Copy, Linear, Part, Program, Step, Value
from draftline.errors import NumericalError
from draftline.sampling.noise import gumbel_noise, noise_stream
from gpu import emulator
from gpu.double import MisuseError
from gpu.emulator import ORDERS, emulated_gpu, needs_emulator
from gpu_kernels.helpers import PROGRAMS, loaded_program, operator_is_right

pytestmark = needs_emulator
ROOT = Path(__file__).parents[2]
WITH_NORMS = "attention, heads of 80 with norms"


@pytest.fixture(autouse=True)
def portable_reference():
    library = find_library()
    selected = library.selected
    library.select("portable")
    yield
    library.select(selected)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_operator_gives_the_cpus_bits(name, order):
    with emulated_gpu(order):
        assert operator_is_right(name)


@pytest.mark.parametrize("multiprocessors", [1, 132])
@pytest.mark.parametrize("warps", WARPS_IN_A_BLOCK)
def test_how_a_product_is_divided_changes_no_bit(warps, multiprocessors):
    with emulated_gpu(warps=warps, multiprocessors=multiprocessors):
        assert all(operator_is_right(name) for name in PROGRAMS if "products, " in name)


@pytest.mark.parametrize("multiprocessors", [1, 132])
def test_spans_in_turn_or_at_once_give_the_same_bits(multiprocessors):
    with emulated_gpu(multiprocessors=multiprocessors):
        assert all(operator_is_right(name) for name in PROGRAMS if "attention" in name)


def waits_in_time(name, **fault):
    with emulated_gpu(sm=90, **fault) as driver, loaded_program(PROGRAMS[name]) as backend:
        buffers = backend._buffers
        written = {*buffers.values.values(), *chain(*buffers.quantized), *chain(*buffers._caches)}
        written |= {buffers._states, buffers._logs, buffers.counters, buffers.span_counters}
        driver.kernels.unready = [driver.device.live[address] for address in written if address]
        with suppress(NumericalError):
            return gives_the_cpus_bits(backend, PROGRAMS[name])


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
    definitions = kernel_definitions(PROGRAMS[WITH_NORMS])
    assert "a.heads.dim = 80;" in definitions
    library = emulator.compile_library(tmp_path / "own.so", ["-O0"], definitions=definitions)
    with emulated_gpu(compiled=ctypes.CDLL(library)):
        assert operator_is_right(WITH_NORMS)


def test_the_gpu_has_every_operator_and_format_of_the_cpu():
    source = (ROOT / "runtime/kernels/cpu/operators.c").read_text()
    reader = (ROOT / "runtime/draftline/bundle/program_reader.py").read_text()
    registered = set(re.findall(r'CUSTOM_OP\(\w+\), "(\w+)"', source))
    assert registered == set(re.findall(r'case [^\n]*?"draftline::(\w+)"', reader)) | set(
        re.findall(r'\| "draftline::(\w+)"', reader)
    )
    steps = [step for program in PROGRAMS.values() for step in program.steps]
    assert {type(step) for step in steps} == set(get_args(Step))

    shapes = [MatrixShape(64, 1024, *f) for f in product(range(1, 17), range(1, 1025), range(8))]
    taken = [shape for shape in shapes if find_library().packed_bytes(shape)]
    products = [step for step in steps if isinstance(step, Linear)]
    tested = {(step.matrix.bits, step.matrix.block, step.gate) for step in products}
    assert tested == {(shape.bits, shape.block, shape.gated) for shape in taken}
    assert len(tested) == len(arguments.FORMATS) * len(GATES)
    assert max(c.head_dim for program in PROGRAMS.values() for c in program.caches) == MAX_HEAD_DIM


def test_each_argument_has_the_size_that_its_kernel_reads():
    kernels = emulator.Emulator(emulator.library(), "forward")
    sizes = {name: ctypes.sizeof(kind) for name, (kind, *_) in arguments.KERNELS.items()}
    assert sizes == {name: kernels.argument_size(name) for name in sizes}


def summarized(logits, noise=None):
    """Each row's ids and logits, its best logprob, whether it was copied, and its pick."""
    states = Value(logits.shape[1])
    step = Copy(Value(states.width, wanted_only=True), (Part(states, 0, states.width),))
    with loaded_program(Program([step], step.y, states=states)) as backend:
        rows = range(len(logits))
        segment = Segment((), 0, [0] * len(rows), range(-1, len(rows) - 1), rows, logits, noise)
        return [
            (*row.top(5), row.logprob(int(whole.argmax())), row._fetched, row.sampled())
            for row, whole in zip(backend.forward([segment])[0].logits, logits, strict=True)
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
from gpu_kernels.helpers import PROGRAMS, operator_is_right
from gpu_kernels.test_operators import summary_is_right
with emulated_gpu(compiled=ctypes.CDLL(sys.argv[1])):
    assert all(map(operator_is_right, PROGRAMS)) and summary_is_right() and summary_is_right(7)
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
    names = [name for name in PROGRAMS if re.search(words.get(file, "products, "), name)]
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
