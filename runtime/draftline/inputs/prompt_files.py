"""Reads a file of prompts: JSON Lines, a JSON list, or plain text with one prompt on each line."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from unicodedata import normalize

from draftline.errors import PromptError
from draftline.inputs.user_files import read_text

_DEFAULT_TASK = "prompts"
_SHAPE = 'each entry must be a string, or an object such as {"task": "story", "prompt": "Begin."}'
_STARTS_AS_JSON = re.compile(r'\s*((\[\s*)?\{\s*"|\[\s*".*"[\s,]*\]\s*$)', re.DOTALL)
_LIST = re.compile(r"\s*\[(.*)\]\s*", re.DOTALL)
_BETWEEN_ENTRIES = re.compile(r"[\s,]*")


@dataclass(frozen=True)
class PromptEntry:
    line: int
    task: str
    text: str


class _Pairs(list[tuple[str, object]]):
    """A JSON object, with any repeated keys."""


def read_prompts(path: Path) -> list[PromptEntry]:
    text, suffix = read_text(path, PromptError), path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        raise PromptError(f"{path} is a table; save its prompts as .txt, one on each line")
    if suffix in (".json", ".jsonl") or _STARTS_AS_JSON.match(text):
        entries = [_entry(path, line, value) for line, value in _json_values(path, text)]
    else:
        lines = enumerate(map(str.strip, text.split("\n")), 1)
        entries = [PromptEntry(number, _DEFAULT_TASK, line) for number, line in lines if line]
    if not entries:
        raise PromptError(f"{path} holds no prompts")
    return entries


def _json_values(path: Path, text: str) -> Iterator[tuple[int, object]]:
    """Each value, and its line. json.loads gives no lines, and refuses a pretty-printed series."""
    decoder = json.JSONDecoder(object_pairs_hook=_Pairs)
    position, end = listed.span(1) if (listed := _LIST.fullmatch(text)) else (0, len(text))
    line, counted = 1, 0
    while (gap := _BETWEEN_ENTRIES.match(text, position)) and (start := gap.end()) < end:
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            begun = f", in the entry from line {line}" if error.lineno != line else ""
            raise PromptError(
                f"{path}, line {error.lineno}: {error.msg} (column {error.colno}{begun}); {_SHAPE}"
            ) from error
        yield line, value


def _entry(path: Path, line: int, value: object) -> PromptEntry:
    place = f"{path}, line {line}"
    if isinstance(value, str):
        value = _Pairs([("prompt", value)])
    if not isinstance(value, _Pairs):
        raise PromptError(f"{place}: {_SHAPE}")
    entry = {key.strip().lower(): item for key, item in value}
    if len(entry) < len(value):
        raise PromptError(f"{place}: a key appears twice; remove one")
    for key in ("prompt", "task"):
        if key not in entry and (near := get_close_matches(key, entry, n=1, cutoff=0.75)):
            raise PromptError(f"{place}: unknown key '{near[0]}'; did you mean '{key}'?")
    if "prompt" not in entry:
        raise PromptError(f"{place} has no 'prompt'; {_SHAPE}")
    text, task = entry["prompt"], entry.get("task") or ""
    if not (isinstance(text, str) and text.strip() and isinstance(task, str)):
        raise PromptError(f"{place}: 'prompt' must be a non-empty string, and 'task' a string")
    return PromptEntry(line, normalize("NFKC", task).strip().lower() or _DEFAULT_TASK, text)
