"""Carries text between a target's tokens and those of a draft with another tokenizer.

It only has to be right most of the time: a mistake here costs a draft, and never a token.
"""

import re
from collections.abc import Iterable
from contextlib import suppress

from draftline.bundle.folder import Bundle
from draftline.bundle.manifest import TextInfo
from draftline.errors import DraftlineError
from draftline.text.chat import ChatTemplate
from draftline.text.spelling import PIECE, Spelling

_ROLES = ("system", "user", "assistant", "user")
_CONTENT = "said-here"


class Translation:
    def __init__(self, bundle: Bundle, draft: TextInfo) -> None:
        target = bundle.manifest.text
        self.target, self.draft = (Spelling(bundle.read_text(t.tokenizer)) for t in (target, draft))
        self._ends = dict.fromkeys(draft.end_tokens, tuple(target.end_tokens[:1]))
        self._draft_marks = _any_of(self.draft.marks)
        # The target's own marks mean nothing to the draft, unless they are a template's seam.
        self._rewrites = dict.fromkeys(self.target.marks.keys() - self.draft.marks.keys(), b"")
        for roles in (_ROLES[1:], _ROLES):
            seams = zip(*(_seams(bundle, text, roles) for text in (target, draft)), strict=False)
            self._rewrites |= {
                old: new for old, new in seams if any(mark in old for mark in self.target.marks)
            }
        self._rewritten = _any_of(self._rewrites)

    def text_of(self, tokens: Iterable[int]) -> bytes:
        """The target's tokens as the draft should read them, in its own chat template."""
        text = b"".join(map(self.target.bytes_of, tokens))
        return self._rewritten.sub(lambda found: self._rewrites[found[0]], text)

    def pieces(self, text: bytes) -> list[bytes]:
        parts = self._draft_marks.split(text)
        return [
            p for n, part in enumerate(parts) for p in ([part] if n % 2 else PIECE.findall(part))
        ]

    def to_draft(self, pieces: Iterable[bytes]) -> list[int]:
        return [token for piece in pieces for token in self.draft.merged(piece)]

    def to_target(self, token: int) -> tuple[int, ...]:
        text = self.draft.bytes_of(token)
        if text in self.draft.marks and text not in self.target.marks:
            return self._ends.get(token, ())
        return self.target.merged(text)

    def joined(self, target_token: int, draft_token: int) -> int | None:
        """The target's token for the two together, where it has one."""
        if not (added := self.draft.bytes_of(draft_token)):
            return None
        whole = self.target.bytes_of(target_token) + added
        # Blanks merge or not by what follows them.
        return None if whole.isspace() else self.target.token_for(whole)

    def after(self, target_token: int, text: bytes) -> tuple[int, ...]:
        """The target's tokens for the rest of a word, unless it would start the word otherwise."""
        whole = self.target.bytes_of(target_token) + text
        if whole.isspace():
            return self.target.merged(text)
        tokens = self.target.merged(whole)
        return tokens[1:] if tokens[:1] == (target_token,) else ()


def _seams(bundle: Bundle, text: TextInfo, roles: tuple[str, ...]) -> list[bytes]:
    """What a template writes before, between and after the messages' own text."""
    if text.chat_template:
        with suppress(DraftlineError):  # as when it takes no system message
            template = ChatTemplate(bundle.read_text(text.chat_template), text.special_tokens)
            written = template.render([{"role": role, "content": _CONTENT} for role in roles])
            seams = written.encode().split(_CONTENT.encode())
            return seams if len(seams) == len(roles) + 1 else []
    return []


def _any_of(texts: Iterable[bytes]) -> re.Pattern[bytes]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(b"(%s)" % (b"|".join(map(re.escape, longest_first)) or b"(?!)"))
