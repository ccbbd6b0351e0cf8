"""No head changes what the target writes."""

from collections import Counter

import numpy as np
import pytest
from scipy.stats import chi2_contingency

import draftline
from draftline.bundle.head_format import HEAD_NAMES
from draftline.devices.checks.reference_run import sequence_logits
from gpu.helpers import loaded_on_cpu
from heads.steering import FEW_TOKENS, PROMPT, trees
from support.bundles import export, open_parts

SAMPLINGS = {"greedy": {}, "seeded": {"temperature": 0.8, "seed": 7}}


def assert_plain_ids(loaded, lengths=(1, 4, 15, None), prompt=PROMPT, **options):
    plain = loaded.pipeline.generate(prompt, drafter="none", **options)
    for name in (*HEAD_NAMES, "auto"):
        settings = options | {"drafter": name}
        results = [loaded.pipeline.generate(prompt, draft_length=n, **settings) for n in lengths]
        with trees(loaded):
            results.append(loaded.pipeline.generate(prompt, draft_length=7, **settings))
        assert all(result.token_ids == plain.token_ids for result in results), name
        accepted, drafted = np.sum([(r.stats.accepted, r.stats.drafted) for r in results], axis=0)
        assert accepted < drafted and (accepted or "logit_bias" not in options), name


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize(("precision", "kernels"), [("fp32", ""), ("int8", ""), ("int8", "stock")])
def test_each_head_gives_the_plain_ids(head_bundle, precision, kernels, sampling, monkeypatch):
    monkeypatch.setenv("DRAFTLINE_KERNELS", kernels)
    loaded = open_parts(head_bundle(precision), threads=1)
    assert_plain_ids(loaded, max_tokens=24, logit_bias=FEW_TOKENS, **SAMPLINGS[sampling])
    assert_plain_ids(loaded, [None], max_tokens=16, **SAMPLINGS[sampling])


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_they_do_on_tensorrt_too(head_bundle, sampling):
    with loaded_on_cpu(head_bundle("fp16", "tensorrt"), "fused") as loaded:
        assert_plain_ids(loaded, [3], max_tokens=8, logit_bias=FEW_TOKENS, **SAMPLINGS[sampling])


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_from_one_token_to_the_end_of_the_context(head_bundle, precision):
    loaded = open_parts(head_bundle(precision), max_context=32, threads=1)
    assert_plain_ids(loaded, [15], [5], max_tokens=None, logit_bias=FEW_TOKENS)


def test_a_grammar_may_allow_only_tokens_that_a_head_lacks(head_bundle):
    schema = {"type": "array", "items": {"type": "integer"}, "minItems": 9}
    assert_plain_ids(open_parts(head_bundle("int8")), [4], max_tokens=16, json_schema=schema)


@pytest.mark.parametrize("name", HEAD_NAMES)
def test_rejection_sampling_keeps_the_targets_distribution(head_bundle, name):
    # Token 11 is outside EAGLE-3's vocabulary.
    options = {"temperature": 3, "logit_bias": {10: 100, 11: 100, 52: 100}, "max_tokens": 3}
    with draftline.load(head_bundle("int8"), threads=1) as pipeline:

        def draws(seeds, **more):
            return [pipeline.generate(PROMPT[:4], seed=s, **options, **more) for s in seeds]

        plain = draws(range(400), drafter="none")
        drafted = draws(range(400, 800), drafter=name, draft_length=2, acceptance="rejection")
    assert 0 < sum(r.stats.accepted for r in drafted) < sum(r.stats.drafted for r in drafted)
    counts = [Counter(tuple(r.token_ids[:2]) for r in side) for side in (plain, drafted)]
    table = [[side[pair] for pair in counts[0] + counts[1]] for side in counts]
    assert chi2_contingency(table).pvalue > 1e-3


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_returning_states_leaves_the_targets_logits(head_bundle, sources, tmp_path, precision):
    bare = export(tmp_path / "bundle", sources.mimo, precision=precision, mtp="none")
    loaded = [open_parts(bundle) for bundle in (bare, head_bundle(precision))]
    assert not set(loaded[0].pipeline.drafters) & set(HEAD_NAMES)
    assert np.array_equal(*(sequence_logits(parts.devices["target"], PROMPT) for parts in loaded))
