"""One way to fit a schema: a JSON type, and everything that then applies to the value."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import combinations
from typing import Any

from draftline.errors import OptionError

Schema = Mapping[str, Any]
Schemas = tuple[Schema | bool, ...]
"""A value must fit them all."""

_NUMBER_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
KEYWORDS: dict[str, set[str]] = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": _NUMBER_KEYWORDS,
    "integer": _NUMBER_KEYWORDS,
    "boolean": set(),
    "null": set(),
    "array": {"items", "prefixItems", "additionalItems", "minItems", "maxItems"},
    "object": {
        *("properties", "patternProperties", "additionalProperties", "propertyNames"),
        *("required", "dependentRequired", "minProperties", "maxProperties"),
    },
}
"""For each type, those that are enforced."""
_COUNTED = {"string": "Length", "array": "Items", "object": "Properties"}
_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
# A key that matches more is never written, which keeps the grammar small.
_MOST_PATTERNS_FOR_A_KEY = 2


def scalar_kind(value: object) -> str:
    return next(kind for cls, kind in _KINDS.items() if isinstance(value, cls))


def malformed(keyword: str, value: object) -> OptionError:
    return OptionError(f"a tool's schema is malformed: its {keyword} is {value!r:.60}", "tools")


def read(schema: Schema, keyword: str, expected: Any) -> Any:
    """Some clients write null for a keyword that they leave out."""
    if (value := schema.get(keyword)) is not None and not isinstance(value, expected):
        raise malformed(keyword, value)
    return value


@dataclass(frozen=True)
class Case:
    kind: str
    parts: tuple[Schema, ...] = ()
    """The schemas whose keywords for this type apply."""
    choices: tuple[Any, ...] | None = None
    """The only values, where a const or an enum lists them. Never for an array or an object."""

    def each(self, keyword: str, expected: Any) -> list[Any]:
        values = (read(part, keyword, expected) for part in self.parts)
        return [value for value in values if value is not None]

    @cached_property
    def counts(self) -> tuple[int, int | None]:
        """The fewest and the most characters, items or keys."""
        fewest, most = (
            [int(count) for count in self.each(end + _COUNTED[self.kind], int | float)]
            for end in ("min", "max")
        )
        return max([0, *fewest]), min(most, default=None)

    @cached_property
    def bounds(self) -> dict[str, float]:
        """A number's tightest bound on each side."""
        tightest = {}
        for name, inwards in (("minimum", 1), ("maximum", -1)):
            exclusive, found = f"exclusive{name.title()}", []
            for part in self.parts:
                bound, beyond = (read(part, each, int | float) for each in (name, exclusive))
                if bound is not None:  # in draft 4, a flag makes it exclusive
                    found.append((bound * inwards, beyond is True))
                if beyond is not None and not isinstance(beyond, bool):
                    found.append((beyond * inwards, True))
            if found:
                bound, is_exclusive = max(found)
                tightest[exclusive if is_exclusive else name] = bound * inwards
        return tightest

    @cached_property
    def factors(self) -> list[float]:
        factors = self.each("multipleOf", int | float)
        if any(factor <= 0 for factor in factors):
            raise malformed("multipleOf", min(factors))
        return factors

    def is_empty(self) -> bool:
        """Whether its own limits leave no value."""
        if self.choices is not None:
            return not self.choices
        if self.kind in _COUNTED:
            fewest, most = self.counts
            return most is not None and fewest > most
        if len(self.bounds) < 2:
            return False
        low, high = self.bounds.values()
        if self.kind == "integer":
            return not any(map(self._is_within, (math.ceil(low), math.ceil(low) + 1)))
        return not self._is_within((low + high) / 2)

    def admits(self, value: Any) -> bool:
        """For a scalar. A string's patterns and formats are left to the grammar."""
        if (kind := scalar_kind(value)) != self.kind and (kind, self.kind) != ("integer", "number"):
            return False
        if self.choices is not None and value not in self.choices:
            return False
        if kind == "string":
            fewest, most = self.counts
            return fewest <= len(value) and (most is None or len(value) <= most)
        return kind in ("boolean", "null") or (
            self._is_within(value)
            and not any(Fraction(str(value)) % Fraction(str(factor)) for factor in self.factors)
        )

    def _is_within(self, number: float) -> bool:
        bound = self.bounds.get
        return (
            bound("minimum", number) <= number <= bound("maximum", number)
            and bound("exclusiveMinimum", -math.inf) < number
            and number < bound("exclusiveMaximum", math.inf)
        )

    @cached_property
    def _tuples(self) -> list[tuple[Any, Any]]:
        """For each part, the schemas of its first items, and that of the rest."""
        return [
            (part["items"], part.get("additionalItems"))
            if isinstance(part.get("items"), list | tuple)
            else (read(part, "prefixItems", list | tuple) or (), part.get("items"))
            for part in self.parts
        ]

    @property
    def tuple_length(self) -> int:
        return max((len(first) for first, _ in self._tuples), default=0)

    def item(self, index: int) -> Schemas:
        schemas = (first[index] if index < len(first) else rest for first, rest in self._tuples)
        return tuple(schema for schema in schemas if schema is not None)

    @cached_property
    def required(self) -> dict[str, None]:
        return {str(key): None for keys in self.each("required", list | tuple) for key in keys}

    @cached_property
    def dependencies(self) -> list[tuple[str, str]]:
        """Where the first key is given, the second must be."""
        return [
            (key, str(other))
            for table in self.each("dependentRequired", Mapping)
            for key in table
            for other in read(table, key, list | tuple) or ()
        ]

    @cached_property
    def keys(self) -> dict[str, None]:
        """Those that it names."""
        listed = (key for table in self.each("properties", Mapping) for key in table)
        dependent = (key for pair in self.dependencies for key in pair)
        return dict.fromkeys([*listed, *self.required, *dependent])

    @cached_property
    def key_patterns(self) -> list[str]:
        return [*{p: None for table in self.each("patternProperties", Mapping) for p in table}]

    @cached_property
    def invites_other_keys(self) -> bool:
        """An object that lists its properties gets others only where the schema asks for them."""
        return (
            not self.each("properties", Mapping)
            or any(each is not False for each in self.each("additionalProperties", object))
            or self.counts[0] > len(self.keys)
        )

    def values_of(self, key: str | None) -> Iterator[tuple[tuple[str, ...], Schemas]]:
        """For each set of patterns that a key may match, its value's schemas. None stands for the
        keys that aren't named."""
        fewest = 0 if key is not None or self.invites_other_keys else 1
        for count in range(fewest, _MOST_PATTERNS_FOR_A_KEY + 1):
            for matched in combinations(self.key_patterns, count):
                yield matched, tuple(s for part in self.parts for s in _held_to(part, key, matched))


def _held_to(part: Schema, key: str | None, matched: tuple[str, ...]) -> list[Any]:
    named, by_pattern = part.get("properties") or {}, part.get("patternProperties") or {}
    schemas = [by_pattern[each] for each in matched if each in by_pattern]
    if key in named:
        schemas.append(named[key])
    return [each for each in schemas or [part.get("additionalProperties")] if each is not None]
