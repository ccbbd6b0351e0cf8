"""Typed access to a checkpoint's config.json."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from draftline.errors import ExportError

T = TypeVar("T", int, float, bool, str)


class Config:
    def __init__(self, values: Mapping[str, Any], where: str) -> None:
        self.values = values
        self.where = where

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """They fill absent keys only: a null often turns off what the default turns on."""
        return Config({**defaults, **self.values}, self.where)

    def without(self, *keys: str) -> "Config":
        return Config({k: value for k, value in self.values.items() if k not in keys}, self.where)

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Without a default, the key is required. A default must be transformers' own."""
        if self.has(key):
            return self._typed(key, self.values[key], kind)
        if default is None:
            raise self.error(f"'{key}' is missing")
        return default

    def size(self, key: str, default: int | None = None) -> int:
        return int(self._positive(key, self.get(key, int, default)))

    def positive(self, key: str, default: float | None = None) -> float:
        return self._positive(key, self.get(key, float, default))

    def items(self, key: str, kind: type[T], count: int) -> list[T]:
        values = self.values.get(key)
        if not isinstance(values, list) or len(values) != count:
            raise self.error(f"'{key}' must be a list of {count} values")
        return [self._typed(key, value, kind) for value in values]

    def listed(self, key: str, kind: type[T]) -> list[T]:
        """Of any length, and empty if it is absent."""
        if not isinstance(values := self.values.get(key) or [], list):
            raise self.error(f"'{key}' must be a list")
        return [self._typed(key, value, kind) for value in values]

    def section(self, key: str) -> "Config":
        values = self.values.get(key) or {}
        if not isinstance(values, Mapping):
            raise self.error(f"'{key}' must be an object")
        return Config(values, f"{self.where}, {key}")

    def expect(self, key: str, *supported: object) -> None:
        """Refuses a setting that would change the arithmetic in a way that isn't implemented."""
        if self.values.get(key) not in (None, *supported):
            raise self.error(f"{key} = {self.values[key]!r:.80} is not supported")

    def error(self, cause: str) -> ExportError:
        return ExportError(f"{self.where}: {cause}")

    def _typed(self, key: str, value: Any, kind: type[T]) -> T:
        if type(value) is not kind and not (kind is float and type(value) is int):
            raise self.error(f"'{key}' must be of type {kind.__name__}, not {value!r:.80}")
        return kind(value)

    def _positive(self, key: str, value: float) -> float:
        if not 0 < value < math.inf:
            raise self.error(f"'{key}' must be positive, not {value}")
        return value
