"""Runs this Elinvar and another installation of it in turns, on the workloads of benchmarks.compare.

python -m benchmarks.baseline PATH/bin/elinvar [--model ID] [--rounds N] [--formats int8 int4 none]
"""

import argparse
import re
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import psutil

from benchmarks.machine import THREADS, processor
from benchmarks.servers import ELINVAR, WARM_UP, counted_tokens, elinvar_command, prompts_for, serving
from elinvar.request.options import DEFAULT_MODEL
from elinvar.tools.bench.workloads import STANDARD

FORMATS = ["int8", "int4", "none"]
Figures = dict[str, float]


def run_round(model: str, quantization: str, programs: dict[str, list[str]]) -> dict[str, Figures]:
    """Each side's figures. Servers start anew, since where their memory lies moves their speed a little."""
    figures: dict[str, Figures] = {side: {} for side in programs}
    prompts = {side: prompts_for(model) for side in programs}
    with ExitStack() as stack:
        servers = {
            side: stack.enter_context(serving(elinvar_command(model, quantization, program=program)))
            for side, program in programs.items()
        }
        for side, server in servers.items():
            server.seconds(prompts[side], WARM_UP)
        for workload, load in STANDARD.items():
            for side, server in servers.items():
                rate = counted_tokens(STANDARD[workload]) / server.seconds(prompts[side], load)
                figures[side][f"{workload}, tokens a second"] = rate
        for side, server in servers.items():
            figures[side]["peak memory, MB"] = peak_resident_bytes(server.pid) / 1e6
            figures[side]["seconds to start"] = server.seconds_to_start
    return figures


def peak_resident_bytes(pid: int) -> int:
    """Summed over a server and its children. The kernel keeps the peaks, so nothing is sampled."""
    total = 0
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        total += int(kilobytes) * 1024
    return total


def print_rows(model: str, quantization: str, baseline: str, rounds: int) -> None:
    sides = [("this", ELINVAR), ("baseline", [baseline])]
    pairs: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for number in range(1, rounds + 1):
        figures = run_round(model, quantization, dict(sides))
        sides.reverse()  # Neither side always goes first.
        for name, ours in figures["this"].items():
            pairs[name].append((ours, figures["baseline"][name]))
        print(f"{quantization}: round {number} of {rounds}", file=sys.stderr)
    for name, found in pairs.items():
        ratios = [ours / theirs for ours, theirs in found]
        medians = [f"{median(side):,.1f}" for side in zip(*found, strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(
            "|", " | ".join([quantization, name, *medians, f"{median(ratios):.3f}", spread]), "|", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", help="the other installation's elinvar command")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    arguments = parser.parse_args()
    print(f"{arguments.model} on {processor()}, {THREADS} threads, {arguments.rounds} rounds\n")
    print("| Weights | Figure | This | Baseline | Median ratio | The rounds' ratios |\n" + "|---" * 6 + "|")
    for quantization in arguments.formats:
        print_rows(arguments.model, quantization, arguments.baseline, arguments.rounds)


if __name__ == "__main__":
    main()
