"""OpenAI's chat completions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from draftline.api.prompts import EncodedPrompt
from draftline.engine.results import Chunk
from draftline.serve import limits
from draftline.serve.errors import ApiError
from draftline.serve.protocols.choices import ChoicesReply
from draftline.serve.protocols.common import (
    Ask,
    Ending,
    Json,
    List,
    Part,
    Reply,
    Round,
    Strict,
    join_parts,
)
from draftline.serve.protocols.openai_fields import Generation

if TYPE_CHECKING:
    from draftline.serve.model import ServedModel


class CalledFunction(Strict):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(Strict):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | List[Part] | None = None
    name: str | None = None
    tool_calls: List[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = Field(None, description="vLLM's name for reasoning_content")


class Function(Strict):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


class ChatRequest(Generation):
    messages: List[Message] = Field(min_length=1, max_length=limits.MESSAGES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: List[Tool] = Field([])
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field({})
    documents: List[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_format: str | None = None
    reasoning_effort: str | None = None

    def ask(self, model: "ServedModel") -> Ask:
        self.refuse_any_of({"echo": (False,), "add_special_tokens": (False,)})
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        if self.continue_final_message and self.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt can't both be true"
            raise ApiError(message, "continue_final_message")
        for_template = {"documents", "add_generation_prompt", "continue_final_message"}
        as_given = {"tools", "tool_choice", "parallel_tool_calls", "reasoning_effort"}
        return self.make_ask(
            model,
            [[_template_message(entry, index) for index, entry in enumerate(self.messages)]],
            "messages",
            scores=False,
            logprobs=self.top_logprobs if self.logprobs else None,
            chat_template_kwargs=self.model_dump(include=for_template, exclude_none=True)
            | self.chat_template_kwargs,
            reasoning_format=self.reasoning_format or model.reasoning_format,
            **self.model_dump(include=as_given, exclude_none=True),
        )

    def reply(self, model: "ServedModel", prompts: Sequence[EncodedPrompt]) -> Reply:
        return _ChatReply(self, model)


def _template_message(message: Message, index: int) -> Json:
    where = f"messages[{index}].content"
    if message.content is None and message.role != "assistant":
        raise ApiError(f"{where} is missing", where)
    return message.model_dump(exclude={"content"}, exclude_none=True) | {
        "role": "system" if message.role == "developer" else message.role,
        "content": join_parts(message.content or "", where),
    }


class _ChatReply(ChoicesReply):
    _id_prefix = "chatcmpl-"
    _object = "chat.completion"
    _chunk_object = "chat.completion.chunk"

    def _opening_choices(self, first: Round) -> list[Json]:
        return [{"delta": {"role": "assistant", "content": ""}}]

    def _chunk_choices(self, index: int, chunk: Chunk) -> list[Json]:
        parts = {
            "content": chunk.text,
            "reasoning_content": chunk.reasoning,
            "tool_calls": chunk.tool_calls,
        }
        delta = {name: part for name, part in parts.items() if part}
        is_empty = not (delta or self._logprob_of(chunk))
        return [] if is_empty else [{"delta": delta, "logprobs": self._logprobs([chunk])}]

    def _last_choice(self) -> Json:
        return {"delta": {}}

    def _whole_choice(self, ending: Ending) -> Json:
        result = ending.result
        message: Json = {"role": "assistant", "content": result.text, "refusal": None}
        if result.reasoning:
            message["reasoning_content"] = result.reasoning
        if result.tool_calls:
            message |= {"content": result.text or None, "tool_calls": result.tool_calls}
        return {"message": message, "logprobs": self._logprobs(ending.chunks)}

    def _logprobs(self, chunks: Sequence[Chunk]) -> Json | None:
        if not chunks[0].logprob:
            return None
        content = [
            self._describe(entry.token_id, entry.logprob)
            | {"top_logprobs": [self._describe(*other) for other in entry.top.items()]}
            for entry in filter(None, map(self._logprob_of, chunks))
        ]
        return {"content": content, "refusal": None}

    def _describe(self, token: int, logprob: float) -> Json:
        spelling = list(self._vocabulary.token_bytes(token))
        return {"token": self._spell(token), "logprob": logprob, "bytes": spelling}
