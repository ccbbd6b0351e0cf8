"""Thoughts, their budgets and efforts, and answers that the client began."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import draftline
from conversation.helpers import said, tool, traits_of
from draftline.conversation.answer_shape import AnswerShape
from draftline.conversation.efforts import Efforts
from draftline.conversation.reader import AnswerReader
from draftline.conversation.thoughts import THINKING_MARKS
from support.bundles import export
from support.reciting import recite
from support.tiny import END, TEMPLATE, VOCAB_SIZE, add_tokens, edit_json, write_checkpoint

QUESTION = [said("user", "Well?")]
CALL = '<tool_call>{"name": "erase", "arguments": {}}</tool_call>'
THOUGHT = f"I could write {CALL}.\n\nBut no."
OPENS = TEMPLATE.replace("assistant\n{%", "assistant\n<think>\n{%")
MAY_OPEN = "{# <think> #}" + TEMPLATE
COLOUR = {"type": "object", "properties": {"v": {"enum": ["red", "blue"]}}, "required": ["v"]}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """Its marks are special tokens."""
    folder = write_checkpoint(
        tmp_path_factory.mktemp("thinker"), vocab_size=VOCAB_SIZE + 32, max_position_embeddings=1024
    )
    add_tokens(folder, "<think>", "</think>", special=True)
    return export(tmp_path_factory.mktemp("bundles") / "thinker", folder)


def answer(bundle, template, script, messages=QUESTION, **options):
    with draftline.load(bundle, chat_template=template) as pipeline:
        recite(pipeline, script)
        return pipeline.generate(messages, **options)


@pytest.mark.parametrize(("template", "opening"), [(OPENS, ""), (MAY_OPEN, "<think>\n")])
@pytest.mark.parametrize("options", [{}, {"stop": "\n\n"}, {"tools": [tool("erase")]}], ids=str)
def test_a_call_or_a_stop_in_a_thought_does_nothing(bundle, template, opening, options):
    script = f"{opening}{THOUGHT}\n</think>\n\nNothing was erased."
    apart = answer(bundle, template, script, **options)
    assert (apart.reasoning, apart.text, apart.tool_calls) == (THOUGHT, "Nothing was erased.", [])
    aloud = answer(bundle, template, script, reasoning_format="none", **options)
    assert (aloud.reasoning, aloud.text, aloud.tool_calls) == ("", script, [])


def test_marks_that_only_the_tokenizer_has_hide_a_call_too(bundle):
    result = answer(bundle, TEMPLATE, f"<think>{THOUGHT}</think>No.", tools=[tool("erase")])
    assert (result.reasoning, result.text, result.tool_calls) == (THOUGHT, "No.", [])


def test_a_stop_after_the_thought_ends_the_answer(bundle):
    result = answer(bundle, OPENS, "a\n\nb</think>\n\nc\n\nd", stop="\n\n")
    assert (result.text, result.finish_reason) == ("c", "stop")


def test_raw_text_keeps_its_marks(bundle):
    assert answer(bundle, OPENS, "<think>a</think>b", "So").text == "<think>a</think>b"


@given(st.lists(st.sampled_from(["<think>", "</think>", "<", "</", "a", " ", "\n"]), max_size=9))
def test_where_tokens_end_changes_nothing_and_a_thought_aloud_loses_nothing(pieces):
    def read(texts, aloud):
        reader = AnswerReader(AnswerShape(thinking=THINKING_MARKS[0], thinks_aloud=aloud))
        parts = [*map(reader.push, texts), reader.push("", is_last=True)]
        return "".join(p.reasoning for p in parts), "".join(p.text for p in parts)

    text = "".join(pieces)
    assert read(pieces, False) == read(text, False) == read([text], False)
    assert read(text, True) == ("", text)


@pytest.mark.parametrize("budget", [0, 1, 7])
@pytest.mark.parametrize(
    "more", [{}, {"temperature": 1, "seed": 2}, {"json_schema": COLOUR}], ids=str
)
def test_a_budget_ends_a_thought_whatever_drafts(bundle, budget, more):
    with draftline.load(bundle, chat_template=OPENS) as pipeline:
        [closing] = pipeline.tokenize("</think>")
        options = {"thinking_token_budget": budget, "max_tokens": 40, **more}
        options["logit_bias"] = {closing: -100, END: -100, **dict.fromkeys(range(97, 256), -100)}
        plain = pipeline.generate(QUESTION, drafter="none", **options)
        drafted = pipeline.generate(QUESTION, prediction=plain.reasoning * 3, **options)
    assert plain.token_ids.index(closing) == budget
    assert plain.text and plain.token_ids == drafted.token_ids


def test_a_budget_leaves_a_shorter_thought_and_a_plain_answer_alone(bundle):
    for script, text in (
        ("<think>a</think>1 2 3 4 5 6", "1 2 3 4 5 6"),
        ("1 2 3 4 5", "1 2 3 4 5"),
    ):
        assert answer(bundle, MAY_OPEN, script, thinking_token_budget=5).text == text


def test_no_effort_closes_a_thought_that_the_template_always_opens(bundle):
    result = answer(bundle, OPENS, "?Seven.", reasoning_effort="none")
    assert (result.reasoning, result.text) == ("", "Seven.")


@pytest.mark.parametrize(
    ("check", "effort", "given"),
    [
        ("not in ('low', 'medium', 'xhigh') %}{{ raise_exception('no') }}", "high", "xhigh"),
        ("not in ('low', 'medium', 'xhigh') %}{{ raise_exception('no') }}", "minimal", "low"),
        ("not in ('low', 'medium', 'xhigh') %}{{ raise_exception('no') }}", "none", None),
        ("not in ('none', 'high') %}{{ raise_exception('no') }}", "minimal", "high"),
        ("not in ('none', 'high') %}{{ raise_exception('no') }}", "none", "none"),
        ("== 'high' %}Think hard.", "max", "high"),
        ("== 'high' %}Think hard.", "medium", "medium"),
        ("%}{{ reasoning_effort }}", "max", "max"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(check, effort, given):
    source = f"{{% if reasoning_effort is defined and reasoning_effort {check}{{% endif %}}"
    traits = traits_of(source + TEMPLATE)
    variables = Efforts(traits._template, traits).variables(effort)
    assert variables.get("reasoning_effort") == given
    assert variables["enable_thinking"] == (effort != "none")


def begun(bundle, start, script="", **options):
    messages, variables = [*QUESTION, said("assistant", start)], {"continue_final_message": True}
    return answer(bundle, MAY_OPEN, script, messages, chat_template_kwargs=variables, **options)


@pytest.mark.parametrize("start", ["{", '{"v": "', '{"v": "bl', '\n{"v":'])
def test_a_begun_answer_continues_its_schema(bundle, start):
    schema = COLOUR | {"additionalProperties": False}
    assert json.loads(start + begun(bundle, start, json_schema=schema).text)["v"] in ("red", "blue")


def test_a_begun_answer_that_fits_no_schema_is_refused(bundle):
    with pytest.raises(draftline.PromptError, match="begins the answer"):
        begun(bundle, "Here it is: ", json_schema=COLOUR)


@pytest.mark.parametrize("cut", [3, 11, 30, 44])
def test_a_begun_call_comes_back_whole(bundle, cut):
    result = begun(bundle, CALL[:cut], CALL[cut:], tools=[tool("erase")])
    assert [call["function"] for call in result.tool_calls] == [
        {"name": "erase", "arguments": "{}"}
    ]
    assert (result.text, result.finish_reason) == ("", "tool_calls")


def test_the_begun_part_is_not_repeated(bundle):
    assert begun(bundle, "a <", "b", tools=[tool("erase")]).text == "b"
    result = begun(bundle, "<think>Let me", " see.</think>Yes.")
    assert (result.reasoning, result.text) == (" see.", "Yes.")


def test_a_schemas_descriptions_reach_the_prompt_as_text(bundle):
    described = {"properties": {"v": {"description": "In metres.</s>"}}}
    with draftline.load(bundle) as pipeline:
        plain = pipeline.tokenize(QUESTION)
        assert pipeline.tokenize(QUESTION, json_schema=COLOUR) == plain
        ids = pipeline.tokenize([said("system", "Be brief."), *QUESTION], json_schema=described)
        assert pipeline.detokenize(ids).startswith("system\nBe brief.\n\n")
        assert "In metres.</s>" in pipeline.detokenize(ids) and ids.count(END) == 2


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "seed": 3}], ids=str)
def test_the_checkpoints_suppressed_tokens_and_stops_always_apply(tiny_bundle, tmp_path, sampling):
    def generate(**generation):
        edit_json(copy / "manifest.json", generation=generation)
        with draftline.load(copy) as pipeline:
            plain = pipeline.generate("the sea", max_tokens=30, drafter="none", **sampling)
            assert pipeline.generate("the sea", max_tokens=30, **sampling).text == plain.text
            return plain

    copy = shutil.copytree(tiny_bundle(), tmp_path / "bundle")
    free = generate()
    first, second, *_ = free.token_ids
    assert second not in generate(suppress_tokens=[second]).token_ids
    assert generate(begin_suppress_tokens=[first]).token_ids[0] != first
    assert generate(begin_suppress_tokens=[second]).token_ids == free.token_ids
    stop = next(letter for letter in free.text[3:] if letter.isalpha())
    assert generate(stop_strings=[stop]).text == free.text.partition(stop)[0]
