"""Each sampling option does what it does in transformers, or in OpenAI's definition."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from draftline import Options
from draftline.arrays import top_ids
from draftline.devices.host_logits import HostLogits
from draftline.sampling.noise import LARGEST_NOISE, gumbel_noise
from draftline.sampling.sampler import Sampler
from support.scripted import ScriptedDevice, byte_pipeline, chaotic, right_for

VOCAB = 3000


def row(seed, spread=3):
    return (spread * np.random.default_rng(seed).standard_normal(VOCAB)).astype(np.float32)


@given(
    seed=st.integers(0, 100),
    temperature=st.sampled_from([0.3, 1.0, 2.5]),
    top_k=st.sampled_from([None, 1, 40, 500, 9999]),
    top_p=st.sampled_from([0.0, 0.5, 0.95, 1.0]),
    min_p=st.sampled_from([0.0, 0.05]),
    repetition_penalty=st.sampled_from([0.8, 1.0, 1.3]),
)
def test_the_distribution_matches_transformers(seed, **options):
    logits = row(seed)
    sequence = [*top_ids(logits, 3).tolist(), 5, 5, 7]
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(options["repetition_penalty"]),
        transformers.TemperatureLogitsWarper(options["temperature"]),
        transformers.TopKLogitsWarper(options["top_k"] or VOCAB),
        transformers.TopPLogitsWarper(options["top_p"]),
        transformers.MinPLogitsWarper(options["min_p"]),
    ]
    scores = torch.tensor(logits[None], dtype=torch.float64)
    for step in steps:
        scores = step(torch.tensor([sequence]), scores)
    expected = scores.softmax(-1)[0].numpy()

    sampler = Sampler(Options(**options), seed, 2, VOCAB)
    actual = sampler.distribution(HostLogits(logits, "target"), sequence)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    with np.errstate(divide="ignore"):
        noisy = np.log(expected) + gumbel_noise(seed, len(sequence) - 2, np.arange(VOCAB))
    assert sampler.pick(HostLogits(logits, "target"), sequence) == noisy.argmax()


def test_presence_and_frequency_count_the_answer_alone():
    options = Options(
        temperature=1, presence_penalty=0.5, frequency_penalty=0.25, logit_bias={3: 2}
    )
    p = Sampler(options, 0, 1, 4).distribution(HostLogits(np.zeros(4), "target"), [0, 1, 2, 2])
    np.testing.assert_allclose(np.log(p / p[0]), [0, -0.75, -1, 2], atol=1e-6)


def test_noise_is_pinned_so_that_a_seed_keeps_its_text():
    assert gumbel_noise(7, 3, np.array([0, 1, 50_000])).round(4).tolist() == [
        1.1906,
        0.1471,
        0.7906,
    ]
    assert -np.log(-np.log(1 - 2.0**-33)) < LARGEST_NOISE


@given(st.integers(0, 100), st.integers(1, 200), st.sampled_from([10, 1024, 2999]))
def test_top_ids_is_a_stable_sort(seed, count, size):
    scores = row(seed)[:size].round()
    assert top_ids(scores, count).tolist() == np.argsort(-scores, kind="stable")[:count].tolist()


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "seed": 3}])
@pytest.mark.parametrize(
    "option",
    [
        {"repetition_penalty": 1.5},
        {"presence_penalty": 1.5},
        {"frequency_penalty": 0.7},
        {"logit_bias": {4: 3, 9: -100}},
        {"logprobs": 3},
    ],
    ids=lambda option: next(iter(option)),
)
def test_each_option_gives_the_plain_result_wherever_a_draft_fails(option, sampling):
    def generate(drafters, **options):
        pipeline = byte_pipeline(ScriptedDevice(chaotic(12)), drafters)
        return pipeline.generate([1, 2], max_tokens=30, **sampling, **options)

    plain = generate([], **option)
    untouched = generate([])
    assert (plain.token_ids, plain.logprobs) != (untouched.token_ids, untouched.logprobs)
    for right in range(5):
        drafter = right_for(right, [1, 2, *plain.token_ids], 12)
        result = generate([drafter], draft_length=4, **option)
        assert (result.token_ids, result.logprobs) == (plain.token_ids, plain.logprobs)
        assert result.stats.rounds == -(-30 // (right + 1))


def test_logprobs_and_perplexity_are_the_raw_models():
    p = np.array([0.5, 0.3, 0.2])
    pipeline = byte_pipeline(ScriptedDevice(lambda tokens: np.log(p) + 7))
    result = pipeline.generate([0], max_tokens=4, logprobs=2, logit_bias={2: 50})
    assert result.token_ids == [2] * 4
    assert result.logprobs[0].logprob == pytest.approx(np.log(0.2), abs=1e-5)
    assert result.logprobs[0].top == pytest.approx({0: np.log(0.5), 1: np.log(0.3)}, abs=1e-5)
    assert result.stats.perplexity == pytest.approx(5, abs=1e-4)
