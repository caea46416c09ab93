"""llama.cpp's server, compiled for this processor. Packaged builds may lack its vector code."""

import subprocess
import sys
from pathlib import Path

from benchmarks.machine import THREADS, work_path
from benchmarks.peers.llama_cpp_source import convert, source_folder
from elinvar.checkpoint.locate import locate

FORMATS = {"int8": "Q8_0", "int4": "Q4_0", "none": "BF16"}
# Measured against these and no faster: --flash-attn off, --kv-unified, --ubatch-size 128.
_SETTINGS = ["--flash-attn", "on", "--parallel", "16", "--ctx-size", "32768", "--cache-ram", "0"]


def server_command(model: str, quantization: str) -> list[str]:
    return file_command(_weights(model, FORMATS[quantization]))


def file_command(weights: Path) -> list[str]:
    return [str(_program("llama-server")), "--model", str(weights), "--threads", str(THREADS), *_SETTINGS]


def _weights(model: str, format: str) -> Path:
    path = work_path(f"{Path(model).name}.{format}.gguf")
    if not path.exists():
        unfinished = path.with_suffix(".part")
        if format == "BF16":
            convert(Path(locate(model).path), unfinished)
        else:
            command = [_program("llama-quantize"), _weights(model, "BF16"), unfinished, format]
            subprocess.run(command, check=True, capture_output=True)
        unfinished.rename(path)
    return path


def _program(name: str) -> Path:
    root = work_path("llama.cpp")
    if not (root / "build/bin" / name).exists():
        print("Building llama.cpp, once; this takes about ten minutes", file=sys.stderr)
        off = [
            "LLAMA_OPENSSL",
            "LLAMA_BUILD_TESTS",
            "LLAMA_BUILD_EXAMPLES",
            "LLAMA_BUILD_UI",
            "LLAMA_USE_PREBUILT_UI",
        ]
        flags = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *(f"-D{option}=OFF" for option in off)]
        configure = [source_folder(), "-B", root / "build", *flags]
        build = [
            "--build",
            root / "build",
            "--parallel",
            str(THREADS),
            "--target",
            "llama-server",
            "llama-quantize",
        ]
        for arguments in (configure, build):
            subprocess.run(["cmake", *arguments], check=True, stdout=sys.stderr)
    return root / "build/bin" / name
