"""What is trained in torch must be what later runs."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from draftline.bundle.folder import open_bundle
from draftline.drafters import one_pass, recurrent
from draftline_export.checkpoints.checkpoint import Checkpoint
from draftline_export.checkpoints.sources import Source
from draftline_export.models.families import describe
from draftline_export.training.compute import Compute
from draftline_export.training.corpus import Corpus
from draftline_export.training.methods import METHODS, head
from draftline_export.training.methods.base import Materials, compare
from draftline_export.training.muon import orthogonalize
from draftline_export.training.parameters import load_weights, unstack
from draftline_export.training.request import Request, find_target, split_prompts
from draftline_export.training.teacher import Teacher
from models.families import FAMILIES, TOKENS, write_family
from support.bundles import export, open_parts
from support.tiny import transformers_logits

CPU = Compute("cpu", torch.float32)


def teacher_of(folder):
    source = Source(str(folder))
    return Teacher(describe(source), Checkpoint(source), CPU)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_of_uneven_answers_is_what_transformers_writes(family, tmp_path):
    source, prompts = write_family(tmp_path, family), [TOKENS[:3], TOKENS[3:20], TOKENS[20:29]]
    teacher = teacher_of(source)
    end = teacher.answer(prompts[1:2], 4, [], 0, lambda: False)[0].tokens[-1].item()
    answers = teacher.answer(prompts, 12, [end], 0, lambda: False)
    assert len({len(answer.tokens) - answer.prompt_length for answer in answers}) > 1
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens, written = answer.tokens.tolist(), slice(len(prompt) - 1, None)
        expected = torch.from_numpy(transformers_logits(source, tokens))[written].log_softmax(-1)
        assert tokens == prompt + expected.argmax(-1).tolist()[:-1]
        recorded = expected.gather(1, answer.ids[written].long())
        torch.testing.assert_close(answer.logprobs[written].float(), recorded, atol=0.02, rtol=0)


@pytest.mark.parametrize("name", ["medusa", "mtp", "dspark"])
def test_the_exported_head_drafts_what_the_loss_saw(
    name, untrained, tiny_target, tmp_path, monkeypatch
):
    """With disturbed weights and a trimmed vocabulary, so that every part counts."""
    monkeypatch.setattr(head, "_VOCABULARY_RANGE", (256, 256))
    corpus = Corpus(tmp_path / "answers")
    corpus.add(teacher_of(tiny_target).answer([TOKENS[:9]], 8, [], 0, lambda: False), 0)
    request = Request(method=name, bundle=untrained, prompts=Path(), minutes=1)
    torch.manual_seed(0)
    method = METHODS[name](
        Materials(find_target(request, open_bundle(untrained)), None, corpus, CPU)
    )
    for weight in method.trained.values():
        weight.data += 0.1 * torch.randn_like(weight)
    trained, drafted = [], []

    def record_loss(hidden, output, *labels):
        trained.extend((hidden @ output.T).detach().numpy())
        return compare(hidden, output, *labels)

    def record_draft(tree, node, drafter, logits, confidence=None):
        if tree.sequence(node) == text[: len(tree.sequence(node))]:
            drafted.append((node.depth, logits.full()[method.vocabulary]))
        tree.propose(node, drafter, {text[len(tree.sequence(node))]: 0.9})

    monkeypatch.setattr(head, "compare", record_loss)
    monkeypatch.setattr("draftline_export.training.methods.dspark._ANCHOR_SHARE", 1)
    monkeypatch.setattr("draftline_export.training.methods.medusa._THINNING", 1)
    method.loss(next(corpus.batches(1, "cpu", 0)))
    method.save(folder := corpus.folder)
    for module in (one_pass, recurrent):
        monkeypatch.setattr(module, "propose", record_draft)
    text = corpus.answers[0].tokens.tolist()
    bundle = export(tmp_path / "bundle", tiny_target, precision="fp32", **{name: str(folder)})
    open_parts(bundle).pipeline.generate(text[:11], max_tokens=3, drafter=name, draft_length=2)
    assert [depth for depth, _ in drafted] == [0, 1]
    for _, logits in drafted:  # the states were recorded in bfloat16
        assert np.abs(np.array(trained) - logits).max(1).min() < 0.05 * logits.std()


def test_scaled_weights_are_saved_as_the_checkpoint_had_them(tmp_path):
    source = Source(str(write_family(tmp_path, "granite")))
    model = describe(source)
    saved = unstack(model, load_weights(model, Checkpoint(source), CPU))
    torch.testing.assert_close(saved, load_file(tmp_path / "model.safetensors"))


def test_held_out_prompts_are_never_trained_on(untrained, prompts):
    prompts.write_text(2 * (prompts.read_text() + "\n"))
    request = Request(method="mtp", bundle=untrained, prompts=prompts, minutes=1, raw=True)
    split, tokenizer = (
        split_prompts(request, open_bundle(untrained)),
        open_parts(untrained).tokenizer,
    )
    assert (len(split.training), len(split.held_out)) == (180, 20)
    assert not any(tokenizer.encode_prompt(e.text) in split.training for e in split.held_out)


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_muon_keeps_the_directions_and_evens_their_sizes(shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.linspace(
        1, 9, shape[1]
    )
    left, _, right = torch.linalg.svd(x, full_matrices=False)
    sizes = left.T @ orthogonalize(x) @ right.T
    assert (sizes - torch.eye(16)).abs().max() < 0.35
