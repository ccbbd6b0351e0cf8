"""Makes the schemas that pydantic and zod write into ones that llguidance takes, and gets right."""

import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from draftline.errors import OptionError
from draftline.sampling import trial

MOST_BYTES = 512 * 2**10
MOST_NESTING = 64

_HOLD_ONE = ("items", "additionalProperties", "additionalItems", "propertyNames", "not", "contains")
_HOLD_A_LIST = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_HOLD_A_MAP = ("properties", "patternProperties", "$defs", "definitions")
_RULE_NOTHING_OUT: dict[str, tuple[object, ...]] = {
    "propertyNames": (True, {}, {"type": "string"}),
    "uniqueItems": (False,),
    "minProperties": (0,),
    "unevaluatedProperties": (True, {}),
    "unevaluatedItems": (True, {}),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
    "dependencies": ({},),
    "not": (False,),
}
_LOWER_BOUNDS, _UPPER_BOUNDS = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
# llguidance reads numbers as doubles, and then holds integers in 64 bits.
_EXACT, _WIDEST = 2**53, 9 * 10**18

logger = logging.getLogger("draftline")


def check_size(schema: object, param: str) -> None:
    level = [schema]
    for _ in range(MOST_NESTING):
        groups = (p.values() if isinstance(p, Mapping) else p for p in level if _is_container(p))
        level = [child for group in groups for child in group if _is_container(child)]  # type: ignore[attr-defined]
        if len(level) > MOST_BYTES:
            break
    if level:
        raise OptionError(f"{param} is a schema that nests more than {MOST_NESTING} deep", param)
    try:
        size = len(json.dumps(schema, allow_nan=False, default=dict))
    except (TypeError, ValueError) as error:
        raise OptionError(f"the schema is not JSON: {error}", param) from error
    if size > MOST_BYTES:
        raise OptionError(f"{param} has {size} bytes, over a schema's limit of {MOST_BYTES}", param)


def enforceable(schema: Any, *, strict: bool) -> Any:
    """It never allows more than `schema` does, but for a format or pattern where not `strict`."""
    probes: list[str] = []

    def note(probe: str) -> bool:
        probes.append(probe)
        return True

    whole = _rewritten(schema, note)
    if strict or not (failed := failing_probes(probes)):
        return whole
    return _rewritten(schema, lambda probe: probe not in failed)


def string_probe(keyword: str, value: object) -> str:
    """A grammar that compiles if this format or pattern can be enforced."""
    return f"start: %json {json.dumps({'type': 'string', keyword: str(value)})}"


def failing_probes(probes: Sequence[str], param: str | None = None) -> set[str]:
    if (verdicts := trial.verdicts(probes)) is None:
        raise OptionError(
            f"the schema's patterns are too complex: together they must compile within "
            f"{trial.SECONDS} seconds, and in bounded memory",
            param,
        )
    return {probe for probe, compiles in zip(probes, verdicts, strict=True) if not compiles}


def _rewritten(schema: Any, keeps: Callable[[str], bool]) -> Any:
    """`keeps` is asked about each format and pattern, by its probe."""
    if not isinstance(schema, Mapping):
        return schema
    result = {}
    for keyword, value in schema.items():
        if keyword in _HOLD_A_MAP and isinstance(value, Mapping):
            value = {name: _rewritten(each, keeps) for name, each in value.items()}
        elif keyword in _HOLD_A_LIST and isinstance(value, list | tuple):
            value = [_rewritten(each, keeps) for each in value]
        elif keyword in _HOLD_ONE:
            value = _rewritten(value, keeps)
        elif keyword in _LOWER_BOUNDS + _UPPER_BOUNDS:
            value = _exact_bound(keyword, value)
        elif keyword in ("const", "enum", "multipleOf"):
            _check_exact(keyword, value)
        elif keyword in ("format", "pattern") and not keeps(string_probe(keyword, value)):
            logger.warning("a schema's %s can't be enforced, and is passed over", keyword)
            continue
        if value not in _RULE_NOTHING_OUT.get(keyword, ()):
            result[keyword] = value
    return result


def _exact_bound(keyword: str, bound: Any) -> Any:
    """Moved inwards to the next number that survives as a double."""
    if not isinstance(bound, int | float) or abs(bound) <= _EXACT:
        return bound
    inwards = 1 if keyword in _LOWER_BOUNDS else -1
    if bound * inwards > 0:
        raise OptionError(
            f"the schema's {keyword} of {bound} is past 2^53, and can't be held exactly"
        )
    bound = max(-_WIDEST, min(bound, _WIDEST))
    return int(bound if float(bound) == bound else math.nextafter(bound, inwards * math.inf))


def _check_exact(keyword: str, value: object) -> None:
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            _check_exact(keyword, each)
    elif isinstance(value, int) and abs(value) > _EXACT:
        raise OptionError(
            f"the schema's {keyword} holds {value}, which is past 2^53 and can't be held exactly; "
            "make it a string"
        )


def _is_container(value: object) -> bool:
    return isinstance(value, Mapping | list | tuple)
