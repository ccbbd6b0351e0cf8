"""Says which tokens may come next, through llguidance."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from draftline.errors import OptionError, PromptError
from draftline.sampling import trial
from draftline.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Mask = NDArray[np.bool_]

# With no bound on white space, a small model can write it until it runs out of tokens.
_WHITESPACE = r"[ ]|\n[ \t]{0,40}"


def json_rule(schema: Mapping[str, Any]) -> str:
    """A Lark expression for JSON that fits `schema`."""
    # Without the second, a model that writes "\u00e9" is forced to some control character.
    settings = {"whitespace_pattern": _WHITESPACE, "json_allow_general_unicode_escapes": True}
    try:
        return "%json " + json.dumps({**schema, "x-guidance": settings}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"the schema is not JSON: {error}") from error


def json_grammar(schema: Mapping[str, Any]) -> str:
    return f"start: {json_rule(schema)}"


class Grammar:
    """Every call names the whole answer so far, so callers can move about a tree of drafts."""

    def __init__(self, matcher: "LLMatcher", trie: "LLTokenizer", vocabulary: Vocabulary) -> None:
        self._matcher = matcher
        self._trie = trie
        self._vocabulary = vocabulary
        self._consumed: list[int] = []

    @classmethod
    def compile(
        cls, lark: str, vocabulary: Vocabulary, shown: frozenset[int] = frozenset()
    ) -> "Grammar":
        """`shown` are the special tokens that the answer's text will spell."""
        trie = vocabulary.trie(shown)
        from llguidance import LLMatcher, LLParserLimits

        if not vocabulary.end_tokens:
            raise OptionError("structured output needs a model with an end token")
        if not trial.compiles_safely(lark):
            raise OptionError(
                f"the schema is too complex: it must compile within {trial.SECONDS} seconds, and "
                "in bounded memory; use fewer properties and references"
            )
        # The default limits refuse an object with 500 optional properties.
        limits = LLParserLimits(
            max_items_in_row=20_000, step_max_items=500_000, verbose_errors=False
        )
        grammar = cls(LLMatcher(trie, lark, log_level=0, limits=limits), trie, vocabulary)
        grammar.allowed([])  # some faults show only in the first mask
        return grammar

    def after(self, begun: str) -> "Grammar":
        """For the rest of an answer that starts so."""
        matcher = self._matcher.deep_copy()
        tokens = self._trie.greedy_tokenize(begun.lstrip())
        if matcher.try_consume_tokens(tokens) < len(tokens):
            raise PromptError(
                "the last message begins the answer, and no answer that starts so fits the schema "
                "or the tools; change that message, or leave it out"
            )
        return Grammar(matcher, self._trie, self._vocabulary)

    def copy(self) -> "Grammar":
        twin = Grammar(self._matcher.deep_copy(), self._trie, self._vocabulary)
        twin._consumed = list(self._consumed)
        return twin

    def allowed(self, written: Sequence[int]) -> Mask | None:
        """The tokens that may follow, or None after drafts that have left the grammar."""
        mask = self._matcher.compute_logit_bias() if self._move_to(list(written)) else None
        if self._matcher.is_error():
            # Later lines can quote the whole grammar.
            cause = self._matcher.get_error().split("\n")[0][:300]
            raise OptionError(f"the schema can't be enforced: {cause}")
        if mask is None:
            return None
        allowed: Mask = np.frombuffer(mask, np.uint8, self._vocabulary.size) != 0
        return allowed

    def _move_to(self, written: list[int]) -> bool:
        consumed = self._consumed
        shared = min(len(consumed), len(written))
        while consumed[:shared] != written[:shared]:
            shared -= 1
        if shared < len(consumed):
            self._matcher.rollback(len(consumed) - shared)
            del consumed[shared:]
        for token in written[shared:]:
            is_end = token in self._vocabulary.end_tokens
            if is_end or not self._matcher.try_consume_tokens([token]):
                return False
            consumed.append(token)
        return True
