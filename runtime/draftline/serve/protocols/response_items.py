"""An answer as the items of one of OpenAI's responses, and the events that build them."""

import json
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from draftline.serve.errors import ApiError
from draftline.serve.protocols.common import Ending, Json, Piece, Reply, Round, pieces_of
from draftline.serve.protocols.custom_tools import InputReader
from draftline.serve.protocols.vendor_tools import call_fields


class Offer(NamedTuple):
    """A tool, as the request named it."""

    type: str
    name: str | None
    namespace: str | None


class _Kind(NamedTuple):
    """Of an item whose text streams."""

    type: str
    id_prefix: str
    events: str
    key: str


_KINDS = {
    "reasoning": _Kind("reasoning", "rs", "reasoning_text", "text"),
    "text": _Kind("message", "msg", "output_text", "text"),
    "function": _Kind("function_call", "fc", "function_call_arguments", "arguments"),
    "custom": _Kind("custom_tool_call", "ctc", "custom_tool_call_input", "input"),
}


class ResponseReply(Reply):
    names_events = True

    def __init__(self, settings: Json, offers: Mapping[str, Offer]) -> None:
        """`offers` are by the names that the model calls."""
        self.id = f"resp_{secrets.token_hex(12)}"
        self._head = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            **settings,
        }
        self._offers = offers
        self._numbers = count()
        self._output: list[Json] = []
        self._open: Piece | None = None
        self._kind = ""
        self._input = InputReader()
        self._texts: list[str] = []
        self._item_id = ""
        self._reasoning_tokens = 0

    def first_events(self) -> Iterator[Json]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._response("in_progress"))

    def events(self, round_: Round | Ending) -> Iterator[Json]:
        self._reasoning_tokens += sum(bool(chunk.reasoning) for chunk in round_.chunks)
        for piece in pieces_of(round_.chunks):
            if piece.new_call or not self._open or self._open.kind != piece.kind:
                yield from self._close_item("completed")
                yield from self._open_item(piece)
            if text := self._input.push(piece.text) if self._kind == "custom" else piece.text:
                self._texts.append(text)
                if self._kind in _KINDS:
                    yield self._text_event("delta", delta=text)

    def end_events(self, ending: Ending) -> Iterator[Json]:
        was_cut, stats = ending.result.finish_reason == "length", ending.result.stats
        status = "incomplete" if was_cut else "completed"
        yield from self._close_item(status)
        usage = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": stats.new_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": stats.prompt_tokens + stats.new_tokens,
        }
        details = {"reason": "max_output_tokens"} if was_cut else None
        yield self._event(
            status, response=self._response(status, usage=usage, incomplete_details=details)
        )

    def whole(self, endings: Sequence[Ending]) -> Json:
        *_, last = *self.events(endings[0]), *self.end_events(endings[0])
        return dict(last["response"])

    def error_event(self, error: ApiError) -> Json:
        failure = {"code": "server_error", "message": str(error)}
        return self._event("failed", response=self._response("failed", error=failure))

    def _open_item(self, piece: Piece) -> Iterator[Json]:
        self._kind = self._offer(piece).type if piece.new_call else piece.kind
        kind = _KINDS.get(self._kind)
        self._item_id = f"{kind.id_prefix if kind else 'tc'}_{secrets.token_hex(12)}"
        self._open, self._texts, self._input = piece, [], InputReader()
        if kind:
            yield self._output_event("added", self._item(piece, "in_progress", None))
        if not piece.new_call:
            yield self._item_event("content_part.added", content_index=0, part=_part(piece, ""))

    def _close_item(self, status: str) -> Iterator[Json]:
        if not (piece := self._open):
            return
        self._open, text = None, "".join(self._texts)
        if not (kind := _KINDS.get(self._kind)):
            yield from self._vendors_call(piece, text)
            return
        item = self._item(piece, status, text)
        named = {"name": item["name"]} if self._kind == "function" else {}
        yield self._text_event("done", **{kind.key: text}, **named)
        if not piece.new_call:
            yield self._item_event("content_part.done", content_index=0, part=_part(piece, text))
        yield self._output_event("done", item)
        self._output.append(item)

    def _vendors_call(self, first: Piece, arguments: str) -> Iterator[Json]:
        """Its item holds them as an object, so it comes whole. A cut one could not be run."""
        with suppress(ValueError):
            item = {
                "id": self._item_id,
                "type": f"{self._kind}_call",
                "call_id": (first.new_call or {})["id"],
                **call_fields(self._kind, json.loads(arguments)),
            }
            yield self._output_event("added", item | {"status": "in_progress"})
            yield self._output_event("done", item := item | {"status": "completed"})
            self._output.append(item)

    def _offer(self, first: Piece) -> Offer:
        return self._offers[(first.new_call or {})["function"]["name"]]

    def _item(self, first: Piece, status: str, text: str | None) -> Json:
        kind = _KINDS[self._kind]
        item = {"id": self._item_id, "status": status, "type": kind.type}
        if call := first.new_call:
            _, name, namespace = self._offer(first)
            names = {"name": name} | ({"namespace": namespace} if namespace else {})
            return {**item, **names, "call_id": call["id"], kind.key: text or ""}
        content = [] if text is None else [_part(first, text)]
        if first.kind == "reasoning":
            return {**item, "summary": [], "content": content}
        return {**item, "role": "assistant", "content": content}

    def _output_event(self, step: str, item: Json) -> Json:
        return self._event(f"output_item.{step}", output_index=len(self._output), item=item)

    def _text_event(self, step: str, **fields: object) -> Json:
        if self._kind in ("reasoning", "text"):
            fields["content_index"] = 0
        if self._kind == "text":
            fields["logprobs"] = []
        return self._item_event(f"{_KINDS[self._kind].events}.{step}", **fields)

    def _item_event(self, kind: str, **fields: object) -> Json:
        return self._event(kind, item_id=self._item_id, output_index=len(self._output), **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str, **fields: object) -> Json:
        unset = dict.fromkeys(("error", "incomplete_details", "usage"))
        return {
            **self._head,
            **unset,
            "status": status,
            "store": False,
            "output": [*self._output],
            **fields,
        }


def _part(first: Piece, text: str) -> Json:
    if first.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": []}
