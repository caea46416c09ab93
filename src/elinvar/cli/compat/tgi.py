"""text-generation-launcher's flags, each of which is also an upper-case variable."""

import os
from collections.abc import Sequence

from elinvar.cli.compat.translation import Translation, read_flags
from elinvar.errors import SetupError
from elinvar.request.options import DEFAULT_MODEL

_RENAMED = {
    "revision": "--revision",
    "max-input-length": "--max-input-tokens",
    "max-input-tokens": "--max-input-tokens",
    "max-total-tokens": "--max-model-len",
    "max-batch-total-tokens": "--kv-cache-tokens",
    "payload-limit": "--max-body-bytes",
    "prometheus-port": "--metrics-port",
}
_QUANTIZATIONS = {
    "bitsandbytes": "int8",
    "eetq": "int8",
    "fp8": "int8",
    "bitsandbytes-nf4": "int4",
    "bitsandbytes-fp4": "int4",
}
# These name how a checkpoint is stored, which its own config says too.
_STORED_METHODS = ("awq", "gptq", "marlin", "compressed-tensors")
_HANDLED = [
    "model-id",
    "hostname",
    "port",
    "quantize",
    "kv-cache-dtype",
    "num-shard",
    "sharded",
    "speculate",
    "api-key",
    "max-batch-size",
    "max-concurrent-requests",
    "json-output",
    "cors-allow-origin",
    "huggingface-hub-cache",
    "lora-adapters",
    "rope-scaling",
    "rope-factor",
]
_IGNORED = [
    "dtype",
    "cuda-memory-fraction",
    "cuda-graphs",
    "trust-remote-code",
    "waiting-served-ratio",
    "max-waiting-tokens",
    "max-batch-prefill-tokens",
    "max-best-of",
    "max-stop-sequences",
    "max-top-n-tokens",
    "max-client-batch-size",
    "validation-workers",
    "enable-prefill-logprobs",
    "disable-custom-kernels",
    "otlp-endpoint",
    "usage-stats",
]


def translate(words: Sequence[str]) -> Translation:
    variables = {
        name: os.environ.get(name.upper().replace("-", "_")) for name in (*_RENAMED, *_HANDLED, *_IGNORED)
    }
    flags = read_flags(["--port" if word == "-p" else word for word in words])
    result = Translation({name: value for name, value in variables.items() if value} | flags)
    given = result.given
    for name in ("rope-scaling", "rope-factor"):
        result.refuse(name, "merge it into the model's own files")

    result.arguments.append(given.pop("model-id", DEFAULT_MODEL))
    for adapter in filter(None, map(str.strip, given.pop("lora-adapters", "").split(","))):
        result.arguments.append(f"--lora-modules={adapter if '=' in adapter else f'{adapter}={adapter}'}")
    # Containers set HOSTNAME to their own name, and TGI then listens everywhere.
    host = given.pop("hostname", "0.0.0.0")
    is_address = ":" in host or host.replace(".", "").isdigit()
    result.add("--host", host if "hostname" in flags or is_address else "0.0.0.0")
    result.add("--port", result.integer("port", 3000))
    result.add("--like-tgi", True)
    # Where two of TGI's flags have one meaning, the later in the table wins.
    renamed = {flag: given.pop(name) for name, flag in _RENAMED.items() if name in given}
    for flag, value in renamed.items():
        result.add(flag, value)

    method = given.pop("quantize", None)
    if method in _STORED_METHODS:
        result.notes.append(f"--quantize {method} is not needed, since the model's config says so")
    elif method:
        if method not in _QUANTIZATIONS:
            raise SetupError(
                f"--quantize {method} is not supported; use the original model with one of "
                f"{', '.join(_QUANTIZATIONS)}"
            )
        result.add("--quantization", _QUANTIZATIONS[method])
        result.notes.append(f"--quantize {method} becomes Elinvar's own {_QUANTIZATIONS[method]}")
    result.add("--kv-cache-dtype", "int8" if given.pop("kv-cache-dtype", "").startswith("fp8") else None)
    result.add("--speculate", "ngram" if result.integer("speculate") else None)

    concurrent = result.integer("max-concurrent-requests", 128) or 1
    running = min(result.integer("max-batch-size") or 256, concurrent)
    result.add("--max-num-seqs", running)
    result.add("--max-queued-requests", concurrent - running)
    shards = result.integer("num-shard") or 1
    if shards > 1 and ("sharded" not in given or result.switch("sharded")):
        result.add("--tensor-parallel-size", shards)

    result.add("--log-format", "json" if result.switch("json-output") else None)
    for origin in filter(None, given.pop("cors-allow-origin", "").split(",")):
        result.add("--allowed-origins", origin)
    for name, variable in (("api-key", "ELINVAR_API_KEY"), ("huggingface-hub-cache", "HF_HUB_CACHE")):
        if name in given:
            result.environment[variable] = given.pop(name)
            result.notes.append(f"--{name} is passed on as {variable}")
    return result.finish()
