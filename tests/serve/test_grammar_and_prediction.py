"""The two options that the service adds to the embedded API."""

import json

import jsonschema
import pytest

import draftline
from draftline import OptionError
from draftline.sampling.grammar import Grammar, json_grammar
from support.bundles import STORY, open_parts

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "sizes": {"type": "array", "items": {"enum": [1, 22, 333]}, "minItems": 2, "maxItems": 5},
        "open": {"type": "boolean"},
    },
    "required": ["name", "sizes", "open"],
    "additionalProperties": False,
}
SAMPLING = [
    {},
    {"temperature": 1.0},
    {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.01},
    {"temperature": 1.0, "repetition_penalty": 1.3, "logit_bias": {2: 100}},
]


@pytest.fixture(scope="module")
def parts(tiny_bundle):
    loaded = open_parts(tiny_bundle(), threads=1)
    with loaded.pipeline:
        yield loaded


@pytest.mark.parametrize("sampling", SAMPLING)
def test_every_drafter_gives_plain_decodings_json(parts, sampling):
    for seed in range(3):
        options = draftline.Options(json_schema=SCHEMA, max_tokens=400, seed=seed, **sampling)
        plain = parts.pipeline.generate(STORY, options, drafter="none")
        jsonschema.validate(json.loads(plain.text), SCHEMA)
        assert plain.finish_reason == "stop"
        for drafting in ({}, {"draft_length": 3}, {"drafter": "lookup", "draft_length": 15}):
            assert parts.pipeline.generate(STORY, options, **drafting).token_ids == plain.token_ids


def test_the_rejection_rule_keeps_to_the_schema(parts):
    options = draftline.Options(json_schema=SCHEMA, max_tokens=400, acceptance="rejection")
    for seed in range(8):
        result = parts.pipeline.generate(STORY, options, temperature=1, seed=seed, draft_length=4)
        jsonschema.validate(json.loads(result.text), SCHEMA)


def test_the_draft_model_is_held_to_the_grammar_too(parts):
    schema = {"const": "qzjx" * 10}
    result = parts.pipeline.generate(STORY, json_schema=schema, drafter="model", draft_length=4)
    assert json.loads(result.text) == schema["const"]
    assert result.stats.tokens_per_round > 4


def test_a_grammar_recovers_from_drafts_that_leave_it(parts):
    grammar = Grammar.compile(json_grammar(SCHEMA), parts.vocabulary)

    def allowed(text, *more):
        return grammar.allowed([*parts.tokenizer.encode(text, add_special_tokens=False), *more])

    before = allowed('{"name":')
    assert allowed('{"name": prose') is None
    assert allowed('{"name":"a","sizes":[1,1],"open":true}').nonzero()[0].tolist() == [2]
    assert allowed('{"name":"a","sizes":[1,1],"open":true}', 2) is None
    assert (allowed('{"name":') == before).all()


def test_a_right_prediction_fills_every_round(parts):
    options = draftline.Options(json_schema={"const": "qzjx" * 20})
    plain = parts.pipeline.generate(STORY, options, drafter="none")
    result = parts.pipeline.generate(
        STORY, options, prediction=plain.text, drafter="prediction", draft_length=9
    )
    assert result.token_ids == plain.token_ids
    assert result.stats.acceptance_by_drafter == {"prediction": 1.0}
    assert result.stats.rounds == 9


@pytest.mark.parametrize(
    "prediction",
    [
        "Q0123456789Q0123456789X+X+X+X+ABCDEFGHIJKLMNOPQ0123456789RSTUVWXYZ",
        "Q0123456789Q0123456789FGHIJKLMNOPQ0123456789RSTUVWXYZ",
        "Q0123456789Q0123456789AB--EFGHIJKLMNOPQ0123456789RSTUVWXYZ",
    ],
    ids=["deleted", "inserted", "replaced"],
)
def test_a_prediction_finds_its_place_after_an_edit(parts, prediction):
    answer = "Q0123456789Q0123456789ABCDEFGHIJKLMNOPQ0123456789RSTUVWXYZ"
    options = draftline.Options(
        json_schema={"const": answer}, drafter="prediction", draft_length=15
    )
    stream = parts.pipeline.stream(STORY, options, prediction=f'"{prediction}"')
    chunks = list(stream)
    assert json.loads(stream.result.text) == answer
    # Past the edit, the target writes one token a round. The third run of digits is no trap.
    assert sum(chunk.source == "target" for chunk in chunks[30:]) <= 3


def test_interleaved_requests_keep_their_own_predictions(parts):
    texts = ["0123456789" * 5, "ABCDEFGHIJ" * 5]
    streams = [
        parts.pipeline.stream(
            STORY, json_schema={"const": text}, prediction=f'"{text}"', drafter="prediction"
        )
        for text in texts
    ]
    list(zip(*streams, strict=True))
    for stream, text in zip(streams, texts, strict=True):
        assert json.loads(stream.result.text) == text
        assert stream.result.stats.acceptance_by_drafter == {"prediction": 1.0}


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"json_schema": "{}"}, "must be a dict"),
        ({"json_schema": {"const": {1, 2}}}, "not JSON"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "#"}}, "can't be enforced"),
        ({"prediction": [1]}, "must be a string"),
        ({"prediction": "a", "drafter": "none"}, "needs drafting"),
        ({"drafter": "prediction"}, "needs the prediction"),
    ],
)
def test_bad_options_are_refused_before_any_output(parts, keywords, cause):
    with pytest.raises(OptionError, match=cause):
        parts.pipeline.stream(STORY, **keywords)
