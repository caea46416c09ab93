"""Writes a folder as GGUF, by the gguf package's own names and quantizers."""

import json
import re

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support import tiny

ARCHITECTURES = {"qwen2": "qwen2", "qwen3": "qwen3", "qwen3_moe": "qwen3moe"}
# Where each type's f16 scales lie in a block, and a size for them that keeps weights near 0.1.
_SCALES = {
    "Q2_K": ([80, 82], 2**-7),
    "Q3_K": ([108], 2**-9),
    "Q4_K": ([0, 2], 2**-11),
    "Q5_K": ([0, 2], 2**-12),
    "Q6_K": ([208], 2**-13),
    "IQ4_XS": ([0], 2**-13),
    "IQ4_NL": ([0], 2**-9),
    "Q4_1": ([0, 2], 2**-6),
    "Q5_0": ([0], 2**-6),
    "Q5_1": ([0, 2], 2**-7),
}
NATIVE_TYPES = list(_SCALES)


def random_blocks(kind, shape, rng, filling=None):
    """A matrix's bytes. Any are valid beside the scales, and every one may be `filling`."""
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = rng.integers(256, size=(shape[0], shape[1] // weights, size), dtype=np.uint8)
    if filling is not None:
        blocks[:] = filling
    places, scale = _SCALES[kind]
    for at in places:
        halves = (rng.integers(-1024, 1024, (*blocks.shape[:2], 1)) / 1024 * scale).astype(np.float16)
        blocks[..., at : at + 2] = halves.view(np.uint8)
    return blocks.reshape(shape[0], -1)


def _quantize(name, weights, kind):
    """The gguf package cannot quantize to every type. Those get random values."""
    if kind.name.endswith("_K") or kind.name.startswith("IQ"):
        return random_blocks(
            kind.name, weights.shape, np.random.Generator(np.random.PCG64(list(name.encode())))
        )
    return gguf.quantize(weights, kind)


def write_gguf(folder, path, type_of=lambda name: "F32", describe=None, extra=None, **options):
    """Leaves the values that the file holds in the folder too, as float32."""
    config, weights = (
        json.loads((folder / "config.json").read_text()),
        load_file(folder / "model.safetensors"),
    )
    architecture = ARCHITECTURES.get(config["model_type"], "llama")
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, architecture, **options)
    _describe_model(writer, config, head_dim)
    (describe or _describe_tokenizer)(writer, folder)

    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, stacks = gguf.get_tensor_name_map(known, config["num_hidden_layers"]), {}
    for name in sorted(weights):
        is_small = weights[name].ndim == 1 or name.endswith(".gate.weight")
        kind = gguf.GGMLQuantizationType["F32" if is_small else type_of(name)]
        data = _quantize(name, weights[name], kind)
        weights[name] = gguf.dequantize(data, kind)
        if architecture == "llama" and re.search(r"[qk]_proj", name):
            data = data.reshape(-1, 2, head_dim // 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        stack = name.replace("block_sparse_moe.experts", "mlp.experts")
        stack = (
            stack.replace(".w1.", ".gate_proj.").replace(".w2.", ".down_proj.").replace(".w3.", ".up_proj.")
        )
        stack = names.get_name(re.sub(r"experts.\d+", "experts", stack), try_suffixes=[".weight", ".bias"])
        stacks.setdefault(stack, (kind, []))[1].append(data)
    for name, (kind, parts) in stacks.items():
        writer.add_tensor(name, np.stack(parts) if "_exps" in name else parts[0], raw_dtype=kind)
    for name, tensor in (extra or {}).items():
        writer.add_tensor(name, tensor)
    save_file(weights, folder / "model.safetensors")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _describe_model(writer, config, head_dim):
    settings = {
        writer.add_context_length: config["max_position_embeddings"],
        writer.add_embedding_length: config["hidden_size"],
        writer.add_feed_forward_length: config["intermediate_size"],
        writer.add_block_count: config["num_hidden_layers"],
        writer.add_head_count: config["num_attention_heads"],
        writer.add_head_count_kv: config["num_key_value_heads"],
        writer.add_key_length: head_dim,
        writer.add_vocab_size: config["vocab_size"],
        writer.add_layer_norm_rms_eps: config["rms_norm_eps"],
        writer.add_rope_freq_base: config["rope_parameters"]["rope_theta"],
        writer.add_sliding_window: config.get("sliding_window"),
        writer.add_expert_count: config.get("num_local_experts") or config.get("num_experts"),
        writer.add_expert_used_count: config.get("num_experts_per_tok"),
        writer.add_expert_feed_forward_length: config.get("moe_intermediate_size"),
    }
    if config["rope_parameters"]["rope_type"] == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(config["rope_parameters"]["factor"])
        writer.add_rope_scaling_orig_ctx_len(config["rope_parameters"]["original_max_position_embeddings"])
    for add, value in settings.items():
        if value:
            add(value)


def _describe_tokenizer(writer, folder):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    pieces = sorted(model["vocab"], key=model["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(pieces)
    writer.add_token_types([3 if piece in tiny.SPECIAL else 1 for piece in pieces])
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_eos_token_id(tiny.END)
    writer.add_chat_template(tiny.TEMPLATE)
