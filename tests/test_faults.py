"""Hostile schemas and templates, and files that change under a pipeline."""

import json
import os
import shutil

import pytest

import draftline
from draftline.text import metered
from support.bundles import STORY


@pytest.fixture
def bundle(tiny_bundle, tmp_path):
    return shutil.copytree(tiny_bundle(), tmp_path / "bundle")


@pytest.fixture(scope="module")
def pipeline(tiny_bundle):
    with draftline.load(tiny_bundle(), threads=1) as loaded:
        yield loaded


@pytest.fixture
def templated(tiny_bundle):
    return lambda source: draftline.load(tiny_bundle(), threads=1, chat_template=source)


def ids(pipeline):
    return pipeline.generate(STORY, max_tokens=12).token_ids


@pytest.mark.parametrize("value", ["ends with </s>", "<s>", 2**53])
def test_a_constant_comes_out_exactly(pipeline, value):
    assert json.loads(pipeline.generate(STORY, json_schema={"const": value}).text) == value


def test_an_integer_that_would_change_is_refused_and_an_int64_bound_is_not(pipeline):
    with pytest.raises(draftline.OptionError, match="1234567890123456789"):
        pipeline.generate(STORY, json_schema={"enum": [1234567890123456789]})
    int64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
    assert abs(json.loads(pipeline.generate(STORY, json_schema=int64).text)) < 2**63


@pytest.mark.parametrize("seed", range(12))
def test_no_draft_aborts_a_schemas_answer_under_rejection(pipeline, seed):
    schema = {"type": "array", "items": {"enum": ["sea", "ships"]}, "minItems": 2, "maxItems": 3}
    sampling = {"temperature": 1.5, "seed": seed, "acceptance": "rejection"}
    result = pipeline.generate(
        STORY, json_schema=schema, drafter="model", draft_length=6, **sampling
    )
    assert {"sea", "ships"} >= set(json.loads(result.text))


def test_a_long_chain_of_references_is_an_option_error(pipeline):
    chain = {
        f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(5000)
    }
    with pytest.raises(draftline.OptionError, match="schema"):
        pipeline.generate("a", json_schema={"$ref": "#/$defs/d0", "$defs": chain | {"d5000": {}}})


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "ran for",
        ),
        ("{{ 'a' * 10**10 }}", "characters"),
        ("{{ 'a' | center(10**10) }}", "characters"),
        ("{% for a in range(99999) %}{{ 'a' * 10**6 }}{% endfor %}", "characters"),
        (
            "{% set n = namespace(s='a') %}"
            "{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "characters",
        ),
    ],
)
def test_a_template_that_never_ends_or_grows_is_refused(templated, monkeypatch, body, cause):
    monkeypatch.setattr(metered, "SECONDS", 0.5)
    source = (
        "{% if messages[0].content == 'spin' %}" + body + "{% endif %}{{ messages[0].content }}"
    )
    with templated(source) as pipeline:
        with pytest.raises(draftline.PromptError, match=cause):
            pipeline.generate([{"role": "user", "content": "spin"}])
        assert ids(pipeline)


def test_a_template_that_reads_only_parts_gets_the_text(templated):
    source = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}:"
    with templated(source) as pipeline:
        assert pipeline.detokenize(pipeline.tokenize(STORY)) == STORY[0]["content"] + ":"


def test_a_pipeline_outlives_its_folder(bundle, pipeline):
    with draftline.load(bundle, threads=1) as orphan:
        shutil.rmtree(bundle)
        assert ids(orphan) == ids(pipeline)
        assert orphan.generate(STORY, json_schema={"const": 7}).text.strip() == "7"


@pytest.mark.parametrize("kernels", ["", "stock"])
@pytest.mark.parametrize("kept_share", [0, 1])
def test_weights_written_after_the_load_are_a_clear_error(bundle, monkeypatch, kernels, kept_share):
    monkeypatch.setenv("DRAFTLINE_KERNELS", kernels)
    weights = bundle / "target.weights"
    with draftline.load(bundle, threads=1) as pipeline:
        weights.write_bytes(bytes(kept_share * weights.stat().st_size))
        with pytest.raises(draftline.BundleError, match=r"target\.weights was written to"):
            ids(pipeline)


@pytest.mark.parametrize(
    "pattern", ["chat_template.jinja", "tokenizer.json", "target.program.json", "target.stock.onnx"]
)
def test_a_flipped_bit_is_a_bundle_error_that_names_the_file(bundle, pattern):
    [path] = bundle.glob(pattern)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(draftline.BundleError, match=path.name):
        draftline.load(bundle)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_a_clear_error_and_the_parent_goes_on(pipeline):
    before = ids(pipeline)
    if not (child := os.fork()):
        try:
            ids(pipeline)
        except draftline.DraftlineError as error:
            pipeline.close()
            os._exit(0 if "fork" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert ids(pipeline) == before
