"""llama.cpp's server, compiled for this processor. Packaged builds may lack its vector code."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.machine import AVX2_ONLY, THREADS, work_path
from benchmarks.peers.llama_cpp_source import convert, source_folder
from elinvar.checkpoint.locate import locate

_AVX2 = ["-DGGML_NATIVE=OFF", *(f"-DGGML_{name}=ON" for name in ("AVX", "AVX2", "BMI2", "F16C", "FMA"))]
# Measured against these and no faster: --flash-attn off, --kv-unified, --ubatch-size 128.
_SETTINGS = ["--flash-attn", "on", "--parallel", "16", "--ctx-size", "32768", "--cache-ram", "0"]


def file_command(weights: Path, *flags: str, threads: int = THREADS) -> list[str]:
    return [
        str(_program("llama-server")),
        "--model",
        str(weights),
        "--threads",
        str(threads),
        *_SETTINGS,
        *flags,
    ]


def encoder_commands(model: str, reranks: bool) -> dict[str, list[str]]:
    """A server's command for each type of weights. Which is fastest depends on the processor and model."""
    # Measured against these and no faster: 1 or 4 slots, batches of 256 or 2,048, --flash-attn off.
    flags = ["--ctx-size", "8192", "--batch-size", "512", "--ubatch-size", "512", "--log-disable"]
    flags += ["--reranking"] if reranks else ["--embeddings", "--pooling", "mean"]
    return {kind: file_command(weights_of(model, kind, "F32"), *flags) for kind in ("Q8_0", "F16", "BF16")}


def logprobs(weights: Path, text: str, context: int) -> tuple[list[int], NDArray[np.float32]]:
    """The text's first `context` tokens, and the log-probabilities within their second half.

    The last token has none. The text must have twice as many.
    """
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "text"), Path(folder, "logits")
        source.write_text(text)
        flags = [
            "--ctx-size",
            str(context),
            "--batch-size",
            str(context),
            "--chunks",
            "1",
            "--threads",
            str(THREADS),
        ]
        command = [_program("llama-perplexity"), "--model", weights, "--file", source, *flags]
        subprocess.run([*command, "--kl-divergence-base", output], check=True, capture_output=True)
        data = output.read_bytes()
    # After a magic number, three sizes and the tokens, a row is an f32 scale, an f32 offset, and u16s.
    vocabulary = int(np.frombuffer(data, np.int32, 1, 12)[0])
    tokens = np.frombuffer(data, np.int32, context, 20)
    row = np.dtype([("scale", "f4"), ("offset", "f4"), ("levels", "u2", vocabulary + vocabulary % 2)])
    rows = np.frombuffer(data, row, offset=20 + 4 * context)
    return tokens.tolist(), rows["scale"][:, None] * rows["levels"][:, :vocabulary] + rows["offset"][:, None]


def weights_of(model: str, format: str, source: str = "BF16") -> Path:
    """A GGUF file of the model, which is made once. A quantized one is made of the `source` file."""
    path = work_path(f"{Path(model).name}.{format}.gguf")
    if not path.exists():
        unfinished = path.with_suffix(".part")
        if format in ("BF16", "F16", "F32"):
            convert(Path(locate(model).path), unfinished, format.lower())
        else:
            command = [_program("llama-quantize"), weights_of(model, source), unfinished, format]
            subprocess.run(command, check=True, capture_output=True)
        unfinished.rename(path)
    return path


def _program(name: str) -> Path:
    folder = work_path("llama.cpp") / ("build-avx2" if AVX2_ONLY else "build")
    if not (folder / "bin" / name).exists():
        print("Building llama.cpp, once; this takes about ten minutes", file=sys.stderr)
        off = [
            "LLAMA_OPENSSL",
            "LLAMA_BUILD_TESTS",
            "LLAMA_BUILD_EXAMPLES",
            "LLAMA_BUILD_UI",
            "LLAMA_USE_PREBUILT_UI",
        ]
        target = _AVX2 if AVX2_ONLY else ["-DGGML_NATIVE=ON"]
        flags = ["-DCMAKE_BUILD_TYPE=Release", *target, *(f"-D{option}=OFF" for option in off)]
        configure = [source_folder(), "-B", folder, *flags]
        build = ["--build", folder, "--parallel", str(THREADS), "--target", name]
        for arguments in (configure, build):
            subprocess.run(["cmake", *arguments], check=True, stdout=sys.stderr)
    return folder / "bin" / name
