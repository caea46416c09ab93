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
from elinvar.checkpoint.gguf.header import Entry, part_names, read_header
from elinvar.checkpoint.tensors import DTYPES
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
        (kind, weights, size, shape, offset), memory = self._entries[name]
        if weights == 1 and kind not in DTYPES:
            raise SetupError(f"{name} in {self.path} is {kind}; use a file with float or quantized weights")
        dtype = DTYPES[kind] if weights == 1 else quantized.block_dtype(kind, weights, size)
        tensor: NDArray[Any] = np.ndarray((*shape[:-1], shape[-1] // weights), dtype, memory, offset)
        head_dim = self._config["head_dim"]
        if (
            re.search(r"\.[qk]_proj\.", name)
            and "qwen" not in self._config["model_type"]
            and not len(tensor) % head_dim
        ):
            # A "llama" file has the two dimensions that rotate together side by side.
            tensor = tensor[np.arange(len(tensor)).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel()]
        return tensor

    def bytes_per_weight(self) -> float:
        entries = [entry for entry, _ in self._entries.values()]
        sizes = [
            e.block_bytes / e.block_weights if e.type in (*DTYPES, *quantized.KEPT) else 1 for e in entries
        ]
        return (
            float(np.average(sizes, weights=[math.prod(entry.shape) for entry in entries])) if entries else 0
        )

    def release(self) -> None:
        for memory in self._memories:
            memory.madvise(mmap.MADV_DONTNEED)


def _translate(name: str) -> str:
    words = name.removesuffix(".weight") if name.endswith("_exps.weight") else name
    return ".".join(_NAMES.get(word, word) for word in words.split("."))
