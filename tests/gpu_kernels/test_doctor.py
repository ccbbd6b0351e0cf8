"""`doctor --gpu-test`, with models small enough to emulate."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from draftline.verify.gpu_report import random_models, report, speed
from draftline.verify.gpu_report.random_models import Shape
from gpu import emulator
from gpu.emulator import emulated_gpu, needs_emulator
from gpu.helpers import why_no_gpu
from support.bundles import QUICK_BUILD

ROOT = Path(__file__).parents[2]
SMALL = {
    "TARGET": Shape("large", 2, 64, 128, 2, 2, 200),
    "DRAFT": Shape("small", 1, 32, 64, 2, 1, 200),
}


@pytest.fixture
def small_models(monkeypatch):
    for name, shape in SMALL.items():
        monkeypatch.setattr(random_models, name, shape)
    first_two = list(report.operator_models())[:2]
    monkeypatch.setattr(report, "operator_models", lambda: first_two)
    monkeypatch.setattr(speed, "REPEATS", 1)
    monkeypatch.setattr(speed, "COPY_BYTES", 1024)


@needs_emulator
def test_it_compares_and_times_each_model_in_each_precision(driver, small_models, cli):
    status, out, _ = cli("doctor", "--gpu-test", "--json")
    result = json.loads(out)
    assert status == 0 and result["machine"]["gpu"] == "Orin (SM 87)"
    assert list(result["same_as_the_cpu"].values()) == [True] * (2 + 4 * 2)
    assert list(result["passes"]) == [f"{s} in int{b}" for b in (8, 4) for s in ("small", "large")]
    costs = result["passes"]["large in int4"]
    assert list(costs["milliseconds_by_rows"]) == list(map(str, speed.ROWS))
    assert costs["share_of_bandwidth"] > 0


@needs_emulator
def test_it_names_what_differs(small_models, cli):
    with emulated_gpu(compiled=emulator.library(("rows.cuh", "level - 128.0f", "level - 127.0f"))):
        status, out, err = cli("doctor", "--gpu-test")
    assert status == 1 and "the first being 'embedding'" in err
    assert "ok       embedding in float32" in out and "DIFFERS  large in int8, logits" in out
    assert "8 over 1" in out


def test_its_flags_are_not_ignored_without_it(cli):
    status, _, err = cli("doctor", "--json")
    assert status == 1 and "--gpu-test" in err


@pytest.mark.packaging
@pytest.mark.skipif(
    not why_no_gpu() or not shutil.which("cmake"), reason="it needs cmake, and no GPU"
)
def test_a_bare_checkout_gets_as_far_as_the_gpu(tmp_path):
    shutil.copytree(ROOT / "runtime", tmp_path / "runtime")
    shutil.copy(ROOT / "Makefile", tmp_path)
    # With -S, Python sees the libraries but not an editable install of Draftline.
    libraries = os.pathsep.join(path for path in sys.path if path.endswith("site-packages"))
    environment = os.environ | {"PYTHONPATH": libraries, "PIP_NO_INDEX": "1"} | QUICK_BUILD
    command = ["make", "gpu-test", f"PYTHON={sys.executable} -S"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "error: there is no usable NVIDIA GPU" in done.stderr
    built = tmp_path / "build" / "gpu-test" / "draftline"
    assert (built / "libdraftline_kernels.so").is_file()
    assert (built / "cuda_sources" / "kernels.cu").is_file()


@pytest.mark.gpu
@pytest.mark.skipif(bool(why_no_gpu()), reason=why_no_gpu() or "")
def test_a_real_gpu_gives_the_cpus_bits(cli):
    assert cli("doctor", "--gpu-test", "--no-timing")[0] == 0
