"""GGUF headers, from `locate` to a first token. Any bytes give a model or a `SetupError` with its cause.

An input is a header, and a file is that with `_WEIGHTS` after it.
"""

import itertools
import logging
import tempfile
from pathlib import Path

import gguf
import numpy as np

from elinvar import LLM, RequestError, SamplingParams, SetupError
from elinvar.checkpoint.gguf import metadata  # noqa: F401 - Atheris instruments only what is imported now.
from elinvar.checkpoint.locate import locate
from elinvar.model.loading.loader import read_decoder

WORDS = [
    *(b"general.alignment", b"general.type", b"split.no", b"qwen2", b"qwen3", b"yarn", b"linear", b"none"),
    *(number.to_bytes(4, "little") for number in (0, 1, 8, 9, 1 << 20, 1 << 24, (1 << 32) - 1)),
    *(np.float32(number).tobytes() for number in ("nan", "inf", "1e-45", "-1")),
]
MODELS = [
    ("llama", "llama", "F32"),
    ("llama", "gpt2", "Q4_0"),
    ("qwen3", "gpt2", "Q5_0"),
    ("qwen3moe", "gpt2", "Q8_0"),
]
"""The architecture, the kind of tokenizer, and the type of the matrices."""
_WEIGHTS = np.full(1 << 15, 0.01, np.float16).tobytes()
_PIECES = ["<unk>", "<s>", "<|im_end|>", "a", "b", "ab", "▁", "<0x0A>"]
_SIZE = 32
_SCRATCH = tempfile.TemporaryDirectory()
_NUMBERS = itertools.count()


def seeds():
    return [header(*model) for model in MODELS]


def header(architecture, tokenizer, kind, changes=None):
    """A valid header, but for `changes` to its metadata. A change to None removes the key."""
    path = Path(_SCRATCH.name, "seed.gguf")
    writer = gguf.GGUFWriter(path, architecture)
    _describe_model(writer, architecture)
    _describe_tokenizer(writer, tokenizer)
    for key, value in (changes or {}).items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, shape in _shapes(architecture).items():
        is_small = len(shape) == 1 or name == "blk.0.ffn_gate_inp"
        number = gguf.GGMLQuantizationType["F32" if is_small else kind]
        data = gguf.quantize(np.ones(shape, np.float32), number)
        writer.add_tensor(f"{name}.weight", data, raw_dtype=number)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    return path.read_bytes()


def write_file(path, data):
    path.write_bytes(data + bytes(-len(data) % 32) + _WEIGHTS)
    return path


def check(data):
    """Returns whether the file gave an answer."""
    path = write_file(Path(_SCRATCH.name, f"{next(_NUMBERS)}.gguf"), data)
    logging.disable()
    try:
        read_decoder(locate(str(path)))  # Most inputs end here, which is quicker.
        llm = LLM(path, threads=1, kv_cache_tokens=64)
        llm.generate("ab a", SamplingParams(seed=0, max_tokens=1))
    except (SetupError, RequestError) as error:
        if isinstance(error.__cause__, LookupError | TypeError | MemoryError):
            raise error.__cause__ from None  # A catch-all has hidden it, and names no cause.
        assert "\n" not in str(error)
        return False
    finally:
        logging.disable(logging.NOTSET)
        path.unlink()
    return True


def _describe_model(writer, architecture):
    writer.add_context_length(32)
    writer.add_embedding_length(_SIZE)
    writer.add_feed_forward_length(_SIZE)
    writer.add_block_count(1)
    writer.add_head_count(2)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(1e4)
    if architecture == "llama":
        writer.add_sliding_window(16)
        writer.add_rope_dimension_count(16)
    else:
        writer.add_key_length(16)
        writer.add_vocab_size(len(_PIECES))
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(2.0)
        writer.add_rope_scaling_orig_ctx_len(16)
    if architecture == "qwen3moe":
        writer.add_expert_count(2)
        writer.add_expert_used_count(1)
        writer.add_expert_feed_forward_length(_SIZE)


def _describe_tokenizer(writer, kind):
    writer.add_tokenizer_model(kind)
    writer.add_token_list(_PIECES)
    writer.add_token_types([2, 3, 3, 1, 1, 1, 1, 6])
    if kind == "llama":
        writer.add_token_scores([-1.0 * token for token in range(len(_PIECES))])
    else:
        writer.add_tokenizer_pre("qwen2")
        writer.add_token_merges(["a b"])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_eot_token_id(2)
    writer.add_add_bos_token(True)
    writer.add_chat_template("{{ messages }}")


def _shapes(architecture):
    square = (_SIZE, _SIZE)
    layer = dict.fromkeys(["attn_norm", "ffn_norm"], (_SIZE,))
    layer |= dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], square)
    if architecture == "qwen3moe":
        layer["ffn_gate_inp"] = (2, _SIZE)
        layer |= dict.fromkeys(["ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"], (2, *square))
    else:
        layer |= dict.fromkeys(["ffn_gate", "ffn_up", "ffn_down"], square)
    shapes = {"token_embd": (len(_PIECES), _SIZE), "output_norm": (_SIZE,)}
    if architecture == "llama":
        shapes["rope_freqs"] = (8,)
    else:
        layer |= dict.fromkeys(["attn_q_norm", "attn_k_norm"], (16,))
    return shapes | {f"blk.0.{name}": shape for name, shape in layer.items()}
