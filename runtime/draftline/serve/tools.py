"""How a chat template writes tool calls, and a grammar that holds the model to it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from draftline.errors import DraftlineError
from draftline.sampling.grammar import json_rule
from draftline.serve.errors import ApiError
from draftline.serve.schema import Function
from draftline.text.tokenizer import Tokenizer

_NAME_START = '{"name": "'
_ANY = "(?s:.*)"
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class ToolFormat:
    """A call is {"name": NAME, KEY: ARGUMENTS}. With no tags, it must be the whole answer."""

    key: str
    opening: str = ""
    closing: str = ""

    @property
    def trigger(self) -> str:
        return self.opening or _NAME_START

    def after_name(self) -> str:
        return f'", "{self.key}": '


_FORMATS = (
    ToolFormat("arguments", "<tool_call>", "</tool_call>"),  # Qwen
    ToolFormat("parameters"),  # Llama 3.1 and 3.2
)


def detect_format(tokenizer: Tokenizer) -> ToolFormat | None:
    """Has the template write a call, and reads it back as the model's output would be."""
    function = {"name": "probe", "description": "", "parameters": {"type": "object"}}
    call = {"type": "function", "function": {"name": "probe", "arguments": {"x": 1}}}
    messages: list[dict[str, Any]] = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    try:
        ids = tokenizer.encode_chat(messages, tools=[{"type": "function", "function": function}])
    except DraftlineError:
        return None
    text = tokenizer.decode(ids)
    for form in _FORMATS:
        pieces = (form.opening, f'{_NAME_START}probe{form.after_name()}{{"x": 1}}}}', form.closing)
        if re.search(r"\s*".join(map(re.escape, pieces)), text):
            return form
    return None


def call_grammar(
    form: ToolFormat,
    functions: Sequence[Function],
    *,
    required: bool,
    parallel: bool,
    schema: Mapping[str, Any] | None,
) -> str:
    """Calls, or unless they are `required`, an answer: JSON that fits `schema`, or any text."""
    rules = ["SPACE: /[ \\n]{1,2}/"]
    choices = []
    for index, function in enumerate(functions):
        parameters = {**(function.parameters or _NO_PARAMETERS), "type": "object"}
        rules.append(f"arguments{index}: {json_rule(parameters, strict=bool(function.strict))}")
        choices.append(f"{json.dumps(function.name + form.after_name())} arguments{index}")
    rules.append(f'named: ({" | ".join(choices)}) "}}"')
    trigger, pattern = json.dumps(form.trigger), re.escape(form.trigger).replace("\\ ", " ")
    if form.opening:
        call = f"SPACE? {json.dumps(_NAME_START)} named SPACE? {json.dumps(form.closing)}"
        rules += [f"call: {call}", "rest: call" + f" (SPACE? {trigger} call)*" * parallel]
        pattern = _ANY + pattern
    else:
        rules.append("rest: named")

    if required:
        rules.append(f"start: {trigger} rest")
    elif schema is None:
        rules.append(f"TEXT: /{_ANY}/ & ~/{pattern}{_ANY}/")
        rules += [f"lead[lazy]: /{pattern}/", "start: TEXT | lead rest"]
    elif form.opening:
        rules += [f"answer: {json_rule(schema)}", f"start: answer | {trigger} rest"]
    else:
        raise ApiError(
            "this model writes tool calls as bare JSON, which can't be told from an answer in "
            "response_format; send one of the two, or set tool_choice",
            "response_format",
        )
    return "\n".join(rules)
