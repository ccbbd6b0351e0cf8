"""What an answer may hold: thoughts, and then text, JSON or calls. Its grammar follows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from draftline.conversation.calls import TAGGED_JSON
from draftline.conversation.calls.form import Form
from draftline.conversation.calls.json_calls import BareJsonCalls
from draftline.conversation.rules import ANY_TEXT, SPACE, Rules, either, literal, pattern
from draftline.conversation.thoughts import Thinking
from draftline.conversation.tools import Tools
from draftline.errors import OptionError
from draftline.sampling.grammar import json_grammar, json_rule


@dataclass(frozen=True)
class AnswerShape:
    tools: Tools | None = None
    form: Form = TAGGED_JSON
    schema: Mapping[str, Any] | None = None
    thinking: Thinking | None = None
    """None where thoughts aren't told apart from text."""
    is_thinking: bool = False
    """The prompt has opened a thought."""
    may_think: bool = False
    """Whether a grammar leaves room for one."""
    thinks_aloud: bool = False
    """Whether the thought stays in the text."""
    begun: str = ""
    """The start of the answer, where the prompt ends with it."""

    @property
    def markers(self) -> list[str]:
        return [*(self.form.markers if self.tools else ()), *(self.thinking or ())]

    def grammar(self) -> str | None:
        if not self.tools and self.schema is None:
            return None
        if not (self.tools or self.may_think or self.is_thinking):
            return json_grammar(self.schema or {})
        rules = Rules()
        try:
            body = rules.add(self._body(rules))
        except (AttributeError, LookupError, RecursionError, TypeError) as error:
            message = f"a tool's schema is malformed, or its references nest too deeply ({error})"
            raise OptionError(message, "tools") from error
        if not (self.thinking and (self.may_think or self.is_thinking)):
            return rules.grammar(body)
        opening, closing = map(pattern, self.thinking)
        start = "" if self.is_thinking else f"({SPACE})?{opening}"
        thought = rules.add(f"/{start}{ANY_TEXT}{closing}/", lazy=True)
        return rules.grammar(f"({thought} SPACE?){'' if self.is_thinking else '?'} {body}")

    def _body(self, rules: Rules) -> str:
        answer = None if self.schema is None else rules.add(json_rule(self.schema))
        if not (tools := self.tools):
            return answer or ""
        form, functions = self.form, list(tools.callable.values())
        calls = form.rule(rules, functions, tools.parallel)
        is_bare = isinstance(form, BareJsonCalls)
        only_calls = calls if is_bare else f"{literal(form.opening)} {calls}"
        if tools.required:
            return only_calls
        if answer and is_bare:
            raise OptionError(
                "this model writes tool calls as bare JSON, which can't be told from an answer "
                "that fits a schema; send one of the two, or set tool_choice",
                "json_schema",
            )
        if answer:
            return either([answer, only_calls])
        no_thought = ""
        if self.thinking and self.may_think:
            no_thought = f" & ~/({SPACE})?{pattern(self.thinking.opening)}{ANY_TEXT}/"
        if isinstance(form, BareJsonCalls):
            trigger = form.start_pattern(list(tools.callable))
        else:
            trigger = ANY_TEXT + pattern(form.opening)
            calls = f"{rules.add(rules.terminal(f'/{trigger}/{no_thought}'), lazy=True)} {calls}"
        text = rules.terminal(f"/{ANY_TEXT}/ & ~/{trigger}{ANY_TEXT}/{no_thought}")
        return either([text, calls])
