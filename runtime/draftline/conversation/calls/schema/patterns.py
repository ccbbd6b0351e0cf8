"""A schema's patterns as Lark terminals, for the forms that don't write a string as JSON."""

import re
from collections.abc import Callable
from typing import TypeAlias

from draftline.conversation.rules import ANY_TEXT

_CLASS = r"\[\^?\]?(?:\\.|[^\]\\])*\]?"
_OPENING = r"\(\?[a-zA-Z-]*[:)]|\(\?P?<\w+>"
_LONG_ESCAPE = r"\\[pPxu]\{\w*\}|\\[pP]\w|\\x\w\w|\\u\w{4}"
_TOKEN = re.compile(rf"{_LONG_ESCAPE}|\\.|{_CLASS}|{_OPENING}|\{{[0-9,]+\}}|.", re.DOTALL)
_FLAGS = re.compile(r"\(\?[a-zA-Z-]*\)")
_RESPELLED = {
    **{r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9a-zA-Z_]", r"\W": "[^0-9a-zA-Z_]"},
    **{"/": r"\/", "\n": r"\n", "\r": r"\r", "\\\n": r"\n", "\\": r"\\"},
}
_ANCHORS = {0: ("^", r"\A"), -1: ("$", r"\z")}
_ESCAPES = {"\n": r"\\n", "\r": r"\\r", "\t": r"\\t", "\\": r"\\\\", "'": r"\\'"}
ESCAPED_CHARACTER = rf"(?:[^'\\]|{'|'.join(_ESCAPES.values())})"
"""Of a Python string in single quotes."""
# What Python and llguidance read differently in a class.
_DIALECT = re.compile(r"\[\[|&&|--|~~|\|\|")
_UNLIKE_PYTHON = re.compile(r"\\[pPuU]|\\x\{|[^\x00-\x7f]")
_Item: TypeAlias = "str | tuple[str, list[list[_Item]]]"
"""A token, or a group's opening and its alternatives."""


def whole_match(search: str) -> str:
    """A terminal for the texts in which a schema's pattern is found."""
    return _terminal(search, lambda token: token)


def escaped_match(search: str) -> str | None:
    """The same for what is between Python's single quotes, where that is sure to mean the same."""
    for token in _TOKEN.findall(search):
        is_nested = token[0] == "[" and (
            "[" in token[1:].replace(r"\[", "") or _DIALECT.search(token)
        )
        if is_nested or re.fullmatch(r"\(\?[a-z-]*x[a-z-]*[:)]|\\U|\{", token):
            return None
    return _terminal(search, _or_its_escapes)


def _terminal(search: str, spell: Callable[[str], str]) -> str:
    tokens = _TOKEN.findall(search)
    flags = tokens.pop(0) if tokens and _FLAGS.fullmatch(tokens[0]) else ""
    groups: list[list[list[_Item]]] = [[[]]]
    for token in tokens:
        if token == "|":
            groups[-1].append([])
        elif token[0] == "(" and token[-1] != ")":
            groups.append([[]])
            groups[-2][-1].append((token, groups[-1]))
        elif token == ")" and len(groups) > 1:
            groups.pop()
        else:
            groups[-1][-1].append(token)
    for side in _ANCHORS:
        _open_side(groups[0], side)
    text = _written(groups[0], spell)
    text = re.sub(r"\\?.", lambda each: _RESPELLED.get(each[0], each[0]), text, flags=re.DOTALL)
    return f"/{flags}(?:{text})/"


def _open_side(alternatives: list[list[_Item]], side: int) -> None:
    """Lets any text come before (0) or after (-1) each one that isn't anchored there."""
    for items in alternatives:
        edge = items[side] if items else ""
        if edge in _ANCHORS[side]:
            items[side] = ""
        elif isinstance(edge, tuple) and not (side == 0 and items[1:] and _repeats(items[1])):
            _open_side(edge[1], side)
        else:
            items.insert(len(items) if side else 0, ANY_TEXT)


def _repeats(item: _Item) -> bool:
    return isinstance(item, str) and item.startswith(("?", "*", "+", "{"))


def _written(alternatives: list[list[_Item]], spell: Callable[[str], str]) -> str:
    return "|".join(
        "".join(
            spell(i) if isinstance(i, str) else f"{i[0]}{_written(i[1], spell)})" for i in items
        )
        for items in alternatives
    )


def _or_its_escapes(token: str) -> str:
    if token == ANY_TEXT:
        return f"{ESCAPED_CHARACTER}*"
    if token in ("", *_ANCHORS[0], *_ANCHORS[-1]) or _repeats(token) or token[0] == "(":
        return token
    if token == ".":
        characters = r"[^\n]"
    else:
        characters = (
            token if token[0] == "[" else f"[{re.escape(token) if len(token) == 1 else token}]"
        )
    escapes = [escape for each, escape in _ESCAPES.items() if _holds(characters, each)]
    return "(?:" + "|".join([rf"[{characters}&&[^'\\]]", *escapes]) + ")"


def _holds(characters: str, character: str) -> bool:
    """Whether a class surely does."""
    try:
        return not _UNLIKE_PYTHON.search(characters) and bool(re.fullmatch(characters, character))
    except re.error:
        return False
