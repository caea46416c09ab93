"""Checked reading of config.json."""

import json
import math
from collections.abc import Mapping
from typing import Any, TypeVar

from elinvar.errors import SetupError

_MAX_SIZE = 1 << 24
_T = TypeVar("_T")


class Settings:
    """Typed access to config.json, or to an object in it. Null counts as absent."""

    file = "config.json"
    """Where the values come from, for messages."""

    def __init__(self, values: Mapping[str, Any], context: int | None = None) -> None:
        self.context = context
        """The context length that the user asked for."""
        self.values = values

    def over(self, **defaults: Any) -> "Settings":
        """Adds a family's defaults, which Transformers may leave out. A null overrules them."""
        return self._with({**defaults, **self.values})

    def replacing(self, **values: Any) -> "Settings":
        return self._with({**self.values, **values})

    def get(self, name: str, default: Any = None) -> Any:
        value = self.values.get(name)
        return default if value is None else value

    def size(self, name: str, default: int | None = None) -> int:
        value = self.get(name, default)
        if type(value) is not int or not 0 < value <= _MAX_SIZE:
            raise self._wrong(name, f"a whole number from 1 to {_MAX_SIZE}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self._wrong(name, "a positive number")
        return float(value)

    def number_or_zero(self, name: str) -> float:
        """For a setting that is off when it is absent."""
        return self.number(name) if self.get(name) else 0.0

    def numbers(self, name: str, count: int) -> list[float]:
        values = self.get(name)
        if not isinstance(values, list) or len(values) != count:
            raise self._wrong(name, f"a list of {count} numbers")
        return [self.replacing(**{name: value}).number(name) for value in values]

    def items(self, name: str) -> list[Any]:
        if not isinstance(values := self.get(name, []), list):
            raise self._wrong(name, "a list")
        return values

    def choice(self, name: str, options: Mapping[str, _T], default: str) -> _T:
        if not isinstance(value := self.get(name, default), str) or value not in options:
            raise SetupError(
                f"{name} {value!r} in {self.file} is not supported; these are: {', '.join(options)}"
            )
        return options[value]

    def choices(self, name: str, options: Mapping[str, _T]) -> list[_T]:
        return [self.replacing(**{name: value}).choice(name, options, "") for value in self.items(name)]

    def refuse(self, name: str, cure: str) -> None:
        """Raises if a setting is on that would change the result, and is not implemented."""
        if self.get(name):
            raise SetupError(f"{name} in {self.file} is not supported; {cure}")

    def require(self, **supported: Any) -> None:
        """Raises if a setting has another value than the one, or the tuple of those, that is implemented."""
        for name, values in supported.items():
            options = values if isinstance(values, tuple) else (values,)
            if (value := self.get(name)) is not None and value not in options:
                allowed = " or ".join(map(json.dumps, options))
                raise SetupError(
                    f"{name} {json.dumps(value)[:80]} in {self.file} is not supported; only {allowed} is"
                )

    def flag(self, name: str, default: bool) -> bool:
        value = self.get(name, default)
        if not isinstance(value, bool):
            raise self._wrong(name, "true or false")
        return value

    def section(self, name: str) -> "Settings":
        value = self.get(name, {})
        if not isinstance(value, dict):
            raise self._wrong(name, "an object")
        return self._with(value)

    def _with(self, values: Mapping[str, Any]) -> "Settings":
        settings = Settings(values, self.context)
        settings.file = self.file
        return settings

    def _wrong(self, name: str, expected: str) -> SetupError:
        found = repr(self.values[name])[:80] if name in self.values else "missing"
        return SetupError(f"{name} in {self.file} must be {expected}, but is {found}")
