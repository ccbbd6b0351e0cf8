"""Grammar rules for a function's arguments, in any order and with any spacing.

llguidance holds an object's keys to its schema's order, and a model that wants another order then
loses an argument. So objects, and what contains them, are spelled out here.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from draftline.conversation.tools import Function
from draftline.errors import OptionError
from draftline.sampling.grammar import json_rule
from draftline.sampling.schemas import ANNOTATIONS, enforceable

ANY_TEXT = "(?s:.*)"
# With no bound on white space, a small model can write it until it runs out of tokens.
SPACE = r"[ \t\r\n]{1,48}"
COMMA = 'SPACE? "," SPACE?'

Schema = Mapping[str, Any]
_MOST_KEYS = 64
"""A rule's parameter has a bit for each."""
_DEFINITIONS = ("$defs", "definitions")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def pattern(text: str) -> str:
    """A regular expression, for use between slashes, that matches only `text`."""
    return re.sub(r"[\\/.+*?()|\[\]{}^$]", r"\\\g<0>", text).replace("\n", r"\n")


def either(alternatives: Sequence[str]) -> str:
    return f"({' | '.join(alternatives)})"


class Rules:
    """A Lark grammar in the making."""

    def __init__(self) -> None:
        self._lines = [f"SPACE: /{SPACE}/"]
        self._names: dict[str, str] = {}

    def add(self, body: str, *, lazy: bool = False) -> str:
        """The rule's name. A lazy one ends at its first match."""
        if body not in self._names:
            self._names[body] = self.new_name()
            self.define(self._names[body] + "[lazy]" * lazy, body)
        return self._names[body]

    def terminal(self, body: str) -> str:
        self.define(name := self.new_name().upper(), body)
        return name

    def new_name(self) -> str:
        self._lines.append("")
        return f"r{len(self._lines)}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *filter(None, self._lines)])


class JsonValues:
    """Rules for one function's values. Subclasses are for the forms that aren't JSON."""

    def __init__(self, rules: Rules, function: Function) -> None:
        self.rules = rules
        self.root = enforceable(function.parameters, strict=function.strict)
        self._function = function
        self._references: dict[str, str] = {}

    def arguments(self) -> str:
        return self.value(self.root)

    def value(self, schema: Schema | bool) -> str:
        if not isinstance(schema, Mapping):
            return self.leaf({})
        keywords = schema.keys() - ANNOTATIONS - set(_DEFINITIONS)
        kind = schema.get("type")
        if keywords == {"$ref"} and self.resolved(schema) is not schema:
            return self._reference(schema)
        if keywords == {"anyOf"} or (keywords == {"oneOf"} and not self._function.strict):
            return self.rules.add(either([self.value(each) for each in schema[min(keywords)]]))
        if isinstance(kind, list) and kind and not keywords & {"enum", "const"}:
            return self.rules.add(either([self.value({**schema, "type": each}) for each in kind]))
        if kind == "object" and self.has_fixed_keys(schema):
            members = self.members(schema, self.member, COMMA)
            return self.rules.add(
                f'"{{" SPACE? {members} SPACE? "}}"' if members else '"{" SPACE? "}"'
            )
        if (
            kind == "array"
            and keywords == {"type", "items"}
            and isinstance(schema["items"], Mapping)
        ):
            return self.sequence("[", self.value(schema["items"]), "]")
        return self.leaf(schema)

    def member(self, key: str, schema: Schema) -> str:
        return f'{literal(literal(key))} SPACE? ":" SPACE? {self.value(schema)}'

    def leaf(self, schema: Schema) -> str:
        whole = {key: value for key, value in schema.items() if key not in ANNOTATIONS}
        if '"$ref"' in (text := json.dumps(whole)) and schema is not self.root:
            # Its references are to the root, which must then come along.
            whole = {"$defs": {"root": self.root}, "allOf": [whole]}
            text = json.dumps(whole).replace('"$ref": "#', '"$ref": "#/$defs/root')
        return self.rules.add(json_rule(json.loads(text), strict=self._function.strict))

    def has_fixed_keys(self, schema: Schema) -> bool:
        """Keys that aren't listed are allowed only where the schema asks for them."""
        plain = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS}
        properties = schema.get("properties")
        return (
            isinstance(properties, Mapping)
            and len(properties) <= _MOST_KEYS
            and schema.keys() - ANNOTATIONS <= plain
            and not schema.get("additionalProperties")
            and schema.get("additionalProperties") != {}
            and all(key in properties for key in schema.get("required") or ())
        )

    def members(self, schema: Schema, member: Callable[[str, Schema], str], between: str) -> str:
        """Each property at most once, and all that are required. Empty if there are none."""
        properties, required = schema.get("properties") or {}, schema.get("required") or ()
        keys = sorted(
            (k for k in properties if properties[k] is not False), key=lambda k: k not in required
        )
        items = [self.rules.add(member(key, properties[key])) for key in keys]
        if not items:
            return ""
        if len(items) > _MOST_KEYS:
            self.pass_over("properties")
            return f"({either(items)} ({between} {either(items)})*)?"
        rest, needed = self.rules.new_name(), sum(key in required for key in keys)
        ways = ['""' + f" %if is_ones([0:{needed}])" * bool(needed)]
        ways += [
            f"{between} {item} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, item in enumerate(items)
        ]
        self.rules.define(f"{rest}::_", "\n    | ".join(ways))
        some = either([f"{item} {rest}::{1 << bit:#x}" for bit, item in enumerate(items)])
        return self.rules.add(some) + "?" * (not needed)

    def sequence(self, opening: str, item: str, closing: str) -> str:
        items = f"({item} ({COMMA} {item})* SPACE?)?"
        return self.rules.add(f"{literal(opening)} SPACE? {items} {literal(closing)}")

    def resolved(self, schema: Schema) -> Schema:
        """What its reference is to, or else itself."""
        start, *steps = str(schema.get("$ref")).split("/")
        target: Any = self.root if start == "#" else None
        for step in steps:
            target = target.get(step) if isinstance(target, Mapping) else None
        return target if isinstance(target, Mapping) else schema

    def pass_over(self, keyword: str) -> None:
        if self._function.strict:
            raise OptionError(
                f"the schema's '{keyword}' can't be enforced in the form in which this model "
                f"writes calls; remove it from '{self._function.name}', or turn strict off",
                "tools",
            )

    def _reference(self, schema: Schema) -> str:
        if (pointer := schema["$ref"]) not in self._references:
            self._references[pointer] = name = self.rules.new_name()
            self.rules.define(name, self.value(self.resolved(schema)))
        return self._references[pointer]


class LiteralValues(JsonValues):
    """For a form with its own strings and keys. Only its numbers are JSON's."""

    constants: Mapping[bool | None, str] = {True: '"true"', False: '"false"', None: '"null"'}

    def __init__(self, rules: Rules, function: Function) -> None:
        super().__init__(rules, function)
        self._anything = ""

    def string(self) -> str:
        raise NotImplementedError

    def spellings(self, value: object) -> list[str]:
        raise NotImplementedError

    def any_key(self) -> str:
        return self.string()

    def leaf(self, schema: Schema) -> str:
        kind = schema.get("type")
        if choices := [schema["const"]] if "const" in schema else schema.get("enum"):
            return either([literal(text) for choice in choices for text in self.spellings(choice)])
        if kind in ("integer", "number"):
            return super().leaf(schema)
        for keyword in sorted(schema.keys() - ANNOTATIONS - {"type", *_DEFINITIONS}):
            self.pass_over(keyword)
        if kind == "array":
            return self.sequence("[", self.value(schema.get("items", {})), "]")
        if kind == "object":
            return self.sequence("{", self.any_member(), "}")
        truths, nothing = (
            either([self.constants[True], self.constants[False]]),
            self.constants[None],
        )
        simple = {"string": self.string(), "boolean": truths, "null": nothing}
        return simple.get(str(kind)) or self.anything()

    def any_member(self) -> str:
        return self.rules.add(f'{self.any_key()} SPACE? ":" SPACE? {self.anything()}')

    def anything(self) -> str:
        if not self._anything:
            self._anything = self.rules.new_name()
            kinds = ("string", "number", "boolean", "null", "array", "object")
            self.rules.define(self._anything, either([self.leaf({"type": kind}) for kind in kinds]))
        return self._anything
