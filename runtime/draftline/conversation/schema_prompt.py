"""Shows the model what a schema says in words, which no grammar can tell it."""

from collections.abc import Mapping
from typing import Any

from draftline.conversation.calls.literals import to_json
from draftline.conversation.messages import checked_message

_REQUEST = "Answer with JSON that fits this schema:"


def with_schema(
    messages: list[dict[str, Any]], schema: Mapping[str, Any] | None
) -> list[dict[str, Any]]:
    """It ends the system message, so that a shared start and a growing conversation stay cached."""
    if not _has_description(schema):
        return messages
    request, first = f"{_REQUEST}\n{to_json(schema)}", messages[0]
    if first["role"] != "system":
        return [{"role": "system", "content": request}, *messages]
    longer = {**first, "content": f"{first['content']}\n\n{request}".lstrip("\n")}
    return [checked_message(0, longer), *messages[1:]]


def _has_description(schema: object) -> bool:
    if isinstance(schema, Mapping):
        description = schema.get("description")
        is_described = isinstance(description, str) and bool(description.strip())
        return is_described or any(map(_has_description, schema.values()))
    return isinstance(schema, list | tuple) and any(map(_has_description, schema))
