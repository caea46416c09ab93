"""Runs Elinvar and llama.cpp in turns at 8 bits, on random weights in the shapes of newer families.

python -m benchmarks.families [--rounds N] [--shapes NAME ...]

All three shapes take 45 GB of disk, and the largest 19 GB of memory.
"""

import argparse
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks import shapes
from benchmarks.machine import THREADS, measure_limits, processor, work_path
from benchmarks.peers import llama_cpp
from benchmarks.peers.llama_cpp_source import convert
from benchmarks.random_model import write_random_model
from benchmarks.servers import WARM_UP, counted_tokens, elinvar_command, prompts_for, serving
from elinvar.tools.bench.workloads import STANDARD

SHAPES = {
    "Qwen3.5-0.8B": shapes.QWEN_3_5_08B,
    "Gemma-4-E2B": shapes.GEMMA_4_E2B,
    "LFM2-8B-A1B": shapes.LFM2_8B_A1B,
}

Rates = dict[str, dict[str, list[float]]]
"""Tokens a second in each round, by workload and by engine."""


def write_files(name: str) -> tuple[Path, Path]:
    """A folder in bf16, and what llama.cpp's converter makes of it in Q8_0. Both are kept."""
    folder = write_random_model(work_path(f"{name}-shape"), SHAPES[name])
    gguf = work_path(f"{name}-shape.Q8_0.gguf")
    if not gguf.exists():
        convert(folder, gguf.with_suffix(".part"), "q8_0", any_vocabulary=True).rename(gguf)
    return folder, gguf


def take_turns(name: str, rounds: int) -> Rates:
    folder, gguf = write_files(name)
    prompts = prompts_for(str(folder))
    commands = {"Elinvar": elinvar_command(str(folder), "int8"), "llama.cpp": llama_cpp.file_command(gguf)}
    rates: Rates = {workload: defaultdict(list) for workload in STANDARD}
    with ExitStack() as stack:
        servers = {engine: stack.enter_context(serving(command)) for engine, command in commands.items()}
        for server in servers.values():
            server.seconds(prompts, WARM_UP)
        for _ in range(rounds):
            for workload, load in STANDARD.items():
                for engine, server in servers.items():
                    rates[workload][engine].append(
                        counted_tokens(STANDARD[workload]) / server.seconds(prompts, load)
                    )
                    print(f"{name} {workload} {engine}: {rates[workload][engine][-1]:.1f}", file=sys.stderr)
    return rates


def print_rows(name: str, rates: Rates) -> None:
    for workload, found in rates.items():
        ours, theirs = found["Elinvar"], found["llama.cpp"]
        ratios = [own / other for own, other in zip(ours, theirs, strict=True)]
        figures = f"{median(ours):.1f} | {median(theirs):.1f} | {median(ratios):.2f}"
        print(f"| {name} | {workload} | {figures} | {min(ratios):.2f} to {max(ratios):.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    arguments = parser.parse_args()
    print(f"{processor()}, {THREADS} threads: {measure_limits()}\n")
    print("| Shape | Workload | Elinvar | llama.cpp | Ratio | Its range |\n" + "|---" * 6 + "|")
    for name in arguments.shapes:
        print_rows(name, take_turns(name, arguments.rounds))


if __name__ == "__main__":
    main()
