"""The fields that chat and completions share, with vLLM's and llama.cpp's additions."""

from dataclasses import fields
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, create_model

from draftline.inputs.options import Options
from draftline.serve import limits
from draftline.serve.errors import ApiError
from draftline.serve.protocols.common import (
    Ask,
    List,
    Part,
    Question,
    Stop,
    Stops,
    Strict,
    join_parts,
    unsupported,
)

if TYPE_CHECKING:
    from draftline.serve.model import ServedModel

# Fields that would change an answer, and the values that don't.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    # OpenAI's
    "audio": (),
    "function_call": ("none",),
    "functions": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "suffix": ("",),
    "verbosity": ("medium",),
    "web_search_options": (),
    # vLLM's
    "allowed_token_ids": (),
    "bad_words": ([],),
    "cache_salt": (),
    "chat_template": ("",),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_reasoning": (True,),
    "include_stop_str_in_output": (False,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "repetition_detection": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "stop_token_ids": ([],),
    "structural_tag": (),
    "structured_outputs": ({},),
    "thinking_token_budget": (-1,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    # llama.cpp's
    "adaptive_target": (-1,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "grammar": ("",),
    "json_schema": (),
    "lora": ([],),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "n_indent": (0,),
    "n_probs": (0,),
    "post_sampling_probs": (False,),
    "t_max_predict_ms": (-1, 0),
    "tfs_z": (1,),
    "thinking_budget_tokens": (-1,),
    "thinking_forced_open": (False,),
    "top_a": (0,),
    "top_n_sigma": (-1, 0),
    "typical_p": (1,),
    "xtc_probability": (0,),
}
_STRONGEST_BIAS = 100


class JsonSchema(Strict):
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema", description="llama.cpp's form")


class Prediction(Strict):
    type: Literal["content"]
    content: str | List[Part]


class StreamOptions(Strict):
    include_usage: bool | None = None


_TRANSLATED = """max_tokens top_k repetition_penalty logit_bias seed stop logprobs json_schema
    prediction tools tool_choice parallel_tool_calls chat_template_kwargs reasoning_format
    reasoning_effort"""
_PLAIN_OPTIONS: dict[str, Any] = {
    option.name: (option.type, option.default)
    for option in fields(Options)
    if option.name not in _TRANSLATED.split()
}
"""The options that a request states just as `Options` does, with their types and defaults."""

if TYPE_CHECKING:
    _PlainOptions = Question
else:
    _PlainOptions = create_model("PlainOptions", __base__=Question, **_PLAIN_OPTIONS)


class Generation(_PlainOptions):
    """`Options` checks the ranges."""

    stream_options: StreamOptions | None = None
    n: int = Field(1, ge=1, le=limits.ANSWERS)
    n_cmpl: int | None = Field(None, ge=1, le=limits.ANSWERS, description="llama.cpp's n")
    best_of: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n_predict: int | None = Field(None, description="llama.cpp's max_tokens")
    temperature: float = 1.0  # OpenAI's default
    top_k: int | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float = Field(1.0, description="llama.cpp's repetition_penalty")
    repeat_last_n: int = -1
    samplers: list[str] | str | None = None
    logit_bias: dict[str, Any] | List[list[Any]] | None = None
    stop: Stop | Stops | None = None
    skip_special_tokens: bool = True
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
    include_stats: bool = False

    @property
    def copies(self) -> int:
        return self.n_cmpl or self.n

    @property
    def token_limit(self) -> int | None:
        given = (self.n_predict, self.max_completion_tokens, self.max_tokens)
        return next((most for most in given if most is not None), None)

    def make_ask(
        self, model: "ServedModel", prompts: list[Any], param: str, scores: bool, **more: Any
    ) -> Ask:
        """`more` are the options that only one of the routes has."""
        self.refuse_any_of(UNSUPPORTED)
        if self.best_of not in (None, 1, self.copies):
            raise unsupported("best_of", self.best_of)
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        penalty, wanted = self.repetition_penalty, self.response_format
        # vLLM and llama.cpp turn these three off with -1, and top_k with 0 too.
        translated: dict[str, Any] = {
            "max_tokens": None if self.token_limit == -1 else self.token_limit,
            "top_k": None if self.top_k in (-1, 0) else self.top_k,
            "seed": None if self.seed == -1 else self.seed,
            "repetition_penalty": self.repeat_penalty if penalty is None else penalty,
            "logit_bias": self._biases(model),
            "stop": [stop for stop in stops if stop] or None,
            "json_schema": _schema_of(wanted),
            "prediction": self.prediction
            and join_parts(self.prediction.content, "prediction.content"),
        }
        options = Options(**self.model_dump(include=set(_PLAIN_OPTIONS)) | translated | more)
        self._refuse_other_samplers(options, model.pipeline.max_context)
        strict = bool(wanted and wanted.json_schema and wanted.json_schema.strict)
        return Ask(
            prompts, options, param, self.copies, strict, not self.skip_special_tokens, scores
        )

    def _refuse_other_samplers(self, options: Options, context: int) -> None:
        penalizes = (
            options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty
        )
        if penalizes and 0 <= self.repeat_last_n < context:
            raise unsupported("repeat_last_n", self.repeat_last_n)
        truncates = options.top_k or options.top_p < 1 or options.min_p
        if self.samplers is not None and (penalizes or (truncates and options.temperature)):
            raise unsupported("samplers", self.samplers)

    def _biases(self, model: "ServedModel") -> dict[int, Any]:
        """llama.cpp's list holds pairs, where text stands for its tokens and false for never."""
        given = self.logit_bias or {}
        biases: dict[int, Any] = {}
        try:
            if isinstance(given, dict):
                return {int(token): value for token, value in given.items()}
            for token, value in given:
                is_text = isinstance(token, str)
                ids = (
                    model.tokenizer.encode(token, add_special_tokens=False) if is_text else [token]
                )
                biases |= dict.fromkeys(ids, -_STRONGEST_BIAS if value is False else value)
        except (TypeError, ValueError):
            message = "logit_bias must have token ids as its keys, or be a list of pairs"
            raise ApiError(message, "logit_bias") from None
        return biases


def _schema_of(wanted: ResponseFormat | None) -> dict[str, Any] | None:
    if wanted is None or wanted.type == "text":
        return None
    schema = wanted.json_schema.schema_ if wanted.json_schema else wanted.schema_
    if schema is None and wanted.type == "json_schema":
        raise ApiError("response_format.json_schema is missing", "response_format.json_schema")
    return {"type": "object"} if schema is None else schema
