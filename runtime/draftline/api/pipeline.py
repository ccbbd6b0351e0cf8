"""The embedded API."""

import asyncio
import secrets
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from draftline.api.prompts import EncodedPrompt, PromptEncoder
from draftline.api.runner import Runner
from draftline.api.stream import AsyncStream, Stream
from draftline.backends.base import Backend
from draftline.conversation.answer_shape import AnswerShape
from draftline.conversation.splitter import Splitter
from draftline.drafters.prediction import PredictionDrafter
from draftline.engine.answer import Answer
from draftline.engine.engine import Engine
from draftline.engine.results import Logprob, Result
from draftline.engine.scoring import Scoring
from draftline.engine.sequence import Sequence
from draftline.errors import OptionError, PromptError
from draftline.inputs.options import Options, merge_options
from draftline.sampling.grammar import Grammar
from draftline.sampling.sampler import Sampler
from draftline.text.detokenizer import Detokenizer
from draftline.text.tokenizer import Prompt, Tokenizer
from draftline.text.vocabulary import Vocabulary


class Pipeline:
    """A loaded bundle, made by `draftline.load`. Threads and tasks that share it are batched."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        engine: Engine,
        backends: Mapping[str, Backend],
        vocabulary: Vocabulary | None = None,
    ) -> None:
        self._vocabulary = vocabulary
        self._tokenizer = tokenizer
        self._encoder = PromptEncoder(tokenizer)
        self._engine = engine
        self._backends = backends
        self._runner = Runner(engine)

    @property
    def drafters(self) -> list[str]:
        """The names that `drafter` takes, beside "auto" and "none"."""
        return list(self._engine.drafters)

    @property
    def max_context(self) -> int:
        return self._engine.target.max_context

    def generate(self, prompt: Prompt, options: Options | None = None, **keywords: Any) -> Result:
        """Answers chat messages, or continues a string or token ids.

        The keywords are the fields of `Options`, and override those of `options`.
        """
        sequence = self._sequence(prompt, merge_options(options, keywords))
        self._runner.run_all([sequence])
        return sequence.result()

    def generate_many(
        self, prompts: Iterable[Prompt], options: Options | None = None, **keywords: Any
    ) -> list[Result]:
        """A result for each prompt, in their order. All are checked before any runs."""
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise PromptError(f"prompts must be a list of prompts, not {type(prompts).__name__}")
        options, sequences = merge_options(options, keywords), []
        for index, prompt in enumerate(prompts):
            try:
                sequences.append(self._sequence(prompt, options))
            except PromptError as error:
                raise PromptError(f"prompts[{index}]: {error}") from error
        self._runner.run_all(sequences)
        return [sequence.result() for sequence in sequences]

    def stream(
        self, prompt: Prompt | EncodedPrompt, options: Options | None = None, **keywords: Any
    ) -> Stream:
        """Like `generate`, a token at a time. Bad input raises here, before any output."""
        return Stream(self._sequence(prompt, merge_options(options, keywords)), self._runner)

    async def agenerate(
        self, prompt: Prompt, options: Options | None = None, **keywords: Any
    ) -> Result:
        """`generate` for asyncio. Cancelling the task cancels the request."""
        options = merge_options(options, keywords)
        sequence = await asyncio.to_thread(self._sequence, prompt, options)
        try:
            await self._runner.wait_async(sequence)
        finally:
            sequence.is_cancelled = True
        if sequence.error:
            raise sequence.error
        return sequence.result()

    def astream(
        self, prompt: Prompt, options: Options | None = None, **keywords: Any
    ) -> AsyncStream:
        """`stream` for `async for`."""
        return AsyncStream(self._sequence(prompt, merge_options(options, keywords)), self._runner)

    def tokenize(
        self, prompt: Prompt, options: Options | None = None, **keywords: Any
    ) -> list[int]:
        """The ids that `generate` would read, however many they are."""
        return self._encoder.encode(
            prompt, merge_options(options, keywords), may_be_empty=True
        ).tokens

    def detokenize(self, ids: Iterable[int]) -> str:
        """Special tokens give no text, as in a result."""
        return self._tokenizer.decode(self._tokenizer.check_ids(ids))

    def score(self, ids: Prompt, logprobs: int = 0) -> list[Logprob]:
        """Each token's log-probability after those before it, with so many alternatives.

        The first token has none.
        """
        self._runner.check_open()
        top_count = Options(logprobs=logprobs).logprobs or 0
        tokens = self._encoder.encode(ids, Options()).tokens
        if len(tokens) > self.max_context:
            raise PromptError(
                f"the text has {len(tokens)} tokens, and the context holds {self.max_context}; "
                "score it in parts, or raise max_context"
            )
        scoring = Scoring(tokens, top_count)
        if not scoring.is_complete:
            self._runner.run_all([scoring])
        return scoring.scores

    def close(self) -> None:
        """Frees the models, once the step in progress ends."""
        self._runner.close()
        for backend in () if self._runner.is_inherited else self._backends.values():
            backend.close()

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _sequence(self, prompt: Prompt | EncodedPrompt, options: Options) -> Sequence:
        """Refuses what this bundle can't honour, and touches no model."""
        self._runner.check_open()
        if not isinstance(prompt, EncodedPrompt):
            prompt = self._encoder.encode(prompt, options)
        tokens, vocab_size, tokenizer = (
            prompt.tokens,
            self._engine.target.vocab_size,
            self._tokenizer,
        )
        if len(tokens) >= self.max_context:
            raise PromptError(
                f"the prompt has {len(tokens)} tokens, and the context of {self.max_context} "
                "must hold it and the answer; shorten it, or raise max_context"
            )
        if options.logit_bias and (token := max(options.logit_bias)) >= vocab_size:
            message = f"logit_bias names token {token}, and the model has {vocab_size} tokens"
            raise OptionError(message, "logit_bias")
        seed, shape = secrets.randbits(32) if options.seed is None else options.seed, prompt.shape
        markers = tokenizer.special_ids_in(shape.markers)
        grammar = self._grammar(shape, options, markers)
        sampler = Sampler(options, seed, len(tokens), vocab_size, grammar, tokenizer.end_tokens)
        prediction = None
        if options.prediction is not None:
            predicted = tokenizer.encode(options.prediction, add_special_tokens=False)
            prediction = PredictionDrafter(predicted, len(tokens))
        speculation = self._engine.speculations.choose(options, sampler, prediction)

        shown = markers | tokenizer.special_ids_in(options.stop or ())
        decode = partial(
            tokenizer.decode, shown=tokenizer.special_ids if prompt.shows_special_tokens else shown
        )
        detokenizer = Detokenizer(decode, () if prompt.is_chat else tokens)
        splitter = Splitter(shape) if shape.tools or shape.thinking else None
        answer = Answer(
            tokens, options, detokenizer, tokenizer.end_tokens, self.max_context, splitter
        )
        sequence = Sequence(answer, sampler, speculation)
        if prompt.is_scored:
            sequence.score_prompt(options.logprobs or 0)
        return sequence

    def _grammar(
        self, shape: AnswerShape, options: Options, markers: frozenset[int]
    ) -> Grammar | None:
        if (lark := shape.grammar()) is None:
            return None
        if options.ignore_eos:
            message = "ignore_eos can't go with a schema or tools, whose answers must end"
            raise OptionError(message, "ignore_eos")
        if self._vocabulary is None:
            raise OptionError(
                "json_schema needs a pipeline that draftline.load made", "json_schema"
            )
        return Grammar.compile(lark, self._vocabulary, markers)
