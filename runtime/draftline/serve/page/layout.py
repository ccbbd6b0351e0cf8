"""Lays out an answer's Markdown as elements whose text is ranges of the answer.

The page can then colour each token, and never shows a character that the model didn't write.
The layout accounts for every character that it hides. A block where it can't is shown as written.
"""

import re
from itertools import accumulate
from typing import Any

from markdown_it.tree import SyntaxTreeNode

from draftline.serve.page.parser import TooIntricateError, parse

Node = dict[str, Any] | tuple[int, int]
"""An element, or the start and end of some text, in code points."""

# The parser would rewrite these, and move what follows.
_SAME_LENGTH = str.maketrans("\r\0", " \ufffd")
_SPACE = re.compile(r"\s*")
_INDENT = re.compile(r"[ \t]*")
_REST_OF_LINE = re.compile(r"[^\n]*")
_TICKS = re.compile(r"`+")
_CELL_EDGE = re.compile(r"[\s|]*")
_ITEM_MARK = re.compile(r"[-+*]|\d+[.)]")
_LINK_END = re.compile(r'\]\((?:[^\s()]|\([^\s()]*\))*(?: "[^"\n]*")?\)')
_UNSPACED_SCRIPTS = "\u2e80-\uffef"
_BEFORE_EMPHASIS = re.compile(rf"(^|[\s|\[“\"—{_UNSPACED_SCRIPTS}]|\s\(|(^|\s)\*)\Z")
_POINTER_TYPE = re.compile(r"\b(char|int|void|float|double|long|const|\w+_t) \Z")
_EMPHASIS_START = re.compile(r"[^\W_]|[`\"'\[$*]|[^\0-\x7f]")
_AFTER_EMPHASIS = re.compile(rf"\Z|[\s|.,:;!?)\]*”\"'\u2019—{_UNSPACED_SCRIPTS}]")


class _UnaccountedError(Exception):
    """The parser dropped or changed something."""


def lay_out(text: str) -> list[Node]:
    source = text.translate(_SAME_LENGTH)
    try:
        tree = parse(source)
    except TooIntricateError:
        return [_element("p", (0, len(text)))]
    return _Layout(source).document(tree)


def _element(tag: str, *children: Node, **attributes: object) -> Node:
    return {"tag": tag, "children": list(children), **attributes}


class _Layout:
    """Walks the parser's tree and the source together."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._line_starts = [0, *accumulate(len(line) + 1 for line in source.split("\n"))]
        self._at = 0
        self._in_table = False

    def document(self, tree: SyntaxTreeNode) -> list[Node]:
        nodes = []
        for block in tree.children:
            assert block.map
            first, end = block.map
            self._at, self._in_table = self._line_starts[first], False
            try:
                node = self._block(block, margin=0)
                if self._source[self._at : self._line_starts[end]].strip():
                    raise _UnaccountedError
            except _UnaccountedError:
                while end > first + 1 and not self._line(end - 1).strip():
                    end -= 1
                node = _element("pre", *self._lines(first, end, margin=0))
            nodes.append(node)
        return nodes

    def _block(self, block: SyntaxTreeNode, margin: int) -> Node:
        """`margin` is the indentation that belongs to the list around the block."""
        assert block.map
        first, end = block.map
        self._skip(_SPACE)
        if self._at < self._line_starts[first]:
            raise _UnaccountedError
        match block.type:
            case "code_block":
                if self._source[self._line_starts[first] : self._at].strip():
                    raise _UnaccountedError  # it shares its line with a list's mark
                return _element("pre", *self._lines(first, end, margin))
            case "paragraph":
                return self._paragraph(block, margin)
            case "heading":
                mark = _element("mark", self._take(block.markup), self._skip(_INDENT))
                return _element(block.tag, mark, *self._inline(block.children[0]))
            case "fence":
                return self._fence(block, first, end)
            case "bullet_list" | "ordered_list":
                return _element(block.tag, *map(self._item, block.children))
            case "table":
                return self._table(block)
            case _:
                rule = self._skip(_REST_OF_LINE)
                stands_alone = first and not (self._line(first - 1) + self._line(end)).strip()
                return _element("hr") if stands_alone else _element("p", rule)

    def _paragraph(self, block: SyntaxTreeNode, margin: int) -> Node:
        assert block.map
        indent = [] if margin else [(self._line_starts[block.map[0]], self._at)]
        lines = block.children[0].content.split("\n")
        tag = "blockquote" if all(line.startswith(">") for line in lines) else "p"
        return _element(tag, *indent, *self._inline(block.children[0]))

    def _item(self, item: SyntaxTreeNode) -> Node:
        assert item.map
        self._skip(_SPACE)
        mark = _element("mark", self._skip(_ITEM_MARK))
        margin = self._at + 1 - self._line_starts[item.map[0]]
        blocks = (self._block(child, margin) for child in item.children)
        return _element("li", mark, _element("div", *blocks))

    def _fence(self, block: SyntaxTreeNode, first: int, end: int) -> Node:
        margin = self._at - self._line_starts[first]
        self._take(block.markup)
        self._skip(_INDENT)
        caption = self._skip(_REST_OF_LINE)
        count = len(block.content.removesuffix("\n").split("\n")) if block.content else 0
        lines = self._lines(first + 1, first + 1 + count, margin)
        if first + 1 + count < end:
            self._at = self._line_starts[end] - 1  # past the closing fence
        return _element("pre", *lines, caption=caption)

    def _lines(self, first: int, end: int, margin: int) -> list[Node]:
        ranges: list[Node] = []
        for number in range(first, end):
            start, line = self._line_starts[number], self._line(number)
            self._at = start + len(line)
            indent = min(margin, len(line) - len(line.lstrip(" ")))
            ranges.append((start + indent, self._at + (number + 1 < end)))
        return ranges

    def _table(self, table: SyntaxTreeNode) -> Node:
        self._in_table = True
        head, *body = (row for section in table.children for row in section.children)
        assert table.map
        rows = [self._row(head)]
        self._at = self._line_starts[table.map[0] + 2] - 1  # past the row of dashes
        rows += map(self._row, body)
        self._in_table = False
        return _element("table", *rows)

    def _row(self, row: SyntaxTreeNode) -> Node:
        assert row.map
        end = self._line_starts[row.map[0] + 1] - 1
        cells = []
        for cell in row.children:
            self._skip(_CELL_EDGE, end)
            align = str(cell.attrs.get("style", "")).removeprefix("text-align:")
            cells.append(_element(cell.tag, *self._inline(cell.children[0]), align=align))
        self._skip(_CELL_EDGE, end)
        if self._at < end:  # the parser drops the cells that have no heading
            raise _UnaccountedError
        return _element("tr", *cells)

    def _inline(self, parent: SyntaxTreeNode) -> list[Node]:
        nodes: list[Node] = []
        for child in parent.children:
            match child.type:
                case "code_inline":
                    nodes.append(self._code_span(child.markup))
                case "em" | "strong":
                    nodes += self._emphasis(child)
                case "link":
                    nodes += self._link(child)
                case _:
                    nodes += self._text(child.content)
        return nodes

    def _text(self, content: str) -> list[Node]:
        ranges: list[Node] = []
        for index, line in enumerate(content.split("\n")):
            if index:
                newline = self._take("\n")
                start, end = self._skip(_INDENT)
                body = line.lstrip(" \t")
                ranges += [newline, (max(start, end - (len(line) - len(body))), end)]
                line = body
            written = line.replace("|", r"\|") if self._in_table else line
            ranges += self._unescaped(*self._take(written))
        return ranges

    def _code_span(self, ticks: str) -> Node:
        _, start = self._take(ticks)
        for closing in _TICKS.finditer(self._source, start):
            if closing[0] == ticks:
                self._at = closing.end()
                return _element("code", *self._unescaped(start, closing.start()))
        raise _UnaccountedError

    def _unescaped(self, start: int, end: int) -> list[Node]:
        """Only a table has an escape: a backslash before a pipe that doesn't end its cell."""
        ranges: list[Node] = []
        while self._in_table and (escape := self._source.find(r"\|", start, end)) >= 0:
            ranges.append((start, escape))
            start = escape + 1
        return [*ranges, (start, end)]

    def _emphasis(self, node: SyntaxTreeNode) -> list[Node]:
        opening = self._take(node.markup)
        inside = self._inline(node)
        closing = self._take(node.markup)
        before = self._source[max(0, opening[0] - 16) : opening[0]]
        is_prose = (
            node.markup[0] == "*"
            and _BEFORE_EMPHASIS.search(before)
            and not _POINTER_TYPE.search(before)
            and _EMPHASIS_START.match(self._source, opening[1])
            and _AFTER_EMPHASIS.match(self._source, closing[1])
        )
        if not is_prose:
            return [opening, *inside, closing]
        if node.type == "em":  # *word* may as well be a glob
            return [_element("mark", opening), _element("em", *inside), _element("mark", closing)]
        return [_element("strong", *inside)]

    def _link(self, link: SyntaxTreeNode) -> list[Node]:
        opening = self._take("[")
        start = self._at
        label = self._inline(link)
        has_label = self._source[start : self._at].strip()
        closing = self._skip(_LINK_END)
        if not has_label or not link.attrs["href"] or "title" in link.attrs:
            return [opening, *label, closing]
        return [_element("a", *label, href=link.attrs["href"])]

    def _line(self, number: int) -> str:
        if number + 1 >= len(self._line_starts):
            return ""
        return self._source[self._line_starts[number] : self._line_starts[number + 1] - 1]

    def _take(self, expected: str) -> tuple[int, int]:
        if not self._source.startswith(expected, self._at):
            raise _UnaccountedError
        start, self._at = self._at, self._at + len(expected)
        return start, self._at

    def _skip(self, pattern: re.Pattern[str], end: int | None = None) -> tuple[int, int]:
        found = pattern.match(self._source, self._at, len(self._source) if end is None else end)
        if not found:
            raise _UnaccountedError
        self._at = found.end()
        return found.span()
