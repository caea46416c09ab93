"""The encoders' formats. llama.cpp has one architecture for several of Transformers' families."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from elinvar.errors import SetupError
from elinvar.model.gguf import pooling
from elinvar.model.gguf.config import Metadata, common_config
from elinvar.model.gguf.format import Gguf, in_layer
from elinvar.model.names import Source
from elinvar.model.settings import Settings

_log = logging.getLogger(__name__)

_EMBEDDING_NAMES = {"model.embed_token_types": "token_types", "model.embed_norm": "token_embd_norm"}
_BERT_NAMES = _EMBEDDING_NAMES | {
    "post_attention_layernorm": "attn_output_norm",
    "post_mlp_layernorm": "layer_output_norm",
}


def _bert_like_config(meta: Metadata) -> dict[str, Any]:
    types = meta.shapes.get("token_types.weight")
    if pooling.is_reranker(meta) and "cls.weight" not in meta.shapes:
        raise SetupError(
            f"{meta.file} lacks the layer before its score (cls.weight), which llama.cpp's converter drops "
            "from BERT's rerankers, so its scores would be wrong; use the model's safetensors"
        )
    return common_config(meta) | {
        "layer_norm_eps": meta.number("attention.layer_norm_epsilon"),
        "type_vocab_size": (types[0] if len(types) > 1 else 1) if types else 0,  # One row may be a vector.
    }


def _bert_config(meta: Metadata) -> dict[str, Any]:
    """RoBERTa is BERT here, since the converter cuts off the positions that it never uses."""
    config = _bert_like_config(meta)
    if config["type_vocab_size"]:
        return config
    return config | {
        "model_type": "distilbert",
        "dim": config["hidden_size"],
        "hidden_dim": config["intermediate_size"],
        "n_layers": config["num_hidden_layers"],
        "n_heads": config["num_attention_heads"],
    }


def _modernbert_config(meta: Metadata) -> dict[str, Any]:
    """Where a file is silent, the values are llama.cpp's."""
    meta.refuse("decision.block_count", "such models answer questions, and are not served")
    meta.require(**{"classifier.pooling_type": (1, 2)})
    window = meta.get("attention.sliding_window")
    config = common_config(meta)
    return config | {
        # The converter takes norm_eps for an RMS norm's, and layer_norm_eps is a leftover in some configs.
        "norm_eps": config["rms_norm_eps"] or meta.number("attention.layer_norm_epsilon"),
        "norm_bias": "output_norm.bias" in meta.shapes,
        "hidden_activation": meta.get("hidden_activation"),
        "local_attention": window or None,
        "layer_types": meta.layer_types(3, full_first=True) if window else ["full_attention"] * meta.layers,
        "global_rope_theta": meta.get("rope.freq_base", 10000),
        "local_rope_theta": meta.get("rope.freq_base_swa", 10000),
        "classifier_pooling": pooling.MODES[meta.get("classifier.pooling_type", 1)],
        "classifier_activation": meta.get("classifier.activation"),
        "classifier_bias": "cls.bias" in meta.shapes,
    }


def _modernbert_aliases(settings: Settings, name: str) -> Iterator[Source]:
    """ffn_up holds the gate too, as its first half."""
    for part, module in enumerate(("gate_proj", "up_proj")):
        if f".{module}." in name:
            rows = settings.size("intermediate_size")
            yield Source(in_layer(name, f"ffn_up.{name.rpartition('.')[2]}"), parts=(rows, rows), part=part)


BERT = Gguf(architecture="bert", causal=False, config=_bert_config, names=_BERT_NAMES)
NOMIC_BERT = Gguf(architecture="nomic-bert", causal=False, config=_bert_like_config, names=_BERT_NAMES)
MODERN_BERT = Gguf(
    architecture="modern-bert",
    causal=False,
    config=_modernbert_config,
    names=_EMBEDDING_NAMES,
    aliases=_modernbert_aliases,
)


def embedding_gemma(gemma3: Gguf) -> Gguf:
    """EmbeddingGemma is stored as Gemma 3 is."""

    def config(meta: Metadata) -> dict[str, Any]:
        if "dense_2.weight" not in meta.shapes:
            _warn_of_dense_layers(meta.file)
        return gemma3.config(meta) | {"use_bidirectional_attention": True}

    return replace(gemma3, architecture="gemma-embedding", causal=False, config=config)


@cache
def _warn_of_dense_layers(file: str) -> None:
    _log.warning(
        "%s lacks EmbeddingGemma's dense layers, so its vectors are llama.cpp's and not the original "
        "model's. Convert it with --sentence-transformers-dense-modules",
        file,
    )
