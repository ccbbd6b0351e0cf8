"""Renders a checkpoint's chat template as transformers does, in a sandbox."""

import json
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from draftline.errors import BundleError, PromptError
from draftline.text import metered

Message = Mapping[str, Any]


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
        self._special_tokens = special_tokens

    def render(self, messages: Sequence[Message], /, **variables: object) -> str:
        """With `continue_final_message`, the text ends where that message's does."""
        if variables.pop("continue_final_message", False):
            return self._render_open_ended(messages, variables)
        template = self.compiled
        given = {**self._special_tokens, **self._defaults, **variables, "messages": messages}
        try:
            return metered.render(template, given)
        except Exception as error:  # a template is a program, and can fail in any way
            raise PromptError(f"the chat template refused the messages: {error}") from error

    def _render_open_ended(self, messages: Sequence[Message], variables: dict[str, object]) -> str:
        *earlier, last = messages
        end, content = secrets.token_hex(), last["content"]
        marked = (
            content + end if isinstance(content, str) else [*content, {"type": "text", "text": end}]
        )
        variables |= {"add_generation_prompt": False}
        text, found, _ = self.render(
            [*earlier, {**last, "content": marked}], **variables
        ).partition(end)
        if not found:
            raise PromptError("the chat template drops the last message, so it can't be continued")
        return text

    @cached_property
    def compiled(self) -> Template:
        environment = metered.MeteredEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            return environment.compile_metered(self.source)
        except TemplateSyntaxError as error:
            raise BundleError(f"the chat template fails at line {error.lineno}: {error}") from error


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: object, **settings: Any) -> str:
    """Jinja's own filter escapes HTML, which changes a prompt."""
    return json.dumps(value, **{"ensure_ascii": False, **settings})


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)
