"""`draftline train`, from its flags to the bundle."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import draftline
from draftline.bundle.folder import open_bundle
from draftline_cli.train import METHODS
from draftline_export.output.staging import staged_folder
from draftline_export.training import job
from draftline_export.training.methods import METHODS as IMPLEMENTED
from draftline_export.training.methods.distill import DistillMethod
from draftline_export.training.trainer import Trainer
from gpu.helpers import loaded_on_cpu
from support.bundles import STORY, export
from support.tiny import edit_json, write_checkpoint

SUMMARY = re.compile(r"(\d+) steps on .* of (\d+) answers, loss (\S+) to (\S+), in (\S+) minutes")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def checkpoint_of(out):
    return re.search(r"the checkpoint is in (\S+),", out)[1]


def assert_decodes(pipeline, drafter):
    for sampling in ({}, {"temperature": 0.8, "seed": 3}):
        plain = pipeline.generate(STORY, drafter="none", max_tokens=48, **sampling)
        result = pipeline.generate(
            STORY, drafter=drafter, draft_length=3, max_tokens=48, **sampling
        )
        assert result.token_ids == plain.token_ids
        assert result.stats.drafted_by_drafter[drafter] > 0


def first_acceptance(pipeline, drafter):
    """On prompts like those that it was trained on. Chance is 1 in 320."""
    prompts = [[{"role": "user", "content": f"story {n} about the sea"}] for n in range(300, 316)]
    results = pipeline.generate_many(prompts, drafter=drafter, draft_length=1, max_tokens=24)
    return sum(r.stats.accepted for r in results) / sum(r.stats.drafted for r in results)


def test_a_head_joins_a_bundle_of_an_earlier_format(train, bundle, tiny_target):
    shutil.rmtree(bundle)
    shutil.copytree(Path(__file__).parents[1] / "releases" / "aab8187" / "pair-int8", bundle)
    with draftline.load(bundle) as pipeline:
        before = pipeline.generate(STORY, max_tokens=32).token_ids
    status, _, err = train("medusa", "--target", tiny_target)
    assert status == 0, err
    with draftline.load(bundle) as pipeline:
        assert pipeline.generate(STORY, max_tokens=32, drafter="medusa").token_ids == before
        assert first_acceptance(pipeline, "medusa") > 0.05


def test_the_command_offers_every_method():
    assert set(METHODS) == set(IMPLEMENTED)


@pytest.mark.parametrize("method", METHODS)
def test_the_loss_falls_and_the_result_decodes(train, bundle, tiny_target, tmp_path, cli, method):
    role, drafter = ("draft", "model") if method == "distill" else (method, method)
    weights = (bundle / "target.weights").read_bytes()
    status, out, err = train(method)
    assert status == 0, err
    steps, _, first, last, minutes = map(float, SUMMARY.search(out).groups())
    assert steps >= 10 and last < first and minutes <= 0.2
    assert f"added the drafter '{drafter}'" in out and "speed over plain" in out
    assert open_bundle(bundle).manifest.models[role].source == checkpoint_of(out)
    assert (bundle / "target.weights").read_bytes() == weights
    assert cli("check", bundle)[0] == 0
    with draftline.load(bundle) as pipeline:
        assert_decodes(pipeline, drafter)
        assert first_acceptance(pipeline, drafter) > 0.05

    again = export(tmp_path / "gpu", tiny_target, device="tensorrt", **{role: checkpoint_of(out)})
    with loaded_on_cpu(again, "fused") as loaded:
        assert loaded.pipeline.generate(
            STORY, drafter=drafter, draft_length=2, max_tokens=4
        ).stats.drafted


def test_a_second_head_shares_the_answers_and_keeps_the_first(train, bundle):
    counts = [int(SUMMARY.search(train(method)[1])[2]) for method in ("mtp", "dspark")]
    assert counts[0] < counts[1] < 2 * counts[0]
    with draftline.load(bundle) as pipeline:
        for drafter in ("model", "mtp", "dspark"):
            assert_decodes(pipeline, drafter)


def test_a_trained_head_is_refused_by_a_target_of_the_same_shape(train, refusal, tmp_path):
    head, other = checkpoint_of(train("medusa")[1]), write_checkpoint(tmp_path / "other", seed=1)
    assert "whose weights differ" in refusal("--target", other, "--medusa", head)


def test_a_worse_drafter_leaves_the_bundle_alone(train, bundle, monkeypatch):
    loss = DistillMethod.loss
    monkeypatch.setattr(DistillMethod, "loss", lambda *arguments: -loss(*arguments))
    before = contents(bundle)
    status, out, _ = train("distill")
    assert status == 0 and "unchanged" in out
    assert contents(bundle) == before


@pytest.mark.parametrize("after", [0.9, 1.1])
def test_auto_takes_a_new_head_only_if_that_made_it_faster(train, bundle, monkeypatch, after):
    evaluate, speedups = job.evaluate, iter([1.0, after])
    monkeypatch.setattr(job, "evaluate", lambda *a: replace(evaluate(*a), speedup=next(speedups)))
    assert ("only --drafter medusa uses it" in train("medusa")[1]) == (after < 1)
    with draftline.load(bundle) as pipeline:
        assert_decodes(pipeline, "medusa")
        drafted = pipeline.generate(STORY, max_tokens=20, draft_length=8).stats.drafted_by_drafter
    assert ("medusa" in drafted) == (after > 1)


def test_an_interrupted_job_resumes_where_it_was(train, bundle, monkeypatch):
    step, begun, before = Trainer.step, [], contents(bundle)

    def interrupt_once(trainer, *arguments):
        begun.append(
            (len(trainer.losses), sum(w.sum().item() for w in trainer.state()["weights"].values()))
        )
        if len(begun) == 6:
            raise KeyboardInterrupt
        step(trainer, *arguments)

    monkeypatch.setattr(Trainer, "step", interrupt_once)
    assert train("mtp")[0] == 130
    assert contents(bundle) == before
    monkeypatch.setattr(job, "write_answers", None)
    status, out, _ = train("mtp")
    assert status == 0 and begun[6] == begun[5] != begun[4]
    assert float(SUMMARY.search(out)[5]) <= 0.2
    assert not list(bundle.parent.glob("bundle.training/*.progress"))


def test_a_failure_at_the_end_loses_neither_the_bundle_nor_the_training(train, bundle, monkeypatch):
    build, before = job.build_candidate, contents(bundle)

    def fill_the_disk(*arguments):
        build(*arguments)
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(job, "build_candidate", fill_the_disk)
        status, _, err = train("medusa")
    assert status == 1 and "No space left" in err and contents(bundle) == before
    monkeypatch.setattr(Trainer, "step", None)
    assert "added the drafter" in train("medusa")[1]


def test_a_full_disk_in_mid_training_is_one_line_and_can_be_resumed(train, bundle, monkeypatch):
    def fill_the_disk(*_):
        raise RuntimeError("unexpected pos 64 vs 0")  # all that torch says of it

    with monkeypatch.context() as patch:
        patch.setattr("torch.save", fill_the_disk)
        status, _, err = train("medusa")
    assert status == 1 and "disk is full" in err.splitlines()[-1] and "Traceback" not in err
    assert "added the drafter" in train("medusa")[1]


def test_too_little_time_is_an_error(train, bundle):
    before = contents(bundle)
    status, _, err = train("mtp", "--minutes", 0.01)
    assert status == 1 and "give it more time" in err and contents(bundle) == before
    assert train("mtp")[0] == 0


@pytest.fixture
def refused(train, bundle, monkeypatch):
    """refused(method, *flags) is the error, which must come before any work."""
    monkeypatch.setattr(job, "evaluate", None)

    def run(*arguments):
        status, out, err = train(*arguments)
        assert (status, out) == (1, "") and "Traceback" not in err
        assert not list(bundle.parent.glob("*.training"))
        return err

    return run


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n \n", "holds no prompts"),
        ('{"prompt": "a"}\n{"prompt": }', "line 2"),
        ('{"text": "a"}', "has no 'prompt'"),
        ("same\nsame", "two or more different prompts"),
        ("short\n" + "long " * 600, "line 2"),
    ],
    ids=["empty", "malformed", "no-key", "one", "too-long"],
)
def test_a_bad_prompt_file_is_refused(refused, prompts, text, cause):
    prompts.write_text(text)
    assert cause in refused("mtp")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--prompts", "absent.txt"), "absent.txt"),
        (("--minutes", "nan"), "--minutes"),
        (("--minutes", 0), "--minutes"),
        (("--max-tokens", 1), "--max-tokens"),
        (("--device", "tpu"), "tpu"),
        (("--draft", "x"), "only to distill"),
    ],
)
def test_a_bad_flag_is_refused(refused, flags, cause):
    assert cause in refused("mtp", *flags)


def test_a_work_folder_inside_the_bundle_is_refused(refused, bundle):
    assert "inside the bundle" in refused("mtp", "--work-dir", bundle / "work")


def test_a_bundle_that_another_job_holds_is_refused(refused, bundle):
    with pytest.raises(InterruptedError), staged_folder(bundle):
        assert "another export or training" in refused("mtp")
        raise InterruptedError


def test_distill_needs_a_draft(refused, bundle, tiny_target):
    export(bundle, tiny_target)
    assert "has no draft model" in refused("distill")


@pytest.mark.parametrize("role", ["target", "draft"])
def test_a_missing_source_is_refused(refused, bundle, tiny_target, tmp_path, role):
    sources = {"target": tiny_target, "draft": tiny_target}
    sources[role] = shutil.copytree(tiny_target, tmp_path / "gone")
    export(bundle, **sources)
    (sources[role] / "model.safetensors").unlink()
    assert f"the {role}'s source checkpoint" in refused("distill")
    shutil.rmtree(sources[role])
    assert f"--{role} names another place" in refused("distill")


def test_a_moved_target_must_be_the_same_model(train, tiny_target, tmp_path):
    other = write_checkpoint(tmp_path / "other", seed=1)
    status, _, err = train("medusa", "--target", other)
    assert status == 1 and "their logits differ" in err
    moved = shutil.copytree(tiny_target, tmp_path / "moved")
    edit_json(moved / "config.json", _name_or_path="elsewhere")
    assert train("medusa", "--target", moved)[0] == 0
