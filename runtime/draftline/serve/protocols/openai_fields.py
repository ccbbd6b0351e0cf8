"""The fields that chat and completions share, beside those of every route."""

from typing import Any, Literal

from pydantic import Field

from draftline.serve import limits
from draftline.serve.errors import ApiError
from draftline.serve.model import Ask, ServedModel
from draftline.serve.protocols.common import Json, List, Part, Strict, join_parts
from draftline.serve.protocols.fields import unsupported
from draftline.serve.protocols.question import Question


class JsonSchema(Strict):
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    description: str | None = None
    strict: bool | None = None

    def described(self, param: str) -> Json:
        """The schema, which takes over the description that stands beside it."""
        if self.schema_ is None:
            raise ApiError(f"{param}.schema is missing", f"{param}.schema")
        texts = filter(None, (self.description, self.schema_.get("description")))
        description = " ".join(dict.fromkeys(map(str, texts)))
        return self.schema_ | ({"description": description} if description else {})


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema", description="llama.cpp's form")

    def wanted(self) -> Json | None:
        param = "response_format.json_schema"
        if self.type == "text":
            return None
        if self.json_schema:
            return self.json_schema.described(param)
        if self.schema_ is None and self.type == "json_schema":
            raise ApiError(f"{param} is missing", param)
        return {"type": "object"} if self.schema_ is None else self.schema_


class Prediction(Strict):
    type: Literal["content"]
    content: str | List[Part]


class StreamOptions(Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Generation(Question):
    stream_options: StreamOptions | None = None
    n: int = Field(1, ge=1, le=limits.ANSWERS)
    n_cmpl: int | None = Field(None, ge=1, le=limits.ANSWERS, description="llama.cpp's n")
    best_of: int | None = None
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
    include_stats: bool = False

    @property
    def copies(self) -> int:
        return self.n_cmpl or self.n

    def make_ask(
        self, model: ServedModel, prompts: list[Any], param: str, scores: bool, **more: Any
    ) -> Ask:
        """`more` are the options that only one of the routes has."""
        if self.best_of not in (None, 1, self.copies):
            raise unsupported("best_of", self.best_of)
        if self.stream_options and self.stream_options.continuous_usage_stats:
            raise unsupported("stream_options.continuous_usage_stats", True)
        wanted, predicted = self.response_format, self.prediction
        own = {
            "json_schema": wanted and wanted.wanted(),
            "prediction": predicted and join_parts(predicted.content, "prediction.content", ""),
        }
        strict = bool(wanted and wanted.json_schema and wanted.json_schema.strict)
        options = self.options(model, **own | more)
        return Ask(
            prompts, options, param, self.copies, strict, not self.skip_special_tokens, scores
        )
