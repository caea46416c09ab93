"""What makes a GGUF file an embedder or a reranker: its pooling, its dense layers and its head."""

from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from elinvar.backend.base import Floats
from elinvar.checkpoint.quantized import to_floats
from elinvar.errors import SetupError
from elinvar.model.gguf.config import Metadata
from elinvar.model.names import Source

MODES = {1: "mean", 2: "cls", 3: "lasttoken"}
"""sentence-transformers' names, by GGUF's number for a kind of pooling."""
_NONE = 0
_RANK = 4
_SCORE = "cls.output.weight"
_DENSE_LAYERS = ("dense_2", "dense_3")
NAMES = {
    "score.dense": "cls",
    "score.norm": "cls.norm",
    "score": "cls.output",
    **{f"pooling.{index}.linear": stored for index, stored in enumerate(_DENSE_LAYERS)},
}


def pooling_config(meta: Metadata) -> dict[str, Any]:
    """What config.json says of the task. It is nothing for a file that neither pools nor has a head."""
    meta.require(pooling_type=(_NONE, *MODES, _RANK))
    kind = meta.get("pooling_type", _NONE)
    if is_reranker(meta):
        _check_labels(meta)
        return {"architectures": ["ForSequenceClassification"], "num_labels": 1}
    if kind == _RANK:
        raise SetupError(
            f"{meta.file} is a reranker without its head ({_SCORE}); use the model's safetensors"
        )
    if kind == _NONE:
        return {}
    dense = [_dense(meta, name) for name in _DENSE_LAYERS if f"{name}.weight" in meta.shapes]
    # GGUF does not say whether to normalize, and llama.cpp's server does.
    return {"elinvar_pooling": {"pooling_mode": MODES[kind], "normalize": True, "dense": dense}}


def is_reranker(meta: Metadata) -> bool:
    return _SCORE in meta.shapes


def score_sources(meta: Metadata, name: str) -> Iterator[Source]:
    """A head of the rows for "yes" and "no" gives one logit, their difference."""
    if name == "score.weight" and _answers_yes_or_no(meta):
        yield Source(_SCORE, shape=(2, meta.size("embedding_length")), convert=_difference)


def _answers_yes_or_no(meta: Metadata) -> bool:
    return bool(meta.get("classifier.output_labels") == ["yes", "no"] and meta.get("pooling_type") == _RANK)


def _difference(rows: NDArray[Any]) -> Floats:
    values = to_floats(rows)
    return values[:1] - values[1:]


def _check_labels(meta: Metadata) -> None:
    *labels, _ = meta.shapes[_SCORE]  # One row may be stored as a vector.
    if labels not in ([], [1]) and not _answers_yes_or_no(meta):
        raise SetupError(
            f"{meta.file} has {labels[0]} labels, and a reranker must have one; classifiers are not served"
        )


def _dense(meta: Metadata, name: str) -> dict[str, Any]:
    shape = meta.shapes[f"{name}.weight"]
    if len(shape) != 2:
        raise SetupError(f"{name}.weight in {meta.file} is not a matrix; download it again")
    return {
        "in_features": shape[1],
        "out_features": shape[0],
        "bias": f"{name}.bias" in meta.shapes,
        "activation_function": "torch.nn.Identity",
    }
