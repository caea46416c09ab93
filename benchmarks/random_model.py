"""Writes a checkpoint of a real model's shape with random weights, a part at a time."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
import transformers
from safetensors.numpy import save_file
from tokenizers import ByteLevelBPETokenizer
from transformers.core_model_loading import revert_weight_conversion

from elinvar.tools.bench.prompts import sample_text

_SHARD_WEIGHTS = 1 << 28
_SPECIAL_TOKENS = ["<pad>", "<start>", "<end>"]

Shapes = dict[str, tuple[int, ...]]


def write_random_model(folder: Path, settings: dict[str, Any]) -> Path:
    """A folder that is already complete is kept."""
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    config = transformers.AutoConfig.for_model(**settings, dtype="bfloat16")
    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(config)
    _write_weights(folder, _stored_shapes(network))
    _write_tokenizer(folder, config.vocab_size)
    config.architectures = [type(network).__name__]
    config.save_pretrained(folder)
    return folder


def _stored_shapes(network: transformers.PreTrainedModel) -> Shapes:
    """The tensors that Transformers would save."""
    tensors = network.state_dict()
    if network.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    return {name: tuple(each.shape) for name, each in revert_weight_conversion(network, tensors).items()}


def _write_weights(folder: Path, shapes: Shapes) -> None:
    generator = np.random.default_rng(0)
    # Drawing billions of numbers would take minutes. A prime number of them is repeated instead.
    pool = generator.standard_normal(1_000_003, np.float32)

    def tensor(shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) < 2:
            return np.ones(shape, ml_dtypes.bfloat16)
        values = np.roll(pool, generator.integers(len(pool))) / math.sqrt(shape[-1])
        return np.resize(values.astype(ml_dtypes.bfloat16), shape)

    owners: dict[str, str] = {}
    for index, shard in enumerate(_shards(shapes)):
        file = f"model-{index}.safetensors"
        save_file({name: tensor(shape) for name, shape in shard.items()}, folder / file, {"format": "pt"})
        owners |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": owners}))


def _shards(shapes: Shapes) -> Iterator[Shapes]:
    shard: Shapes = {}
    for name, shape in shapes.items():
        if sum(map(math.prod, shard.values())) >= _SHARD_WEIGHTS:
            yield shard
            shard = {}
        shard[name] = shape
    yield shard


def _write_tokenizer(folder: Path, size: int) -> None:
    """Learnt from the sample text, so that prompts repeat tokens as real ones do. Fillers pad it."""
    learnt = ByteLevelBPETokenizer()
    learnt.train_from_iterator([sample_text()], size, show_progress=False, special_tokens=_SPECIAL_TOKENS)
    tokenizer = json.loads(learnt.to_str())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"filler{token}": token for token in range(len(vocabulary), size)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def random_prompts(count: int, length: int, vocabulary: int) -> list[list[int]]:
    return np.random.default_rng().integers(3, vocabulary, (count, length)).tolist()
