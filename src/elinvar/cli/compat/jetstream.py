"""The flags of jetstream-pytorch's two servers."""

import os
from collections.abc import Sequence
from pathlib import Path

from elinvar.cli.compat.translation import Translation, read_flags
from elinvar.errors import SetupError

_SWITCHES = [
    "quantize_weights",
    "quantize_activation",
    "quantize_kv_cache",
    "bf16_enable",
    "shard_on_batch",
    "ragged_mha",
    "is_disaggregated",
    "enable_jax_profiler",
    "profiling_prefill",
]


def translate(words: Sequence[str]) -> Translation:
    result = Translation(read_flags(words, _SWITCHES))
    given = result.given
    if "checkpoint_path" not in given:
        raise SetupError("--checkpoint_path is required, and must be a Hugging Face folder or id")
    checkpoint = given.pop("checkpoint_path")
    model = os.path.dirname(os.path.abspath(checkpoint)) if os.path.isfile(checkpoint) else checkpoint
    result.arguments.append(model)
    if tokenizer := given.pop("tokenizer_path", None):
        path = Path(tokenizer).resolve()
        if Path(model).resolve() not in (path, path.parent):
            result.add("--tokenizer", tokenizer)

    port = result.integer("port", 9000)
    result.add("--host", "0.0.0.0")
    result.add("--grpc-port", port)
    result.add("--port", port and port + 1)
    result.add("--metrics-port", result.integer("prometheus_port") or None)
    result.add("--max-num-seqs", result.integer("batch_size", 32))
    result.add("--max-model-len", result.integer("max_cache_length", 1024))
    result.add("--max-input-tokens", result.integer("context_length", 1024))

    if result.switch("quantize_weights"):
        kind = given.pop("quantize_type", "int8_per_channel")
        if kind.partition("_")[0] not in ("int8", "int4"):
            raise SetupError(f"--quantize_type must begin with int8 or int4, not {kind!r}")
        result.add("--quantization", kind.partition("_")[0])
    result.add("--kv-cache-dtype", "int8" if result.switch("quantize_kv_cache") else None)
    hosts = result.integer("num_hosts") or 1
    result.add("--tensor-parallel-size", hosts if hosts > 1 else None)
    result.add("--ray-address", os.environ.get("RAY_ADDRESS") if hosts > 1 else None)

    algorithm = given.pop("sampling_algorithm", "greedy")
    if algorithm not in ("greedy", "weighted", "nucleus", "topk"):
        raise SetupError(f"--sampling_algorithm must be greedy, weighted, nucleus or topk, not {algorithm!r}")
    if algorithm != "greedy":
        result.add("--jetstream-temperature", given.pop("temperature", "1"))
        result.add("--jetstream-top-p", given.pop("nucleus_topp", None) if algorithm == "nucleus" else None)
        result.add("--jetstream-top-k", given.pop("topk", None) if algorithm == "topk" else None)
    return result.finish()
