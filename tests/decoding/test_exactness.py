"""Speculation never changes the ids, on real devices."""

import numpy as np
import pytest

import draftline
from support.bundles import STORY, open_parts
from support.passes import prefill, rows_of

PATHS = [("fp32", ""), ("int8", ""), ("int4", ""), ("int8", "stock"), ("int4", "stock")]


@pytest.fixture(params=PATHS, ids=lambda path: "-".join(filter(None, path)))
def bundle(request, tiny_bundle, monkeypatch):
    precision, kernels = request.param
    monkeypatch.setenv("DRAFTLINE_KERNELS", kernels)
    return tiny_bundle(precision)


@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 0.8, "seed": 7}], ids=["greedy", "seeded"]
)
def test_every_drafter_and_length_gives_the_plain_ids(bundle, sampling):
    with draftline.load(bundle) as pipeline:
        plain = pipeline.generate(STORY, max_tokens=256, drafter="none", **sampling)
        assert len(plain.token_ids) == 256
        for drafter in ("model", "lookup", "auto"):
            for length in (1, 2, 4, 8, None):
                result = pipeline.generate(
                    STORY, max_tokens=256, drafter=drafter, draft_length=length, **sampling
                )
                assert result.token_ids == plain.token_ids, (drafter, length)
                assert result.stats.log_likelihood == plain.stats.log_likelihood
                if length and drafter != "lookup":
                    assert 0 < result.stats.accepted < result.stats.drafted


def test_a_later_token_does_not_move_earlier_rows(bundle):
    device = open_parts(bundle).devices["target"]
    prefill(device, 0, 0, list(range(10, 50)))
    first = rows_of(device, 40, [5, 6, 7, 8, 9])
    second = rows_of(device, 40, [5, 6, 7, 8, 300])
    assert np.array_equal(first[:4], second[:4])
    assert not np.array_equal(first[4], second[4])


def test_logits_depend_on_neither_width_nor_prefill_nor_threads(bundle):
    tokens = np.random.default_rng(0).integers(3, 320, 208).tolist()

    def last_logits(width, threads, prefilled=0):
        device = open_parts(bundle, threads=threads).devices["target"]
        for start in range(0, prefilled, device.limits.prefill_chunk):
            prefill(
                device,
                0,
                start,
                tokens[start : min(prefilled, start + device.limits.prefill_chunk)],
            )
        starts = range(prefilled, len(tokens), width)
        return np.vstack([rows_of(device, s, tokens[s : s + width]) for s in starts])[-8:]

    expected = last_logits(1, threads=1)
    for width, threads, prefilled in [(2, 1, 0), (5, 2, 0), (16, 3, 0), (1, 2, 193), (3, 2, 200)]:
        assert np.array_equal(last_logits(width, threads, prefilled), expected), (width, prefilled)
