"""This machine's limits, and the speed that they allow a model."""

import json
import os
import platform
import re
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from elinvar.backend.base import CacheShape
from elinvar.system import usable_cores
from elinvar.model.decoder import Decoder
from elinvar.tools.bench.workloads import Load

THREADS = usable_cores()
AVX2_ONLY = os.environ.get("ELINVAR_ISA") == "avx2"
"""Forcing Elinvar's kernel set also holds the peers, and the limits, to a processor with AVX2 alone."""


def work_path(name: str) -> Path:
    """A place in the folder that keeps peers and converted weights between runs."""
    folder = Path(os.environ.get("ELINVAR_BENCHMARK_DIR", Path.home() / ".cache/elinvar-benchmarks"))
    folder.mkdir(parents=True, exist_ok=True)
    return folder / name


@dataclass(frozen=True)
class Limits:
    """Each is a rate a second, on all threads. Products are multiply-adds."""

    bytes: float
    float_products: float
    int8_products: float

    def __str__(self) -> str:
        return (
            f"reads {self.bytes / 1e9:.0f} GB/s; {self.float_products / 1e9:.0f} G fp32 and "
            f"{self.int8_products / 1e9:.0f} G int8 multiply-adds/s"
        )

    def seconds(self, decoder: Decoder, quantization: str, load: Load, attention: str = "f32") -> float:
        """The least time for a load, if reading memory and multiplying overlapped perfectly."""
        products = self.float_products if quantization == "none" else self.int8_products
        attention_products = self.float_products if attention == "f32" else self.int8_products
        table = decoder.vocab_size * decoder.hidden_size
        in_layers, in_table = {
            "none": (2, 2),
            "int8": (1, 1),
            "int4": (35 / 64, 1),
            "Q4_K_M": (0.6, 210 / 256),
        }[quantization]
        active = sum(mixer.active_parameters for mixer in decoder.mixers())
        weights = active * in_layers + table * in_table
        context_products = sum(mixer.context_products for mixer in decoder.mixers())
        paged = [shape for shape in decoder.cache_shapes("f16") if isinstance(shape, CacheShape)]
        kv_values = sum(2 * shape.layers * shape.kv_heads * shape.head_dim for shape in paged)

        def step(tokens: int, context: float, cached: float) -> float:
            linear = (tokens * active + table) / products
            attending = tokens * context * context_products / attention_products
            reads = weights + load.requests * cached * kv_values * (2 if attention == "f32" else 1)
            return max(reads / self.bytes, load.requests * (linear + attending))

        context = load.input_tokens + load.output_tokens / 2
        return step(load.input_tokens, load.input_tokens / 2, 0) + (load.output_tokens - 1) * step(
            1, context, context
        )


def measure_limits() -> Limits:
    return Limits(**json.loads(subprocess.check_output([_limits_program(), str(THREADS)])))


def processor() -> str:
    details = dict(re.findall(r"(model name|cpu family)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    return (
        ", family ".join(details[key] for key in ("model name", "cpu family"))
        if len(details) == 2
        else platform.machine()
    )


@cache
def _limits_program() -> Path:
    source, program = Path(__file__).with_name("limits.cpp"), work_path("limits")
    subprocess.run(
        [
            "c++",
            "-std=c++20",
            "-O2",
            "-march=haswell" if AVX2_ONLY else "-march=native",
            "-pthread",
            source,
            "-o",
            program,
        ],
        check=True,
    )
    return program
