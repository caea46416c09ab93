"""A GGUF file's tensors, mapped into memory, under Transformers' names and in its order of rows."""

import json
import math
import mmap
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from elinvar.checkpoint import quantized
from elinvar.checkpoint.dtypes import DTYPES
from elinvar.checkpoint.gguf.header import part_names, read_header
from elinvar.checkpoint.gguf.layout import Entry
from elinvar.errors import SetupError

_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"mlp.experts.{part}_proj" for part in ("gate", "up", "down")},
}


class GgufTensors:
    """The `Tensors` of a GGUF file, whole or split into parts."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._memories: list[mmap.mmap] = []
        self._entries: dict[str, tuple[Entry, mmap.mmap]] = {}
        for part in map(path.with_name, part_names(path.name)):
            entries = read_header(part).tensors
            with part.open("rb") as file:
                self._memories.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            self._entries |= {
                _translate(name): (entry, self._memories[-1]) for name, entry in entries.items()
            }
        self._config = json.loads(read_header(path).files["config.json"])

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def tensor(self, name: str) -> NDArray[Any]:
        if name not in self._entries:
            raise SetupError(f"{self.path} lacks the tensor for {name}; download it again")
        entry, memory = self._entries[name]
        if entry.block_weights > 1:
            dtype = quantized.block_dtype(entry.type, entry.block_weights, entry.block_bytes)
        elif entry.type in DTYPES:
            dtype = DTYPES[entry.type]
        else:
            raise SetupError(
                f"{name} in {self.path} is {entry.type}; use a file with float or quantized weights"
            )
        shape = (*entry.shape[:-1], entry.shape[-1] // entry.block_weights)  # [..., blocks]
        tensor: NDArray[Any] = np.ndarray(shape, dtype, memory, entry.offset)

        head_dim = self._config["head_dim"]
        is_interleaved = re.search(r"\.[qk]_proj\.", name) and "qwen" not in self._config["model_type"]
        if is_interleaved and len(tensor) % head_dim == 0:
            # A "llama" file has the two dimensions that rotate together side by side.
            rows = np.arange(len(tensor)).reshape(-1, head_dim // 2, 2)  # [heads, pairs, 2]
            tensor = tensor[rows.swapaxes(1, 2).ravel()]
        return tensor

    def bytes_per_weight(self) -> float:
        entries = [entry for entry, _ in self._entries.values()]
        if not entries:
            return 0
        kept = (*DTYPES, *quantized.KEPT)  # Other types are widened to a byte a weight.
        sizes = [entry.block_bytes / entry.block_weights if entry.type in kept else 1 for entry in entries]
        return float(np.average(sizes, weights=[math.prod(entry.shape) for entry in entries]))

    def release(self) -> None:
        for memory in self._memories:
            memory.madvise(mmap.MADV_DONTNEED)


def _translate(name: str) -> str:
    """Transformers' name for a GGUF tensor."""
    words = name.removesuffix(".weight") if name.endswith("_exps.weight") else name
    return ".".join(_NAMES.get(word, word) for word in words.split("."))
