"""An answer as the blocks of one of Anthropic's messages, and the events that build them."""

import json
import secrets
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from draftline.serve.errors import ApiError
from draftline.serve.protocols.common import Ending, Json, Piece, Reply, Round, pieces_of

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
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


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    # Claude Code compacts its conversation on these words.
    words = "prompt is too long: " * (error.code == "context_length_exceeded")
    return {"type": "error", "error": {"type": kind, "message": f"{words}{error}"}}


class MessageReply(Reply):
    names_events = True

    def __init__(
        self, model: str, prompt_tokens: int, max_tokens: int | None, stops: Collection[str]
    ) -> None:
        """With a `max_tokens` of 0, the engine writes one token, which the reply leaves out."""
        self._max_tokens, self._stops = max_tokens, stops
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
        for piece in pieces_of(() if self._max_tokens == 0 else round_.chunks):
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
        yield {"type": "message_delta", "delta": self._stop(ending), "usage": self._usage(ending)}
        yield {"type": "message_stop"}

    def whole(self, endings: Sequence[Ending]) -> Json:
        list(self.events(ending := endings[0]))
        content = [_block(piece, "".join(texts)) for piece, texts in self._blocks]
        return self._head | self._stop(ending) | {"content": content, "usage": self._usage(ending)}

    def error_event(self, error: ApiError) -> Json:
        return error_body(error)

    def _stop(self, ending: Ending) -> Json:
        result, stop = ending.result, ending.stop if ending.stop in self._stops else None
        if self._max_tokens == 0:
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        is_full = result.stats.new_tokens != self._max_tokens
        reasons = {
            "length": "model_context_window_exceeded" if is_full else "max_tokens",
            "tool_calls": "tool_use",
        }
        reason = reasons.get(result.finish_reason, "stop_sequence" if stop else "end_turn")
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self, ending: Ending) -> Json:
        stats = ending.result.stats
        return {
            "input_tokens": stats.prompt_tokens - stats.cached_tokens,
            "cache_read_input_tokens": stats.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": 0 if self._max_tokens == 0 else stats.new_tokens,
        }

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
