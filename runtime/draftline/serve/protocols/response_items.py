"""An answer as the items of one of OpenAI's responses, and the events that build them."""

import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import count

from draftline.serve.errors import ApiError
from draftline.serve.protocols.common import Ending, Json, Piece, Reply, Round, pieces_of

_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponseReply(Reply):
    names_events = True

    def __init__(self, settings: Json, namespaced: Mapping[str, Json]) -> None:
        """`namespaced` has a function's namespace and own name, by the model's name for it."""
        self.id = f"resp_{secrets.token_hex(12)}"
        self._head = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            **settings,
        }
        self._namespaced = namespaced
        self._numbers = count()
        self._output: list[Json] = []
        self._open: Piece | None = None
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
            if piece.text:
                self._texts.append(piece.text)
                yield self._text_event(piece.kind, "delta", delta=piece.text)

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
        prefix = {"reasoning": "rs", "text": "msg", "call": "fc"}[piece.kind]
        self._open, self._texts, self._item_id = piece, [], f"{prefix}_{secrets.token_hex(12)}"
        item = self._item(piece, "in_progress", None)
        yield self._event("output_item.added", output_index=len(self._output), item=item)
        if piece.kind != "call":
            yield self._item_event("content_part.added", content_index=0, part=_part(piece, ""))

    def _close_item(self, status: str) -> Iterator[Json]:
        if not (piece := self._open):
            return
        text = "".join(self._texts)
        item = self._item(piece, status, text)
        if piece.kind == "call":
            yield self._text_event(piece.kind, "done", arguments=text, name=item["name"])
        else:
            yield self._text_event(piece.kind, "done", text=text)
            yield self._item_event("content_part.done", content_index=0, part=_part(piece, text))
        yield self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        self._open = None

    def _item(self, first: Piece, status: str, text: str | None) -> Json:
        item = {"id": self._item_id, "status": status}
        if call := first.new_call:
            name = call["function"]["name"]
            names = self._namespaced.get(name, {"name": name})
            return (
                item
                | names
                | {"type": "function_call", "call_id": call["id"], "arguments": text or ""}
            )
        content = [] if text is None else [_part(first, text)]
        if first.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _text_event(self, kind: str, step: str, **fields: object) -> Json:
        if kind != "call":
            fields["content_index"] = 0
        if kind == "text":
            fields["logprobs"] = []
        return self._item_event(f"{_EVENTS[kind]}.{step}", **fields)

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
