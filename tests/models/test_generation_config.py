"""What a bundle keeps of generation_config.json."""

import json
import shutil

import pytest
import transformers

from draftline.bundle.folder import open_bundle
from draftline.bundle.manifest import GenerationInfo
from draftline.errors import BundleError
from draftline_export.checkpoints.generation import read_generation
from draftline_export.checkpoints.sources import Source
from draftline_export.checkpoints.text import TextFiles
from draftline_export.routes.base import ModelJob
from draftline_export.routes.head import Target
from draftline_export.training.candidate import build_candidate
from heads import published
from models.families import with_vision
from support.bundles import export
from support.tiny import END, VOCAB_SIZE, edit_json, write_checkpoint

FILE = "generation_config.json"
SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 1, "min_p": 0.05, "repetition_penalty": 1.1}


def read(folder):
    return read_generation(Source(str(folder)), VOCAB_SIZE)


def test_the_manifest_keeps_every_setting_and_check_still_passes(checkpoint, tmp_path, cli, caplog):
    kept = SAMPLING | {
        "suppress_tokens": list(range(3, 160)),
        "begin_suppress_tokens": [END],
        "stop_strings": ["e", "t"],
    }
    edit_json(checkpoint / FILE, do_sample=True, **kept)
    bundle = export(tmp_path / "bundle", checkpoint, precision="fp32")
    assert open_bundle(bundle).manifest.generation == GenerationInfo(**kept)
    assert not caplog.text
    status, out, _ = cli("check", bundle, "--threads", 1)
    assert status == 0 and "against transformers" in out


@pytest.mark.parametrize(
    ("stated", "kept"),
    [
        ({}, {}),
        ({"temperature": 0.7}, {"temperature": 0.7}),
        ({"do_sample": True}, {}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        ({"top_k": 0}, {}),
        ({"top_k": -1}, {}),
        ({"stop_strings": "END"}, {"stop_strings": ["END"]}),
        (
            {"bad_words_ids": [[9], [END], [7, 8]], "suppress_tokens": [9, 4]},
            {"suppress_tokens": [4, 9]},
        ),
    ],
)
def test_each_spelling_is_read(stated, kept, checkpoint):
    edit_json(checkpoint / FILE, **stated)
    assert read(checkpoint) == GenerationInfo(**kept)


@pytest.mark.parametrize("has_own_file", [False, True])
def test_config_json_counts_where_it_does_in_transformers(has_own_file, tmp_path):
    folder = write_checkpoint(tmp_path, **with_vision("qwen3.5"))
    text = json.loads((folder / "config.json").read_text())["text_config"]
    text |= {"suppress_tokens": [7], "top_k": 3, "do_sample": True}
    edit_json(folder / "config.json", text_config=text, top_k=5, do_sample=True)
    if not has_own_file:
        (folder / FILE).unlink()
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(folder).generation_config
    ours = read(folder)
    assert (ours.top_k, ours.suppress_tokens) == (theirs.top_k, theirs.suppress_tokens or [])
    assert ours.top_k == (None if has_own_file else 5)


def test_end_tokens_are_read_from_text_config(tmp_path):
    folder = write_checkpoint(tmp_path / "checkpoint", **with_vision("qwen3.5"))
    (folder / FILE).unlink()
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text | {"eos_token_id": [40, 41]})
    bundle = open_bundle(export(tmp_path / "bundle", folder))
    assert bundle.manifest.text.end_tokens == [END, 40, 41]


def test_only_what_is_not_applied_is_named(checkpoint, caplog):
    edit_json(checkpoint / FILE, typical_p=0.5, bad_words_ids=[[7, 8]], num_beams=1, **SAMPLING)
    read(checkpoint)
    assert "doesn't apply typical_p, bad_words_ids of several tokens, so" in caplog.text


FAULTS = [
    ({"suppress_tokens": [VOCAB_SIZE]}, "a token id in suppress_tokens"),
    ({"begin_suppress_tokens": [-1]}, "a token id in begin_suppress_tokens"),
    ({"suppress_tokens": list(range(VOCAB_SIZE))}, "leave no token"),
    ({"suppress_tokens": ["5"]}, "suppress_tokens"),
    ({"stop_strings": [""]}, "stop_strings holds an empty string"),
    ({"temperature": "hot"}, "temperature"),
    ({"temperature": float("nan")}, "temperature must be a number from 0"),
    ({"top_p": 1.5}, "top_p must be a number from 0 to 1"),
    ({"top_k": -2}, "top_k must be an integer"),
    ({"repetition_penalty": 0}, "repetition_penalty must be a number"),
]


@pytest.mark.parametrize(("stated", "cause"), [*FAULTS, ({"bad_words_ids": [5]}, "bad_words_ids")])
def test_export_refuses_a_faulty_setting_by_name(stated, cause, checkpoint, refusal):
    edit_json(checkpoint / FILE, **stated)
    error = refusal("--target", checkpoint)
    assert FILE in error and cause in error


@pytest.mark.parametrize(("stated", "cause"), FAULTS)
def test_a_manifest_with_a_faulty_setting_is_refused(stated, cause, tiny_bundle, tmp_path):
    folder = shutil.copytree(tiny_bundle(), tmp_path / "bundle")
    edit_json(folder / "manifest.json", generation=stated)
    with pytest.raises(BundleError, match=f"generation.*{cause}"):
        open_bundle(folder)


def test_a_manifest_may_spell_a_number_as_an_integer(tiny_bundle, tmp_path):
    folder = shutil.copytree(tiny_bundle(), tmp_path / "bundle")
    edit_json(folder / "manifest.json", generation={"temperature": 1})
    assert open_bundle(folder).manifest.generation.temperature == 1


def test_training_keeps_the_settings(checkpoint, tmp_path):
    edit_json(checkpoint / FILE, suppress_tokens=[7], **SAMPLING)
    bundle = open_bundle(export(tmp_path / "bundle", checkpoint))
    published.medusa(tmp_path / "head")
    source = Source(str(checkpoint))
    target = Target(ModelJob("target", source, TextFiles(source), "cpu", "int8", None), 15)
    (folder := tmp_path / "candidate").mkdir()
    build_candidate(bundle, "medusa", tmp_path / "head", target, folder)
    trained = open_bundle(folder)
    trained.verify(threads=1)
    assert trained.manifest.generation == GenerationInfo(suppress_tokens=[7], **SAMPLING)
