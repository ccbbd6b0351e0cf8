"""Turns OpenAI's requests into streams of the embedded API."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from draftline.api.loading import Loaded
from draftline.api.pipeline import EncodedPrompt
from draftline.api.stream import Stream
from draftline.errors import OptionError
from draftline.inputs.options import Options
from draftline.sampling.grammar import json_grammar
from draftline.serve import limits, trial
from draftline.serve.body import parse_object
from draftline.serve.call_parser import CallParser
from draftline.serve.errors import ApiError
from draftline.serve.replies import ChatReply, CompletionReply, Reply
from draftline.serve.schema import (
    PLAIN_OPTIONS,
    ChatRequest,
    CompletionRequest,
    Function,
    Generation,
    Message,
    Part,
    Tool,
)
from draftline.serve.tools import call_grammar, detect_format

_log = logging.getLogger(__name__)
_RESERVED_VARIABLES = {"self", "messages", "tools"}
# Far above any text's average. It spares the tokenizer megabytes that could never fit.
_CHARACTERS_PER_TOKEN = 64


class ServedModel:
    """Nothing here runs the model, so it is safe beside the worker."""

    def __init__(self, loaded: Loaded, name: str) -> None:
        self.name = name
        self.pipeline = loaded.pipeline
        self.engine = loaded.engine
        self._tokenizer = loaded.tokenizer
        self._vocabulary = loaded.vocabulary
        self._tool_format = detect_format(loaded.tokenizer)
        try:
            loaded.vocabulary.token_bytes(0)  # reads it now, rather than in the first request
        except OptionError as error:
            _log.warning("%s", error)

    def chat(self, request: ChatRequest) -> tuple[Stream, Reply]:
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        options = self._options(request, request.top_logprobs if request.logprobs else None)
        messages = [_template_message(entry, i) for i, entry in enumerate(request.messages)]
        self._check_characters(sum(len(message["content"]) for message in messages), "messages")
        variables = dict(request.chat_template_kwargs)
        if reserved := _RESERVED_VARIABLES & variables.keys():
            raise ApiError(
                f"chat_template_kwargs can't set {min(reserved)}", "chat_template_kwargs"
            )

        grammar = parser = None
        functions, form = _callable_functions(request), self._tool_format
        if not form and (functions or any(m.tool_calls for m in request.messages)):
            raise ApiError(
                "tools need a chat template that writes calls as Qwen or Llama 3.1 do, "
                "and this model's doesn't",
                "tools",
                code="unsupported_parameter",
            )
        if form and functions:
            variables["tools"] = [tool.model_dump(exclude_none=True) for tool in request.tools]
            _check_schema_size(variables["tools"], "tools")
            grammar = call_grammar(
                form,
                functions,
                required=request.tool_choice != "auto",
                parallel=request.parallel_tool_calls and not isinstance(request.tool_choice, Tool),
                schema=options.json_schema,
            )
            parser = CallParser(form, after_text=bool(form.opening) and options.json_schema is None)
        tokens = self._tokenizer.encode_prompt(self._tokenizer.encode_chat(messages, **variables))
        stream = self._start(EncodedPrompt(tokens, True, grammar), options, "messages")
        return stream, ChatReply(request, self.name, self._vocabulary, parser)

    def complete(self, request: CompletionRequest) -> tuple[Stream, Reply]:
        options = self._options(request, request.logprobs)
        prompt: Any = request.prompt
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
            if len(prompt) > 1:
                raise ApiError("prompt holds several prompts; send one in each request", "prompt")
            prompt = prompt[0]
        if isinstance(prompt, str):
            self._check_characters(len(prompt), "prompt")
        tokens = self._tokenizer.encode_prompt(prompt)
        stream = self._start(EncodedPrompt(tokens, False), options, "prompt")
        offset = len(prompt if isinstance(prompt, str) else self._tokenizer.decode(tokens))
        return stream, CompletionReply(request, self.name, self._vocabulary, offset)

    def _options(self, request: Generation, logprobs: int | None) -> Options:
        request.refuse_unsupported()
        if logprobs is not None:
            self._vocabulary.token_bytes(0)  # refuses a tokenizer that it can't read
        prediction = None
        if request.prediction:
            prediction = _join_parts(request.prediction.content, "prediction.content")
            self._check_characters(len(prediction), "prediction")
        most, penalty = request.max_completion_tokens, request.repetition_penalty
        most = request.max_tokens if most is None else most
        return Options(
            **request.model_dump(include=set(PLAIN_OPTIONS)),
            # vLLM and llama.cpp turn these two off with -1, and top_k with 0 too.
            max_tokens=None if most == -1 else most,
            top_k=None if request.top_k in (-1, 0) else request.top_k,
            repetition_penalty=request.repeat_penalty if penalty is None else penalty,
            logit_bias=_logit_bias(request.logit_bias or {}),
            stop=request.stop or None,
            logprobs=logprobs,
            json_schema=_response_schema(request),
            prediction=prediction,
        )

    def _check_characters(self, count: int, param: str) -> None:
        if count > _CHARACTERS_PER_TOKEN * self.pipeline.max_context:
            raise self._too_long(f"{count} characters", param)

    def _start(self, prompt: EncodedPrompt, options: Options, param: str) -> Stream:
        if len(prompt.tokens) >= self.pipeline.max_context:
            raise self._too_long(f"{len(prompt.tokens)} tokens", param)
        lark = prompt.grammar
        if lark is None and options.json_schema is not None:
            lark = json_grammar(options.json_schema)
        if lark is not None and not trial.compiles_safely(lark):
            raise ApiError(
                f"the schema is too complex: it must compile within {trial.SECONDS} seconds, and "
                "in bounded memory; use fewer properties and references",
                "tools" if prompt.grammar else "response_format",
            )
        return self.pipeline.stream(prompt, options)

    def _too_long(self, size: str, param: str) -> ApiError:
        return ApiError(
            f"{param}: {size} leave no room for an answer in this model's maximum context length "
            f"of {self.pipeline.max_context} tokens; send less, or raise the service's context",
            param,
            code="context_length_exceeded",
        )


def _template_message(message: Message, index: int) -> dict[str, Any]:
    """In transformers' form: content is a string, and a call's arguments are an object."""
    where = f"messages[{index}]"
    if message.content is None and message.role != "assistant":
        raise ApiError(f"{where}.content is missing", f"{where}.content")
    entry = message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    entry["role"] = "system" if message.role == "developer" else message.role
    entry["content"] = _join_parts(message.content or "", f"{where}.content")
    for number, call in enumerate(message.tool_calls or ()):
        name = f"{where}.tool_calls[{number}].function.arguments"
        written = call.model_dump(exclude_none=True)
        written["function"]["arguments"] = parse_object(call.function.arguments or "{}", name)
        entry.setdefault("tool_calls", []).append(written)
    return entry


def _join_parts(content: str | list[Part], where: str) -> str:
    if isinstance(content, str):
        return content
    for index, part in enumerate(content):
        if part.type != "text" or part.text is None:
            problem = "has no text" if part.type == "text" else f"is of type {part.type!r:.40}"
            param = f"{where}[{index}]"
            raise ApiError(f"{param} {problem}, and this model reads only text", param)
    return "".join(part.text or "" for part in content)


def _callable_functions(request: ChatRequest) -> list[Function]:
    choice = request.tool_choice
    functions = {tool.function.name: tool.function for tool in request.tools}
    if len(functions) < len(request.tools):
        raise ApiError("two tools have the same name", "tools")
    if isinstance(choice, Tool):
        if (name := choice.function.name) not in functions:
            raise ApiError(f"tool_choice names '{name}', which is not in tools", "tool_choice")
        return [functions[name]]
    if choice == "required" and not functions:
        raise ApiError("tool_choice is 'required', and there are no tools", "tool_choice")
    return [] if choice == "none" else list(functions.values())


def _response_schema(request: Generation) -> dict[str, Any] | None:
    wanted = request.response_format
    if wanted is None or wanted.type == "text":
        return None
    schema = wanted.json_schema.schema_ if wanted.json_schema else wanted.schema_
    if schema is None and wanted.type == "json_schema":
        raise ApiError("response_format.json_schema is missing", "response_format.json_schema")
    _check_schema_size(schema, "response_format")
    return {"type": "object"} if schema is None else schema


def _check_schema_size(schema: object, param: str) -> None:
    if (size := len(json.dumps(schema))) > limits.SCHEMA_BYTES:
        raise ApiError(f"{param} has {size} bytes, over the limit of {limits.SCHEMA_BYTES}", param)


def _logit_bias(bias: Mapping[str, Any]) -> dict[int, float]:
    try:
        return {int(token): value for token, value in bias.items()}
    except ValueError:
        raise ApiError("logit_bias must have token ids as its keys", "logit_bias") from None
