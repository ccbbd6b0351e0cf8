"""The package installs and works outside the checkout, in fresh environments."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import draftline
from support.bundles import QUICK_BUILD, STORY

pytestmark = pytest.mark.packaging

ROOT = Path(__file__).parents[1]
HEAVY_PACKAGES = {"onnx", "onnx-ir", "torch", "transformers"}


def run(*command, cwd, **variables):
    environment = os.environ | {"PYTHONPATH": "", "DRAFTLINE_KERNELS": ""} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def install(folder, requirement, python=sys.executable, **variables):
    """The `bin` folder of a new environment."""
    run(python, "-m", "venv", "--without-pip", folder / "venv", cwd=folder)
    pip = (sys.executable, "-m", "pip", "--python", folder / "venv" / "bin" / "python")
    run(*pip, "install", "--no-compile", requirement, cwd=folder, **variables)
    installed = json.loads(run(*pip, "list", "--format=json", cwd=folder).stdout)
    return folder / "venv" / "bin", {package["name"].replace("_", "-") for package in installed}


def answer(programs, bundle, **variables):
    flags = ("--json", "--max-tokens", "40", "--draft-length", "3")
    done = run(
        programs / "draftline",
        "run",
        bundle,
        STORY[0]["content"],
        *flags,
        cwd=programs,
        **variables,
    )
    return json.loads(done.stdout)["token_ids"], done.stderr


def expected_ids(bundle):
    with draftline.load(bundle) as pipeline:
        return pipeline.generate(STORY, max_tokens=40, drafter="none").token_ids


def oldest_python():
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = next(pyenv.glob("versions/3.10*/bin/python"), None) or shutil.which("python3.10")
    return found or pytest.skip("Python 3.10 is not installed")


def test_a_wheel_runs_a_moved_bundle_on_python_3_10_and_then_exports(
    tmp_path, tiny_bundle, tiny_target, tiny_draft
):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=tmp_path, **QUICK_BUILD)
    wheel = next(tmp_path.glob("draftline-*.whl"))
    programs, packages = install(tmp_path, f"{wheel}[cpu]", oldest_python())
    assert not packages & HEAVY_PACKAGES
    moved = shutil.copytree(tiny_bundle(), tmp_path / "año nuevo")
    assert answer(programs, moved) == (expected_ids(tiny_bundle()), "")
    for kernels in ("", "stock"):
        run(programs / "draftline", "check", moved, cwd=tmp_path, DRAFTLINE_KERNELS=kernels)
    run(programs / "draftline", "bench", moved, "--limit", "1", "--max-tokens", "4", cwd=tmp_path)

    export = (
        programs / "draftline",
        "export",
        "--target",
        tiny_target,
        "--draft",
        tiny_draft,
        "-o",
        "new",
    )
    refused = subprocess.run(export, cwd=tmp_path, capture_output=True, text=True)
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert "'export' extra" in refused.stderr
    assert "torch" not in install(tmp_path, f"{wheel}[cpu,export]", oldest_python())[1]
    run(*export, cwd=tmp_path)
    assert answer(programs, tmp_path / "new")[0] == expected_ids(tiny_bundle())


def test_a_git_url_installs_even_without_a_compiler(tmp_path, tiny_target, tiny_draft, monkeypatch):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    requirement = f"draftline[cpu,export] @ git+file://localhost{ROOT}"
    programs, _ = install(tmp_path, requirement, CC="/bin/false")
    run(
        programs / "draftline",
        "export",
        "--target",
        tiny_target,
        "--draft",
        tiny_draft,
        "-o",
        "b",
        cwd=tmp_path,
    )
    ids, notes = answer(programs, tmp_path / "b")
    assert "installed without its kernels" in notes
    monkeypatch.setenv("DRAFTLINE_KERNELS", "stock")
    assert ids == expected_ids(tmp_path / "b")
