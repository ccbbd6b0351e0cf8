"""What a request can ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from draftline.errors import OptionError, suggest
from draftline.inputs.validation import check_choice, check_integer, check_number

ACCEPTANCE_RULES = ("coupled", "rejection")

_NUMBER_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}
_OPTIONAL_INTEGER_RANGES = {
    "max_tokens": (1, None),
    "top_k": (1, None),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, 20),
    "draft_length": (0, None),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `generate` and `stream`, checked. docs/api.md describes each."""

    max_tokens: int | None = 128
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    logprobs: int | None = None
    drafter: str = "auto"
    draft_length: int | None = None
    acceptance: str = "coupled"
    json_schema: Mapping[str, Any] | None = None
    prediction: str | None = None

    def __post_init__(self) -> None:
        checked: dict[str, object] = {
            "stop": _check_stops(self.stop),
            "logit_bias": _check_logit_bias(self.logit_bias),
        }
        for name, bounds in _NUMBER_RANGES.items():
            checked[name] = check_number(name, getattr(self, name), *bounds)
        for name, limits in _OPTIONAL_INTEGER_RANGES.items():
            if getattr(self, name) is not None:
                checked[name] = check_integer(name, getattr(self, name), *limits)
        check_choice("acceptance", self.acceptance, ACCEPTANCE_RULES)
        if not isinstance(self.json_schema, Mapping | None):
            raise OptionError(f"json_schema must be a dict, not {self.json_schema!r:.60}")
        if not isinstance(self.prediction, str | None):
            raise OptionError(f"prediction must be a string, not {self.prediction!r:.60}")
        for name, value in checked.items():
            object.__setattr__(self, name, value)


def merge_options(options: Options | None, keywords: Mapping[str, Any]) -> Options:
    if not isinstance(options, Options | None):
        raise OptionError(f"options must be a draftline.Options, not {type(options).__name__}")
    known = [field.name for field in fields(Options)]
    for name in keywords:
        if name not in known:
            raise OptionError(f"unknown option '{name}'; {suggest(name, known)}")
    return replace(options or Options(), **keywords)


def _check_stops(stop: object) -> tuple[str, ...] | None:
    if stop is None:
        return None
    stops = (stop,) if isinstance(stop, str) else stop
    if not isinstance(stops, Sequence) or not all(isinstance(s, str) and s for s in stops):
        raise OptionError(f"stop must be a non-empty string or a list of them, not {stop!r:.60}")
    return tuple(stops)


def _check_logit_bias(bias: object) -> dict[int, float] | None:
    if bias is None:
        return None
    if not isinstance(bias, Mapping):
        raise OptionError(f"logit_bias must map token ids to numbers, not {bias!r:.60}")
    return {
        check_integer("a token id in logit_bias", token, 0): check_number(
            f"logit_bias[{token}]", value, -100, 100
        )
        for token, value in bias.items()
    }
