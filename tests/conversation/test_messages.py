"""Results find their calls, turns suit their template, and no text is lost on the way."""

import random

import pytest

from conversation.helpers import rendered, said, tool, traits_of
from conversation.templates import TEMPLATES, TURNS_BESIDE_CALLS, template
from draftline.conversation.messages import checked_message, fit_messages
from draftline.errors import PromptError

TOOLS = [tool("heat"), tool("rain")]
QWEN, MISTRAL = TEMPLATES["qwen"][1], TURNS_BESIDE_CALLS + TEMPLATES["mistral-small"][1]
NO_RESULT = "(no result was given)"
_PARTS = "{% for part in m.content %}{{ part.text }}BETWEEN{% endfor %}"
SOURCES = {family: source for family, (_, source) in TEMPLATES.items()} | {
    "alternating beside calls": MISTRAL,
    "alternating, with no calls": TURNS_BESIDE_CALLS + template(),
    "alternating, with no text beside calls": MISTRAL.replace(
        "{{ m.content }}", "{{ '' if m.tool_calls else m.content }}"
    ),
    "parts only": TEMPLATES["gemma3"][1].replace("{{ m.content }}", _PARTS.replace("BETWEEN", "")),
}


def asking(*ids, names=(), content=None):
    calls = [
        {"id": id_, "function": {"name": name, "arguments": {"city": f"city-{id_}"}}}
        for id_, name in zip(ids, names or ["heat"] * len(ids), strict=True)
    ]
    return said("assistant", content, tool_calls=calls)


def result(id_, text=None, **fields):
    return said("tool", text or id_.upper(), tool_call_id=id_, **fields)


def fitted(source, *messages):
    checked = [checked_message(*entry) for entry in enumerate(messages)]
    return fit_messages(traits_of(source), checked, {})


def turns(source, *messages):
    return [(message["role"], message["content"]) for message in fitted(source, *messages)]


@pytest.mark.parametrize("family", SOURCES)
def test_results_follow_their_calls_in_whatever_order_they_come(family):
    traits, start = traits_of(SOURCES[family]), [said("user", "Hi"), asking("a", "b")]

    def prompt(*results):
        return rendered(traits, [*start, *results], tools=TOOLS)

    in_order = prompt(result("a", "warm"), result("b", "cold"))
    assert prompt(result("b", "cold"), result("a", "warm")) == in_order
    assert prompt(result("b", "warm"), result("a", "cold")) != in_order


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([asking("a", "b", "c"), result("b")], [NO_RESULT, "B"]),
        ([asking("a", "b"), result("x"), result("a")], ["A", NO_RESULT, "X"]),
        ([asking("a", "b"), result("a"), result("b"), result("a", "more")], ["A\n\nmore", "B"]),
        ([asking("a", "a"), result("a", "1"), result("a", "2")], ["1", "2"]),
        ([asking("a", "b"), result("x"), result("y")], ["X", "Y"]),
        ([asking("a", "b"), result(None, "1"), result("a")], ["A", "1"]),
        ([asking(None), result(None, "1"), result(None, "2")], ["1", "2"]),
        ([asking("a"), asking("b"), result("b"), result("a")], ["A", "B"]),
        ([asking("a", "b"), result("b"), said("user", "Well?"), result("a")], ["A", "B"]),
        (
            [
                asking("a", "b"),
                result("b"),
                result("a"),
                asking("b", "a"),
                result("a"),
                result("b"),
            ],
            ["A", "B", "B", "A"],
        ),
        (
            [asking(None, None, names=["heat", "rain"]), result(None, "1", name="rain")],
            [NO_RESULT, "1"],
        ),
        (
            [asking("a", "b"), result("a"), asking("c"), result("b"), result("c")],
            ["A", "C", 'The result of the earlier call heat {"city": "city-b"}:\nB'],
        ),
    ],
)
def test_missing_unknown_repeated_and_late_ids(history, expected):
    found = turns(QWEN, said("user", "Hi"), *history)
    assert [content for role, content in found if role == "tool"] == expected


def test_a_result_gets_its_calls_name_and_id():
    history = asking("a", "b", names=["heat", "rain"]), result("b"), result(None, "1")
    *_, first, second = fitted(QWEN, said("user", "Hi"), *history)
    assert [(each["name"], each["tool_call_id"]) for each in (first, second)] == [
        ("heat", "a"),
        ("rain", "b"),
    ]


def test_turns_are_joined_only_where_the_template_needs_it():
    history = [said("assistant", "1"), said("user", "2"), said("user", "3"), said("assistant", "4")]
    history += [asking("a", content="5"), result("a"), said("user", "6")]
    assert turns(QWEN, *history) == [(each["role"], each["content"]) for each in history]
    assert turns(MISTRAL, *history) == [
        ("user", ""),
        ("assistant", "1"),
        ("user", "2\n\n3"),
        ("assistant", "4\n\n5"),
        ("tool", "A\n\n6"),
    ]


def test_joined_turns_keep_their_thoughts_and_calls():
    first, second = (asking(id_) | {"reasoning_content": f"why {id_}"} for id_ in "ab")
    _, turn = fitted(MISTRAL, said("user", "Hi"), first, second)
    assert turn["reasoning_content"] == "why a\n\nwhy b" and len(turn["tool_calls"]) == 2


def random_message(chance, number):
    role, text = chance.choice(["user", "assistant", "system", "tool", "calls"]), f"text-{number}."
    if role == "calls":
        return asking(*chance.choices("abc", k=chance.randint(1, 2)))
    return (
        result(chance.choice(["a", "b", "x", None]), text) if role == "tool" else said(role, text)
    )


@pytest.mark.parametrize("family", SOURCES)
def test_any_history_renders_loses_nothing_and_keeps_its_start(family):
    traits, chance = traits_of(SOURCES[family]), random.Random(family)
    for _ in range(60):
        history = [random_message(chance, number) for number in range(7)] + [said("user", "last.")]
        text = rendered(traits, history, tools=TOOLS)
        assert all(text.count(each["content"]) == 1 for each in history if each["content"]), history
        assert text.count("city-") >= sum(len(each.get("tool_calls", ())) for each in history)
        more = [said("assistant", "Yes."), *(random_message(chance, n) for n in range(7, 10))]
        assert rendered(traits, history + more, tools=TOOLS).startswith(text), history + more


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        ("{{ m.content }}", "12\n\n34"),
        (_PARTS.replace("BETWEEN", ""), "12\n\n34"),
        (_PARTS.replace("BETWEEN", " | "), "12 | 34"),
    ],
)
def test_text_parts_stay_apart(shown, expected):
    traits = traits_of(f"{{% for m in messages %}}{shown}{{% endfor %}}")
    assert expected in rendered(traits, [said("user", parts("12", "34"))])


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"content": [*parts("a"), {"type": "image_url", "image_url": {}}]}, "'image_url'"),
        ({"content": [{"type": "text"}]}, "each part"),
        ({"content": ["a"]}, "each part"),
        ({"content": 7}, "'content'"),
        ({"images": ["abc"]}, "'images'"),
        ({"audio": {"id": "a"}}, "'audio'"),
        ({"videos": ["abc"]}, "'videos'"),
    ],
)
def test_what_isnt_text_is_refused_by_name(fields, named):
    with pytest.raises(PromptError, match=f"message 3.*{named}|{named}.*message 3"):
        checked_message(3, said("user", "Hi") | fields)


def test_an_empty_list_of_images_changes_nothing():
    assert checked_message(0, said("user", "Hi", images=[], audio=None))["content"] == "Hi"


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("", False),
        ("{# documents #}{% if documents %}Use them.{% endif %}", False),
        ("{% for each in documents or () %}{{ each.text }}{% endfor %}", True),
        ("{{ documents | tojson }}", True),
    ],
)
def test_whether_a_template_reads_documents(start, expected):
    assert traits_of(template(start=start)).reads_documents is expected
