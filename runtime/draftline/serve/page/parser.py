"""The CommonMark parser, without the rules that would spoil code, and with a limit on its work."""

from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.tree import SyntaxTreeNode

from draftline.serve.page.unfenced import find_code_lines, unfenced_code

# Each of these drops or rewrites characters that code uses.
_LOSSY_RULES = [
    "autolink",
    "blockquote",
    "entity",
    "escape",
    "image",
    "lheading",
    "newline",
    "reference",
]
_STEPS_PER_CHARACTER = 4
_FREE_STEPS = 1000
_MAX_DEPTH = 40


class TooIntricateError(Exception):
    """The text would take more than linear work, or nests too deeply to lay out."""


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:  # noqa: N802
        return url.lower().startswith(("http://", "https://", "mailto:"))


def parse(text: str) -> SyntaxTreeNode:
    env = {
        "is_code": find_code_lines(text.split("\n")),
        "steps_left": _FREE_STEPS + _STEPS_PER_CHARACTER * len(text),
    }
    tokens = _PARSER.parse(text, env)
    # The parser limits the depth of everything but emphasis.
    if any(child.level > _MAX_DEPTH for token in tokens for child in token.children or ()):
        raise TooIntricateError
    return SyntaxTreeNode(tokens)


def _spend_a_step(state: StateBlock | StateInline, *_: Any) -> bool:
    """A rule that matches nothing. It counts tokens too, since a table pads its short rows."""
    state.env["steps_left"] -= 1
    if state.env["steps_left"] < len(state.tokens):
        raise TooIntricateError
    return False


def _make_parser() -> MarkdownIt:
    parser = _Parser("commonmark", {"html": False}).enable("table").disable(_LOSSY_RULES)
    blocks = parser.block.ruler
    # "alt" names the blocks that a rule may end. A table's rows ask the blockquote's rules.
    blocks.before("table", "budget", _spend_a_step, {"alt": ["paragraph", "list", "blockquote"]})
    blocks.before("code", "unfenced_code", unfenced_code, {"alt": ["paragraph", "list"]})
    parser.inline.ruler.before("text", "budget", _spend_a_step)
    return parser


_PARSER = _make_parser()
