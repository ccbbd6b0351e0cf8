"""Range and type checks that refuse a value by name."""

from collections.abc import Collection
from contextlib import suppress
from numbers import Integral, Real

from draftline.errors import OptionError, suggest


def check_integer(name: str, value: object, low: int, high: int | None = None) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= low and (high is None or number <= high):
            return number
    bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise OptionError(f"{name} must be an integer {bounds}, not {value!r:.60}")


def check_number(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            if low <= float(value) <= high:
                return float(value)
    raise OptionError(f"{name} must be a number from {low:g} to {high:g}, not {value!r:.60}")


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    raise OptionError(f"{name} can't be {value!r:.60}; {suggest(str(value)[:60], choices)}")
