"""Anthropic's messages."""

import json
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from draftline.api.prompts import EncodedPrompt
from draftline.conversation.tools import MOST_TOOLS
from draftline.inputs.options import Options
from draftline.serve import limits
from draftline.serve.errors import ApiError
from draftline.serve.protocols.common import (
    Ask,
    Ending,
    Json,
    List,
    Part,
    Piece,
    Question,
    Reply,
    Round,
    Stops,
    Strict,
    function_tool,
    join_parts,
    note_unused_tool,
    pieces_of,
)

if TYPE_CHECKING:
    from draftline.serve.model import ServedModel

# Claude Code's system prompt opens with this line, which varies and would defeat the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_UNSUPPORTED: dict[str, tuple[object, ...]] = {"container": (), "mcp_servers": ([],)}
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Block(Part):
    thinking: str = ""
    id: str | None = None
    name: str = ""
    input: dict[str, Any] = Field(default={})
    tool_use_id: str | None = None
    content: str | List[Part] | None = None
    is_error: bool | None = None


class Turn(Strict):
    role: Literal["user", "assistant", "system"]
    content: str | List[Block]


class AnthropicTool(Strict):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Strict):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputFormat(Strict):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Strict):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesRequest(Question):
    messages: List[Turn] = Field(min_length=1, max_length=limits.MESSAGES)
    system: str | List[Part] = ""
    max_tokens: int | None = None
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    stop_sequences: Stops = Field([])
    tools: List[AnthropicTool] = Field([], max_length=MOST_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    chat_template_kwargs: dict[str, Any] = Field({})

    def ask(self, model: "ServedModel") -> Ask:
        self.refuse_any_of(_UNSUPPORTED)
        every = (m for index, turn in enumerate(self.messages) for m in _messages(turn, index))
        if len(messages := list(islice(every, limits.MESSAGES + 1))) > limits.MESSAGES:
            problem = f"there can be {limits.MESSAGES} messages, counting each tool's result as one"
            raise ApiError(problem, "messages")
        if system := self._system_text():
            messages.insert(0, {"role": "system", "content": system})
        effort, choice = self.output_config.effort, self.tool_choice
        if self.thinking:
            effort = "none" if self.thinking.type == "disabled" else effort or "medium"
        # An assistant's turn at the end is the start of the answer.
        is_begun = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        wanted, named = self.output_config.format or self.output_format, {"name": choice.name}
        choices: dict[str, Any] = {"any": "required", "tool": named}
        options = Options(
            **self.model_dump(include={"max_tokens", "temperature", "top_p"}),
            top_k=self.top_k or None,
            stop=[stop for stop in self.stop_sequences if stop] or None,
            tools=list(self._tools()),
            tool_choice=choices.get(choice.type, choice.type),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            json_schema=wanted.schema_ if wanted else None,
            chat_template_kwargs={"continue_final_message": is_begun, **self.chat_template_kwargs},
            reasoning_format="auto",
            reasoning_effort=effort,
        )
        return Ask([messages], options, "messages")

    def reply(self, model: "ServedModel", prompts: Sequence[EncodedPrompt]) -> Reply:
        return _MessageReply(model.name, len(prompts[0].tokens))

    def _system_text(self) -> str:
        blocks = [self.system] if isinstance(self.system, str) else self.system
        texts = [text if isinstance(text, str) else join_parts([text], "system") for text in blocks]
        texts = [t.partition("\n")[2] if t.startswith(_BILLING_HEADER) else t for t in texts]
        return "\n\n".join(filter(None, texts))

    def _tools(self) -> Iterator[Json]:
        for index, tool in enumerate(self.tools):
            if tool.type in (None, "custom"):
                yield function_tool(
                    tool.name,
                    description=tool.description,
                    parameters=tool.input_schema,
                    strict=tool.strict,
                )
            else:
                note_unused_tool(index, str(tool.type))


def _messages(turn: Turn, index: int) -> Iterator[Json]:
    """A tool's result is a message of its own, before the rest of its turn."""
    blocks = (
        [Block(type="text", text=turn.content)] if isinstance(turn.content, str) else turn.content
    )
    message: Json = {"role": turn.role}
    texts = []
    for number, block in enumerate(blocks):
        where = f"messages[{index}].content[{number}]"
        if block.type == "tool_result":
            content = "Error: " * bool(block.is_error) + join_parts(
                block.content or "", f"{where}.content"
            )
            yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
        elif block.type == "tool_use":
            call = function_tool(block.name, arguments=block.input) | {"id": block.id}
            message.setdefault("tool_calls", []).append(call)
        elif block.type == "thinking":
            message["reasoning_content"] = message.get("reasoning_content", "") + block.thinking
        elif block.type == "text":
            texts.append(block.text or "")
        elif block.type != "redacted_thinking":  # which only its own vendor can read
            problem = f"{where} is of type {block.type!r:.40}, and this model reads only text"
            raise ApiError(problem, where)
    if texts or len(message) > 1 or not blocks:
        yield message | {"content": "\n\n".join(texts)}


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    # Claude Code compacts its conversation on these words.
    words = "prompt is too long: " * (error.code == "context_length_exceeded")
    return {"type": "error", "error": {"type": kind, "message": f"{words}{error}"}}


class _MessageReply(Reply):
    names_events = True

    def __init__(self, model: str, prompt_tokens: int) -> None:
        self.id = f"msg_{secrets.token_hex(12)}"
        self._head = {"id": self.id, "type": "message", "role": "assistant", "model": model}
        self._prompt_tokens = prompt_tokens
        self._blocks: list[tuple[Piece, list[str]]] = []
        """Each one's first piece, and all its text."""

    def first_events(self) -> Iterator[Json]:
        usage = {"input_tokens": self._prompt_tokens, "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": self._head | empty}

    def events(self, round_: Round | Ending) -> Iterator[Json]:
        for piece in pieces_of(round_.chunks):
            if piece.new_call or not self._blocks or self._blocks[-1][0].kind != piece.kind:
                yield from self._close_block()
                self._blocks.append((piece, []))
                yield self._of_block("start", content_block=_block(piece, ""))
            if piece.text:
                self._blocks[-1][1].append(piece.text)
                kind, key = _DELTAS[piece.kind]
                yield self._of_block("delta", delta={"type": kind, key: piece.text})

    def end_events(self, ending: Ending) -> Iterator[Json]:
        yield from self._close_block()
        yield {"type": "message_delta", "delta": _stop(ending), "usage": _usage(ending)}
        yield {"type": "message_stop"}

    def whole(self, endings: Sequence[Ending]) -> Json:
        list(self.events(ending := endings[0]))
        content = [_block(piece, "".join(texts)) for piece, texts in self._blocks]
        return self._head | _stop(ending) | {"content": content, "usage": _usage(ending)}

    def error_event(self, error: ApiError) -> Json:
        return error_body(error)

    def _close_block(self) -> Iterator[Json]:
        if self._blocks:
            yield self._of_block("stop")

    def _of_block(self, kind: str, **fields: object) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self._blocks) - 1, **fields}


def _block(first: Piece, text: str) -> Json:
    if call := first.new_call:
        arguments = {}
        with suppress(ValueError):  # the answer was cut inside them, and `stop_reason` says so
            arguments = json.loads(text)
        return {
            "type": "tool_use",
            "id": call["id"],
            "name": call["function"]["name"],
            "input": arguments,
        }
    if first.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _stop(ending: Ending) -> Json:
    reasons = {"length": "max_tokens", "tool_calls": "tool_use"}
    reason = reasons.get(
        ending.result.finish_reason, "stop_sequence" if ending.stop else "end_turn"
    )
    return {"stop_reason": reason, "stop_sequence": ending.stop}


def _usage(ending: Ending) -> Json:
    stats = ending.result.stats
    return {
        "input_tokens": stats.prompt_tokens - stats.cached_tokens,
        "cache_read_input_tokens": stats.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": stats.new_tokens,
    }
