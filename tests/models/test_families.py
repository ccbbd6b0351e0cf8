"""Each family gives transformers' logits and ids, on every CPU path."""

import shutil

import numpy as np
import pytest

import draftline
from draftline.bundle.reference import log_softmax, mean_kl
from draftline.verify.findings import check_references
from draftline_export.models.source_model import load_source_model
from models.families import (
    FAMILIES,
    TOKENS,
    WINDOW,
    assert_close,
    bundle_logits,
    gemma_with_vision,
    int4_limit,
    turn_into_mimo,
    write_family,
)
from support.bundles import export, open_parts
from support.tiny import edit_json, transformers_logits, write_checkpoint

# One answer crosses the first window's edge, and one runs at the end of the context.
PROMPTS = (TOKENS[: WINDOW - 3], TOKENS[:470])


def speculative_ids(pipeline, prompt):
    """Plain decoding's ids, once each way of drafting has given the very same logits."""
    plain = pipeline.generate(prompt, max_tokens=32, drafter="none")
    accepted = drafted = 0
    for length in (2, 11, None):
        result = pipeline.generate(prompt, max_tokens=32, drafter="model", draft_length=length)
        assert result.token_ids == plain.token_ids
        assert result.stats.log_likelihood == plain.stats.log_likelihood
        accepted, drafted = accepted + result.stats.accepted, drafted + result.stats.drafted
    return plain.token_ids, np.array([accepted, drafted])


@pytest.mark.parametrize("name", FAMILIES)
def test_fp32_gives_transformers_logits_and_greedy_ids(name, family_pair, tmp_path):
    target, draft, expected = family_pair(name)
    bundle = export(tmp_path / "bundle", target, draft, precision="fp32")
    assert_close(bundle_logits(bundle), expected)
    assert_close(bundle_logits(bundle, first=400), expected[400:])

    loaded, counts = open_parts(bundle, threads=1), 0
    assert all(finding.passed for finding in check_references(loaded))
    for prompt in PROMPTS:
        ids, more = speculative_ids(loaded.pipeline, prompt)
        greedy = transformers_logits(target, prompt + ids[:-1])[len(prompt) - 1 :].argmax(axis=1)
        assert ids == greedy.tolist()
        counts += more
    assert 0 < counts[0] < counts[1]


@pytest.mark.parametrize(("precision", "limit"), [("int8", 0.02), ("int4", None)])
@pytest.mark.parametrize("name", FAMILIES)
def test_quantized_paths_stay_close_and_exact(
    name, precision, limit, family_pair, tmp_path, monkeypatch
):
    target, draft, expected = family_pair(name)
    bundle = export(tmp_path / "bundle", target, draft, precision=precision)
    logprobs, limit = {}, limit or int4_limit(target, expected)
    for kernels in ("", "stock"):
        monkeypatch.setenv("DRAFTLINE_KERNELS", kernels)
        logprobs[kernels] = log_softmax(bundle_logits(bundle))
        assert mean_kl(log_softmax(expected), logprobs[kernels]) < limit
        with draftline.load(bundle, threads=1) as pipeline:
            accepted, drafted = sum(speculative_ids(pipeline, prompt)[1] for prompt in PROMPTS)
        assert 0 < accepted < drafted
    # They share their weights, so even in int4 they must be far closer to each other.
    assert mean_kl(logprobs["stock"], logprobs[""]) < 0.02


def test_a_window_that_is_one_too_wide_would_be_noticed(family_pair, tmp_path):
    target, _, expected = family_pair("mistral")
    wider = shutil.copytree(target, tmp_path / "wider")
    edit_json(wider / "config.json", sliding_window=WINDOW + 1)
    logits = bundle_logits(export(tmp_path / "bundle", wider, precision="fp32"))
    assert_close(logits[:WINDOW], expected[:WINDOW])
    assert mean_kl(log_softmax(expected), log_softmax(logits)) > 0.1


def test_mimo_is_qwen2_and_its_code_is_not_run(family_pair, tmp_path):
    target, _, expected = family_pair("qwen2")
    mimo = shutil.copytree(target, tmp_path / "mimo")
    turn_into_mimo(mimo)
    (mimo / "modeling_mimo.py").write_text("raise SystemExit('the checkpoint ran its code')")
    assert_close(bundle_logits(export(tmp_path / "bundle", mimo, precision="fp32")), expected)
    assert_close(load_source_model(str(mimo), None)(TOKENS), expected)


def test_gemma3_with_a_vision_tower_gives_its_text_model(tmp_path):
    source = write_checkpoint(tmp_path / "gemma", **gemma_with_vision())
    bundle = export(tmp_path / "bundle", source, precision="fp32")
    assert_close(bundle_logits(bundle), load_source_model(str(source), None)(TOKENS))


AS_PUBLISHED = {
    "gemma3-by-pattern": (
        "gemma3",
        {
            "layer_types": None,
            "rope_parameters": None,
            "sliding_window_pattern": 2,
            "rope_theta": 5e4,
            "rope_local_base_freq": 50,
            "rope_scaling": {"rope_type": "linear", "factor": 8},
        },
    ),
    "gemma3-defaults": (
        "gemma3",
        {"rope_parameters": None, "query_pre_attn_scalar": None, "rms_norm_eps": None},
    ),
    "qwen2-upper-layers": ("qwen2", {"layer_types": None}),
    "qwen2-window-off": ("qwen2", {"layer_types": None, "use_sliding_window": False}),
    "smollm3-defaults": (
        "smollm3",
        {"layer_types": None, "no_rope_layers": None, "rope_parameters": None},
    ),
    "phi3-defaults": ("phi3", {"rms_norm_eps": None, "rope_parameters": None}),
    "ministral": (
        "mistral",
        {"model_type": "ministral", "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "mistral-by-layer": ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
}


@pytest.mark.parametrize("case", AS_PUBLISHED)
def test_older_and_sparser_configs_mean_what_transformers_takes_them_to(
    case, family_pair, tmp_path
):
    name, changes = AS_PUBLISHED[case]
    source = shutil.copytree(family_pair(name)[0], tmp_path / "source")
    edit_json(source / "config.json", **changes)
    bundle = export(tmp_path / "bundle", source, precision="fp32")
    assert_close(bundle_logits(bundle), transformers_logits(source, TOKENS))


def test_longrope_stays_on_short_factors_unless_asked_for_a_long_context(tmp_path, caplog):
    source = write_family(tmp_path / "phi", "phi4-mini", original_max_position_embeddings=128)
    short = export(tmp_path / "short", source, precision="fp32")
    assert open_parts(short).pipeline.max_context == 128
    assert_close(bundle_logits(short, TOKENS[:128]), transformers_logits(source, TOKENS[:128]))
    assert "long factors" not in caplog.text

    long = export(tmp_path / "long", source, precision="fp32", max_context=512)
    assert "long factors beyond 128 tokens" in caplog.text
    logits = bundle_logits(long)
    assert_close(logits, transformers_logits(source, TOKENS))
    assert_close(logits[:50], load_source_model(str(source), None, 512)(TOKENS[:50]))


def test_yarns_attn_factor_scales_the_magnitude(family_pair, tmp_path):
    ours, theirs = (shutil.copytree(family_pair("qwen3")[0], tmp_path / name) for name in "ab")
    rope = FAMILIES["qwen3"]["rope_parameters"]
    edit_json(
        ours / "config.json", rope_parameters=rope | {"attn_factor": 1 / (1 + 0.1 * np.log(4))}
    )
    edit_json(theirs / "config.json", rope_parameters=rope | {"attention_factor": 1.0})
    expected = transformers_logits(theirs, TOKENS)
    assert_close(bundle_logits(export(tmp_path / "bundle", ours, precision="fp32")), expected)
    assert_close(load_source_model(str(ours), None)(TOKENS), expected)
