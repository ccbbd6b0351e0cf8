"""Bundles that a release wrote open whole, and give the ids that they gave then.

Each folder here is named for its release. It holds tiny random models, exported by that release,
and the release's own answers. Only the models' `source` was edited, to drop its folder.
TensorRT's answers end before a near tie, which float16 decides by the width of the pass.
"""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

import draftline
from gpu.helpers import loaded_on_cpu
from support.bundles import STORY, export, open_parts

ANSWERS = {
    path.parent / name: answers
    for path in Path(__file__).parent.glob("*/answers.json")
    for name, answers in json.loads(path.read_text()).items()
}
SAMPLINGS = {"greedy": {}, "seeded": {"temperature": 0.8, "seed": 7}}


@contextmanager
def opened(folder):
    if folder.name == "tensorrt":
        with loaded_on_cpu(folder, "portable") as loaded:
            yield loaded
    else:
        yield open_parts(folder)


@pytest.mark.parametrize("folder", ANSWERS, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_released_bundle_gives_the_ids_that_it_gave(folder):
    expected = ANSWERS[folder]
    with opened(folder) as loaded:
        loaded.bundle.verify_hashes()
        pipeline = loaded.pipeline
        assert pipeline.drafters == expected["drafters"]
        for name, sampling in SAMPLINGS.items():
            options = draftline.Options(max_tokens=len(expected[name]), **sampling)
            for drafter in ("none", "auto", *pipeline.drafters):
                result = pipeline.generate(STORY, options, drafter=drafter)
                assert result.token_ids == expected[name], (name, drafter)


@pytest.mark.parametrize("folder", ANSWERS, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_released_bundle_serves_many_at_once(folder):
    expected = ANSWERS[folder]["greedy"]
    with opened(folder) as loaded:
        results = loaded.pipeline.generate_many(
            [[5, 6], STORY, [7], STORY], max_tokens=len(expected)
        )
        assert results[1].token_ids == results[3].token_ids == expected
        totals = loaded.engine.totals
        assert (totals.segments > totals.passes) == (
            loaded.devices["target"].limits.pass_segments > 1
        )


@pytest.mark.parametrize("name", ["8fa1eff/int8", "aab8187/heads-int8"])
def test_an_export_replaces_a_released_bundle(name, tiny_target, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / name, tmp_path / "bundle")
    assert list(open_parts(export(folder, tiny_target)).devices) == ["target"]


def test_format_1_has_no_tables_for_a_longer_context():
    folder = Path(__file__).parent / "8fa1eff" / "int8"
    with pytest.raises(draftline.OptionError, match="export again with a larger --max-context"):
        draftline.load(folder, max_context=open_parts(folder).pipeline.max_context + 1)
