"""From a GGUF file's metadata to the config.json that it stands for."""

from decimal import Context, Decimal, localcontext
from pathlib import Path
from typing import Any

from elinvar.checkpoint.gguf.header import Contents
from elinvar.checkpoint.gguf.layout import damaged
from elinvar.checkpoint.gguf.metadata import within
from elinvar.errors import SetupError
from elinvar.model.settings import Settings

_SETTINGS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_YARN_SETTINGS = {
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
# The work of building a decoder grows with these, before any tensor can show them to be wrong.
_MAX_SIZES = {"block_count": 1 << 12, "attention.key_length": 1 << 13, "expert_count": 1 << 14}
_REQUIRED_SIZES = ("embedding_length", "block_count", "attention.head_count")
_OTHER_SIZES = ("rope.dimension_count", "nextn_predict_layers")


class Metadata(Settings):
    """The values under a file's architecture, such as "block_count", and its tensors' shapes."""

    def __init__(self, path: Path, contents: Contents) -> None:
        self.architecture = str(contents.values.get("general.architecture"))
        super().__init__(within(contents.values, self.architecture))
        self.file = str(path)
        self.shapes = {name: tuple(shape) for name, shape in contents.shapes.items()}
        self.vectors = contents.vectors
        self.vocab_size = self.get("vocab_size", contents.vocab_size)
        self._check_sizes(path)
        if within(contents.values, "prism.hadamard"):
            raise SetupError(f"{path} has weights that were rotated (prism.hadamard); use another file")

    @property
    def layers(self) -> int:
        """Without those that predict further tokens."""
        return int(self.values["block_count"] - self.get("nextn_predict_layers", 0))

    @property
    def head_dim(self) -> int:
        heads = self.get("attention.head_count")
        return int(self.get("attention.key_length") or self.values["embedding_length"] // (heads or 1))

    def per_layer(self, key: str, default: Any = None) -> list[Any]:
        """A value for each layer, whether the file has one for all or an array."""
        values = self.get(key, default)
        if not isinstance(values, list):
            return [values] * self.layers
        if len(values) < self.layers or any(isinstance(value, list | str) for value in values):
            raise self._wrong(key, f"a number for each of {self.layers} layers")
        return values[: self.layers]

    def layer_types(self, period: int, full_first: bool = False) -> list[str]:
        """config.json's. Unless the file has a pattern, one of every `period` layers has no window."""
        key = "attention.sliding_window_pattern"
        if isinstance(self.get(key), list):
            slides = self.per_layer(key)
        else:
            shift = 0 if full_first else 1
            slides = [(index + shift) % self.size(key, period) != 0 for index in range(self.layers)]
        return ["sliding_attention" if is_sliding else "full_attention" for is_sliding in slides]

    def _check_sizes(self, path: Path) -> None:
        """Checks the sizes that are computed with here. The family checks all of config.json later."""
        # A model may have no attention, and then says so with its count of heads.
        has_state = any(key.startswith("ssm.") for key in self.values)
        for key in _REQUIRED_SIZES:
            if not self.get(key) and not (has_state and key == "attention.head_count"):
                raise damaged(path, f"{self.architecture}.{key} is missing")
        for key in (*_REQUIRED_SIZES, *_MAX_SIZES, *_OTHER_SIZES):
            if key in self.values and (type(self.values[key]) is not int or self.values[key] < 0):
                raise damaged(path, f"{self.architecture}.{key} is not a size")
        sizes = {**self.values, "attention.key_length": self.head_dim}
        for key, most in _MAX_SIZES.items():
            if sizes.get(key, 0) > most:
                raise damaged(path, f"{self.architecture}.{key} is {sizes[key]:,}, which is over {most:,}")
        if not self.head_dim:
            raise damaged(path, f"{self.architecture}.attention.head_count is over its embedding_length")
        if self.layers < 1:
            raise damaged(path, f"{self.architecture}.nextn_predict_layers leaves no other layer")


def common_config(meta: Metadata) -> dict[str, Any]:
    """Llama's settings, and those of experts. An array stays one."""
    return {name: meta.get(key) for key, name in _SETTINGS.items()} | {
        "num_hidden_layers": meta.layers,
        "head_dim": meta.head_dim,
        "vocab_size": meta.vocab_size,
        "tie_word_embeddings": "output.weight" not in meta.shapes,
        "attention_bias": any(name.endswith(".attn_output.bias") for name in meta.shapes),
        "mlp_bias": any(name.endswith(".ffn_down.bias") for name in meta.shapes),
        "norm_topk_prob": True,
        "partial_rotary_factor": meta.get("rope.dimension_count", meta.head_dim) / meta.head_dim,
        "rope_scaling": rotary_scaling(meta),
    }


def rotary_scaling(meta: Metadata) -> dict[str, Any] | None:
    """config.json's `rope_scaling`."""
    scaling = _scaling_kind(meta)
    if scaling and scaling["rope_type"] == "yarn":
        return scaling | _yarn(meta, scaling["factor"])
    if (scale := meta.number("rope.scaling.attn_factor", 1)) == 1:
        return scaling and scaling | ({"attention_factor": 1.0} if "long_factor" in scaling else {})
    if not scaling or "long_factor" not in scaling:
        # Of Transformers' kinds, only longrope both divides the frequencies evenly and scales.
        pairs = min(meta.get("rope.dimension_count", meta.head_dim), meta.head_dim) // 2
        scaling = _divided([scaling["factor"] if scaling else 1.0] * pairs)
    return scaling | {"attention_factor": scale}


def _scaling_kind(meta: Metadata) -> dict[str, Any] | None:
    trained = meta.get("rope.scaling.original_context_length", meta.get("context_length"))
    if long_factors := meta.vectors.get("rope_factors_long.weight"):
        return _divided(long_factors) | {
            "short_factor": meta.vectors.get("rope_factors_short.weight"),
            "original_max_position_embeddings": trained,
        }
    if factors := meta.vectors.get("rope_freqs.weight"):  # This is how Llama 3's scaling is stored.
        return _divided(factors)
    key = "rope.scaling.factor" if "rope.scaling.factor" in meta.values else "rope.scale_linear"
    kind = meta.get("rope.scaling.type", "linear")
    if not meta.get(key) or kind == "none":
        return None
    meta.require(**{"rope.scaling.type": ("linear", "yarn")})
    return {"rope_type": kind, "factor": meta.number(key), "original_max_position_embeddings": trained}


def _divided(factors: list[float]) -> dict[str, Any]:
    return {"rope_type": "longrope", "short_factor": factors, "long_factor": factors}


def _yarn(meta: Metadata, factor: float) -> dict[str, Any]:
    meta.require(**{"rope.scaling.yarn_ext_factor": (1, -1)})
    own = within(meta.values, "rope.scaling")
    scaling = {name: own[key] for key, name in _YARN_SETTINGS.items() if key in own}
    weight = meta.number_or_zero("rope.scaling.yarn_log_multiplier")
    multiplier = meta.number("rope.scaling.attn_factor", 1)
    if not weight and multiplier == 1 and "yarn_attn_factor" not in own:
        return scaling
    with localcontext(Context(prec=30)):
        growth = Decimal(max(factor, 1)).ln() / 10
        usual = float((1 + growth) / (1 + Decimal(weight) * growth))
    return scaling | {"attention_factor": meta.number("rope.scaling.yarn_attn_factor", usual) * multiplier}
