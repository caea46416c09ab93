"""A decoder's shape, and checked reading of config.json."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from elinvar.errors import SetupError

_MAX_SIZE = 1 << 24


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]
    scale: float = 1.0


@dataclass(frozen=True)
class DecoderConfig:
    """Everything besides the weights that decides the logits. It enters the fingerprint."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    norm_epsilon: float
    rotary: Rotary
    tied_head: bool
    attention_bias: bool
    mlp_bias: bool

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise SetupError(
                f"config.json has {self.heads} attention heads, no multiple of {self.kv_heads} KV heads"
            )
        if self.head_dim % 2 or self.head_dim == 0:
            raise SetupError(
                f"config.json gives heads of size {self.head_dim}; rotary embedding needs an even size"
            )

    @property
    def layer_weights(self) -> int:
        """Weights in all the layers' matrices, which is also a token's multiply-adds in them."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return self.layers * self.hidden_size * (attention + 3 * self.intermediate_size)

    @property
    def table_weights(self) -> int:
        return self.vocab_size * self.hidden_size * (1 if self.tied_head else 2)


class Settings:
    """Typed access to config.json, or to an object in it. Null counts as absent."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def get(self, name: str, default: Any = None) -> Any:
        value = self._values.get(name)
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

    def flag(self, name: str, default: bool) -> bool:
        value = self.get(name, default)
        if not isinstance(value, bool):
            raise self._wrong(name, "true or false")
        return value

    def section(self, name: str) -> "Settings":
        value = self.get(name, {})
        if not isinstance(value, dict):
            raise self._wrong(name, "an object")
        return Settings(value)

    def _wrong(self, name: str, expected: str) -> SetupError:
        found = repr(self._values[name]) if name in self._values else "missing"
        return SetupError(f"{name} in config.json must be {expected}, but is {found}")
