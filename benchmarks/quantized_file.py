"""Measures a quantized GGUF file's accuracy, memory and start-up, beside llama.cpp on the same file.

python -m benchmarks.quantized_file [MODEL] [TYPE]
"""

import sys
from statistics import median

import torch

from benchmarks import accuracy
from benchmarks.peers import llama_cpp
from benchmarks.scaling import PeakMemory
from benchmarks.servers import elinvar_command, prompts_for, serving
from elinvar.backend.base import BLOCK_SIZE
from elinvar.backend.cpu import CpuBackend
from elinvar.checkpoint.locate import locate
from elinvar.model.loading.loader import read_decoder
from elinvar.tools.bench.prompts import sample_text
from elinvar.tools.bench.workloads import Load

CONTEXT = 1024
TEXTS = 3
LOAD = Load(128, 32, concurrency=16, requests=16)


def divergence(model: str, kind: str) -> None:
    """From the original weights in fp32, over the second halves of a few texts."""
    file = llama_cpp.weights_of(model, kind)
    scored = slice(CONTEXT // 2, CONTEXT - 1)
    for index in range(TEXTS):
        tokens, theirs = llama_cpp.logprobs(file, sample_text()[index * 30_000 :][:20_000], CONTEXT)
        reference = accuracy.reference_logits(model, tokens)[scored]
        ours = accuracy.elinvar_logits(str(file), tokens)[0][scored]
        for name, logits in (("Elinvar", ours), ("llama.cpp", torch.from_numpy(theirs))):
            found = accuracy.compare(reference, logits, tokens[scored])
            print(
                f"text {index}, {name}: mean KL {found.mean_kl:.4f}, top-1 {found.top1_agreement:.1%}",
                flush=True,
            )


def footprint(model: str, kind: str) -> None:
    file = llama_cpp.weights_of(model, kind)
    size = file.stat().st_size
    block = sum(map(CpuBackend(1).block_bytes, read_decoder(locate(model)).cache_shapes("f16")))
    cache = LOAD.requests * (LOAD.input_tokens + LOAD.output_tokens) // BLOCK_SIZE * block
    command = elinvar_command(str(file), "none")
    starts = []
    for _ in range(5):
        with serving(command) as server:
            starts.append(server.seconds_to_start)
    with PeakMemory() as peak, serving(command) as server:
        server.run(prompts_for(model), LOAD)
    print(
        f"ready in {median(starts):.1f} s ({min(starts):.1f} to {max(starts):.1f}); "
        f"peak {peak.bytes / 1e6:.0f} MB = "
        f"file {size / 1e6:.0f} + KV {cache / 1e6:.0f} + {(peak.bytes - size - cache) / 1e6:.0f}",
        flush=True,
    )


def main(model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct", kind: str = "Q4_K_M") -> None:
    footprint(model, kind)
    divergence(model, kind)


if __name__ == "__main__":
    main(*sys.argv[1:])
