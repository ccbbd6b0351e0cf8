"""The rule for an object's members, in any order.

llguidance holds keys to their schema's order, and a model that wants another then loses an
argument. Here a rule's parameter records which keys have been written.
"""

from collections.abc import Callable, Mapping

from draftline.conversation.calls.schema.case import Case
from draftline.conversation.rules import Rules, either

_BITS = 64
"""Of a rule's parameter."""
_MOST_COUNTED = 2**20
"""No answer has more keys."""


def repeated(item: str, between: str, fewest: int, most: int | None) -> str:
    """From `fewest` to `most` of `item`. `most` isn't 0."""
    more = f"{{{max(fewest - 1, 0)},{'' if most is None else most - 1}}}"
    rest = "" if most == 1 else f" ({between} {item}){'*' if more == '{0,}' else more}"
    return f"({item}{rest})" + "?" * (not fewest)


def members_rule(
    rules: Rules,
    case: Case,
    named: Mapping[str, str],
    other: str | None,
    between: str,
    closing: str,
    pass_over: Callable[[str], None],
) -> str | None:
    """`named` has a member's rule for each key that can be written, and `other` is for the keys
    with no name. It takes in the `closing`, and is None where no object fits."""
    named = _without_broken_dependencies(case, named)
    required = [*case.required]
    # Only the optional keys are counted, so that they can't take the required ones' room.
    fewest = max(case.counts[0] - len(required), 0)
    most = None if case.counts[1] is None else case.counts[1] - len(required)
    if any(key not in named for key in required) or (most or 0) < 0:
        return None
    dependent = {key for pair in case.dependencies for key in pair}
    optional = [key for key in named if key not in case.required and most != 0]
    optional.sort(key=lambda key: key not in dependent)
    other = None if most == 0 else other
    if not other and fewest > len(optional):
        return None
    if most is not None and most > (_MOST_COUNTED if other else len(optional) - 1):
        most = None
    if not (required or optional):
        return f"{repeated(other, between, fewest, most)} {closing}" if other else closing
    if fewest > _MOST_COUNTED:
        return None
    members = _Members(rules, between, fewest, most)
    members.require([(key, named[key]) for key in required])
    members.allow([(key, named[key]) for key in optional], other)
    for key, needed in case.dependencies:
        if key in named and needed not in case.required and not members.tie(key, needed):
            pass_over("dependentRequired")
    return members.rule(closing)


def _without_broken_dependencies(case: Case, named: Mapping[str, str]) -> Mapping[str, str]:
    """A key can't be written if one that it needs can't."""
    needed_by: dict[str, list[str]] = {}
    for key, needed in case.dependencies:
        needed_by.setdefault(needed, []).append(key)
    kept, lost = dict(named), [key for key in needed_by if key not in named]
    while lost:
        lost += [key for key in needed_by.get(lost.pop(), ()) if kept.pop(key, None)]
    return kept


class _Members:
    """The parameter has a bit for each key, from the bottom, and counters from the top."""

    def __init__(self, rules: Rules, between: str, fewest: int, most: int | None) -> None:
        # A rule of its own, since llguidance has room for only 65,000 symbols.
        self._between = between and rules.add(between)
        self._rules, self._most = rules, most
        self._rest = self._after_optional = rules.new_name()
        self._bits: dict[str, int] = {}
        self._top = _BITS
        self._ways: list[tuple[str, str, list[str]]] = []
        """A member, the rule that follows it, and its conditions."""
        self._to_end: list[str] = []
        self._has_room: list[str] = []
        self._uncounted = ""
        if fewest or most:
            count = self._counter(highest := max(fewest, most or 0))
            self._after_optional = rules.new_name()
            # llguidance's inlining loses the step unless there are two ways, of two symbols each.
            rules.define(
                f"{self._after_optional}::_",
                f"SPACE? {self._rest}::incr({count}) %if lt({count}, {highest})"
                f" | SPACE? {self._rest}::_ %if ge({count}, {highest})",
            )
            self._to_end.append(f"ge({count}, {fewest})")
            self._has_room += [f"lt({count}, {most})"] if most else []

    def require(self, members: list[tuple[str, str]]) -> None:
        """Those that no bit is left for come in their own order, anywhere among the rest."""
        if len(members) > self._top:
            place = self._counter(len(members))
            members, ordered = members[: self._top], members[self._top :]
            for index, (_, member) in enumerate(ordered):
                self._ways.append(
                    (member, f"{self._rest}::incr({place})", [f"eq({place}, {index})"])
                )
            self._to_end.append(f"eq({place}, {len(ordered)})")
        for key, member in members:
            self._add_once(key, member, self._rest, [])
        self._to_end += [f"is_ones([0:{len(members)}])"] if members else []

    def allow(self, members: list[tuple[str, str]], other: str | None) -> None:
        """Those that no bit is left for may repeat, as the keys with no name may."""
        room = self._top - len(self._bits)
        for key, member in members[:room]:
            self._add_once(key, member, self._after_optional, self._has_room)
        if loose := [member for _, member in members[room:]] + ([other] if other else []):
            any_loose = self._rules.add(either(loose))
            if self._after_optional == self._rest:
                self._uncounted = any_loose
            else:
                self._ways.append((any_loose, f"{self._after_optional}::_", self._has_room))

    def tie(self, key: str, needed: str) -> bool:
        """Makes one key need another, unless a limit on their number could leave no room for it."""
        if self._most or key not in self._bits or needed not in self._bits:
            return False
        self._to_end.append(f"or(bit_clear({self._bits[key]}), bit_set({self._bits[needed]}))")
        return True

    def rule(self, closing: str) -> str:
        rules, between, loose = self._rules, self._between, self._uncounted
        # A loop, since the parser's work on a chain of rules grows with its length.
        run = rules.add(f"({between} {loose})*") if loose else ""
        end = closing + _only_if(self._to_end)
        ways = [f"{member} {run} {then}{_only_if(when)}" for member, then, when in self._ways]
        rules.define(f"{self._rest}::_", "\n | ".join([end, *(f"{between} {w}" for w in ways)]))
        ways += [f"{loose} {run} {self._rest}::_"] if loose else []
        rules.define(f"{(first := rules.new_name())}::_", "\n | ".join([end, *ways]))
        return rules.add(f"{first}::0x0")

    def _add_once(self, key: str, member: str, then: str, conditions: list[str]) -> None:
        bit = self._bits[key] = len(self._bits)
        self._ways.append((member, f"{then}::set_bit({bit})", [f"bit_clear({bit})", *conditions]))

    def _counter(self, most: int) -> str:
        top, self._top = self._top, self._top - most.bit_length()
        return f"[{self._top}:{top}]"


def _only_if(conditions: list[str]) -> str:
    return f" %if {_all(conditions)}" if conditions else ""


def _all(conditions: list[str]) -> str:
    if len(conditions) == 1:
        return conditions[0]
    half = len(conditions) // 2
    return f"and({_all(conditions[:half])}, {_all(conditions[half:])})"
