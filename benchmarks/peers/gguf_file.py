"""Writes a Llama checkpoint with a byte-level tokenizer as a bf16 GGUF file."""

from pathlib import Path

import gguf
import ml_dtypes
import numpy as np

from elinvar.checkpoint.folder import ModelFolder
from elinvar.checkpoint.templates import read_template
from elinvar.checkpoint.tensors import Checkpoint
from elinvar.model.families.llama import LlamaConfig
from elinvar.model.settings import Settings
from elinvar.text.tokenizer import Tokenizer


def write_gguf(folder: ModelFolder, path: Path) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    _describe(writer, folder)
    config = LlamaConfig.read(Settings(folder.config))
    checkpoint = Checkpoint(folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    # llama.cpp rotates neighbouring dimensions, where the checkpoint pairs a head's two halves.
    within_head = np.arange(config.head_dim).reshape(2, -1).T.ravel()
    for name in checkpoint:
        tensor, target = checkpoint.tensor(name), names.get_name(name, try_suffixes=[".weight"])
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = tensor[(np.arange(0, len(tensor), config.head_dim)[:, None] + within_head).ravel()]
        if tensor.ndim == 2:
            data = tensor.astype(ml_dtypes.bfloat16, copy=False).view(np.uint8)
            writer.add_tensor(target, data, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(target, tensor.astype(np.float32))
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()


def _describe(writer: gguf.GGUFWriter, folder: ModelFolder) -> None:
    config = LlamaConfig.read(Settings(folder.config))
    tokenizer = Tokenizer(folder)
    sizes = {
        "context_length": config.max_positions,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.layers,
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "rope.dimension_count": config.head_dim,
    }
    for key, size in sizes.items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_float32("llama.attention.layer_norm_rms_epsilon", config.norm_epsilon)
    writer.add_float32("llama.rope.freq_base", folder.config["rope_theta"])

    ids = range(config.vocab_size)
    merges = folder.read_json("tokenizer.json")["model"]["merges"]
    kinds = [
        gguf.TokenType.CONTROL if token in tokenizer.special_ids else gguf.TokenType.NORMAL for token in ids
    ]
    writer.add_string("tokenizer.ggml.model", "gpt2")
    writer.add_string("tokenizer.ggml.pre", "smollm")
    writer.add_array("tokenizer.ggml.tokens", [tokenizer.piece(token) for token in ids])
    writer.add_array("tokenizer.ggml.token_type", kinds)
    writer.add_array(
        "tokenizer.ggml.merges", [" ".join(pair) if isinstance(pair, list) else pair for pair in merges]
    )
    writer.add_uint32("tokenizer.ggml.bos_token_id", tokenizer.bos_id)
    writer.add_uint32("tokenizer.ggml.eos_token_id", min(tokenizer.end_ids))
    writer.add_bool("tokenizer.ggml.add_bos_token", False)
    writer.add_string("tokenizer.chat_template", read_template(folder))
