"""SmolLM2-135M-Instruct, against transformers and against plain decoding."""

import pytest
import torch
import transformers

import draftline
from support.bundles import REAL_MODEL, STORY, export

pytestmark = pytest.mark.real_model


def test_fp32_gives_transformers_greedy_tokens(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(STORY, add_generation_prompt=True, return_dict=True)[
        "input_ids"
    ]
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=96, do_sample=False)[
        0
    ].tolist()

    with draftline.load(export(tmp_path / "fp32", REAL_MODEL, precision="fp32")) as pipeline:
        result = pipeline.generate(STORY, max_tokens=96)
    assert prompt + result.token_ids == expected
    assert result.text == tokenizer.decode(result.token_ids, skip_special_tokens=True)


@pytest.mark.long
def test_speculation_keeps_a_long_int8_answer(tmp_path):
    bundle = export(tmp_path / "int8", REAL_MODEL, REAL_MODEL, draft_precision="int4")
    with draftline.load(bundle) as pipeline:
        for sampling, length in [({}, None), ({}, 4), ({"temperature": 0.7, "seed": 1}, 2)]:
            plain = pipeline.generate(STORY, max_tokens=256, drafter="none", **sampling)
            result = pipeline.generate(STORY, max_tokens=256, draft_length=length, **sampling)
            assert result.token_ids == plain.token_ids
            assert len(plain.token_ids) > 200
            assert 0 < result.stats.accepted < result.stats.drafted
        question = "What is the capital of France? Answer in one word."
        short = pipeline.generate([{"role": "user", "content": question}])
    assert "Paris" in short.text
    assert short.finish_reason == "stop"
