"""What each row of a block head's pass sees, on the CPU kernels and the emulated GPU's."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from draftline.devices.base import Segment
from draftline.devices.checks.reference_run import first_pages, stacked
from draftline.devices.cpu.reference import run_text
from draftline.program.steps import Attention
from gpu.emulator import needs_emulator
from gpu_kernels.helpers import MODELS, on_both
from heads import published
from support.bundles import export
from support.tiny import edit_json

MASKS = list(product([False, True], repeat=2))
WINDOW, ROWS = 5, 12


@pytest.mark.parametrize(("sees_all", "from_last"), MASKS)
def test_an_input_changes_exactly_the_rows_that_see_it(sees_all, from_last):
    program, weights = MODELS["attention, heads of 64"]
    mask = {"window": WINDOW, "sees_all": sees_all, "window_from_last": from_last}
    steps = [replace(s, **mask) if isinstance(s, Attention) else s for s in program.steps]
    program, tokens = replace(program, steps=steps), list(range(ROWS))
    states = np.random.default_rng(0).normal(size=(ROWS, 64)).astype(np.float32)
    before = run_text(program, weights, tokens, states)[0]
    for key in range(ROWS):
        changed = states.copy()
        changed[key] *= -1
        after = run_text(program, weights, tokens, changed)[0]
        oldest = [min(ROWS - WINDOW, row) if from_last else row - WINDOW + 1 for row in range(ROWS)]
        seen_by = [oldest[row] <= key and (sees_all or key <= row) for row in range(ROWS)]
        assert (before != after).any(axis=1).tolist() == seen_by


def sliding_head(folder, sees_all, from_last):
    published.dflash(folder)
    layers = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 7}
    if from_last:
        settings = {
            "transformer_layer_config": layers,
            "sliding_window_non_causal": sees_all,
            "aux_hidden_state_layer_ids": [1, 3, 6],
            "sample_from_anchor": False,
        }
    else:
        settings = layers | {"use_sliding_window": True, "is_causal": not sees_all}
    edit_json(folder / "config.json", **settings)
    return str(folder)


@needs_emulator
@pytest.mark.parametrize(("sees_all", "from_last"), MASKS)
def test_the_gpu_gives_the_cpus_bits(sees_all, from_last, driver, sources, tmp_path):
    head = sliding_head(tmp_path / "head", sees_all, from_last)
    results = []
    with on_both(export(tmp_path / "bundle", sources.target, dflash=head)) as sides:
        for side in sides:
            device, random = side.devices["dflash"], np.random.default_rng(0)
            width, start, logits = side.bundle.manifest.models["dflash"].states_in, 0, []
            # The later windows lie across the edge of a span, and beyond it.
            for rows in (6, 20, 90, 90, 44, 9, 6, 20):
                states = random.normal(size=(rows, width)).astype(np.float32)
                wanted, tokens = range(max(0, rows - 8), rows), range(3, 3 + rows)
                segment = Segment.chain(first_pages(device), start, list(tokens), wanted, states)
                logits.append(stacked(device.submit([segment]).wait()[0]).tobytes())
                start += rows
            results.append(logits)
    assert results[0] == results[1]


def test_a_window_that_hides_the_rest_of_the_block_is_refused(sources, tmp_path, refusal):
    head = sliding_head(tmp_path / "head", sees_all=True, from_last=False)
    edit_json(tmp_path / "head" / "config.json", sliding_window=2)
    assert "at least block_size" in refusal("--target", sources.target, "--dflash", head)
