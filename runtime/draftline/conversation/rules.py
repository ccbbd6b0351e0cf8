"""Builds a Lark grammar for llguidance."""

import json
import re
from collections.abc import Sequence

ANY_TEXT = "(?s:.*)"
# With no bound on white space, a small model can write it until it runs out of tokens.
SPACE = r"[ \t\r\n]{1,48}"
COMMA = 'SPACE? "," SPACE?'


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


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
        self._terminals: dict[str, str] = {}

    def add(self, body: str, *, lazy: bool = False) -> str:
        """The rule's name. A lazy one ends at its first match."""
        if body not in self._names:
            self._names[body] = self.new_name()
            self.define(self._names[body] + "[lazy]" * lazy, body)
        return self._names[body]

    def terminal(self, body: str) -> str:
        if body not in self._terminals:
            self._terminals[body] = self.new_name().upper()
            self.define(self._terminals[body], body)
        return self._terminals[body]

    def new_name(self) -> str:
        self._lines.append("")
        return f"r{len(self._lines)}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *filter(None, self._lines)])
