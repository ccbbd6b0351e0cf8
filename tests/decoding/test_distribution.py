"""Both acceptance rules sample the target's own distribution."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from draftline import Options
from draftline.devices.host_logits import HostLogits
from draftline.drafters.lookup import LookupDrafter
from draftline.drafters.model import ModelDrafter
from draftline.engine import shares
from draftline.sampling.acceptance import Sample, next_token
from draftline.sampling.sampler import Sampler
from support.scripted import ScriptedDevice, byte_pipeline

TARGET = np.array([0.5, 0.3, 0.15, 0.05])
DRAWS, LONG_DRAWS = 10_000, 50_000
SIGNIFICANCE = 1e-3
RULES = ["coupled", "rejection"]


def logits_of(probabilities):
    return np.log(np.maximum(probabilities, 1e-300))


def pairs_drawn(target, draft, draws, *, lookup=False, **options):
    """`target` and `draft` map the last token to probabilities. One request writes 100 pairs."""
    device = ScriptedDevice(lambda tokens: logits_of(target(tokens[-1])))
    drafter = ScriptedDevice(lambda tokens: logits_of(draft(tokens[-1])), cost=lambda rows: 0)
    pipeline = byte_pipeline(device, [LookupDrafter()] * lookup + [ModelDrafter(drafter)])
    counts, drafted, accepted = Counter(), 0, 0
    for seed in range(draws // 100):
        result = pipeline.generate([0], max_tokens=200, seed=seed, **options)
        counts.update(zip(result.token_ids[::2], result.token_ids[1::2], strict=True))
        drafted, accepted = drafted + result.stats.drafted, accepted + result.stats.accepted
    return counts, accepted / drafted


def p_value(counts, probabilities):
    pairs = [pair for pair in product(range(4), repeat=2) if probabilities[list(pair)].all()]
    assert set(counts) <= set(pairs)
    expected = [probabilities[a] * probabilities[b] * counts.total() for a, b in pairs]
    return chisquare([counts[pair] for pair in pairs], expected).pvalue


@pytest.mark.parametrize("acceptance", RULES)
def test_a_reversed_draft_leaves_the_distribution(acceptance, long_run):
    draws = LONG_DRAWS if long_run else DRAWS
    tempered = TARGET ** (1 / 1.5)
    sampling = {"temperature": 1.5, "top_k": 3, "top_p": 0.9, "acceptance": acceptance}
    counts, rate = pairs_drawn(
        lambda _: TARGET, lambda _: TARGET[::-1], draws, draft_length=1, **sampling
    )
    assert 0.2 < rate < 0.8
    assert p_value(counts, np.append(tempered[:3] / tempered[:3].sum(), 0)) > SIGNIFICANCE


@pytest.mark.parametrize("acceptance", RULES)
@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        ({"temperature": 0.7}, TARGET ** (1 / 0.7)),
        ({"temperature": 1, "top_p": 0.75}, TARGET * [1, 1, 0, 0]),
        ({"temperature": 1, "min_p": 0.2}, TARGET * [1, 1, 1, 0]),
    ],
)
def test_planning_and_lookup_leave_the_distribution(acceptance, sampling, weights):
    draft = np.array([0.3, 0.45, 0.05, 0.2])
    counts, _ = pairs_drawn(
        lambda _: TARGET,
        lambda last: np.roll(draft, last // 2),
        3000,
        lookup=True,
        acceptance=acceptance,
        **sampling,
    )
    assert p_value(counts, weights / weights.sum()) > SIGNIFICANCE


def test_a_wrong_rule_fails_the_same_test(monkeypatch):
    def redraw_from_the_target(sampler, logits, sequence, sample):
        p = sampler.distribution(logits, sequence)
        if sample and sampler.random.random() * sample.distribution[sample.token] < p[sample.token]:
            return sample.token
        return sampler.draw(p)

    monkeypatch.setattr(shares, "next_token", redraw_from_the_target)
    options = {"temperature": 1, "acceptance": "rejection", "draft_length": 1}
    counts, _ = pairs_drawn(lambda _: TARGET, lambda _: TARGET[::-1], 2000, **options)
    assert p_value(counts, TARGET) < 1e-9


@pytest.mark.parametrize("acceptance", RULES)
@pytest.mark.parametrize(("draft", "rate"), [([0, 0, 0.5, 0.5], 0), ([0.6, 0.4, 0, 0], 1)])
def test_disjoint_and_equal_drafts(acceptance, draft, rate):
    target = np.array([0.6, 0.4, 0, 0])
    options = {"temperature": 1, "acceptance": acceptance, "draft_length": 2}
    with np.errstate(invalid="raise", divide="raise"):
        counts, measured = pairs_drawn(lambda _: target, lambda _: np.array(draft), 1000, **options)
    assert measured == rate
    assert p_value(counts, target) > SIGNIFICANCE


weights = st.lists(st.integers(0, 9), min_size=5, max_size=5).filter(any)


@settings(max_examples=15)
@given(weights, weights)
def test_rejection_gives_p_and_accepts_the_overlap(target, draft):
    p, q = np.array(target) / sum(target), np.array(draft) / sum(draft)
    sampler = Sampler(Options(temperature=1, acceptance="rejection"), 0, 1, 5)
    logits = HostLogits(logits_of(p), "target")
    proposed = [sampler.draw(q) for _ in range(2000)]
    written = [next_token(sampler, logits, [0], Sample(x, q)) for x in proposed]
    assert np.abs(np.bincount(written, minlength=5) / 2000 - p).max() < 0.045
    assert p[written].all()
    assert np.mean(np.equal(proposed, written)) == pytest.approx(np.minimum(p, q).sum(), abs=0.045)
