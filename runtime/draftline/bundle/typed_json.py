"""Builds dataclasses from parsed JSON, and names the first entry that doesn't fit.

msgspec would do this, but `make gpu-test` must run where nothing can be installed.
"""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from draftline.errors import BundleError

Readers = Mapping[Any, Callable[[Any], Any]]
"""For the types that are written as a name or a number."""

_hints = cache(get_type_hints)


def from_json(value: Any, kind: Any, where: str = "", readers: Readers | None = None) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if readers and kind in readers:
        return readers[kind](value)
    if origin in (UnionType, Union):
        return None if value is None else from_json(value, arguments[0], where, readers)
    if origin is Literal:
        if value not in arguments:
            raise BundleError(f"{where} can't be {value!r:.60}; upgrade Draftline")
        return value
    if kind is float and type(value) is int:
        return float(value)
    expected = dict if is_dataclass(kind) else list if origin is tuple else origin or kind
    if type(value).__name__ != expected.__name__:
        raise BundleError(f"{where or 'the top level'} must be of type {expected.__name__}")
    if origin in (list, tuple):
        items = enumerate(value)
        return origin(from_json(item, arguments[0], f"{where}[{i}]", readers) for i, item in items)
    prefix = f"{where}." if where else ""
    if origin is dict:
        return {k: from_json(item, arguments[1], prefix + k, readers) for k, item in value.items()}
    if isinstance(kind, type) and is_dataclass(kind):
        for entry in fields(kind):
            required = entry.default is MISSING and entry.default_factory is MISSING
            if required and entry.name not in value:
                raise BundleError(f"{prefix}{entry.name} is missing")
        given = {k: hint for k, hint in _hints(kind).items() if k in value}
        return kind(**{k: from_json(value[k], given[k], prefix + k, readers) for k in given})
    return value
