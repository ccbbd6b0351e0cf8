"""`check` holds a bundle to what its export measured."""

import json
import shutil

import numpy as np
import pytest

from draftline.bundle.checksums import describe_file
from draftline.bundle.reference import KL_LIMITS, Reference
from draftline.verify.findings import check_references, check_source
from draftline_export.models.source_model import load_source_model
from models.families import edit_tensors
from support.bundles import export, open_parts
from support.tiny import write_checkpoint


@pytest.fixture(scope="module")
def whole_and_damaged(tmp_path_factory):
    """As in a real model, each layer adds little, so losing two stays within int4's limit."""
    folder = tmp_path_factory.mktemp("layers")
    whole = write_checkpoint(folder / "whole", num_hidden_layers=8, gain=0.4)

    def lose_two_layers(tensors):
        for layer in (3, 5):
            for name in ("mlp.down_proj", "self_attn.o_proj"):
                tensors[f"model.layers.{layer}.{name}.weight"].zero_()

    edit_tensors(damaged := shutil.copytree(whole, folder / "damaged"), lose_two_layers)
    return whole, damaged


def verdicts(bundle, source):
    loaded = open_parts(bundle, threads=1, max_context=48)
    with loaded.pipeline:
        assert all(finding.passed for finding in check_references(loaded))
        return [f.passed for f in check_source(loaded, load_source_model(str(source), None))]


def forget_the_measurement(bundle):
    """As in a bundle from an earlier release."""
    path = bundle / "target.reference.npz"
    with np.load(path) as arrays:
        kept = {name: arrays[name] for name in arrays if name != "rounding_kl"}
    np.savez(path, **kept)
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["files"][path.name] = vars(describe_file(path))
    (bundle / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("is_older", [False, True])
def test_an_int4_model_that_lost_two_layers_fails(is_older, whole_and_damaged, tmp_path):
    whole, damaged = whole_and_damaged
    for checkpoint, expected in ((whole, [True, True, True]), (damaged, [False, True, False])):
        bundle = export(tmp_path / checkpoint.name, checkpoint, precision="int4")
        assert 0 < Reference.read(bundle / "target.reference.npz").rounding_kl < KL_LIMITS["int4"]
        if is_older:
            forget_the_measurement(bundle)
        assert verdicts(bundle, whole) == expected


def test_a_change_that_int8s_limit_would_hide_fails(checkpoint, tmp_path):
    bundle = export(tmp_path / "bundle", checkpoint)
    edit_tensors(checkpoint, lambda tensors: tensors["model.norm.weight"].mul_(1.05))
    assert verdicts(bundle, checkpoint) == [False, True]


def test_a_source_with_another_vocabulary_fails(tiny_bundle, tmp_path):
    assert verdicts(tiny_bundle(), write_checkpoint(tmp_path, vocab_size=352)) == [False]
