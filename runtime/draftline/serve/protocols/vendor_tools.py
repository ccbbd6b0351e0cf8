"""The tools that a vendor defines and the client runs, as functions that any model can call."""

import logging
from collections.abc import Sequence

from draftline.serve.errors import ApiError
from draftline.serve.protocols.common import Json

_log = logging.getLogger(__name__)
_TEXT, _COUNT = {"type": "string"}, {"type": "integer"}
_TEXTS = {"type": "array", "items": _TEXT}


def _function(description: str, required: Sequence[str], **properties: object) -> Json:
    parameters = {"type": "object", "properties": properties, "required": [*required]}
    return {"description": description, "parameters": parameters | {"additionalProperties": False}}


def _choice(*names: str) -> Json:
    return {"type": "string", "enum": [*names]}


def _editor(inserted: str, *more_commands: str) -> Json:
    return _function(
        "Views and edits files. view shows a file or a folder, create writes file_text, "
        f"str_replace changes the one old_str to new_str, and insert adds {inserted} after "
        "insert_line.",
        ["command", "path"],
        command=_choice("view", "create", "str_replace", "insert", *more_commands),
        **dict.fromkeys(("path", "file_text", "old_str", "new_str", inserted), _TEXT),
        insert_line=_COUNT,
        view_range={"type": "array", "items": _COUNT, "minItems": 2, "maxItems": 2},
    )


_BASH = _function(
    "Runs a command in a bash session that keeps its state. restart begins a new session.",
    [],
    command=_TEXT,
    restart={"type": "boolean"},
)
ANTHROPIC_TOOLS = {
    "bash_20241022": _BASH,
    "bash_20250124": _BASH,
    "text_editor_20241022": _editor("new_str", "undo_edit"),
    "text_editor_20250124": _editor("new_str", "undo_edit"),
    "text_editor_20250429": _editor("new_str"),
    "text_editor_20250728": _editor("insert_text"),
    "memory_20250818": _function(
        "Keeps notes between conversations, as files under /memories. Look there first. view "
        "shows a file or a folder, create writes file_text, str_replace changes old_str to "
        "new_str, insert adds insert_text after insert_line, delete removes path, and rename "
        "moves old_path to new_path.",
        ["command"],
        command=_choice("view", "create", "str_replace", "insert", "delete", "rename"),
        **dict.fromkeys(("path", "file_text", "old_str", "new_str", "insert_text"), _TEXT),
        **dict.fromkeys(("old_path", "new_path"), _TEXT),
        insert_line=_COUNT,
        view_range={"type": "array", "items": _COUNT},
    ),
}

OPENAI_TOOLS = {
    "local_shell": _function(
        "Runs a program. command holds its name and then its arguments.",
        ["command"],
        command=_TEXTS,
        working_directory=_TEXT,
        timeout_ms=_COUNT,
    ),
    "shell": _function(
        "Runs shell commands, one after another.",
        ["commands"],
        commands=_TEXTS,
        timeout_ms=_COUNT,
        max_output_length=_COUNT,
    ),
    "apply_patch": _function(
        "Creates, updates or deletes one file. In diff, a line starts with + to add it, - to "
        "remove it, or a space to keep it, and a line of @@ starts each change of an update. "
        "To delete, leave diff empty.",
        ["type", "path", "diff"],
        type=_choice("create_file", "update_file", "delete_file"),
        path=_TEXT,
        diff=_TEXT,
    ),
}


def call_fields(kind: str, arguments: Json) -> Json:
    """What the item for a call to one of OpenAI's holds."""
    if kind == "local_shell":
        return {"action": {"type": "exec", "env": {}, **arguments}}
    if kind == "apply_patch":
        deletes = arguments.get("type") == "delete_file"
        return {"operation": {k: v for k, v in arguments.items() if not (deletes and k == "diff")}}
    if kind == "tool_search":
        return {"arguments": arguments, "execution": "client"}
    return {"action": arguments}


def pass_over_hosted(index: int, kind: str) -> None:
    """Agents offer their vendor's hosted tools whatever the server, and work without them.

    A tool that the client runs is what its agent is for, so one that can't be offered is refused.
    """
    if kind.startswith(("bash", "text_editor", "memory", "computer", "browser")):
        message = f"tools[{index}] is of the type {kind!r:.40}, which this model can't be offered"
        raise ApiError(message, f"tools[{index}].type", code="unsupported_parameter")
    _log.warning("tools[%d] is of the type %.40a, which the model isn't offered", index, kind)
