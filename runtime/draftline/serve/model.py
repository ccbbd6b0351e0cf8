"""Turns what a request asks into streams of the embedded API."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from draftline.api.loading import Loaded
from draftline.api.prompts import EncodedPrompt, PromptEncoder
from draftline.api.stream import Stream
from draftline.errors import OptionError
from draftline.serve import limits
from draftline.serve.errors import ApiError
from draftline.serve.protocols.common import Ask, Question, Reply
from draftline.text.tokenizer import Prompt

_log = logging.getLogger(__name__)
# Far above any text's average. It spares the tokenizer megabytes that could never fit.
_CHARACTERS_PER_TOKEN = 64
_WRITTEN_KEYS = ("content", "name", "reasoning", "reasoning_content", "tool_calls")


class ServedModel:
    """Nothing here runs the model, so it is safe beside the worker."""

    def __init__(self, loaded: Loaded, name: str, reasoning_format: str = "none") -> None:
        self.name = name
        self.reasoning_format = reasoning_format
        """For the chat requests that name none."""
        self.pipeline = loaded.pipeline
        self.engine = loaded.engine
        self.tokenizer = loaded.tokenizer
        self.vocabulary = loaded.vocabulary
        self._encoder = PromptEncoder(loaded.tokenizer)
        try:
            loaded.vocabulary.token_bytes(0)  # reads it now, rather than in the first request
        except OptionError as error:
            _log.warning("%s", error)

    def start(self, question: Question) -> tuple[list[Stream], Reply]:
        ask = question.ask(self)
        options, prompts = ask.options, self.encode(ask)
        for prompt in prompts:
            if len(prompt.tokens) >= self.pipeline.max_context:
                raise self._too_long(f"{len(prompt.tokens)} tokens", ask.param)
        if options.logprobs is not None:
            self.vocabulary.token_bytes(0)  # refuses a tokenizer that it can't read
        copies = [options] + [
            replace(options, seed=None if options.seed is None else (options.seed + n) % 2**64)
            for n in range(1, ask.copies)
        ]
        streams = [self.pipeline.stream(prompt, copy) for prompt in prompts for copy in copies]
        return streams, question.reply(self, prompts)

    def encode(self, ask: Ask) -> list[EncodedPrompt]:
        if len(ask.prompts) * ask.copies > limits.ANSWERS:
            message = f"a request can have {limits.ANSWERS} answers, counting n for each prompt"
            raise ApiError(message, ask.param)
        self._check_characters(len(ask.options.prediction or ""), "prediction")
        self._check_characters(len(str(ask.options.chat_template_kwargs)), "chat_template_kwargs")
        for prompt in ask.prompts:
            self._check_characters(_characters(prompt), ask.param)
        return [
            replace(
                self._encoder.encode(prompt, ask.options, strict=ask.strict_schema),
                shows_special_tokens=ask.shows_special_tokens,
                is_scored=ask.scores_prompt,
            )
            for prompt in ask.prompts
        ]

    def encode_text(self, text: str, param: str, *, add_special: bool = False) -> list[int]:
        self._check_characters(len(text), param)
        return self.tokenizer.encode(text, add_special_tokens=add_special)

    def _check_characters(self, count: int, param: str) -> None:
        if count > _CHARACTERS_PER_TOKEN * self.pipeline.max_context:
            raise self._too_long(f"{count} characters", param)

    def _too_long(self, size: str, param: str) -> ApiError:
        # Clients such as litellm know an overflow by OpenAI's opening words.
        return ApiError(
            f"This model's maximum context length is {self.pipeline.max_context} tokens. With "
            f"{size} in {param}, there is no room for an answer; send less, or raise the "
            "service's context",
            param,
            code="context_length_exceeded",
        )


def _characters(prompt: Prompt) -> int:
    if isinstance(prompt, str):
        return len(prompt)
    messages = (each for each in prompt if isinstance(each, Mapping))
    return sum(len(str(each.get(key) or "")) for each in messages for key in _WRITTEN_KEYS)
