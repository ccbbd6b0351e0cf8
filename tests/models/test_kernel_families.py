"""The families that have no graph on stock operators: experts, recurrent layers, shared caches."""

import numpy as np
import pytest

from draftline.backends.reference_run import sequence_logits
from draftline.bundle.reference import log_softmax, mean_kl
from draftline.cli.findings import check_references
from draftline_export.checkpoints.checkpoint import Checkpoint
from draftline_export.checkpoints.sources import Source
from draftline_export.lowerings.eager import EagerLowering
from draftline_export.models.families import describe
from heads.steering import trees
from models.families import TOKENS, WITHOUT_STOCK_GRAPH, assert_close, bundle_logits
from models.test_families import PROMPTS, speculative_ids
from support.bundles import export, open_parts
from support.tiny import transformers_logits

each_family = pytest.mark.parametrize("name", WITHOUT_STOCK_GRAPH)


def described_logits(folder):
    source = Source(str(folder))
    return describe(source).logits(EagerLowering(Checkpoint(source), TOKENS))


@each_family
def test_fp32_gives_transformers_logits_and_greedy_ids(name, family_pair, tmp_path):
    target, draft, expected = family_pair(name)
    assert_close(described_logits(target), expected)
    bundle = export(tmp_path / "bundle", target, draft, precision="fp32")
    # The kernels' cache is in float16, which now and then tips a choice between two experts.
    errors = np.abs(bundle_logits(bundle) - expected).max(axis=1) / expected.std()
    assert np.quantile(errors, 0.97) < 0.02, np.quantile(errors, [0.5, 0.9, 0.97, 1])

    loaded = open_parts(bundle, threads=1)
    assert all(finding.passed for finding in check_references(loaded))
    for prompt in PROMPTS:
        ids = speculative_ids(loaded.pipeline, prompt)[0]
        greedy = transformers_logits(target, prompt + ids[:-1])[len(prompt) - 1 :].argmax(axis=1)
        assert ids == greedy.tolist()


@pytest.mark.parametrize(("precision", "limit"), [("int8", 0.05), ("int4", 0.6)])
@each_family
def test_quantized_weights_stay_close_and_exact_in_chains_trees_and_batches(
    name, precision, limit, family_pair, tmp_path
):
    target, draft, expected = family_pair(name)
    loaded = open_parts(export(tmp_path / "bundle", target, draft, precision=precision), threads=2)
    assert [f.detail for f in check_references(loaded) if not f.passed] == []
    backend, pipeline = loaded.backends["target"], loaded.pipeline
    logits = sequence_logits(backend, TOKENS, 400, widths=[1] * 100)
    assert mean_kl(log_softmax(expected[400:]), log_softmax(logits)) < limit
    assert sequence_logits(backend, TOKENS, 333, decoys=True)[67:].tobytes() == logits.tobytes()

    plain, counts = zip(*(speculative_ids(pipeline, prompt) for prompt in PROMPTS), strict=True)
    assert 0 < sum(counts)[0] < sum(counts)[1]
    with trees(loaded):
        together = pipeline.generate_many(
            PROMPTS * 2, max_tokens=32, drafter="model", draft_length=9
        )
    assert [result.token_ids for result in together] == [*plain, *plain]
