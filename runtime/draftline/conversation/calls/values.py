"""Grammar rules for a tool's arguments, with keys in any order and any spacing."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from draftline.conversation.calls.literals import to_json
from draftline.conversation.calls.members import members_rule, repeated
from draftline.conversation.calls.schema.case import Case, Schemas
from draftline.conversation.calls.schema.formats import FORMATS
from draftline.conversation.calls.schema.patterns import whole_match
from draftline.conversation.calls.schema.tool_schema import ANYTHING, ToolSchema
from draftline.conversation.rules import ANY_TEXT, COMMA, Rules, either, literal, pattern
from draftline.errors import OptionError
from draftline.sampling.grammar import json_rule

_CHARACTERS_IN_A_STEP = 16
_LONGEST = 2**31 - 2
"""The largest count that llguidance reads. No answer is as long."""


class Key(NamedTuple):
    """What one member's key may be."""

    name: str | None
    """None for any key but those that are `taken`."""
    taken: Collection[str]
    limit: str | None
    """A terminal that its text must match."""


Member = Callable[[Key, Schemas], str | None]


class JsonValues:
    """Subclasses are for the forms that aren't JSON. A rule is None where no value fits."""

    constants: ClassVar[Mapping[bool | None, Sequence[str]]] = {
        True: ["true"],
        False: ["false"],
        None: ["null"],
    }

    def __init__(self, rules: Rules, schema: ToolSchema) -> None:
        self.rules = rules
        self.schema = schema
        self._values: dict[tuple[int, ...], str | None] = {}
        self._choices: dict[object, tuple[Sequence[Any], str | None]] = {}
        """With the values, so that their id isn't used again."""
        self._containers: dict[tuple[object, ...], str | None] = {}

    def arguments(self) -> str:
        return self._possible(self.value((self.schema.root,)))

    def bare_arguments(self, member: Member, between: str, closing: str) -> str:
        """Up to and with `closing`, for a form that writes the outermost keys its own way."""
        objects = (case for case in self.schema.cases((self.schema.root,)) if case.kind == "object")
        return self._possible(
            self.any_of([self._members(c, member, between, closing) for c in objects])
        )

    def value(self, schemas: Schemas) -> str | None:
        schemas = self.schema.essential(schemas)
        if (identity := tuple(map(id, schemas))) not in self._values:
            if (branches := self.schema.branches(schemas)) is not None:
                ways = [self.value((branch,)) for branch in branches]
            else:
                ways = [self.case(case) for case in self.schema.cases(schemas)]
            self._values[identity] = self.any_of(ways)
        return self._values[identity]

    def case(self, case: Case) -> str | None:
        if case.kind in ("array", "object"):
            return self._container(case)
        if case.kind == "string" and case.choices is None:
            return self.string(case)
        if case.kind == "string" and self.searches(case):
            # Only the grammar can match a pattern within the limit on time.
            return self.quoted(self.text(case))
        if case.choices is not None or case.kind in ("boolean", "null"):
            return self.listed(case)
        factors = [{"multipleOf": factor} for factor in case.factors]
        return self._json({"type": case.kind, **case.bounds}, factors)

    def listed(self, case: Case) -> str | None:
        """A terminal for each way to write each value, where the values are few."""
        fixed: dict[str, tuple[Any, ...]] = {"boolean": (True, False), "null": (None,)}
        values = case.choices or fixed.get(case.kind, ())
        return self._choice(values, self._scalar_spellings)

    def string(self, case: Case) -> str | None:
        fewest, most = case.counts
        lengths = {"minLength": fewest} if fewest else {}
        lengths |= {} if most is None or most > _LONGEST else {"maxLength": most}
        searches = [{keyword: value} for keyword, value in self.searches(case)]
        return self._json({"type": "string", **lengths}, searches)

    def spellings(self, text: str) -> list[str]:
        return [to_json(text)]

    def quoted(self, text: str | None) -> str:
        """A terminal for a string that needs no escape, from one for its text."""
        plain = self.all_of([text, r'/[^"\\\x00-\x1f]*/'])
        return self.terminal(f'/"/ {plain} /"/')

    def any_key(self, *, has_rivals: bool) -> str:
        """Beside keys that are taken, it has no escape that could disguise one of them."""
        escapes = r'["\\bfnrt]' + ("" if has_rivals else r"|\/|u00[01][0-9a-fA-F]")
        return rf'/"([^"\\\x00-\x1f]|\\({escapes}))*"/'

    def member(self, key: Key, schemas: Schemas) -> str | None:
        free = self.any_key(has_rivals=bool(key.taken))
        written, value = self.key(key, self.spellings, self.quoted, free), self.value(schemas)
        return written and value and f"{written} {self.sign(':')} {value}"

    def key(
        self,
        key: Key,
        spellings: Callable[[str], list[str]],
        enclosed: Callable[[str], str],
        free: str,
    ) -> str | None:
        """From a form's ways to write a given key, one that matches a terminal, and any key."""
        if key.name is not None and not spellings(key.name):
            return None
        written = free if key.name is None else self.one_of(spellings(key.name))
        taken = [text for name in key.taken for text in spellings(name)]
        return self.all_of(
            [
                written,
                key.limit and enclosed(key.limit),
                f"~{self.one_of(taken)}" if taken else None,
            ]
        )

    def sign(self, text: str) -> str:
        return self.rules.add(f"SPACE? {literal(text)} SPACE?")

    def searches(self, case: Case) -> list[tuple[str, str]]:
        """A string's formats and patterns that can be enforced."""
        given = [(k, value) for k in ("format", "pattern") for value in case.each(k, str)]
        return [each for each in given if self.schema.enforces(*each)]

    def text(self, case: Case) -> str | None:
        """A terminal for a string's own characters. None where they may be any."""
        limits: list[str | None] = [
            self.terminal(f"/{FORMATS[value]}/") if keyword == "format" else self._search(value)
            for keyword, value in self.searches(case)
        ]
        if case.choices is not None:
            limits.append(self._choice(case.choices, _as_it_is))
        elif case.counts != (0, None):
            limits.append(f"/(?s:.){length(case)}/")
        return self.all_of(limits) if limits else None

    def counted_up_to(self, case: Case, end: str) -> str:
        """For a lazy rule: a string with only limits on its length, and the expression `end`.

        To intersect the count with a text that lacks `end` would exhaust llguidance's lexer.
        """
        fewest = case.counts[0]
        too_short = not_starting(f"/(?s:.){{0,{fewest - 1}}}{end}/") if fewest else None
        return self.all_of([f"/(?s:.){length(case)}{end}/", too_short])

    def without(self, mark: str) -> str:
        return self.terminal(f"/{ANY_TEXT}/ & {not_starting(f'/{ANY_TEXT}{pattern(mark)}/')}")

    def one_of(self, texts: Sequence[str]) -> str:
        return self.terminal(" | ".join(map(literal, texts)))

    def all_of(self, terminals: Sequence[str | None]) -> str:
        given = [terminal for terminal in terminals if terminal]
        return given[0] if len(given) == 1 else self.terminal(" & ".join(given))

    def any_of(self, ways: Sequence[str | None]) -> str | None:
        possible = [*dict.fromkeys(filter(None, ways))]
        return self.rules.add(self._paid(either(possible))) if possible else None

    def terminal(self, body: str) -> str:
        return self.rules.terminal(self._paid(body))

    def _paid(self, body: str) -> str:
        self.schema.budget.spend(1 + len(body) // _CHARACTERS_IN_A_STEP)
        return body

    def _possible(self, rule: str | None) -> str:
        if rule is None:
            raise OptionError(f"no arguments can fit the schema of '{self.schema.name}'", "tools")
        return rule

    def _json(self, schema: dict[str, Any], more: list[dict[str, Any]]) -> str:
        return self.rules.add(self._paid(json_rule(schema | ({"allOf": more} if more else {}))))

    def _search(self, search: str) -> str:
        return self.terminal(whole_match(search))

    def _choice(self, values: Sequence[Any], spell: Callable[[Any], Sequence[str]]) -> str | None:
        """Made once for each list, since a long enum may be referred to many times."""
        if (identity := (id(values), spell)) not in self._choices:
            texts = [text for value in values for text in spell(value)]
            self._choices[identity] = values, self.one_of(texts) if texts else None
        return self._choices[identity][1]

    def _scalar_spellings(self, value: Any) -> Sequence[str]:
        if isinstance(value, str):
            return self.spellings(value)
        if value is None or isinstance(value, bool):
            return self.constants[value]
        return [to_json(value)]

    def _container(self, case: Case) -> str | None:
        """It is named before it is built, since it may hold itself."""
        if (identity := (case.kind, *sorted(map(id, case.parts)))) not in self._containers:
            self._containers[identity] = name = self.rules.new_name()
            if case.kind == "array":
                opening, rest = '"["', self._items(case, 'SPACE? "]"')
            else:
                opening, rest = '"{"', self._members(case, self.member, COMMA, 'SPACE? "}"')
            if rest is None:  # it is still defined, in case it has referred to itself
                self._containers[identity] = None
            self.rules.define(name, f"{opening} SPACE? {rest or name}")
        return self._containers[identity]

    def _items(self, case: Case, closing: str) -> str | None:
        (fewest, most), fixed = case.counts, case.tuple_length
        items: list[str] = []
        most = None if most is None or most > _LONGEST else most
        while len(items) <= fixed and len(items) != most:
            self.schema.budget.spend(len(case.parts))
            if item := self.value(case.item(len(items))):
                items.append(item)
            else:
                most = len(items)
        if most is not None and fewest > most:
            return None
        rest = ""
        if len(items) > fixed:
            more = None if most is None else most - fixed
            rest = repeated(items.pop(), COMMA, max(fewest - fixed, 1), more)
        for index in reversed(range(len(items))):
            after = rest and f"({COMMA} {rest})" + "?" * (fewest <= index + 1)
            rest = self.rules.add(f"{items[index]} {after}")
        return f"({rest}){'' if fewest else '?'} {closing}" if rest else closing

    def _members(self, case: Case, member: Member, between: str, closing: str) -> str | None:
        names = self.schema.cases(tuple(case.each("propertyNames", object)))
        strings = [each for each in names if each.kind == "string"]
        texts = [*map(self.text, strings)]
        allowed = self.terminal(" | ".join(filter(None, texts))) if texts and all(texts) else None
        searches = {
            search: self._search(search)
            for search in case.key_patterns
            if self.schema.enforces("patternProperties", search)
        }

        def rule(name: str | None) -> str | None:
            if names is not ANYTHING and not any(name is None or s.admits(name) for s in strings):
                return None
            ways = []
            for matched, schemas in case.values_of(name):
                self.schema.budget.spend(len(case.parts) + len(case.key_patterns))
                limits = [allowed] if allowed else []
                limits += [t if search in matched else f"~{t}" for search, t in searches.items()]
                limit = self.all_of([f"/{ANY_TEXT}/", *limits]) if limits else None
                ways.append(member(Key(name, case.keys if name is None else (), limit), schemas))
            return self.any_of(ways)

        named = {name: found for name in case.keys if (found := rule(name))}
        return members_rule(
            self.rules, case, named, rule(None), between, closing, self.schema.pass_over
        )


class LiteralValues(JsonValues):
    """Templates print a null, and often a boolean, as Python does."""

    constants: ClassVar[Mapping[bool | None, Sequence[str]]] = {
        True: ["true", "True"],
        False: ["false", "False"],
        None: ["null", "None"],
    }


def not_starting(start: str) -> str:
    """A terminal's condition. Any bytes follow `start`, written as what isn't nothing: with any
    text, llguidance would search all the longer texts to learn that none is left."""
    return rf"~({start} ~/[^\s\S]/)"


def _as_it_is(text: str) -> list[str]:
    return [text]


def length(case: Case) -> str:
    """How often a string's character repeats, in a regular expression."""
    fewest, most = case.counts
    return f"{{{fewest},{'' if most is None or most > _LONGEST else most}}}"
