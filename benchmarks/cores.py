"""Measures how Elinvar and llama.cpp scale with threads on this machine, on the same GGUF file.

python -m benchmarks.cores [MODEL or FILE.gguf] [--type Q4_K_M] [--threads N ...] [--context N] [--rounds N]

The threads double up to the number of cores, unless they are given. Elinvar's bits must be the same on all.
"""

import argparse
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.machine import THREADS, measure_limits, processor
from benchmarks.peers import llama_cpp
from benchmarks.servers import DECODED_TOKENS, Server, counted_tokens, elinvar_command, prompts_for, serving
from elinvar.tools.bench.prompts import Prompts
from elinvar.tools.bench.workloads import STANDARD, Load

WORKLOADS = ("solo", "prefill", "deep")

Rates = dict[str, dict[str, list[float]]]
"""Tokens a second in each round, by workload and by engine."""


def rate(server: Server, workload: str, prompts: Prompts, context: list[int]) -> float:
    if workload == "deep":
        return server.decoding_rate(context)
    return counted_tokens(STANDARD[workload]) / server.seconds(prompts, STANDARD[workload])


def take_turns(file: Path, threads: int, context: list[int], rounds: int) -> tuple[Rates, object]:
    """Also gives Elinvar's answer to the context."""
    prompts = prompts_for(str(file))
    positions = str(max(len(context), 1024) + 2 * DECODED_TOKENS)
    commands = {
        "Elinvar": elinvar_command(str(file), "none", threads=threads),
        "llama.cpp": llama_cpp.file_command(
            file, "--parallel", "1", "--ctx-size", positions, threads=threads
        ),
    }
    rates: Rates = {workload: defaultdict(list) for workload in WORKLOADS}
    with ExitStack() as stack:
        servers = {engine: stack.enter_context(serving(command)) for engine, command in commands.items()}
        for server in servers.values():
            server.seconds(prompts, Load(32, 8))
        # Deep's rounds follow each other, so that each engine reads the context once.
        for workload in WORKLOADS:
            for _ in range(rounds):
                for engine, server in servers.items():
                    found = rate(server, workload, prompts, context)
                    rates[workload][engine].append(found)
                    print(f"{threads} threads, {workload}, {engine}: {found:.1f}", file=sys.stderr)
        body = {"prompt": context, "max_tokens": 16, "seed": 1, "top_p": 0.9, "logprobs": 2}
        return rates, servers["Elinvar"].post("/v1/completions", **body)["choices"]


def print_rows(threads: int, rates: Rates, fewest: Rates) -> None:
    """Each speed-up is over the fewest threads."""
    for workload, found in rates.items():
        cells = [str(threads), workload]
        for engine, own in found.items():
            cells += [f"{median(own):.1f}", f"{median(own) / median(fewest[workload][engine]):.2f}"]
        ratio = median(ours / theirs for ours, theirs in zip(*found.values(), strict=True))
        print("|", " | ".join(cells), f"| {ratio:.2f} |", flush=True)


def main() -> None:
    doubling = sorted({THREADS, *(2**power for power in range(THREADS.bit_length()))})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--type", default="Q4_K_M", help="of the file that is made of a model")
    parser.add_argument("--threads", nargs="+", type=int, default=doubling)
    parser.add_argument("--context", type=int, default=8000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    is_file = arguments.model.endswith(".gguf")
    file = Path(arguments.model) if is_file else llama_cpp.weights_of(arguments.model, arguments.type)
    context = prompts_for(str(file)).take(arguments.context)

    print(f"{file.name} on {processor()}, {THREADS} cores: {measure_limits()}\n")
    print("| Threads | Workload | Elinvar | Speed-up | llama.cpp | Speed-up | Ratio |\n" + "|---" * 7 + "|")
    runs = []
    for threads in sorted(arguments.threads):
        runs.append(take_turns(file, threads, context, arguments.rounds))
        print_rows(threads, runs[-1][0], runs[0][0])
    if any(answer != runs[0][1] for _, answer in runs):
        sys.exit("Elinvar's answer depends on its threads")


if __name__ == "__main__":
    main()
