"""Windows, partial rotary and large heads on ONNX Runtime 1.23.2, the last for Python 3.10."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from models.families import TOKENS, assert_close
from support.bundles import export

PACKAGES = Path(__file__).parents[2] / ".venv-onnxruntime"
LOGITS_BY_WIDTH = """
import dataclasses, sys, numpy as np
from draftline.devices.onnxruntime.library import ort
from draftline.bundle.folder import open_bundle
from draftline.api.loading import choose_settings, load_parts
from draftline.devices.checks.reference_run import sequence_logits
assert ort.__version__ == "1.23.2"
for folder in sys.argv[2:]:
    bundle, rows = open_bundle(folder), []
    device = load_parts(bundle, choose_settings(bundle, threads=1)).devices["target"]
    for width in (1, 13):
        device.limits = dataclasses.replace(device.limits, max_rows=width)
        rows.append(sequence_logits(device, np.load(sys.argv[1]).tolist()))
    np.save(f"{folder}.npy", rows)
"""


@pytest.mark.skipif(not PACKAGES.is_dir(), reason="run: bash .ci/setup/models.sh")
def test_logits_match_transformers_and_do_not_depend_on_width(family_pair, tmp_path):
    cases = [(n, p) for n in ("mistral", "phi4-mini", "gemma3") for p in ("fp32", "int8")]
    bundles = [export(tmp_path / f"{n}-{p}", family_pair(n)[0], precision=p) for n, p in cases]
    np.save(tmp_path / "tokens.npy", TOKENS[:200])
    subprocess.run(
        [sys.executable, "-c", LOGITS_BY_WIDTH, tmp_path / "tokens.npy", *bundles],
        env={**os.environ, "PYTHONPATH": str(PACKAGES), "DRAFTLINE_KERNELS": "stock"},
        check=True,
    )
    for (name, precision), bundle in zip(cases, bundles, strict=True):
        single, wide = np.load(f"{bundle}.npy")
        assert np.array_equal(single, wide), (name, precision)
        if precision == "fp32":
            assert_close(single, family_pair(name)[2][:200])
