"""The embedded API."""

import secrets
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from draftline.api.stream import Stream
from draftline.api.turns import Turns
from draftline.backends.base import Backend
from draftline.drafters.prediction import PredictionDrafter
from draftline.engine.answer import Answer
from draftline.engine.decoder import Decoder
from draftline.engine.results import Result
from draftline.errors import DraftlineError, OptionError, PromptError
from draftline.inputs.options import Options, merge_options
from draftline.sampling.grammar import Grammar, json_grammar
from draftline.text.detokenizer import Detokenizer
from draftline.text.tokenizer import Prompt, Tokenizer, is_chat
from draftline.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class EncodedPrompt:
    """For the package's own callers, such as the service, which encodes tools."""

    tokens: list[int]
    is_chat: bool
    grammar: str | None = None
    """In Lark. It takes the place of `json_schema`."""


class Pipeline:
    """A loaded bundle, made by `draftline.load`. Threads may share it, and take turns."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        decoder: Decoder,
        backends: Mapping[str, Backend],
        vocabulary: Vocabulary | None = None,
    ) -> None:
        self._vocabulary = vocabulary
        self._tokenizer = tokenizer
        self._decoder = decoder
        self._backends = backends
        self._turns = Turns()
        self._closed = False

    @property
    def drafters(self) -> list[str]:
        """The names that `drafter` takes, beside "auto" and "none"."""
        return list(self._decoder.drafters)

    @property
    def max_context(self) -> int:
        return self._backends["target"].max_context

    def generate(self, prompt: Prompt, options: Options | None = None, **keywords: Any) -> Result:
        """Answers chat messages, or continues a string or token ids.

        The keywords are the fields of `Options`, and override those of `options`.
        """
        with self.stream(prompt, options, **keywords) as stream:
            deque(stream, maxlen=0)
        return stream.result

    def stream(
        self, prompt: Prompt | EncodedPrompt, options: Options | None = None, **keywords: Any
    ) -> Stream:
        """Like `generate`, a token at a time. Bad input raises here, before any output."""
        self._check_open()
        options = merge_options(options, keywords)
        if not isinstance(prompt, EncodedPrompt):
            prompt = EncodedPrompt(self._tokenizer.encode_prompt(prompt), is_chat(prompt))
        tokens = prompt.tokens
        if len(tokens) >= self.max_context:
            raise PromptError(
                f"the prompt has {len(tokens)} tokens, and the context of {self.max_context} "
                "must hold it and the answer; shorten it, or raise max_context"
            )
        seed = secrets.randbits(32) if options.seed is None else options.seed
        detokenizer = Detokenizer(self._tokenizer.decode, () if prompt.is_chat else tokens)
        answer = Answer(tokens, options, detokenizer, self._tokenizer.end_tokens, self.max_context)
        prediction = None
        if options.prediction is not None:
            predicted = self._tokenizer.encode(options.prediction, add_special_tokens=False)
            prediction = PredictionDrafter(predicted, len(tokens))
        loop = self._decoder.start(
            answer, options, seed, self._grammar(prompt, options), prediction
        )
        return Stream(loop, seed, options.logprobs is not None, self._turns, self._check_open)

    def close(self) -> None:
        """Frees the models, once the round in progress ends."""
        self._closed = True
        with self._turns.take(None):
            for backend in self._backends.values():
                backend.close()

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _grammar(self, prompt: EncodedPrompt, options: Options) -> Grammar | None:
        lark = prompt.grammar
        if lark is None and options.json_schema is not None:
            lark = json_grammar(options.json_schema)
        if lark is None:
            return None
        if self._vocabulary is None:
            raise OptionError("json_schema needs a pipeline that draftline.load made")
        return Grammar.compile(lark, self._vocabulary)

    def _check_open(self) -> None:
        if self._closed:
            raise DraftlineError("the pipeline is closed; load the bundle again")
