"""Checks that a bundle is right on this device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from draftline.api.loading import Loaded
from draftline.arrays import Floats
from draftline.backends.reference_run import distance_of, sequence_logits
from draftline.bundle.reference import (
    KL_LIMITS,
    Distance,
    Reference,
    log_softmax,
    mean_kl,
)
from draftline.inputs.options import Options
from draftline.sampling.noise import gumbel_noise

# Open-ended, because a short factual answer has no close calls for an error to tip.
_PROMPTS = (
    "Write a story about a cartographer who finds an island that is on no map.",
    "Explain to a curious child why the sea is salty, and why rivers are not.",
    "Write a Python function that merges two sorted lists, and explain how it works.",
    "Describe un mercado de pueblo en una mañana de invierno.",
    "Plan a weekend of cooking for four friends, with a shopping list.",
    "What are the arguments for and against building more cycle lanes in a city?",
    "A train covers 180 km in 2.5 hours. Work out, step by step, how far it goes in 4 hours.",
    "Write a letter to a neighbour about a tree that has grown over the fence.",
)
_SAMPLINGS = {
    "greedy": Options(max_tokens=64),
    "seeded": Options(max_tokens=64, temperature=0.8, seed=7),
}
_LEAST_ACCEPTANCE = 0.05
_FIXED_LENGTH = 4
# A GPU's kernels differ by a pass's width. This is eight of float16's steps at a logit of 32.
_GPU_ROUNDING = 0.25


@dataclass(frozen=True)
class Finding:
    subject: str
    passed: bool
    detail: str


def check_references(loaded: Loaded) -> Iterator[Finding]:
    for role, backend in loaded.backends.items():
        model = loaded.bundle.manifest.models[role]
        reference = Reference.read(loaded.bundle.folder / model.reference.file)
        distance = distance_of(backend, reference)
        yield _judge(f"{role} against its reference logits", distance, model.precision)
        if reference.rounded:  # what remains is the rounding of activations, as in int8
            distance = distance_of(backend, reference.rounded)
            yield _judge(f"{role} against its own quantized weights", distance, "int8")


def check_speculation(loaded: Loaded) -> Iterator[Finding]:
    pipeline = loaded.pipeline
    lengths = (None, min(_FIXED_LENGTH, loaded.bundle.manifest.max_draft))
    modes = [(name, length) for name in ["auto", *pipeline.drafters] for length in lengths]
    for text, (label, options) in zip(_PROMPTS, _SAMPLINGS.items(), strict=False):
        prompt = _encode(loaded, text)
        plain = pipeline.generate(prompt, options, drafter="none").token_ids
        answers = {
            f"{name} at K = {length or 'adaptive'}": pipeline.generate(
                prompt, options, drafter=name, draft_length=length
            ).token_ids
            for name, length in modes
        }
        differing = {mode: ids for mode, ids in answers.items() if ids != plain}
        detail = (
            f"{len(modes) - len(differing)} of {len(modes)} runs give the same {len(plain)} ids"
        )
        passed = not differing
        if differing:
            detail += f"; these differ: {', '.join(differing)}"
        if differing and loaded.bundle.manifest.device != "cpu":
            gap = max(_parting_gap(loaded, prompt, plain, i, options) for i in differing.values())
            passed = gap <= _GPU_ROUNDING
            detail += (
                f"; they part between tokens at most {gap:.2g} apart in logits, "
                f"and rounding on a GPU explains up to {_GPU_ROUNDING}"
            )
        yield Finding(f"speculation against plain decoding, {label}", passed, detail)


def check_drafters(loaded: Loaded) -> Iterator[Finding]:
    """A misread head leaves the text right, so only its acceptance shows the fault."""
    for name in loaded.pipeline.drafters:
        guesses = _first_guesses(loaded, name)
        right, late, early = (
            sum(text[at + shift : at + shift + 1] == [token] for text, at, token in guesses)
            for shift in (0, -1, 1)
        )
        detail, least = (
            f"{right} of {len(guesses)} first drafts were accepted",
            _LEAST_ACCEPTANCE * len(guesses),
        )
        if name != "lookup" and max(late, early) > max(right, least):
            detail += (
                f"; warning: {max(late, early)} were the token "
                f"{'after' if early > late else 'before'}, "
                "so it is one position off; check a block head's sample_from_anchor"
            )
        elif name != "lookup" and right < least:
            detail += "; warning: so few suggest that it was made for another target, or misread"
        yield Finding(f"the drafter '{name}'", True, detail)


def check_source(loaded: Loaded, source_logits: Callable[[list[int]], Floats]) -> Finding:
    """Compares whole distributions, on text that the bundle generates."""
    prompts = [_encode(loaded, text) for text in _PROMPTS]
    answers = [loaded.pipeline.generate(prompt, max_tokens=128).token_ids for prompt in prompts]
    loaded.engine.forget_texts()  # the passes below bypass its record of the cache
    kl, agreed, positions = 0.0, 0, sum(map(len, answers))
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens, first = prompt + answer[:-1], len(prompt) - 1
        expected = log_softmax(source_logits(tokens)[first:])
        actual = log_softmax(sequence_logits(loaded.backends["target"], tokens, first))
        kl += mean_kl(expected, actual) * len(answer)
        agreed += int((expected.argmax(axis=1) == actual.argmax(axis=1)).sum())
    distance = Distance(kl / positions, agreed / positions, positions)
    precision = loaded.bundle.manifest.models["target"].precision
    return _judge("target against transformers, on generated text", distance, precision)


def _first_guesses(loaded: Loaded, drafter: str) -> list[tuple[list[int], int, int]]:
    """Each round's text, as it finally was, the position that it drafted for, and the draft."""
    guesses: list[tuple[list[int], int, int]] = []
    earlier = loaded.engine.on_drafts
    loaded.engine.on_drafts = lambda drafts: guesses.extend(
        (draft.tree.tokens, len(draft.tree.tokens), node.token)
        for draft in drafts
        for node in draft.nodes
    )
    prompts = [_encode(loaded, text) for text in _PROMPTS]
    loaded.pipeline.generate_many(prompts, drafter=drafter, draft_length=1, max_tokens=32)
    loaded.engine.on_drafts = earlier
    return guesses


def _parting_gap(
    loaded: Loaded, prompt: list[int], first: list[int], second: list[int], options: Options
) -> float:
    """How close the call was where two answers first differ."""
    at = next(i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    tokens, rivals = prompt + first[:at], np.array([first[at], second[at]])
    loaded.engine.forget_texts()  # the pass below bypasses its record of the cache
    scores = sequence_logits(loaded.backends["target"], tokens, len(tokens) - 1)[0, rivals]
    scores = scores + options.temperature * gumbel_noise(options.seed or 0, at, rivals)
    return float(abs(scores[0] - scores[1]))


def _encode(loaded: Loaded, text: str) -> list[int]:
    chat = loaded.tokenizer.template is not None
    tokens = loaded.pipeline.tokenize([{"role": "user", "content": text}] if chat else text)
    return tokens[: loaded.pipeline.max_context // 2]  # any text serves, so a small context fits


def _judge(subject: str, distance: Distance, precision: str) -> Finding:
    limit = KL_LIMITS[precision]
    detail = (
        f"KL {distance.kl:.2g} (the limit for {precision} is {limit:g}), "
        f"same top token {distance.same_top_token:.1%}, over {distance.positions} positions"
    )
    return Finding(subject, distance.kl <= limit, detail)
