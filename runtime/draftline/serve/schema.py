"""The fields of a request. `Options` checks the ranges."""

from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, create_model

from draftline.inputs.options import Options
from draftline.serve import limits
from draftline.serve.errors import ApiError

_Item = TypeVar("_Item")
_List = Annotated[list[_Item], Field(fail_fast=True)]
_Stop = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]

# Fields of OpenAI, vLLM and llama.cpp that would change an answer, and the values that don't.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "continue_final_message": (False,),
    "dry_multiplier": (0,),
    "echo": (False,),
    "function_call": ("none",),
    "functions": ([],),
    "grammar": ("",),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "ignore_eos": (False,),
    "include_stop_str_in_output": (False,),
    "json_schema": (),
    "min_tokens": (0,),
    "mirostat": (0,),
    "modalities": (["text"],),
    "moderation": (),
    "n": (1,),
    "prompt_logprobs": (),
    "reasoning_effort": ("none",),
    "stop_token_ids": ([],),
    "structured_outputs": (),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
    "xtc_probability": (0,),
}


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class Part(_Strict):
    type: str
    text: str | None = None


class CalledFunction(_Strict):
    name: str
    arguments: str


class ToolCall(_Strict):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | _List[Part] | None = None
    name: str | None = None
    tool_calls: _List[ToolCall] | None = None
    tool_call_id: str | None = None


class Function(_Strict):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(_Strict):
    type: Literal["function"]
    function: Function


class JsonSchema(_Strict):
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema", description="llama.cpp's form")


class Prediction(_Strict):
    type: Literal["content"]
    content: str | _List[Part]


class StreamOptions(_Strict):
    include_usage: bool | None = None


_TRANSLATED = ("max_tokens", "top_k", "repetition_penalty", "logit_bias", "stop", "logprobs")
_IN_ANOTHER_FORM = ("json_schema", "prediction")
PLAIN_OPTIONS: dict[str, Any] = {
    option.name: (option.type, option.default)
    for option in fields(Options)
    if option.name not in _TRANSLATED + _IN_ANOTHER_FORM
}
"""The options that a request states just as `Options` does, with their types and defaults."""

if TYPE_CHECKING:
    _PlainOptions = _Strict
else:
    _PlainOptions = create_model("PlainOptions", __base__=_Strict, **PLAIN_OPTIONS)


class Generation(_PlainOptions):
    """What both routes take."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float = 1.0  # OpenAI's default
    top_k: int | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float = Field(1.0, description="llama.cpp's name for repetition_penalty")
    logit_bias: dict[str, Any] | None = None
    stop: _Stop | Annotated[_List[_Stop], Field(max_length=limits.STOPS)] | None = None
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
    include_stats: bool = False

    def refuse_unsupported(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
                raise ApiError(
                    f"{name} can't be {value!r:.60} on this service; leave it out",
                    name,
                    code="unsupported_parameter",
                )


class ChatRequest(Generation):
    messages: _List[Message] = Field(min_length=1, max_length=limits.MESSAGES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: _List[Tool] = Field([], max_length=limits.TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field({})


class CompletionRequest(Generation):
    prompt: str | _List[int] | _List[str] | _List[_List[int]]
    max_tokens: int | None = 16
    logprobs: int | None = None
