"""Resolves a tool's references, unions and intersections into cases."""

import json
import logging
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import combinations, product
from typing import Any
from urllib.parse import unquote

from draftline.conversation.calls.schema.case import (
    KEYWORDS,
    Case,
    Schema,
    Schemas,
    malformed,
    read,
    scalar_kind,
)
from draftline.conversation.calls.schema.formats import FORMATS
from draftline.conversation.calls.schema.patterns import whole_match
from draftline.conversation.tools import Function
from draftline.errors import OptionError
from draftline.sampling.schemas import enforceable, failing_probes, string_probe

_UNENFORCED = {
    *("not", "if", "contains", "uniqueItems", "unevaluatedItems", "unevaluatedProperties"),
    *("dependencies", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
}
_COMBINING = {"type", "nullable", "const", "enum", "$ref", "allOf", "anyOf", "oneOf"}
_CONSTRAINING = _COMBINING.union(_UNENFORCED, *KEYWORDS.values())
ANYTHING = [Case(kind) for kind in KEYWORDS if kind != "integer"]
_SPARE_STEPS, _STEPS_PER_BYTE = 200_000, 2
_DEEPEST_DISCRIMINATOR = 3

logger = logging.getLogger("draftline")


class Budget:
    """Intersecting unions multiplies their cases, so a short schema can ask for endless work."""

    def __init__(self, steps: float = math.inf) -> None:
        self._steps = steps

    def spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise OptionError(
                "a tool's schema is too complex: its allOf, anyOf and patternProperties multiply "
                "into too many cases",
                "tools",
            )


class ToolSchema:
    def __init__(
        self, function: Function, budget: Budget, failing_patterns: Collection[str] = ()
    ) -> None:
        self.name = function.name
        self.root: Schema = enforceable(function.parameters, strict=True)
        self.budget = budget
        self._strict = function.strict
        self._failing_patterns = failing_patterns
        self._passed_over: set[str] = set()
        # By id. Each schema is kept beside its cases, so that its id isn't used again.
        self._cases: dict[int, tuple[Schema, list[Case] | None]] = {}

    def pass_over(self, keyword: str) -> None:
        if self._strict:
            raise OptionError(
                f"the schema's {keyword} can't be enforced; remove it from '{self.name}', "
                "or turn strict off",
                "tools",
            )
        if keyword not in self._passed_over:
            self._passed_over.add(keyword)
            logger.warning("a tool's %s can't be enforced, and is passed over", keyword)

    def enforces(self, keyword: str, value: str) -> bool:
        """For a format or a pattern."""
        can = value in FORMATS if keyword == "format" else value not in self._failing_patterns
        if not can:
            self.pass_over(keyword)
        return can

    def essential(self, schemas: Schemas) -> Schemas:
        """With references followed and repeats dropped, so that equal values share their rules."""
        found = {}
        for schema in schemas:
            seen = set()
            while _keywords(schema) == {"$ref"} and id(schema) not in seen:
                self.budget.spend(1)
                seen.add(id(schema))
                schema = self._target(schema)
            if schema is False or _keywords(schema):
                found[id(schema)] = schema
        return tuple(found.values())

    def branches(self, schemas: Schemas) -> Sequence[Any] | None:
        """Where they are nothing but one union."""
        if len(schemas) == 1 and isinstance(schema := schemas[0], Mapping):
            for keyword in ("anyOf", "oneOf"):
                if _keywords(schema) == {keyword}:
                    return self._branches(schema, keyword, ANYTHING)
        return None

    def cases(self, schemas: Schemas) -> list[Case]:
        cases = ANYTHING
        for schema in self.essential(schemas):
            cases = self._both(cases, self._cases_of(schema))
        return cases

    def _cases_of(self, schema: Schema | bool) -> list[Case]:
        if not isinstance(schema, Mapping):
            return []
        if id(schema) not in self._cases:
            self._cases[id(schema)] = schema, None
            self._cases[id(schema)] = schema, self._expand(schema)
        if (cases := self._cases[id(schema)][1]) is None:
            raise OptionError(f"the schema of '{self.name}' has a $ref to itself", "tools")
        return cases

    def _expand(self, schema: Schema) -> list[Case]:
        keywords = _keywords(schema)
        if schema.get("not") in (True, {}):  # zod's way to say that a key is absent
            return []
        for keyword in sorted(keywords & _UNENFORCED):
            self.pass_over(keyword)
        kinds = read(schema, "type", str | list | tuple) or [case.kind for case in ANYTHING]
        kinds = [kinds] if isinstance(kinds, str) else kinds
        if not all(isinstance(kind, str) and kind in KEYWORDS for kind in kinds):
            raise malformed("type", schema["type"])
        own = (Case(k, (schema,) if keywords & KEYWORDS[k] else ()) for k in dict.fromkeys(kinds))
        cases = [case for case in own if not case.is_empty()]
        if "const" in schema:
            cases = self._both(cases, _listed([schema["const"]]))
        if "enum" in keywords:
            cases = self._both(cases, _listed(read(schema, "enum", list | tuple)))
        if "$ref" in keywords:
            cases = self._both(cases, self.cases((self._target(schema),)))
        if "allOf" in keywords:
            cases = self._both(cases, self.cases(tuple(read(schema, "allOf", list | tuple))))
        for keyword in sorted(keywords & {"anyOf", "oneOf"}):
            branches = self._branches(schema, keyword, cases)
            cases = self._both(cases, [case for each in branches for case in self.cases((each,))])
        self.budget.spend(len(cases))
        return [*cases, Case("null")] if schema.get("nullable") is True else cases

    def _branches(self, schema: Schema, keyword: str, context: list[Case]) -> Sequence[Any]:
        branches: Sequence[Any] = read(schema, keyword, list | tuple)
        if keyword == "oneOf" and self._strict:
            each = [self._both(context, self.cases((branch,))) for branch in branches]
            self.budget.spend(len(each) ** 2 // 2)
            if any(self._may_have_value(self._both(*pair)) for pair in combinations(each, 2)):
                self.pass_over("oneOf, whose branches may overlap,")
        return branches

    def _both(self, first: list[Case], second: list[Case]) -> list[Case]:
        if first is ANYTHING or second is ANYTHING:
            return second if first is ANYTHING else first
        self.budget.spend(len(first) * len(second))
        merged = (self._merged(*pair) for pair in product(first, second))
        return [case for case in merged if case and not case.is_empty()]

    def _merged(self, first: Case, second: Case) -> Case | None:
        kinds = {first.kind, second.kind}
        if len(kinds) > 1 and kinds != {"integer", "number"}:
            return None
        kind = "integer" if "integer" in kinds else first.kind
        for one, other in ((first, second), (second, first)):
            if one.kind == kind and not other.parts and other.choices is None:
                return one
        parts = {id(part): part for part in first.parts + second.parts}
        case = Case(kind, tuple(parts.values()))
        lists = [each.choices for each in (first, second) if each.choices is not None]
        self.budget.spend((1 + len(parts)) * (1 + sum(map(len, lists))))
        if not lists:
            return case
        shared = set(lists[-1])
        return replace(case, choices=tuple(v for v in lists[0] if v in shared and case.admits(v)))

    def _may_have_value(self, cases: list[Case], depth: int = _DEEPEST_DISCRIMINATOR) -> bool:
        """An object has none if a key that it requires has none."""

        def may_hold(case: Case, key: str) -> bool:
            self.budget.spend(1)
            return self._may_have_value(self.cases(next(case.values_of(key))[1]), depth - 1)

        return any(
            case.kind != "object"
            or not depth
            or case.key_patterns
            or all(may_hold(case, key) for key in case.required)
            for case in cases
        )

    def _target(self, schema: Any) -> Any:
        reference = read(schema, "$ref", str)
        address, _, pointer = reference.partition("#")
        target: Any = self._named.get(address) if address else self.root
        if pointer and not pointer.startswith("/"):
            target, pointer = self._named.get(f"#{pointer}"), ""
        for step in unquote(pointer).split("/")[1:]:
            target = _child(target, step.replace("~1", "/").replace("~0", "~"))
        if target is None:
            self.pass_over("$ref, which points to nothing in it,")
            return True
        return target

    @cached_property
    def _named(self) -> dict[str, Schema]:
        """The schemas that have an $id or an $anchor."""
        return {
            mark + schema[keyword]: schema
            for schema in _objects_in(self.root)
            for keyword, mark in (("$id", ""), ("$anchor", "#"))
            if isinstance(schema.get(keyword), str)
        }


def tool_schemas(functions: Sequence[Function]) -> list[ToolSchema]:
    """They share one budget, and one trial of their patterns."""
    parameters = [function.parameters for function in functions]
    probes = {search: _probe(search) for search in set(_patterns_in(parameters))}
    failed = failing_probes([*probes.values()], "tools")
    patterns = {search for search, probe in probes.items() if probe in failed}
    budget = Budget(_SPARE_STEPS + _STEPS_PER_BYTE * len(json.dumps(parameters, default=dict)))
    return [ToolSchema(function, budget, patterns) for function in functions]


def _probe(search: str) -> str:
    """A grammar that compiles if every form can enforce the pattern."""
    return f"{string_probe('pattern', search)} | {whole_match(search)}"


def _child(parent: object, name: str) -> object:
    if isinstance(parent, list | tuple) and re.fullmatch("[0-9]{1,9}", name):
        return parent[int(name)] if int(name) < len(parent) else None
    return parent.get(name) if isinstance(parent, Mapping) else None


def _keywords(schema: object) -> set[str]:
    """Those that rule values out."""
    if isinstance(schema, bool):
        return set()
    if not isinstance(schema, Mapping):
        raise malformed("subschema", schema)
    return {k for k in schema.keys() & _CONSTRAINING if schema[k] is not None or k == "const"}


def _listed(values: Sequence[Any]) -> list[Case]:
    """An array or an object becomes a schema, so that its spacing and order are free."""
    cases, scalars = [], dict[str, list[Any]]()
    for value in values:
        if isinstance(value, Mapping):
            properties = {key: {"const": each} for key, each in value.items()}
            exact = {"properties": properties, "required": [*value], "additionalProperties": False}
            cases.append(Case("object", (exact,)))
        elif isinstance(value, list | tuple):
            items = [{"const": each} for each in value]
            exact = {"prefixItems": items, "items": False, "minItems": len(value)}
            cases.append(Case("array", (exact,)))
        else:
            scalars.setdefault(scalar_kind(value), []).append(value)
            if isinstance(value, float) and value.is_integer():  # 1.0 may also be written 1
                scalars.setdefault("integer", []).append(int(value))
    return [Case(kind, (), tuple(choices)) for kind, choices in scalars.items()] + cases


def _patterns_in(value: object) -> Iterator[str]:
    for schema in _objects_in(value):
        if isinstance(search := schema.get("pattern"), str):
            yield search
        if isinstance(table := schema.get("patternProperties"), Mapping):
            yield from table


def _objects_in(value: object) -> Iterator[Schema]:
    """All of them, since a reference may point anywhere."""
    waiting = [value]
    while waiting:
        if isinstance(each := waiting.pop(), Mapping):
            yield each
            waiting += each.values()
        elif isinstance(each, list | tuple):
            waiting += each
