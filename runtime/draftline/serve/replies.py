"""An answer in OpenAI's objects, as chunks or whole."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from draftline.engine.results import Chunk, Logprob, Result
from draftline.engine.stats import Stats
from draftline.serve.call_parser import CallParser
from draftline.serve.schema import Generation
from draftline.text.vocabulary import Vocabulary

Json = dict[str, Any]


class Reply(ABC):
    """Call either `events` for each round and then `last_events`, or `whole`."""

    _id_prefix: str
    _object: str
    _chunk_object: str

    def __init__(self, request: Generation, model: str, vocabulary: Vocabulary) -> None:
        self.id = self._id_prefix + secrets.token_hex(12)
        self.streams = request.stream
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        self._vocabulary = vocabulary
        self._with_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._with_stats = request.include_stats

    def events(self, chunks: Sequence[Chunk], progress: Json) -> Iterator[Json]:
        for chunk in chunks:
            for choice in self._chunk_choices(chunk):
                yield self._event([choice], {"source": chunk.source, "stats": progress})

    def last_events(self, result: Result) -> Iterator[Json]:
        yield self._event([self._last_choice(result)], _details(result))
        if self._with_usage:
            yield self._event([], None) | {"usage": _usage(result.stats)}

    def whole(self, chunks: Sequence[Chunk], result: Result) -> Json:
        choices = [self._whole_choice(chunks, result)]
        body = {"object": self._object, "choices": choices, "usage": _usage(result.stats)}
        return self._head | body | ({"draftline": _details(result)} if self._with_stats else {})

    def _event(self, choices: list[Json], details: Json | None) -> Json:
        event: Json = {**self._head, "object": self._chunk_object, "choices": choices}
        if self._with_usage:
            event["usage"] = None
        if self._with_stats and details:
            event["draftline"] = details
        return event

    def _logprob_of(self, chunk: Chunk) -> Logprob | None:
        return None if chunk.token_id in self._vocabulary.end_tokens else chunk.logprob

    @abstractmethod
    def _chunk_choices(self, chunk: Chunk) -> Iterator[Json]: ...

    @abstractmethod
    def _last_choice(self, result: Result) -> Json: ...

    @abstractmethod
    def _whole_choice(self, chunks: Sequence[Chunk], result: Result) -> Json: ...


class ChatReply(Reply):
    _id_prefix = "chatcmpl-"
    _object = "chat.completion"
    _chunk_object = "chat.completion.chunk"

    def __init__(
        self, request: Generation, model: str, vocabulary: Vocabulary, parser: CallParser | None
    ) -> None:
        super().__init__(request, model, vocabulary)
        self._parser = parser
        self._opened = False

    def _chunk_choices(self, chunk: Chunk) -> Iterator[Json]:
        if not self._opened:
            self._opened = True
            yield _choice(delta={"role": "assistant", "content": ""})
        delta, logprobs = self._delta(chunk.text), self._logprobs([chunk])
        if delta or self._logprob_of(chunk):
            yield _choice(delta=delta, logprobs=logprobs)

    def _last_choice(self, result: Result) -> Json:
        held = self._parser.flush() if self._parser else ""
        return _choice(delta={"content": held} if held else {}, finish_reason=self._reason(result))

    def _whole_choice(self, chunks: Sequence[Chunk], result: Result) -> Json:
        delta = self._delta(result.text)
        content = delta.get("content", "") + (self._parser.flush() if self._parser else "")
        message = {"role": "assistant", "content": content, "refusal": None}
        if calls := delta.get("tool_calls"):
            for call in calls:
                del call["index"]
            message |= {"content": content or None, "tool_calls": calls}
        reason = self._reason(result)
        return _choice(message=message, logprobs=self._logprobs(chunks), finish_reason=reason)

    def _delta(self, text: str) -> Json:
        if self._parser:
            return self._parser.push(text)
        return {"content": text} if text else {}

    def _reason(self, result: Result) -> str:
        called = self._parser and self._parser.ended_on_call and result.finish_reason == "stop"
        return "tool_calls" if called else result.finish_reason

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
        spelling = self._vocabulary.token_bytes(token)
        return {"token": _spell(spelling), "logprob": logprob, "bytes": list(spelling)}


class CompletionReply(Reply):
    _id_prefix = "cmpl-"
    _object = _chunk_object = "text_completion"

    def __init__(
        self, request: Generation, model: str, vocabulary: Vocabulary, offset: int
    ) -> None:
        """`offset` is the prompt's length in characters."""
        super().__init__(request, model, vocabulary)
        self._offset = offset

    def _chunk_choices(self, chunk: Chunk) -> Iterator[Json]:
        if chunk.text or self._logprob_of(chunk):
            yield _choice(text=chunk.text, logprobs=self._logprobs([chunk]))

    def _last_choice(self, result: Result) -> Json:
        return _choice(text="", finish_reason=result.finish_reason)

    def _whole_choice(self, chunks: Sequence[Chunk], result: Result) -> Json:
        logprobs = self._logprobs(chunks)
        return _choice(text=result.text, logprobs=logprobs, finish_reason=result.finish_reason)

    def _logprobs(self, chunks: Sequence[Chunk]) -> Json | None:
        if not chunks[0].logprob:
            return None
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for chunk in chunks:
            if entry := self._logprob_of(chunk):
                top = entry.top | {entry.token_id: entry.logprob}
                columns["tokens"].append(self._name(entry.token_id))
                columns["token_logprobs"].append(entry.logprob)
                columns["top_logprobs"].append({self._name(t): p for t, p in top.items()})
                columns["text_offset"].append(self._offset)
            self._offset += len(chunk.text)
        return columns

    def _name(self, token: int) -> str:
        return _spell(self._vocabulary.token_bytes(token))


def progress_of(stats: Stats) -> Json:
    """The part of the statistics that each chunk carries."""
    names = ("new_tokens", "rounds", "drafted", "accepted", "decode_seconds")
    return {name: getattr(stats, name) for name in names}


def _choice(**fields: object) -> Json:
    return {"index": 0, "logprobs": None, "finish_reason": None, **fields}


def _spell(token: bytes) -> str:
    """Parts of characters are escaped, so that different tokens keep different names."""
    return token.decode(errors="backslashreplace")


def _details(result: Result) -> Json:
    return {"seed": result.seed, "token_ids": result.token_ids, "stats": result.stats.to_dict()}


def _usage(stats: Stats) -> Json:
    accepted = stats.accepted_by_drafter["prediction"]
    return {
        "prompt_tokens": stats.prompt_tokens,
        "completion_tokens": stats.new_tokens,
        "total_tokens": stats.prompt_tokens + stats.new_tokens,
        "prompt_tokens_details": {"cached_tokens": stats.cached_tokens},
        "completion_tokens_details": {
            "accepted_prediction_tokens": accepted,
            "rejected_prediction_tokens": stats.drafted_by_drafter["prediction"] - accepted,
        },
    }
