"""Every form of call holds its arguments to the whole schema, and jsonschema is the judge."""

import json
import logging
import random
import re
from itertools import islice, permutations

import numpy as np
import pytest
from jsonschema import Draft7Validator, Draft202012Validator

from conversation.helpers import BYTES, accepts, calls_in, matcher_of, shape_of, split, tool
from draftline.conversation.calls import FORMS
from draftline.conversation.calls.form import Call
from draftline.errors import OptionError

SPELLINGS = ["tagged JSON", "XML", "Gemma", "LFM2"]
TEXT, WHOLE, NOTHING = {"type": "string"}, {"type": "integer"}, {"type": "null"}


def closed(required=(), **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*required],
        "additionalProperties": False,
    }


def refer(name):
    return {"$ref": f"#/$defs/{name}"}


ROW = closed(["a"], a=WHOLE, b=TEXT, c={"type": "boolean"})
ROWS = [{"c": True, "b": "x", "a": 1}, {"a": 1}, {"b": "x"}, {"a": "x"}, {"a": 1, "z": 1}]
DEFINITIONS = {
    "row": ROW,
    "a/b c": {"$anchor": "short", "type": "string", "maxLength": 2},
    "tree": closed(["n"], n=WHOLE, kids={"type": "array", "items": refer("tree"), "maxItems": 2}),
    "cat": closed(["kind"], kind={"const": "cat"}, lives=WHOLE),
    "dog": closed(["kind"], kind={"const": "dog"}, lives=TEXT),
}
WORDS = ["", "a", "ab", "abc", "abcd", "é🙂", "a\n", "\nab", "a'\"", "a\\b", "Ab1", "x ab y", "a/b"]
# Each schema, with values of which some fit it and some don't.
CASES = {
    "bounded array": (
        {"type": "array", "items": ROW, "minItems": 1, "maxItems": 2},
        [[], *([row] for row in ROWS), ROWS[:2], ROWS[:1] * 3],
    ),
    "tuple": (
        {"type": "array", "prefixItems": [WHOLE, ROW], "items": TEXT, "minItems": 1, "maxItems": 4},
        [[], [1], ["a"], *([1, ROWS[0], *"xyz"[:n]] for n in range(4)), [1, ROWS[0], 2], [1, 2]],
    ),
    "long tuple": (
        {"type": "array", "prefixItems": [WHOLE], "items": TEXT, "minItems": 3},
        [[1], [1, "a"], [1, "a", "b"], [1, "a", "b", "c"]],
    ),
    "draft 7 tuple": (
        {"type": "array", "items": [WHOLE, ROW], "additionalItems": False},
        [[], [1], [1, ROWS[0]], [1, ROWS[2]], [1, ROWS[0], 3]],
    ),
    "map": (
        {"type": "object", "additionalProperties": refer("row"), "maxProperties": 2},
        [{}, *({"k y": row} for row in ROWS), *(dict.fromkeys(k, ROWS[0]) for k in ("xy", "xyz"))],
    ),
    "other keys": (
        ROW | {"additionalProperties": NOTHING},
        [*ROWS, {"z": None, "b": "x", "ab": None, "a": 1, "y": None}, {"a": None}],
    ),
    "counted keys": (
        ROW | {"additionalProperties": WHOLE, "minProperties": 2, "maxProperties": 3},
        [*ROWS, {"z": 1, "b": "x", "a": 1}, {"z": 1, "y": 1, "b": "x", "a": 1}],
    ),
    "required and unlisted": (
        {"type": "object", "required": ["k"], "additionalProperties": WHOLE},
        [{}, {"k": 1}, {"z": 2, "k": 1}, {"k": "x"}],
    ),
    "key patterns": (
        closed(n1={"type": "number"}, s=TEXT)
        | {"patternProperties": {"^n": WHOLE, r"\d$": {"minimum": 5}}},
        [{"nx": 1, "s": "x"}, {"n1": 6}, {"n1": 6.5}, {"n1": 1}, {"n2": 1}, {"n2": 7}, {"q": 1}],
    ),
    "key names": (
        {"type": "object", "propertyNames": {"pattern": "^[a-c]+$", "maxLength": 2}},
        [{}, {"ab": 1, "c": [None]}, {"abc": 1}, {"z": 1}],
    ),
    "zod's record of choices": (
        {"type": "object", "propertyNames": {"enum": ["x", "y"]}, "additionalProperties": WHOLE},
        [{"y": 1, "x": 2}, {"z": 1}, {"x": "a"}],
    ),
    "dependent keys": (
        ROW | {"dependentRequired": {"b": ["c"]}},
        [*ROWS, {"b": "x", "a": 1}, {"c": True, "a": 1}],
    ),
    "allOf": (
        {
            "allOf": [
                {"type": "object", "properties": {"a": WHOLE}, "required": ["a"]},
                {"properties": {"a": {"maximum": 3}, "b": TEXT}, "required": ["b"]},
            ]
        },
        [{"b": "x", "a": 3}, {"b": "x", "a": 4}, {"a": 1}],
    ),
    "one key of two": (
        closed(a=WHOLE, b=WHOLE) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{}, {"a": 1}, {"b": 1, "a": 1}],
    ),
    "reference and more": (refer("row") | {"required": ["b"]}, ROWS),
    "escaped reference": ({"$ref": "#/$defs/a~1b%20c"}, WORDS),
    "anchor": ({"$ref": "#short"}, WORDS),
    "recursion": (
        refer("tree"),
        [{"kids": [{"kids": [], "n": 2}], "n": 1}, {"kids": [{"kids": []}], "n": 1}],
    ),
    "optional object": ({"anyOf": [refer("row"), NOTHING]}, [*ROWS, None, 1]),
    "list of types": (ROW | {"type": ["object", "null"]}, [*ROWS, None, "x"]),
    "discriminated": (
        {"oneOf": [refer("cat"), refer("dog")]},
        [{"lives": lives, "kind": kind} for lives in (9, "one") for kind in ("cat", "dog", "ox")],
    ),
    "lengths": ({"type": "string", "minLength": 2, "maxLength": 3}, WORDS),
    "optional lengths": ({"type": ["string", "null"], "minLength": 3}, [*WORDS, None]),
    "search": ({"type": "string", "pattern": "ab"}, WORDS),
    "anchored": ({"type": "string", "pattern": r"^[A-Z]\w+$|^a[/\\]b$"}, WORDS),
    "anchors in a group": ({"type": "string", "pattern": "(^a| a)(b$|bc)", "maxLength": 3}, WORDS),
    "repeated group": (
        {"type": "string", "pattern": "(a|b){3}|(?:cd)+$"},
        [*WORDS, "a b a", "xaba"],
    ),
    "choices": (
        {"enum": ["a", "ab", "a'\"", 3, 2.5, True, None, [1, "a"], {"x": 1, "y": [None]}]},
        [*WORDS, 3, 4, 2.5, True, False, None, [1, "a"], [1], {"y": [None], "x": 1}, {"x": 1}],
    ),
    "narrowed choices": (
        {"enum": [*WORDS, 1], "type": "string", "pattern": "^ab", "maxLength": 3},
        WORDS,
    ),
    "optional choice": ({"anyOf": [{"enum": ["a", "ab"]}, NOTHING]}, [*WORDS, None]),
    "const": ({"const": "abc"}, WORDS),
    "numbers": (
        {"type": "integer", "exclusiveMinimum": -3, "maximum": 12, "multipleOf": 3},
        [-3, 0, 4, 12, 15, 1.5],
    ),
    "text or number": (
        {"anyOf": [{"type": "string", "pattern": "^[a-c]+$"}, {"type": "number", "maximum": 500}]},
        ["abc", "z", 123, 1.5, 501],
    ),
    "text or list": (
        {"anyOf": [{"type": "string", "maxLength": 9}, {"type": "array", "items": TEXT}]},
        ["abc", "[1] a", "a" * 10, [], ["a" * 10], [1] * 9],
    ),
    "absent": (closed(a={"not": {}}, b=False, c=WHOLE), [{}, {"a": 1}, {"b": 1}, {"c": 1}]),
}


def shape_for(name, parameters, strict=True):
    offered = {"name": "f", "parameters": parameters, "strict": strict}
    return shape_of(FORMS[name], [offered], tool_choice="f")


def holding(schema):
    """As an argument, and inside one, since some forms write the two differently."""
    nested = {"type": "array", "items": schema, "maxItems": 1}
    return closed(v=schema, nested=nested) | {"$defs": DEFINITIONS, "minProperties": 1}


def judge_of(parameters):
    is_old = "additionalItems" in json.dumps(parameters)
    return (Draft7Validator if is_old else Draft202012Validator)(parameters)


def checker(name, parameters, strict=True):
    """Says whether a call with these arguments is allowed."""
    matcher = matcher_of(shape_for(name, parameters, strict))
    return lambda arguments: accepts(matcher, FORMS[name].write([Call("f", arguments)]))


def check_exactly(name, parameters, candidates):
    judge, allowed = judge_of(parameters), checker(name, parameters)
    shape, verdicts = shape_for(name, parameters), [judge.is_valid(each) for each in candidates]
    assert set(verdicts) == {True, False}
    for arguments, is_valid in zip(candidates, verdicts, strict=True):
        assert allowed(arguments) == is_valid, arguments
        if is_valid:
            assert calls_in(shape, FORMS[name].write([Call("f", arguments)])) == [("f", arguments)]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", SPELLINGS)
def test_exactly_the_values_that_fit_are_allowed(name, case):
    schema, values = CASES[case]
    candidates = [each for value in values for each in ({"v": value}, {"nested": [value]})]
    check_exactly(name, holding(schema), candidates)


OBJECTS = [case for case, (_, values) in CASES.items() if all(type(v) is dict for v in values)]


@pytest.mark.parametrize("case", OBJECTS)
@pytest.mark.parametrize("name", SPELLINGS)
def test_the_outermost_object_is_held_as_any_other(name, case):
    schema, values = CASES[case]
    if (name, case) == ("XML", "discriminated"):  # there, 9 is also the text "9"
        values = [value for value in values if value != {"lives": 9, "kind": "dog"}]
    check_exactly(name, schema | {"$defs": DEFINITIONS}, values)


def random_call(start, chance):
    """Any text that the grammar allows, with a taste for what delimits values."""
    matcher, written = start.deep_copy(), bytearray()
    weights = np.zeros(BYTES.vocab_size)
    weights[:128] = 0.02
    weights[[*b"ab01.-eNn\\,:[{"]] = 1
    weights[ord("\n")] = 0.2
    weights[[*b"\"']})<"]] = 3
    weights[128:245] = 1e-4
    marks = [b"</parameter>", b"\n</parameter>", b'<|"|>', b"None", b"true"]
    marks += [key % name for name in (b"a", b"k") for key in (b'"%s":', b"=%s>", b"%s:", b"%s=")]
    while not matcher.is_accepting():
        if len(written) > 600:
            return None
        fitting = [mark for mark in marks if matcher.validate_tokens([*mark]) == len(mark)]
        if fitting and chance.random() < 0.4:
            step = [*chance.choice(fitting)]
        else:
            odds = (np.frombuffer(matcher.compute_logit_bias(), np.uint8) != 0) * weights
            assert not matcher.is_error(), f"a dead end after {written}"
            step = chance.choices(range(len(odds)), odds)
        assert matcher.consume_tokens(step), written
        written += bytes(step)
    return written.decode()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", SPELLINGS)
def test_whatever_the_grammar_allows_reads_as_arguments_that_fit(name, case):
    schema, chance = CASES[case][0], random.Random(case)
    for parameters in [holding(schema), *[schema | {"$defs": DEFINITIONS}] * (case in OBJECTS)]:
        shape, judge = shape_for(name, parameters), judge_of(parameters)
        matcher = matcher_of(shape)
        texts = [*islice(filter(None, (random_call(matcher, chance) for _ in range(60))), 4)]
        assert len(texts) == 4
        for text in texts:
            *_, [(_, arguments)], ended = whole = split(shape, text)
            assert ended and split(shape, *text, "") == whole, text
            assert judge.is_valid(json.loads(arguments)), text


FORMATTED = {
    "date": (["2024-02-29", "1999-12-31"], ["2023-04-31", "2024-13-01", "today"]),
    "time": (["23:59:60Z", "08:30:00.5+02:00"], ["24:00:00Z", "08:30:00"]),
    "date-time": (["2024-01-31T08:30:00Z"], ["2024-01-31", "2024-01-31 08:30:00Z"]),
    "duration": (["P1Y2M3DT4H5M6S", "PT5M", "P2W"], ["P", "PT", "P1S", "1D"]),
    "email": (["a.b+c@example.org"], ["a@", "a b@example.org", "a..b@example.org"]),
    "hostname": (["a-b.example.org"], ["-a.org", "a..org"]),
    "ipv4": (["192.0.2.255"], ["192.0.2.256", "192.0.2", "01.0.2.1"]),
    "ipv6": (["::", "2001:db8::1", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2:3", "12345::"]),
    "uuid": (["123e4567-e89b-12d3-a456-426614174000"], ["123e4567", "x" * 36]),
    "uri": (["https://u@example.org:80/a%20b?c=/d#e", "urn:a:b"], ["example.org", "a://b c"]),
}


@pytest.mark.parametrize("format_", FORMATTED)
@pytest.mark.parametrize("name", SPELLINGS)
def test_formats(name, format_):
    allowed, (good, bad) = checker(name, closed(v=TEXT | {"format": format_})), FORMATTED[format_]
    assert [text for text in good + bad if allowed({"v": text})] == good


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_order_and_no_repeat(name):
    allowed = checker(name, closed("ab", a=WHOLE, b=WHOLE, c=WHOLE) | {"additionalProperties": {}})
    assert all(allowed(dict.fromkeys(order, 1)) for order in permutations("abcd"))
    text = FORMS[name].write([Call("f", dict.fromkeys("abZ", 1))]).replace("Z", "a")
    assert not accepts(matcher_of(shape_for(name, closed("ab", a=WHOLE, b=WHOLE))), text)


@pytest.mark.parametrize("name", SPELLINGS)
def test_more_keys_than_a_rule_has_bits(name):
    keys = [f"k{n}" for n in range(100)]
    properties = dict.fromkeys(keys, WHOLE)
    few = checker(name, closed(["k99"], **properties))
    assert few(dict.fromkeys(reversed(keys), 1))
    assert not few(dict.fromkeys(keys[:99], 1)) and not few({"k99": 1, "k98": "a"})
    many = checker(name, closed(keys[:90], **properties))
    assert many(dict.fromkeys(keys[50:] + keys[49::-1], 1))
    for missing in ("k0", "k70", "k89"):
        assert not many({key: 1 for key in keys if key != missing})


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_long_map_and_a_long_array(name):
    table = ROW | {"additionalProperties": WHOLE}
    allowed = checker(name, closed(table=table, list={"type": "array", "items": WHOLE}))
    assert allowed({"table": {f"k{n}": n for n in range(3000)} | {"a": 1}, "list": [1] * 3000})


@pytest.mark.parametrize("more", [{}, {"minLength": 200}, {"pattern": "mill", "maxLength": 2000}])
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_generous_length_fits_in_the_lexer(name, more):
    allowed = checker(name, closed(v=TEXT | {"minLength": 1, "maxLength": 100_000} | more))
    assert allowed({"v": "<p>Past the mill.</p>\n" * 40}) and not allowed({"v": ""})


@pytest.mark.parametrize("name", SPELLINGS)
def test_openapis_nullable(name):
    allowed = checker(name, closed(a=WHOLE | {"nullable": True}, b=WHOLE))
    assert allowed({"a": None}) and allowed({"a": 1}) and not allowed({"b": None})


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("uniqueItems", {"uniqueItems": True}),
        ("contains", {"contains": {"const": "a"}}),
        ("not", {"not": {"maxItems": 0}}),
        ("if", {"if": {"minItems": 1}, "then": {"minItems": 2}}),
        ("oneOf", {"oneOf": [{"minItems": 1}, {"maxItems": 1}]}),
        ("$ref", {"$ref": "#/$defs/missing"}),
        ("pattern", {"prefixItems": [TEXT | {"pattern": "^(?=a)a", "maxLength": 2}]}),
        ("format", {"prefixItems": [TEXT | {"format": "colour", "maxLength": 2}]}),
    ],
)
@pytest.mark.parametrize("name", SPELLINGS)
def test_what_cant_be_enforced_is_refused_by_name_or_the_rest_holds(name, keyword, schema, caplog):
    short = {"type": "array", "items": TEXT | {"maxLength": 2}, "maxItems": 2}
    parameters = closed(v=short | schema)
    with pytest.raises(OptionError, match=f"schema's {re.escape(keyword)}.*'f'") as refusal:
        shape_for(name, parameters).grammar()
    assert refusal.value.param == "tools"
    with caplog.at_level(logging.WARNING, "draftline"):
        allowed = checker(name, parameters, strict=False)
    assert keyword == "oneOf" or keyword in caplog.text
    assert allowed({"v": ["a", "b"]})
    assert not any(allowed({"v": bad}) for bad in (["abc"], [1], ["a", "b", "c"]))


def test_xml_tells_a_string_from_what_it_spells_by_the_schema():
    big = {"anyOf": [TEXT, {"type": "integer", "minimum": 10}]}
    shape = shape_for("XML", closed(text=TEXT, big=big, choice={"enum": ["1", 2]}, free={}))
    for key, written, value in [
        ("text", "None", "None"),
        ("big", "7", "7"),
        ("big", "17", 17),
        ("big", "17 men", "17 men"),
        ("choice", "1", "1"),
        ("choice", "2", 2),
        ("free", "[1] a note", "[1] a note"),
        ("free", '{"a": [1]}', {"a": [1]}),
        ("free", "[1e999]", "[1e999]"),
        ("free", "True", True),
    ]:
        text = FORMS["XML"].write([Call("f", {key: written})])
        assert accepts(matcher_of(shape), text) and calls_in(shape, text) == [("f", {key: value})]


def test_a_python_string_in_single_quotes_is_held_too():
    parameters = closed(short=TEXT | {"maxLength": 2}, digits=TEXT | {"pattern": r"^\d+$"})
    matcher = matcher_of(shape_for("LFM2", parameters))
    written = [r"short='\x41\''", "digits='12'", r"short='a\q'", "short='abc'", "digits='1a'"]
    calls = [f"<|tool_call_start|>[f({each})]<|tool_call_end|>" for each in written]
    assert [call for call in calls if accepts(matcher, call)] == calls[:2]


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        (closed(["a"], a={"enum": []}), "no arguments can fit"),
        (closed(a={"type": "text"}), "type is 'text'"),
        (closed(a=TEXT | {"maxLength": "1}/ | /.*"}), "maxLength"),
        (closed(a=refer("a")) | {"$defs": {"a": refer("a")}}, "to itself"),
        (
            {"allOf": [{"anyOf": [{"required": [f"{n}{k}"]} for k in "ab"]} for n in range(40)]},
            "too complex",
        ),
    ],
)
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_schema_that_cant_work_is_refused_with_its_cause(name, parameters, cause):
    with pytest.raises(OptionError, match=cause):
        shape_for(name, parameters, strict=False).grammar()


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_grammar_grows_in_proportion_to_the_schema(name):
    def size(count):
        uses = [
            lambda n: {"type": "array", "items": refer(f"d{n}"), "maxItems": n + 1},
            lambda n: {"anyOf": [refer("choice"), NOTHING]},
            lambda n: refer("choice") | {"description": str(n)},
        ]
        offered = tool("f", **{f"p{n}": uses[n % 3](n) for n in range(count)})
        definitions = {f"d{n}": closed(**{f"k{n}": TEXT}) for n in range(count)}
        choice = {"enum": [f"choice {n}" for n in range(count)]}
        offered["function"]["parameters"]["$defs"] = definitions | {"choice": choice}
        return len(shape_of(FORMS[name], [offered]).grammar())

    assert size(1200) < 4.5 * size(300)
