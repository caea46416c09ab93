"""Llama 2 and 3, Code Llama and SmolLM, whose settings most other families extend."""

from collections.abc import Callable

from elinvar.backend.base import Activation
from elinvar.errors import SetupError
from elinvar.model.config import DecoderConfig
from elinvar.model.rotary import read_rotary
from elinvar.model.settings import Settings

ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(["silu", "swish"], "silu"),
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_new", "gelu_fast"], "gelu"),
}


def read_config(settings: Settings) -> DecoderConfig:
    settings.refuse("per_layer_config", "every layer must have the same shape")
    hidden_size, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    head_dim = settings.size("head_dim", hidden_size // heads)
    rotary, max_positions = read_rotary(settings, head_dim)
    return DecoderConfig(
        vocab_size=settings.size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=settings.size("intermediate_size"),
        layers=settings.size("num_hidden_layers"),
        heads=heads,
        kv_heads=settings.size("num_key_value_heads", heads),
        head_dim=head_dim,
        max_positions=max_positions,
        norm_epsilon=settings.number("rms_norm_eps", 1e-6),
        rotary=rotary,
        tied_head=settings.flag("tie_word_embeddings", False),
        attention_bias=settings.flag("attention_bias", False),
        mlp_bias=settings.flag("mlp_bias", False),
        activation=settings.choice("hidden_act", ACTIVATIONS, "silu"),
    )


def read_windows(settings: Settings, slides: Callable[[int], bool] = lambda layer: True) -> tuple[int, ...]:
    """`slides` says which layers have the window, unless `layer_types` does."""
    layers = settings.size("num_hidden_layers")
    sliding = [
        settings.replacing(layer_types=kind).choice(
            "layer_types", {"sliding_attention": True, "full_attention": False}, ""
        )
        for kind in settings.items("layer_types")
    ] or [slides(layer) for layer in range(layers)]
    if len(sliding) != layers:
        raise SetupError(f"layer_types in config.json has {len(sliding)} entries, for {layers} layers")
    if not any(sliding) or settings.get("sliding_window") is None:
        return ()
    return tuple(settings.size("sliding_window") * has_window for has_window in sliding)
