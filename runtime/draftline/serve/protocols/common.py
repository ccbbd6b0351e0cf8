"""The parts that requests are made of, and what every protocol's reply is made from."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from draftline.conversation.turns import BETWEEN_TEXTS
from draftline.engine.results import Chunk, Logprob, Result
from draftline.serve import limits
from draftline.serve.errors import ApiError

Json = dict[str, Any]
_Item = TypeVar("_Item")
List = Annotated[list[_Item], Field(fail_fast=True)]
Stop = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]
Stops = Annotated[List[Stop], Field(max_length=limits.STOPS)]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class Open(Strict):
    """It keeps the fields that it doesn't declare, so that they can be refused."""

    model_config = ConfigDict(extra="allow")


class Part(Strict):
    type: str
    text: str | None = None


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


def join_parts(content: str | Sequence[Part], where: str, between: str = BETWEEN_TEXTS) -> str:
    if isinstance(content, str):
        return content
    for index, part in enumerate(content):
        is_text = part.type.endswith("text")  # as in output_text
        if not is_text or part.text is None:
            problem = "has no text" if is_text else f"is of type {part.type!r:.40}"
            param = f"{where}[{index}]"
            raise ApiError(f"{param} {problem}, and this model reads only text", param)
    return between.join(part.text for part in content if part.text)


def function_tool(name: object, **fields: object) -> Json:
    given = {key: value for key, value in fields.items() if value is not None}
    return {"type": "function", "function": {"name": name, **given}}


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
