"""Rotary frequencies. They are worked out in decimal, since `pow` differs between machines."""

from decimal import Context, Decimal, localcontext

from elinvar.errors import SetupError
from elinvar.model.config import Rotary, Settings

_TAU = Decimal("6.283185307179586476925286766559")


def read_rotary(settings: Settings, head_dim: int) -> Rotary:
    """Reads Transformers 4's `rope_scaling` or Transformers 5's `rope_parameters`."""
    scaling = settings.section("rope_scaling" if settings.get("rope_scaling") else "rope_parameters")
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if scaling.get("partial_rotary_factor", settings.get("partial_rotary_factor", 1)) != 1:
        raise SetupError("partial_rotary_factor in config.json is not supported")
    with localcontext(Context(prec=30)):
        log_base = Decimal(scaling.number("rope_theta", settings.number("rope_theta", 10000))).ln()
        frequencies = [(-log_base * i / head_dim).exp() for i in range(0, head_dim, 2)]
        if kind == "linear":
            frequencies = [frequency / Decimal(scaling.number("factor")) for frequency in frequencies]
        elif kind == "llama3":
            frequencies = [_llama3(frequency, scaling) for frequency in frequencies]
        elif kind != "default":
            raise SetupError(f"rotary scaling {kind!r} is not supported; linear and llama3 are")
    return Rotary(tuple(map(float, frequencies)))


def _llama3(frequency: Decimal, scaling: Settings) -> Decimal:
    """Slows the waves that are long beside the trained context, and blends in between."""
    low, high = Decimal(scaling.number("low_freq_factor")), Decimal(scaling.number("high_freq_factor"))
    turns = scaling.size("original_max_position_embeddings") * frequency / _TAU
    kept = Decimal(1) if turns >= high else Decimal(0) if turns <= low else (turns - low) / (high - low)
    return frequency * (kept + (1 - kept) / Decimal(scaling.number("factor")))
