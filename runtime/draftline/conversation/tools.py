"""The functions that a request offers, and which of them its answer may call."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from draftline.errors import OptionError
from draftline.inputs.options import Options
from draftline.sampling.schemas import check_size

MOST_TOOLS = 256
_NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_NO_PARAMETERS: dict[str, Any] = {"properties": {}}


@dataclass(frozen=True)
class Function:
    name: str
    parameters: Mapping[str, Any]
    strict: bool = False


@dataclass(frozen=True)
class Tools:
    listed: list[dict[str, Any]]
    """In OpenAI's form, which is what templates read."""
    callable: dict[str, Function]
    required: bool
    parallel: bool


def offered_tools(options: Options) -> Tools | None:
    """None where nothing may be called."""
    if len(options.tools or ()) > MOST_TOOLS:
        raise OptionError(f"there can be at most {MOST_TOOLS} tools", "tools")
    check_size(options.tools, "tools")
    entries = [_entry(index, tool) for index, tool in enumerate(options.tools or ())]
    functions = {
        entry["name"]: Function(
            entry["name"],
            {**(entry.get("parameters") or _NO_PARAMETERS), "type": "object"},
            bool(entry.get("strict")),
        )
        for entry in entries
    }
    if len(functions) < len(entries):
        raise OptionError("two tools have the same name", "tools")
    choice, parallel = options.tool_choice, options.parallel_tool_calls
    if choice == "required" and not functions:
        raise OptionError("tool_choice is 'required', and there are no tools", "tool_choice")
    if choice not in ("auto", "none", "required"):
        name = choice if isinstance(choice, str) else choice.get("function", choice).get("name")
        if name not in functions:
            raise OptionError(
                f"tool_choice names {name!r:.60}, which is not in tools", "tool_choice"
            )
        functions, parallel = {name: functions[name]}, False
    listed = [{"type": "function", "function": entry} for entry in entries]
    return (
        Tools(listed, functions, choice != "auto", parallel)
        if functions and choice != "none"
        else None
    )


def _entry(index: int, tool: Mapping[str, Any]) -> dict[str, Any]:
    entry = tool.get("function", tool)
    if not (isinstance(entry, Mapping) and _NAME.fullmatch(str(entry.get("name", "")))):
        raise OptionError(
            f"tools[{index}] needs a name of letters, digits, '_', '.' and '-', as in "
            '{"type": "function", "function": {"name": "f", "parameters": {...}}}',
            "tools",
        )
    if not isinstance(entry.get("parameters") or {}, Mapping):
        raise OptionError(f"the parameters of tools[{index}] must be a JSON schema", "tools")
    if unknown := entry.keys() & {"input_schema", "inputSchema"}:
        raise OptionError(f"tools[{index}] has {min(unknown)}; call it parameters", "tools")
    return {**entry, "name": str(entry["name"])}
