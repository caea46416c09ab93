"""Writes a checkpoint of a real model's shape with random weights, a part at a time."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer
from transformers.core_model_loading import revert_weight_conversion

from elinvar.tools.bench.prompts import sample_text

_SHARD_WEIGHTS = 1 << 28
_SPECIAL_TOKENS = ["<pad>", "<start>", "<end>"]

Shapes = dict[str, tuple[int, ...]]


def write_random_model(
    folder: Path, settings: dict[str, Any], gains: Mapping[str, float] | None = None
) -> Path:
    """`gains` multiply the matrices of modules, such as `q_proj`. A complete folder is kept."""
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    config = transformers.AutoConfig.for_model(**settings, dtype="bfloat16")
    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(config)
    _write_weights(folder, _stored_shapes(network), gains or {})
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


def _write_weights(folder: Path, shapes: Shapes, gains: Mapping[str, float]) -> None:
    generator = np.random.default_rng(0)
    # Drawing billions of numbers would take minutes. A prime number of them is repeated instead.
    pool = generator.standard_normal(1_000_003, np.float32)
    shifts = {name: generator.integers(len(pool)) for name, shape in shapes.items() if len(shape) > 1}

    def pattern(name: str) -> np.ndarray:
        if name not in shifts:
            return np.ones(math.prod(shapes[name]) or 1, ml_dtypes.bfloat16)
        gain = math.prod(gains.get(module, 1) for module in name.split("."))
        return (np.roll(pool, shifts[name]) * gain / math.sqrt(shapes[name][-1])).astype(ml_dtypes.bfloat16)

    files = {f"model-{index}.safetensors": shard for index, shard in enumerate(_shards(shapes))}
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda file: _write_shard(folder / file, files[file], pattern), files))
    owners = {name: file for file, shard in files.items() for name in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": owners}))


def _write_shard(path: Path, shapes: Shapes, pattern: Callable[[str], np.ndarray]) -> None:
    """Writes safetensors of bf16, each a repeated pattern. No tensor is ever whole in memory."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shapes.items():
            values, count = pattern(name).view(np.uint16), math.prod(shape)
            for start in range(0, count, len(values)):
                file.write(values[: count - start].data)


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
