"""Profiles each parallel region on this machine, and projects the speed on more cores.

python -m benchmarks.projection [SHAPE or MODEL ...] [--machines THREADS:GB/s ...] [--regions]

A machine's threads may be unequal: 8+16x0.5:80 has 16 of half the speed beside 8. A shape is a few layers of
random weights, which stand for the real model's depth. The two shapes take 13 GB of disk.
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from benchmarks import shapes
from benchmarks.core_model import Machine, Projected, project
from benchmarks.machine import processor, work_path
from benchmarks.servers import prompts_for
from elinvar import LLM, SamplingParams
from elinvar.backend.cpu.profile import Region

# Two channels of DDR5-5600, and eight and twelve of DDR5-4800, each at about 80% of its rating.
MACHINES = ["8:70", "32:250", "96:370"]
DECODED_TOKENS = 4
# Each layer of a decoder has exactly one of these.
_MIXERS = {"attention", "causal_conv"}


class Shape(NamedTuple):
    settings: dict[str, Any]
    period: int
    """Layers that are profiled and then counted many times. One more follows, since a last one does less."""

    @property
    def repeats(self) -> float:
        """How often they count."""
        return (self.settings["num_hidden_layers"] - 1) / self.period

    def write(self, name: str) -> Path:
        from benchmarks.random_model import write_random_model

        depth = {"num_hidden_layers": self.period + 1}
        return write_random_model(work_path(f"{name}-layers"), self.settings | depth)


SHAPES = {"Llama-3-8B": Shape(shapes.LLAMA_3_8B, 2), "Qwen3.5-35B-A3B": Shape(shapes.QWEN_3_5_35B_A3B, 4)}


class Workload(NamedTuple):
    name: str
    prompt: list[int]
    params: SamplingParams

    @property
    def decodes(self) -> bool:
        return self.params.max_tokens != 1

    @property
    def tokens(self) -> int:
        return DECODED_TOKENS if self.decodes else len(self.prompt)


Steps = list[list[Region]]
Counted = list[tuple[Region, float]]
"""Regions, each with how often it counts."""


def parse_machine(text: str, barrier: float) -> Machine:
    cores, _, bandwidth = text.partition(":")
    speeds: list[float] = []
    for kind in cores.split("+"):
        count, _, speed = kind.partition("x")
        speeds += [float(speed or 1)] * int(count)
    return Machine(speeds, float(bandwidth) * 1e9, barrier)


def _place(region: Region) -> float:
    return math.inf if region.op == "sample" else region.node


def profile_steps(llm: LLM, workload: Workload, threads: int) -> Steps:
    """The regions of each step. The first of a step has Python's time since the step before."""
    engine: Any = llm._engine
    if not workload.decodes:
        engine.discard_prefixes()
    with engine.program.profiling(threads) as regions:
        llm.generate(workload.prompt, workload.params, progress=False)
    steps: Steps = []
    for region in regions:
        if not steps or _place(region) < _place(steps[-1][-1]):
            steps.append([])
        steps[-1].append(region)
    return steps[-DECODED_TOKENS:] if workload.decodes else steps


def typical(rounds: Sequence[Region]) -> Region:
    """The median of each time, since a task that was preempted would seem to hold up all threads."""
    tasks = np.median([each.tasks for each in rounds], axis=0).tolist()
    return rounds[0]._replace(serial=median(each.serial for each in rounds), tasks=tasks)


def at_full_depth(step: list[Region], shape: Shape | None) -> Iterator[tuple[Region, float]]:
    mixers = sorted({region.node for region in step if region.op in _MIXERS})
    for region in step:
        is_repeated = shape and mixers[0] <= region.node < mixers[shape.period]
        yield region, shape.repeats if shape and is_repeated else 1


def join_rounds(profiles: Sequence[Steps], shape: Shape | None) -> Counted:
    counted: Counted = []
    for alike in zip(*profiles, strict=True):
        step = [typical(regions) for regions in zip(*alike, strict=True)]
        python = step[0]._replace(op="Python", bytes=0, tasks=[])
        step[0] = step[0]._replace(serial=0)
        counted += [(python, 1), *at_full_depth(step, shape)]
    return counted


def total(counted: Counted, machine: Machine) -> Projected:
    return Projected(*sum(np.array(project(region, machine)) * count for region, count in counted))


def summary(counted: Counted, undivided: Counted, machine: Machine, tokens: int) -> str:
    """Efficiency is against the work as one thread divides it, so what finer tasks cost counts as a loss."""
    whole = total(counted, machine)
    alone = sum((region.serial + sum(region.tasks)) * count for region, count in undivided)
    efficiency = alone / sum(machine.speeds) / whole.computing
    shares = efficiency, whole.readers_busy / whole.readers_held, whole.reading / whole.seconds
    return " | ".join([f"{tokens / whole.seconds:,.1f}", *(f"{share:.0%}" for share in shares)])


def print_regions(counted: Counted, machine: Machine, tokens: int) -> None:
    """Like regions together, with the time that a token loses to them against perfect division."""
    groups: dict[tuple[str, int], Counted] = defaultdict(list)
    for region, count in counted:
        groups[region.op, len(region.tasks)].append((region, count))
    rows = []
    for (op, tasks), group in groups.items():
        own = total(group, machine)
        lost = own.seconds - max(own.reading, own.alone / sum(machine.speeds))
        serial = sum(region.serial * count for region, count in group)
        rows.append((lost, op, tasks, sum(count for _, count in group), own.seconds, serial))
    for lost, op, tasks, count, seconds, serial in sorted(rows, reverse=True)[:14]:
        micro = [f"{1e6 * each / tokens:8.1f}" for each in (seconds, serial, lost)]
        print(
            f"    {op:14} {count / tokens:6.2f} regions of {tasks:5} tasks, in us a token:"
            f" {micro[0]} in all, {micro[1]} serial, {micro[2]} lost"
        )


def report(name: str, arguments: argparse.Namespace) -> None:
    machines = {text: parse_machine(text, arguments.barrier_us * 1e-6) for text in arguments.machines}
    shape = SHAPES.get(name)
    model = str(shape.write(name)) if shape else name
    llm = LLM(
        model,
        quantization=arguments.quantization,
        attention=arguments.attention,
        max_model_len=arguments.context + 64,
        kv_cache_tokens=2 * arguments.context + 128,
    )
    context = prompts_for(model).take(arguments.context)
    sampled = SamplingParams(
        temperature=0.7, top_p=0.9, seed=0, max_tokens=DECODED_TOKENS + 2, ignore_eos=True
    )
    prefill = Workload("prefill", context[:1024], SamplingParams(temperature=0, max_tokens=1))
    for workload in (prefill, Workload("decode", context, sampled)):
        if workload.name not in arguments.workloads:
            continue
        llm.generate(workload.prompt, workload.params, progress=False)
        # In turns, since the processor's speed drifts.
        profiles: dict[int, list[Steps]] = {len(machine.speeds): [] for machine in machines.values()} | {
            1: []
        }
        for _ in range(arguments.rounds):
            for threads, rounds in profiles.items():
                rounds.append(profile_steps(llm, workload, threads))
        undivided = join_rounds(profiles[1], shape)
        for text, machine in machines.items():
            counted = join_rounds(profiles[len(machine.speeds)], shape)
            figures = summary(counted, undivided, machine, workload.tokens)
            print("|", " | ".join([name, workload.name, *text.split(":"), figures]), "|", flush=True)
            if arguments.regions:
                print_regions(counted, machine, workload.tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(SHAPES))
    parser.add_argument("--machines", nargs="+", default=MACHINES)
    parser.add_argument("--barrier-us", type=float, default=3, help="what each parallel region costs")
    parser.add_argument(
        "--workloads", nargs="+", choices=["prefill", "decode"], default=["prefill", "decode"]
    )
    parser.add_argument("--context", type=int, default=8000, help="the tokens before those that are decoded")
    parser.add_argument("--quantization", default="int4")
    parser.add_argument("--attention", default="f32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--regions", action="store_true", help="list the regions that lose most time")
    arguments = parser.parse_args()
    print(f"A projection, not a measurement, from one core of {processor()}\n")
    print(
        "| Model | Workload | Threads | GB/s | Projected tokens/s | Efficiency | Evenness | Bandwidth used |"
    )
    print("|---" * 8 + "|")
    for name in arguments.models:
        report(name, arguments)


if __name__ == "__main__":
    main()
