"""Rotary frequencies. They are worked out in decimal, since `pow` differs between machines."""

import math
from collections.abc import Callable
from decimal import Context, Decimal, localcontext
from typing import NamedTuple

from elinvar.errors import SetupError
from elinvar.model.config import Rotary
from elinvar.model.settings import Settings

_TAU = Decimal("6.283185307179586476925286766559")
_ONE = Decimal(1)


class _Scaled(NamedTuple):
    frequencies: list[Decimal]
    scale: Decimal = _ONE
    context: int | None = None


def rotary_section(settings: Settings) -> Settings:
    """Transformers 4's `rope_scaling`, or Transformers 5's `rope_parameters`."""
    return settings.section("rope_scaling" if settings.get("rope_scaling") else "rope_parameters")


def read_rotary(settings: Settings, head_dim: int) -> tuple[Rotary, int]:
    """Also returns the longest context that it serves."""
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
    rotated = int(head_dim * scaling.number("partial_rotary_factor", 1))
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


def _linear(frequencies: list[Decimal], scaling: Settings) -> _Scaled:
    return _Scaled([frequency / Decimal(scaling.number("factor")) for frequency in frequencies])


def _llama3(frequencies: list[Decimal], scaling: Settings) -> _Scaled:
    """Slows the waves that are long beside the trained context, and blends in between."""
    low, high = Decimal(scaling.number("low_freq_factor")), Decimal(scaling.number("high_freq_factor"))
    trained, factor = scaling.size("original_max_position_embeddings"), Decimal(scaling.number("factor"))
    return _Scaled([_blend(wave, _ramp(trained * wave / _TAU, low, high), factor) for wave in frequencies])


def _yarn(frequencies: list[Decimal], scaling: Settings) -> _Scaled:
    """Blends as llama3 does, but linearly in a wave's index, and sharpens attention."""
    trained, factor = _stretch(scaling)
    count, log_base = len(frequencies), Decimal(scaling.number("rope_theta", 10000)).ln()

    def index_with(turns: float) -> Decimal:
        return count * (trained / (Decimal(turns) * _TAU)).ln() / log_base

    def sharpening(weight: float) -> Decimal:
        return 1 + Decimal(weight) * max(factor, _ONE).ln() / 10

    low, high = index_with(scaling.number("beta_fast", 32)), index_with(scaling.number("beta_slow", 1))
    if scaling.flag("truncate", True):
        low, high = Decimal(math.floor(low)), Decimal(math.ceil(high))
    low, high = max(low, Decimal(0)), min(high, Decimal(2 * count - 1))
    scale = sharpening(1)
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        scale = sharpening(scaling.number("mscale")) / sharpening(scaling.number("mscale_all_dim"))
    return _Scaled(
        [_blend(wave, 1 - _ramp(Decimal(i), low, high), factor) for i, wave in enumerate(frequencies)],
        Decimal(scaling.number("attention_factor", float(scale))),
        max(scaling.size("max_position_embeddings"), int(trained * factor)),
    )


def _longrope(frequencies: list[Decimal], scaling: Settings) -> _Scaled:
    """Transformers switches tables when a batch gets long. Here the context limit chooses, once."""
    trained, factor = _stretch(scaling)
    is_long = (scaling.context or 0) > trained
    slowing = scaling.numbers("long_factor" if is_long else "short_factor", len(frequencies))
    scale = (1 + max(factor, _ONE).ln() / Decimal(trained).ln()).sqrt()
    return _Scaled(
        [frequency / Decimal(slower) for frequency, slower in zip(frequencies, slowing, strict=True)],
        Decimal(scaling.number("attention_factor", float(scale))),
        None if is_long else trained,
    )


def _stretch(scaling: Settings) -> tuple[int, Decimal]:
    """The trained context, and how many times longer the scaled one is."""
    trained = scaling.size("original_max_position_embeddings")
    return trained, Decimal(scaling.number("factor", scaling.size("max_position_embeddings") / trained))


def _ramp(value: Decimal, low: Decimal, high: Decimal) -> Decimal:
    return Decimal(0) if value <= low else _ONE if value >= high else (value - low) / (high - low)


def _blend(frequency: Decimal, kept: Decimal, factor: Decimal) -> Decimal:
    return frequency * (kept + (1 - kept) / factor)


_KINDS: dict[str, Callable[[list[Decimal], Settings], _Scaled]] = {
    "default": lambda frequencies, scaling: _Scaled(frequencies),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
