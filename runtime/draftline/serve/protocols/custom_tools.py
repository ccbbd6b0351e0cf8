"""OpenAI's custom tools, which take free text. The model calls each as a function of one string."""

import json
import logging
import re
from typing import Any, Literal

from draftline.serve.protocols.common import Json, Strict, function_tool

_log = logging.getLogger(__name__)
_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_HALF_A_PAIR = r"\\u[dD][89abAB][0-9a-fA-F]{2}"
# A string's whole characters. The first half of a pair waits for what follows it.
_WHOLE = re.compile(
    rf'(?:[^"\\]|\\[^u]|{_HALF_A_PAIR}(?=[^\\]|\\[^u]|\\u.{{4}})|(?!{_HALF_A_PAIR})\\u.{{4}})*'
)


class CustomGrammar(Strict):
    syntax: Literal["lark", "regex"] | None = None
    definition: str = ""


class CustomFormat(CustomGrammar):
    type: Literal["text", "grammar"]
    grammar: CustomGrammar | None = None
    """Where chat has the other two fields."""


def custom_tool(name: str | None, description: str | None, form: CustomFormat | None) -> Json:
    text: dict[str, Any] = {"type": "string"}
    grammar = form and (form.grammar or form)
    if grammar and grammar.syntax == "regex":
        text["pattern"] = f"^(?:{grammar.definition})$"
    elif grammar and grammar.syntax:
        _log.warning("a custom tool's Lark grammar is shown to the model, and can't be enforced")
        text["description"] = f"It follows this Lark grammar:\n{grammar.definition}"
    parameters = {
        "type": "object",
        "properties": {"input": text},
        "required": ["input"],
        "additionalProperties": False,
    }
    strict = "pattern" in text or None
    return function_tool(name, description=description, parameters=parameters, strict=strict)


class InputReader:
    """Takes such a call's arguments as they stream, and gives the text in them."""

    def __init__(self) -> None:
        self._unread = ""
        self._has_begun = False

    def push(self, arguments: str) -> str:
        self._unread += arguments
        if not self._has_begun:
            if not (opening := _OPENING.match(self._unread)):
                return ""
            self._has_begun, self._unread = True, self._unread[opening.end() :]
        end = len(whole[0]) if (whole := _WHOLE.match(self._unread)) else 0
        written, self._unread = self._unread[:end], self._unread[end:]
        return str(json.loads(f'"{written}"', strict=False))
