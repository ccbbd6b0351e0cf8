"""Every proposal of every head, on every device, against an independent implementation."""

from contextlib import contextmanager

import numpy as np
import onnx_ir as ir
import pytest

from draftline.bundle.folder import open_bundle
from draftline.bundle.head_format import HEAD_NAMES
from draftline.bundle.reference import log_softmax, mean_kl
from gpu.helpers import PARSED_SINCE, compile_with_rtx, loaded_on_cpu
from heads import independent, published
from heads.steering import FEW_TOKENS, PROMPT, trees
from support.bundles import export, open_parts

# The precision, and the most KL of any one proposal. An unrelated row has 0.5 or more.
DEVICES = {
    "stock": ("fp32", 1e-6),
    "kernels": ("int8", 0.05),
    "portable": ("fp16", 1e-3),
    "fused": ("fp16", 1e-3),
    "cuda": ("fp16", 1e-3),
}


@contextmanager
def opened(head_bundle, device, **settings):
    precision = DEVICES[device][0]
    if precision == "fp16":
        bundle = head_bundle(precision, "cuda" if device == "cuda" else "tensorrt")
        with loaded_on_cpu(bundle, device, **settings) as loaded:
            yield loaded
    else:
        yield open_parts(head_bundle(precision), **settings)


def draft(loaded, name, prompt=PROMPT, length=5, max_tokens=14):
    return loaded.pipeline.generate(
        prompt, max_tokens=max_tokens, drafter=name, draft_length=length, logit_bias=FEW_TOKENS
    )


def assert_match(proposed, name, tensors, target, limit):
    assert max(len(drafts) for _, drafts, _, _ in proposed) >= 2
    for text, drafts, logits, confidence in proposed:
        method = getattr(independent, name)
        expected, expected_confidence = method(independent.Weights(tensors), target, text, drafts)
        expected = np.maximum(expected.numpy(), -1e4)
        assert mean_kl(log_softmax(expected[None]), log_softmax(logits[None])) < limit, name
        assert confidence == pytest.approx(expected_confidence, abs=limit**0.5 / 3)
    proposed.clear()


@pytest.mark.parametrize("device", DEVICES)
def test_chains_and_trees_match_through_rejections(device, head_bundle, sources, proposed):
    with opened(head_bundle, device) as loaded:
        assert device in loaded.devices["target"].description
        for name in HEAD_NAMES:
            results = [draft(loaded, name)]
            with trees(loaded):
                results.append(draft(loaded, name, [*PROMPT[:30], 7], length=9))
            assert 1 < sum(r.stats.accepted for r in results) < results[0].stats.drafted
            assert all(result.stats.rounds >= 3 for result in results)
            assert_match(proposed, name, sources.tensors[name], sources.model, DEVICES[device][1])


@pytest.mark.parametrize("name", HEAD_NAMES)
def test_a_head_follows_slots_edits_and_text_that_it_never_saw(
    name, head_bundle, sources, proposed
):
    with opened(head_bundle, "stock", cache_slots=2) as loaded:
        first = PROMPT + draft(loaded, name, max_tokens=6).token_ids
        unseen = first + loaded.pipeline.generate(first, max_tokens=40, drafter="none").token_ids
        other, long = PROMPT[::-1], PROMPT * 9
        for prompt in (other, unseen, [*unseen[:50], 8], unseen[:50], other[:20], [5], long):
            draft(loaded, name, prompt, max_tokens=6)
    assert_match(proposed, name, sources.tensors[name], sources.model, 1e-6)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("medusa", lambda f: published.medusa(f, layers=2, file="medusa_lm_head.safetensors")),
        ("medusa", lambda f: published.medusa(f, prefix="medusa_head.", file="model.safetensors")),
        ("medusa", lambda f: published.medusa(f, own_outputs=False)),
        ("eagle3", published.deepspec_eagle3),
        ("eagle3", published.sharded_eagle3),
    ],
    ids=["two-layers", "whole-model", "shared-output", "deepspec", "sharded-pickles"],
)
def test_the_other_published_layouts_match(name, write, sources, tmp_path, proposed):
    tensors, head = write(tmp_path / "head"), {name: str(tmp_path / "head")}
    draft(open_parts(export(tmp_path / "bundle", sources.target, precision="fp32", **head)), name)
    assert_match(proposed, name, tensors, sources.model, 1e-6)


@pytest.mark.parametrize(("graph", "precision"), [("portable", "int8"), ("fused", "fp16")])
def test_tensorrt_compiles_every_head_and_the_tapped_target(
    graph, precision, head_bundle, tmp_path
):
    bundle = head_bundle(precision, "tensorrt")
    engines = compile_with_rtx(bundle, graph, tmp_path)
    assert len(engines) == len(["target", *HEAD_NAMES, "dspark_markov"])
    assert all(engine.graph == graph and engine.path.stat().st_size for engine in engines)


def test_the_portable_graphs_keep_to_what_tensorrt_10_3_parses(head_bundle):
    bundle = open_bundle(head_bundle("fp16", "tensorrt"))
    for model in bundle.manifest.models.values():
        graph = ir.load(bundle.folder / model.graphs["portable"].file).graph
        assert {node.domain + node.op_type for node in graph} <= set(PARSED_SINCE[10, 1])
