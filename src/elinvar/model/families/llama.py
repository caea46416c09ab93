"""Llama 2 and 3, Code Llama, SmolLM and SmolLM2. Most other families start from its config."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from elinvar.backend.base import Activation
from elinvar.errors import SetupError
from elinvar.model.decoder import Decoder
from elinvar.model.families.family import Family
from elinvar.model.fingerprint import describe_v1
from elinvar.model.gguf import Gguf, Metadata, common_config, unpermute_qk
from elinvar.model.layers import Embedding, Layer, LmHead, Mlp, RmsNorm, SelfAttention, Sublayer
from elinvar.model.layers.rotary import Rotary, read_rotary
from elinvar.model.settings import Settings

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_new": "gelu",
    "gelu_fast": "gelu",
}


def build(settings: Settings) -> Decoder:
    config = LlamaConfig.read(settings)
    layer = (
        Sublayer(config.norm("input_layernorm"), config.attention()),
        Sublayer(config.norm("post_attention_layernorm"), config.mlp()),
    )
    return config.decoder([layer] * config.layers)


@dataclass(frozen=True, kw_only=True)
class LlamaConfig:
    """Llama's settings, and its parts as they give them."""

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
    activation: Activation

    @staticmethod
    def read(settings: Settings) -> "LlamaConfig":
        settings.refuse("per_layer_config", "every layer must have the same shape")
        hidden_size = settings.size("hidden_size")
        heads = settings.size("num_attention_heads")
        head_dim = settings.size("head_dim", hidden_size // heads)
        rotary, max_positions = read_rotary(settings, head_dim)
        return LlamaConfig(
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

    def norm(self, name: str) -> RmsNorm:
        return RmsNorm(name, self.hidden_size, self.norm_epsilon)

    def qk_norms(self, offset: float = 0.0) -> tuple[RmsNorm, RmsNorm]:
        return (
            RmsNorm("q_norm", self.head_dim, self.norm_epsilon, offset),
            RmsNorm("k_norm", self.head_dim, self.norm_epsilon, offset),
        )

    def attention(self, window: int = 0) -> SelfAttention:
        return SelfAttention(
            hidden_size=self.hidden_size,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            rotary=self.rotary,
            window=window,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
        )

    def mlp(self) -> Mlp:
        return Mlp(
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            activation=self.activation,
            bias=self.mlp_bias,
        )

    def decoder(self, layers: Sequence[Layer]) -> Decoder:
        return Decoder(
            embedding=Embedding(self.vocab_size, self.hidden_size),
            layers=layers,
            norm=self.norm("model.norm"),
            lm_head=LmHead(self.tied_head),
            max_positions=self.max_positions,
        )


def read_windows(settings: Settings, slides: Callable[[int], bool] = lambda layer: True) -> list[int]:
    """Each layer's window, or 0. `slides` says which layers have one, unless `layer_types` does."""
    layers = settings.size("num_hidden_layers")
    sliding = settings.choices("layer_types", {"sliding_attention": True, "full_attention": False})
    if not sliding:
        sliding = [slides(layer) for layer in range(layers)]
    if len(sliding) != layers:
        raise SetupError(f"layer_types in config.json has {len(sliding)} entries, for {layers} layers")
    if settings.get("sliding_window") is None:
        return [0] * layers
    return [settings.size("sliding_window") if has_window else 0 for has_window in sliding]


def _gguf_config(meta: Metadata) -> dict[str, Any]:
    """Mistral and Mixtral are stored as "llama" too."""
    config = common_config(meta)
    if config["num_experts"]:
        return config | {"model_type": "mixtral"}
    if config["sliding_window"]:
        return config | {"model_type": "mistral"}
    return config


GGUF = Gguf(architecture="llama", config=_gguf_config, restore=unpermute_qk)
FAMILIES = {"llama": Family(build, describe_v1, GGUF)}
