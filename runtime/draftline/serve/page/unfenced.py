"""Finds code that a model wrote with no fence, so that it isn't read as Markdown.

A wrong guess only shows a line of prose as it was written.
"""

import re
from collections.abc import Sequence
from itertools import groupby

from markdown_it.rules_block import StateBlock

# Patterns see only a line's ends, which bounds their backtracking.
_LOOKED_AT = 120
_CODE_SPAN = re.compile(r"`[^`]*`")
_FENCE = re.compile(r"\s*(```|~~~)")
_MARKDOWN = re.compile(r"([-+*>]|\d{1,9}[.)]|#{1,6}) |\||\*\*\w.*\*\*")
_CODE_START = re.compile(
    r"""
      \#(include|define|if|endif|pragma|!) | // | /\* | \*/ | >> | \$[ ] | @\w+(\(|\.|$) | [})\]]
    | </?[a-zA-Z!?][^>]*>($|.*</)
    | (def|class|fn|func|function|struct|enum)[ ]\w+[ ]?[(:{<]
    | (if|elif|for|while|with|except|try|else)\b.*:$
    | (import|return)([ ]\S+)?$ | import[ ]\S+[ ]as[ ] | from[ ]\S+[ ]import[ ]
    | (sudo|echo|ls|rm|cp|mv|cd|grep|git|pip|npm|curl|chmod|mkdir)[ ]
    | (SELECT|INSERT|UPDATE|DELETE|CREATE|FROM|WHERE)[ ]
    | ((const|let|var|local|export)[ ])?[\w.*$\[\]'"]+(,[ ]?\w+)*[ ]?([-+*/|&:]?=|<-)[^=]
    | [\w.:]+\(.*\)$
    | [a-z_][\w-]*:$
    """,
    re.VERBOSE,
)
_CODE_END = re.compile(r"([{\[(]|[)\]];|[=*&<].*;|^\w+( \w+)?;)$")
_DIFF_HEADER = re.compile(r"@@ |diff --git |\+\+\+ ")


def find_code_lines(lines: Sequence[str]) -> list[bool]:
    flags: list[bool] = []
    for is_gap, group in groupby(lines, lambda line: not line.strip() or bool(_FENCE.match(line))):
        run = list(group)
        flags += [False] * len(run) if is_gap else _code_in(run)
    return flags


def unfenced_code(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """A block rule. The code takes in the lines that are indented under it."""
    is_code = state.env["is_code"]
    if not is_code[first]:
        return False
    if silent:
        return True
    last = first
    for line in range(first + 1, end):
        if state.isEmpty(line):
            continue
        depth = state.sCount[line] - state.blkIndent
        is_fence = _FENCE.match(state.src, state.bMarks[line], state.eMarks[line])
        if depth < 0 or is_fence or not (depth or is_code[line]):
            break
        last = line
    state.line = last + 1
    state.push("code_block", "code", 0).map = [first, state.line]
    return True


def _code_in(run: Sequence[str]) -> list[bool]:
    """For lines with no blank one between them."""
    signs = {line[0] for line in run if not line.startswith(("---", "+++"))}
    if {"+", "-"} <= signs or any(_DIFF_HEADER.match(line) for line in run):
        first = next(i for i, line in enumerate(run) if line.startswith((*"+-@ ", "diff ")))
        return [index >= first for index in range(len(run))]
    flags = [_looks_like_code(line) for line in run]
    # Beside code, a # begins a comment and not a heading.
    for index in range(1, len(run)):
        flags[index] |= flags[index - 1] and run[index].lstrip().startswith("#")
    for index in reversed(range(len(run) - 1)):
        flags[index] |= flags[index + 1] and run[index].lstrip().startswith("#")
    return flags


def _looks_like_code(line: str) -> bool:
    line = _CODE_SPAN.sub("``", line.strip())
    start, end = line[:_LOOKED_AT], line[-_LOOKED_AT:]
    return not _MARKDOWN.match(start) and bool(_CODE_START.match(start) or _CODE_END.search(end))
