"""Range and type checks that refuse a value by name."""

import re
from collections.abc import Collection
from contextlib import suppress
from numbers import Integral, Real

from draftline.errors import OptionError, suggest

_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,9})?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)


def check_integer(name: str, value: object, low: int, high: int | None = None) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= low and (high is None or number <= high):
            return number
    bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise OptionError(f"{name} must be an integer {bounds}, not {value!r:.60}", name)


def check_number(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            if low <= float(value) <= high:
                return float(value)
    raise OptionError(f"{name} must be a number from {low:g} to {high:g}, not {value!r:.60}", name)


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    raise OptionError(f"{name} can't be {value!r:.60}; {suggest(str(value)[:60], choices)}", name)


def check_size(name: str, value: object) -> int:
    """Bytes, from a number of them or from text such as "1.5GB" or "512Mi"."""
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        value = int(float(number) * (1024 if binary else 1000) ** power)
    if isinstance(value, Real) and not isinstance(value, bool) and not value < 1 and value < 2**63:
        return int(float(value))
    raise OptionError(f"{name} must be a size, such as 2GB or 512MiB, not {value!r:.60}", name)
