"""From a prompt and its options to the tokens, and to what its answer is held to."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from draftline.conversation.answer_shape import THINKING_MARKS, AnswerShape
from draftline.conversation.messages import checked_message, fit_messages
from draftline.conversation.tools import offered_tools
from draftline.conversation.traits import Traits
from draftline.errors import OptionError
from draftline.inputs.options import Options
from draftline.sampling.schemas import check_size, enforceable
from draftline.text.tokenizer import Prompt, Tokenizer, is_chat

_CHAT_OPTIONS = ("tools", "chat_template_kwargs", "reasoning_effort")
_RESERVED_VARIABLES = {"self", "messages", "tools"}
_TAIL_TOKENS = 12


@dataclass(frozen=True)
class EncodedPrompt:
    """The service makes one itself, to check its length and to set the last two fields."""

    tokens: list[int]
    is_chat: bool
    shape: AnswerShape = field(default_factory=AnswerShape)
    shows_special_tokens: bool = False
    is_scored: bool = False
    """Whether its own tokens' log-probabilities are wanted."""


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def traits(self) -> Traits:
        return Traits(self._tokenizer.require_template(), self._tokenizer.added_tokens)

    def encode(
        self, prompt: Prompt, options: Options, *, strict: bool = False, may_be_empty: bool = False
    ) -> EncodedPrompt:
        """Unless it is `strict`, a schema's formats and patterns hold only where they can."""
        check_size(options.json_schema, "json_schema")
        schema = (
            None if options.json_schema is None else enforceable(options.json_schema, strict=strict)
        )
        shape = AnswerShape(offered_tools(options), schema=schema)
        if not is_chat(prompt):
            if name := next((name for name in _CHAT_OPTIONS if getattr(options, name)), None):
                raise OptionError(f"{name} needs chat messages, and this prompt is raw text", name)
            tokens = self._tokenizer.encode_prompt(prompt, may_be_empty=may_be_empty)
            return EncodedPrompt(tokens, False, self._with_thinking(shape, options, tokens, False))
        variables = _variables(options)
        if shape.tools:
            variables["tools"], shape = shape.tools.listed, replace(shape, form=self.traits.form)
        traits, messages = self.traits, [checked_message(*entry) for entry in enumerate(prompt)]
        tokens = self._tokenizer.encode_chat(
            messages, variables, lambda *both: fit_messages(traits, *both)
        )
        tokens = self._tokenizer.encode_prompt(tokens, may_be_empty=may_be_empty)
        continues = bool(variables.get("continue_final_message"))
        return EncodedPrompt(
            tokens, not continues, self._with_thinking(shape, options, tokens, True)
        )

    def _with_thinking(
        self, shape: AnswerShape, options: Options, tokens: list[int], templated: bool
    ) -> AnswerShape:
        if options.reasoning_format == "none":
            return shape
        known = self.traits.thinking if templated else None
        marks, tokenizer = known or THINKING_MARKS[0], self._tokenizer
        tail = tokenizer.decode(tokens[-_TAIL_TOKENS:], tokenizer.special_ids).rstrip()
        is_thinking = tail.endswith(marks.opening)
        # Without the marks in its template, a model may not know them, and a grammar mustn't offer.
        may_think = bool(known) and not (is_thinking or tail.endswith(marks.closing))
        return replace(shape, thinking=marks, is_thinking=is_thinking, may_think=may_think)


def _variables(options: Options) -> dict[str, Any]:
    given = dict(options.chat_template_kwargs or {})
    if reserved := _RESERVED_VARIABLES & given.keys():
        raise OptionError(f"chat_template_kwargs can't set {min(reserved)}", "chat_template_kwargs")
    if (effort := options.reasoning_effort) is None:
        return given
    # Most templates have only a switch, under one of these two names.
    switches = dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
    return {**switches, "reasoning_effort": effort, **given}
