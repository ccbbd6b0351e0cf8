"""Every instruction set gives the same bits: natively, under sanitizers, and on emulated Arm."""

import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from draftline.devices.checks.reference_run import sequence_logits
from draftline.devices.cpu.library import load_library
from support.bundles import open_parts
from support.passes import keep, verify

SELF_TEST = Path(__file__).with_name("self_test.c")
SOURCES = Path(__file__).parents[2] / "runtime" / "kernels"


def self_test(folder, compiler, flags, *cmake_options, emulator=None):
    """Each instruction set's digest."""

    def run(*command):
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "warning:" not in done.stderr, done.stderr
        return done.stdout

    for program in filter(None, ("cmake", compiler, emulator)):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed; see .ci/setup/kernels.sh")
    settings = (f"-DCMAKE_C_COMPILER={compiler}", f"-DCMAKE_C_FLAGS_RELEASE={flags}")
    run("cmake", "-S", SOURCES, "-B", folder, *settings, *cmake_options)
    run("cmake", "--build", folder, "--parallel", "2")
    objects = folder.glob("CMakeFiles/draftline_kernels.dir/cpu/*.o")
    options = [
        *flags.split(),
        *["-static"] * bool(emulator),
        "-ffp-contract=off",
        f"-I{SOURCES}/cpu",
    ]
    run(compiler, *options, SELF_TEST, *objects, "-lm", "-o", folder / "self_test")
    return dict(
        line.split() for line in run(*filter(None, [emulator]), folder / "self_test").splitlines()
    )


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    return self_test(tmp_path_factory.mktemp("native"), "gcc", "-Og -fsanitize=address -DUNROLL=")


def test_native_sets_equal_the_reference_under_address_sanitizer(native):
    assert list(native) == load_library().instruction_sets
    assert set(native.values()) == {native["portable"]}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the native test covers this processor")
def test_neon_gives_the_same_bits_as_x86(native, tmp_path):
    cross = ("-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64")
    digests = self_test(tmp_path, "aarch64-linux-gnu-gcc", "-O3", *cross, emulator="qemu-aarch64")
    assert digests == dict.fromkeys(("neon-i8mm", "neon-dotprod", "portable"), native["portable"])


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_the_installed_library_gives_one_result(tiny_bundle, monkeypatch, precision):
    def logits(name):
        monkeypatch.setenv("DRAFTLINE_KERNELS", name)
        device = open_parts(tiny_bundle(precision)).devices["target"]
        assert name in device.description
        return sequence_logits(device, list(range(3, 150)), first=100)

    reference = logits("portable")
    for name in load_library().instruction_sets:
        assert np.array_equal(logits(name), reference), name
    assert np.abs(logits("stock") - reference).mean() < 0.05 * np.abs(reference).mean()


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_branch_equals_its_chain_before_and_after_it_is_kept(tiny_bundle, precision):
    device = open_parts(tiny_bundle(precision)).devices["target"]
    prefix, tokens, parents = list(range(3, 32)), [40, 41, 42, 43, 44, 45], [-1, 0, 1, 0, 1, 3]
    expected = sequence_logits(device, [*prefix, 40, 43, 45, 50], first=len(prefix))
    rows = verify(device, 0, len(prefix), tokens, parents, [0, 3, 5])
    assert np.array_equal([row.full() for row in rows], expected[:3])
    keep(device, 0, len(prefix), [0, 3, 5])
    assert np.array_equal(
        verify(device, 0, len(prefix) + 3, [50], [-1], [0])[0].full(), expected[3]
    )
