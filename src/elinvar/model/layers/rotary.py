"""Rotary position embedding. Frequencies are computed in decimal, since `pow` differs between machines."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Context, Decimal, localcontext
from typing import Any, NamedTuple

from elinvar.errors import SetupError
from elinvar.model.settings import Settings

_TAU = Decimal("6.283185307179586476925286766559")
_ONE = Decimal(1)


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]
    """One for each pair of a head's dimensions that is rotated."""
    scale: float = 1.0
    """Multiplies the cosines and the sines."""

    def describe(self) -> dict[str, Any]:
        description: dict[str, Any] = {"frequencies": self.frequencies}
        if self.scale != 1.0:
            description["scale"] = self.scale
        return description


class _Scaled(NamedTuple):
    frequencies: list[Decimal]
    scale: Decimal = _ONE
    context: int | None = None
    """The longest context that they serve, if it is not `max_position_embeddings`."""


def rotary_section(settings: Settings) -> Settings:
    """Transformers 4's `rope_scaling`, or Transformers 5's `rope_parameters`."""
    return settings.section("rope_scaling" if settings.get("rope_scaling") else "rope_parameters")


def read_rotary(settings: Settings, head_dim: int) -> tuple[Rotary, int]:
    """The rotary embedding that the settings give, and the longest context that it serves."""
    longest = settings.size("max_position_embeddings", 2048)
    scaling = rotary_section(settings).over(
        rope_type=rotary_section(settings).get("type"),
        rope_theta=settings.get("rope_theta"),
        partial_rotary_factor=settings.get("partial_rotary_factor"),
        max_position_embeddings=longest,
        original_max_position_embeddings=longest,
    )
    if trained := settings.get("original_max_position_embeddings"):
        scaling = scaling.replacing(original_max_position_embeddings=trained)
    if scaling.get("rope_type") == "dynamic":
        raise SetupError(
            "dynamic rotary scaling makes an answer depend on how its prompt was cut into steps; "
            "remove it from config.json to serve the trained context, or use yarn"
        )
    is_proportional = scaling.get("rope_type") == "proportional"
    rotated = head_dim if is_proportional else int(head_dim * scaling.number("partial_rotary_factor", 1))
    if rotated % 2 or not 0 < rotated <= head_dim:
        raise SetupError(
            f"config.json rotates {rotated} of a head's {head_dim} dimensions; that must be an even part"
        )
    with localcontext(Context(prec=30)):
        log_base = Decimal(scaling.number("rope_theta", 10000)).ln()
        plain = [(-log_base * i / rotated).exp() for i in range(0, rotated, 2)]
        try:
            frequencies, scale, context = scaling.choice("rope_type", _KINDS, "default")(plain, scaling)
        except ArithmeticError as error:
            raise SetupError(
                "the numbers of the rotary scaling in config.json do not fit together"
            ) from error
    return Rotary(tuple(map(float, frequencies)), float(scale)), context or longest


def read_score_factor(settings: Settings) -> float:
    """What latent attention multiplies its scores by, since yarn's own scale reaches only the rotary part."""
    scaling = rotary_section(settings)
    if scaling.get("rope_type", scaling.get("type", "default")) == "default" or not scaling.get(
        "mscale_all_dim"
    ):
        return 1.0
    with localcontext(Context(prec=30)):
        return float(_mscale(Decimal(scaling.number("factor")), scaling.number("mscale_all_dim")) ** 2)


def _linear(frequencies: list[Decimal], scaling: Settings) -> _Scaled:
    return _Scaled([frequency / Decimal(scaling.number("factor")) for frequency in frequencies])


def _proportional(frequencies: list[Decimal], scaling: Settings) -> _Scaled:
    """Pairs dimensions across the whole head, and turns only the fastest of its frequencies."""
    share = scaling.number("partial_rotary_factor", 1)
    if share > 1:
        raise SetupError(f"partial_rotary_factor in config.json is {share}, and must be at most 1")
    turning = int(share * len(frequencies))
    factor = Decimal(scaling.number("factor", 1))
    still = [Decimal(0)] * (len(frequencies) - turning)
    return _Scaled([frequency / factor for frequency in frequencies[:turning]] + still)


def _llama3(frequencies: list[Decimal], scaling: Settings) -> _Scaled:
    """Divides the frequencies that turn few times within the trained context, and blends in between."""
    low = Decimal(scaling.number("low_freq_factor"))
    high = Decimal(scaling.number("high_freq_factor"))
    trained = scaling.size("original_max_position_embeddings")
    factor = Decimal(scaling.number("factor"))
    scaled = []
    for frequency in frequencies:
        rotations = trained * frequency / _TAU
        scaled.append(_blend(frequency, _ramp(rotations, low, high), factor))
    return _Scaled(scaled)


def _yarn(frequencies: list[Decimal], scaling: Settings) -> _Scaled:
    """Blends as llama3 does, but linearly in a frequency's index, and scales attention up."""
    trained, factor = _stretch(scaling)
    count = len(frequencies)
    log_base = Decimal(scaling.number("rope_theta", 10000)).ln()

    def index_with(rotations: float) -> Decimal:
        return count * (trained / (Decimal(rotations) * _TAU)).ln() / log_base

    low = index_with(scaling.number("beta_fast", 32))
    high = index_with(scaling.number("beta_slow", 1))
    if scaling.flag("truncate", True):
        low = Decimal(math.floor(low))
        high = Decimal(math.ceil(high))
    low = max(low, Decimal(0))
    high = min(high, Decimal(2 * count - 1))
    scale = _mscale(factor, 1)
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        scale = _mscale(factor, scaling.number("mscale")) / _mscale(factor, scaling.number("mscale_all_dim"))
    kept = [1 - _ramp(Decimal(index), low, high) for index in range(count)]
    return _Scaled(
        [_blend(frequency, share, factor) for frequency, share in zip(frequencies, kept, strict=True)],
        Decimal(scaling.number("attention_factor", float(scale))),
        max(scaling.size("max_position_embeddings"), int(trained * factor)),
    )


def _longrope(frequencies: list[Decimal], scaling: Settings) -> _Scaled:
    """Divides each frequency by a factor of its own, from one of two lists.

    Transformers switches lists when a batch gets long. Here the context limit chooses, once.
    """
    trained, factor = _stretch(scaling)
    is_long = (scaling.context or 0) > trained
    factors = scaling.numbers("long_factor" if is_long else "short_factor", len(frequencies))
    scale = (1 + max(factor, _ONE).ln() / Decimal(trained).ln()).sqrt()
    return _Scaled(
        [frequency / Decimal(divisor) for frequency, divisor in zip(frequencies, factors, strict=True)],
        Decimal(scaling.number("attention_factor", float(scale))),
        None if is_long else trained,
    )


def _stretch(scaling: Settings) -> tuple[int, Decimal]:
    """The trained context, and how many times longer the scaled one is."""
    trained = scaling.size("original_max_position_embeddings")
    return trained, Decimal(scaling.number("factor", scaling.size("max_position_embeddings") / trained))


def _mscale(factor: Decimal, weight: float) -> Decimal:
    return 1 + Decimal(weight) * max(factor, _ONE).ln() / 10


def _ramp(value: Decimal, low: Decimal, high: Decimal) -> Decimal:
    """Rises from 0 at `low` to 1 at `high`."""
    if value <= low:
        return Decimal(0)
    if value >= high:
        return _ONE
    return (value - low) / (high - low)


def _blend(frequency: Decimal, kept: Decimal, factor: Decimal) -> Decimal:
    """Keeps a share of the frequency, and divides the rest by `factor`."""
    return frequency * (kept + (1 - kept) / factor)


_KINDS: dict[str, Callable[[list[Decimal], Settings], _Scaled]] = {
    "default": lambda frequencies, scaling: _Scaled(frequencies),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
