"""A decoder's shape."""

from dataclasses import dataclass

from elinvar.backend.base import Activation
from elinvar.errors import SetupError


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]
    scale: float = 1.0


@dataclass(frozen=True)
class Mixture:
    experts: int
    chosen: int
    size: int
    """An expert's intermediate size."""
    normalized: bool
    layers: tuple[int, ...]
    """The others have an ordinary MLP."""


@dataclass(frozen=True)
class DecoderConfig:
    """Everything besides the weights that decides the logits. It enters the fingerprint, where
    fields at their defaults are left out; the defaults are Llama's."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    norm_epsilon: float
    rotary: Rotary | None
    """Without it, positions have a learned table."""
    tied_head: bool
    attention_bias: bool
    mlp_bias: bool

    qkv_bias: bool = False
    """Biases on the inputs of attention, even if its output has none."""
    activation: Activation = "silu"
    gated_mlp: bool = True
    mixture: Mixture | None = None
    layer_norms: bool = False
    """Norms subtract the mean, and have a bias."""
    gain_offset: float = 0.0
    """Added to the stored gains of norms."""
    post_norms: bool = False
    """Attention and the MLP have a norm after them too."""
    head_norms: bool = False
    windows: tuple[int, ...] = ()
    """Each layer's, if any has one; 0 for none."""
    window_rotary: Rotary | None = None
    """Replaces `rotary` in the layers that have a window."""
    attention_scales: tuple[float, ...] = ()
    """Each layer's, if they are not 1 / sqrt(head_dim)."""
    embedding_scale: float = 1.0
    score_cap: float = 0.0
    logit_cap: float = 0.0

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise SetupError(
                f"config.json has {self.heads} attention heads, no multiple of {self.kv_heads} KV heads"
            )
        if self.head_dim % 2 or self.head_dim == 0:
            raise SetupError(
                f"config.json gives heads of size {self.head_dim}; rotary embedding needs an even size"
            )
        if self.mixture and self.mixture.chosen > self.mixture.experts:
            raise SetupError(
                f"config.json sends each token to {self.mixture.chosen} of only {self.mixture.experts} "
                "experts"
            )

    @property
    def layer_weights(self) -> int:
        """Weights in all the layers' matrices."""
        return self._weights(self.mixture.experts if self.mixture else 0)

    @property
    def token_products(self) -> int:
        """One token's multiply-adds in them."""
        return self._weights(self.mixture.chosen if self.mixture else 0)

    @property
    def table_weights(self) -> int:
        return self.vocab_size * self.hidden_size * (1 if self.tied_head else 2)

    def _weights(self, experts: int) -> int:
        inner = self.layers * self.intermediate_size
        if self.mixture:
            inner += len(self.mixture.layers) * (experts * self.mixture.size - self.intermediate_size)
        attention = 2 * self.layers * (self.heads + self.kv_heads) * self.head_dim
        return self.hidden_size * (attention + (3 if self.gated_mlp else 2) * inner)
