"""What a chat template can do, learned by having it write small conversations."""

import json
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from draftline.conversation.answer_shape import AnswerShape
from draftline.conversation.calls import FORMS, TAGGED_JSON
from draftline.conversation.calls.form import Form
from draftline.conversation.splitter import Splitter
from draftline.conversation.thoughts import THINKING_MARKS, Thinking
from draftline.conversation.tools import Function, Tools
from draftline.errors import PromptError
from draftline.text.chat import ChatTemplate, Message

_SCHEMA = {"type": "object", "properties": {"count": {"type": "integer", "description": ""}}}
_FUNCTION = {"name": "probe", "description": "", "parameters": {**_SCHEMA, "required": ["count"]}}
_TOOLS = Tools(
    [{"type": "function", "function": _FUNCTION}],
    {"probe": Function("probe", _SCHEMA)},
    False,
    True,
)
_ARGUMENTS, _ID = {"count": 7}, "probe1234"


def _said(role: str, **fields: object) -> dict[str, Any]:
    return {"role": role, "content": f"said-by-{role}", **fields}


_USER, _ASSISTANT, _SYSTEM = map(_said, ("user", "assistant", "system"))
_LATER_SYSTEM = {"role": "system", "content": "said-later"}


class Traits:
    def __init__(self, template: ChatTemplate, added_tokens: Collection[str] = ()) -> None:
        """`added_tokens` are the tokenizer's, which can show marks that the template doesn't."""
        self._template = template
        self._added_tokens = added_tokens

    @cached_property
    def needs_parts(self) -> bool:
        """Whether it reads a message's content only as a list of parts."""
        plain, parted = (self._try([message]) for message in (_USER, with_parts(_USER)))
        return _USER["content"] not in plain and _USER["content"] in parted

    @cached_property
    def takes_system(self) -> bool:
        return self._shows(_SYSTEM, _USER)

    @cached_property
    def keeps_system(self) -> bool:
        """Some of Mistral's write it only when the user has the last word."""
        text = self._render([_SYSTEM, _USER, _ASSISTANT], add_generation_prompt=False)
        return _SYSTEM["content"] in text

    @cached_property
    def takes_later_system(self) -> bool:
        return self._shows(_SYSTEM, _LATER_SYSTEM, _USER) and self._shows(
            _USER, _ASSISTANT, _LATER_SYSTEM, {"role": "user", "content": "said-last"}
        )

    @cached_property
    def form(self) -> Form:
        hinted = (f for f in FORMS.values() if f.hint and f.hint in self._template.source)
        return self._written_form[0] or next(hinted, TAGGED_JSON)

    @property
    def writes_calls(self) -> bool:
        return self._written_form[0] is not None

    @property
    def needs_arguments_as_text(self) -> bool:
        return self._written_form[1]

    @cached_property
    def lists_tools(self) -> bool:
        """One that teaches a form which isn't known here doesn't count."""
        return self._knows_tools and "probe" in self._render([_USER], tools=_TOOLS.listed)

    @cached_property
    def lists_system_tools(self) -> bool:
        """Phi's takes them as JSON, in the system message's `tools`."""
        return self._knows_tools and "probe" in self._render([_SYSTEM | {"tools": "probe"}, _USER])

    @cached_property
    def shows_results(self) -> bool:
        """Many print any role's name, though their model has never seen this one."""
        if not (self.writes_calls or self.lists_tools):
            return False
        calling = self._calling(self.needs_arguments_as_text) if self.writes_calls else _ASSISTANT
        result = _said("tool", tool_call_id=_ID, name="probe")
        return result["content"] in self._render([_USER, calling, result], tools=_TOOLS.listed)

    def accepts(self, **variables: object) -> bool:
        return bool(self._render([_USER], **variables))

    @cached_property
    def thinking(self) -> Thinking | None:
        source = self._template.source
        return next((marks for marks in THINKING_MARKS if any(m in source for m in marks)), None)

    @property
    def _knows_tools(self) -> bool:
        return self.writes_calls or bool(self.form.hint and self.form.hint in self._template.source)

    @cached_property
    def _written_form(self) -> tuple[Form | None, bool]:
        for as_text in (False, True):
            messages = [_USER, self._calling(as_text)]
            text = self._render(messages, tools=_TOOLS.listed, add_generation_prompt=False)
            text = text.rpartition(_USER["content"])[2]
            for form in FORMS.values():
                if (start := text.find(form.opening or "{")) >= 0 and _reads(form, text[start:]):
                    return form, as_text
        return None, False

    def _calling(self, as_text: bool) -> Message:
        function = {"name": "probe", "arguments": json.dumps(_ARGUMENTS) if as_text else _ARGUMENTS}
        call = {"id": _ID, "type": "function", "function": function}
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    def _shows(self, *messages: Message) -> bool:
        text = self._render(messages)
        places = [text.find(message["content"]) for message in messages]
        return min(places) >= 0 and places == sorted(places)

    def _render(self, messages: Sequence[Message], **variables: object) -> str:
        return self._try(
            [*map(with_parts, messages)] if self.needs_parts else messages, **variables
        )

    def _try(self, messages: Sequence[Message], **variables: object) -> str:
        try:
            return self._template.render(messages, **variables)
        except PromptError:
            return ""


def with_parts(message: Message) -> dict[str, Any]:
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def _reads(form: Form, text: str) -> bool:
    splitter = Splitter(AnswerShape(_TOOLS, form))
    calls = splitter.push(text).tool_calls
    return splitter.ended_on_call and json.loads(calls[0]["function"]["arguments"]) == _ARGUMENTS
