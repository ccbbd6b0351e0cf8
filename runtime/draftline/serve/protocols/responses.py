"""OpenAI's responses, with no stored state: each request brings its whole conversation."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from draftline.api.prompts import EncodedPrompt
from draftline.conversation.tools import MOST_TOOLS
from draftline.inputs.options import Options
from draftline.serve import limits
from draftline.serve.errors import ApiError
from draftline.serve.protocols.common import (
    Ask,
    Json,
    List,
    Part,
    Question,
    Reply,
    Strict,
    function_tool,
    join_parts,
    note_unused_tool,
)
from draftline.serve.protocols.response_items import ResponseReply

if TYPE_CHECKING:
    from draftline.serve.model import ServedModel

_UNSUPPORTED = {
    "background": (False,),
    "conversation": (),
    "previous_response_id": (),
    "prompt": (),
    "top_logprobs": (0,),
}


class Item(Strict):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | List[Part] | None = None
    summary: List[Part] | None = None
    call_id: str | None = None
    namespace: str | None = None
    name: str = ""
    arguments: str = ""
    output: str | List[Part] = ""


class ResponsesTool(Strict):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    tools: List["ResponsesTool"] = Field([], max_length=MOST_TOOLS)


class NamedChoice(Strict):
    type: Literal["function"]
    name: str
    namespace: str | None = None


class TextFormat(Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class TextSettings(Strict):
    format: TextFormat | None = None


class Reasoning(Strict):
    effort: str | None = None


class ResponsesRequest(Question):
    input: str | List[Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | None = None
    tools: List[ResponsesTool] = Field([], max_length=MOST_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    reasoning: Reasoning = Reasoning()
    chat_template_kwargs: dict[str, Any] = Field({})

    def ask(self, model: "ServedModel") -> Ask:
        self.refuse_any_of(_UNSUPPORTED)
        items = [Item(content=self.input)] if isinstance(self.input, str) else self.input
        if not 0 < len(items) <= limits.MESSAGES:
            raise ApiError(f"input must have from 1 to {limits.MESSAGES} items", "input")
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for index, item in enumerate(items):
            _add_item(messages, item, f"input[{index}]")
        choice, wanted = self.tool_choice, self.text.format or TextFormat(schema=None)
        if wanted.type == "json_schema" and wanted.schema_ is None:
            raise ApiError("text.format.schema is missing", "text.format.schema")
        options = Options(
            **self.model_dump(
                include={"temperature", "top_p", "parallel_tool_calls", "chat_template_kwargs"}
            ),
            max_tokens=self.max_output_tokens,
            seed=None if self.seed == -1 else self.seed,
            tools=list(self._functions()),
            tool_choice=choice
            if isinstance(choice, str)
            else {"name": _full_name(choice.namespace, choice.name)},
            json_schema={"type": "object"} if wanted.type == "json_object" else wanted.schema_,
            reasoning_format="auto",
            reasoning_effort=self.reasoning.effort,
        )
        return Ask([messages], options, "input", strict_schema=bool(wanted.strict))

    def reply(self, model: "ServedModel", prompts: Sequence[EncodedPrompt]) -> Reply:
        names = {
            _full_name(group.name, tool.name): {"namespace": group.name, "name": tool.name}
            for group in self.tools
            for tool in group.tools
        }
        echoed = {
            "instructions",
            "max_output_tokens",
            "temperature",
            "top_p",
            "parallel_tool_calls",
            "tool_choice",
        }
        tools = [tool.model_dump(exclude_unset=True) for tool in self.tools]
        settings = self.model_dump(include=echoed) | {"model": model.name, "tools": tools}
        return ResponseReply(settings, names)

    def _functions(self) -> Iterator[Json]:
        for index, entry in enumerate(self.tools):
            namespace = entry.name if entry.type == "namespace" else None
            for tool in entry.tools if namespace else [entry]:
                if tool.type == "function":
                    fields = tool.model_dump(include={"description", "parameters", "strict"})
                    yield function_tool(_full_name(namespace, tool.name), **fields)
                else:
                    note_unused_tool(index, tool.type)


def _full_name(namespace: str | None, name: str | None) -> str:
    return ".".join(filter(None, (namespace, name)))


def _add_item(messages: list[Any], item: Item, where: str) -> None:
    """A turn's reasoning, text and calls are separate items, and one message."""
    text = join_parts(item.content or item.summary or "", f"{where}.content")
    if item.type == "function_call_output":
        output = join_parts(item.output, f"{where}.output")
        messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
        return
    if item.type == "message" and item.role != "assistant":
        messages.append({"role": "user" if item.role == "user" else "system", "content": text})
        return
    if item.type not in ("message", "reasoning", "function_call"):
        raise ApiError(
            f"{where} is of type {item.type!r:.40}, which this service can't read", where
        )
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    turn = messages[-1]
    if item.type == "function_call":
        call = function_tool(_full_name(item.namespace, item.name), arguments=item.arguments)
        turn.setdefault("tool_calls", []).append(call | {"id": item.call_id})
    else:
        key = "content" if item.type == "message" else "reasoning_content"
        turn[key] = "\n\n".join(filter(None, (turn.get(key), text)))
