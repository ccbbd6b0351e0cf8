"""What every protocol's request becomes, and what its reply is made from."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from draftline.api.prompts import EncodedPrompt
from draftline.engine.results import Chunk, Logprob, Result
from draftline.inputs.options import Options
from draftline.serve import limits
from draftline.serve.errors import ApiError
from draftline.text.tokenizer import Prompt

if TYPE_CHECKING:
    from draftline.serve.model import ServedModel

Json = dict[str, Any]
_Item = TypeVar("_Item")
List = Annotated[list[_Item], Field(fail_fast=True)]
Stop = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]
Stops = Annotated[List[Stop], Field(max_length=limits.STOPS)]

_log = logging.getLogger(__name__)


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class Part(Strict):
    type: str
    text: str | None = None


@dataclass(frozen=True)
class Ask:
    prompts: Sequence[Prompt]
    options: Options
    param: str
    """The field that holds the prompts."""
    copies: int = 1
    """Answers to each."""
    strict_schema: bool = False
    shows_special_tokens: bool = False
    scores_prompt: bool = False


class Round(NamedTuple):
    answer: int
    """Which of the request's answers it belongs to."""
    chunks: list[Chunk]
    progress: Json
    prompt_scores: list[Logprob]


class Ending(NamedTuple):
    answer: int
    chunks: list[Chunk]
    result: Result
    stop: str | None
    prompt_scores: list[Logprob]


class Reply(ABC):
    """Call either `whole`, or the others in their order."""

    id: str
    names_events = False
    """Whether each event has an `event:` line. Otherwise the stream ends with [DONE]."""

    def first_events(self) -> Iterator[Json]:
        yield from ()

    @abstractmethod
    def events(self, round_: Round) -> Iterator[Json]: ...

    @abstractmethod
    def end_events(self, ending: Ending) -> Iterator[Json]: ...

    def last_events(self, endings: Sequence[Ending]) -> Iterator[Json]:
        yield from ()

    @abstractmethod
    def whole(self, endings: Sequence[Ending]) -> Json: ...

    def error_event(self, error: ApiError) -> Json:
        return error.body()


class Question(Strict):
    """A request for answers."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    stream: bool = False

    @abstractmethod
    def ask(self, model: "ServedModel") -> Ask: ...

    @abstractmethod
    def reply(self, model: "ServedModel", prompts: Sequence[EncodedPrompt]) -> Reply: ...

    def refuse_any_of(self, harmless_values: Mapping[str, tuple[object, ...]]) -> None:
        """For fields that would change an answer, and aren't honoured."""
        for name, value in (self.model_extra or {}).items():
            if name in harmless_values and value not in harmless_values[name]:
                raise unsupported(name, value)


def unsupported(name: str, value: object) -> ApiError:
    message = f"{name} can't be {value!r:.60} on this service; leave it out"
    return ApiError(message, name, code="unsupported_parameter")


def join_parts(content: str | Sequence[Part], where: str) -> str:
    if isinstance(content, str):
        return content
    for index, part in enumerate(content):
        is_text = part.type.endswith("text")  # as in output_text
        if not is_text or part.text is None:
            problem = "has no text" if is_text else f"is of type {part.type!r:.40}"
            param = f"{where}[{index}]"
            raise ApiError(f"{param} {problem}, and this model reads only text", param)
    return "".join(part.text or "" for part in content)


def function_tool(name: object, **fields: object) -> Json:
    given = {key: value for key, value in fields.items() if value is not None}
    return {"type": "function", "function": {"name": name, **given}}


def note_unused_tool(index: int, kind: str) -> None:
    """Agents offer their vendor's hosted tools whatever the server, and work without them."""
    _log.warning("tools[%d] is of the type %.40a, which the model isn't offered", index, kind)


class Piece(NamedTuple):
    kind: str
    """One of "reasoning", "text" and "call"."""
    text: str
    new_call: Json | None = None


def pieces_of(chunks: Iterable[Chunk]) -> Iterator[Piece]:
    """For the protocols whose answer is a list of blocks."""
    for chunk in chunks:
        if chunk.reasoning:
            yield Piece("reasoning", chunk.reasoning)
        if chunk.text:
            yield Piece("text", chunk.text)
        for call in chunk.tool_calls:
            yield Piece("call", call["function"]["arguments"], call if "id" in call else None)
