"""Measures what LoRA adapters cost, how long updates take, and whether they leave memory behind.

python -m benchmarks.adapters [speed] [updates] [memory] [--formats int8 none] [--rounds N] [--model MODEL]
"""

import argparse
import asyncio
import itertools
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import uvloop
from safetensors.numpy import load_file, save_file

from benchmarks.machine import processor
from benchmarks.servers import WARM_UP, Server, counted_tokens, elinvar_command, prompts_for, serving
from elinvar.checkpoint.locate import locate
from elinvar.model.loading.loader import read_decoder
from elinvar.model.loading.survey import linear_modules
from elinvar.request.options import DEFAULT_MODEL
from elinvar.tools.bench.prompts import Prompts
from elinvar.tools.bench.workloads import STANDARD, Load
from elinvar.tools.openai_client import Timing, connect

RANK = 16
ADAPTERS = [f"adapter-{index}" for index in range(8)]
STREAMS = 4
"""They run during the updates that are timed under load."""


def write_adapter(model: str, folder: Path, seed: int) -> Path:
    """Random float32 matrices on every linear layer but the head, as PEFT's all-linear has them."""
    rng = np.random.default_rng(seed)
    tensors = {}
    for module, (outputs, inputs) in linear_modules(read_decoder(locate(model))).items():
        if ".layers." in module:
            for side, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
                tensors[f"base_model.model.{module}.lora_{side}.weight"] = (
                    rng.standard_normal(shape, np.float32) / 100
                )
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": RANK}))
    return folder


def write_weights(model: str, folder: Path, factor: float) -> Path:
    tensors = load_file(locate(model).path / "model.safetensors")
    norm = tensors["model.norm.weight"]
    folder.mkdir()
    save_file(
        tensors | {"model.norm.weight": (norm * factor).astype(norm.dtype)}, folder / "model.safetensors"
    )
    return folder


def stream(server: Server, prompts: Prompts, load: Load, names: list[str]) -> list[Timing]:
    """Puts a load on the server, whose requests name the models in turn."""

    async def run() -> list[Timing]:
        timings = [Timing(time.perf_counter()) for _ in range(load.requests)]
        settings = {"max_tokens": load.output_tokens, "temperature": 0, "ignore_eos": True}
        async with connect(server.url, None, None) as client:
            await asyncio.gather(
                *(
                    client.stream(
                        {"model": name, "prompt": prompts.take(load.input_tokens)} | settings, timing
                    )
                    for name, timing in zip(itertools.cycle(names), timings, strict=False)
                )
            )
        return timings

    timings = uvloop.run(run())
    assert all(timing.output_tokens == load.output_tokens for timing in timings), "a request was cut short"
    return timings


def seconds_of(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def speed(server: Server, model: str, folder: Path, rounds: int) -> Iterator[str]:
    """One server runs each workload with and without adapters. The side that goes first alternates."""
    for seed, name in enumerate(ADAPTERS):
        load_adapter(server, name, write_adapter(model, folder / name, seed))
    prompts = prompts_for(model)
    stream(server, prompts, WARM_UP, [model, *ADAPTERS])
    for workload, load in STANDARD.items():
        sides = [[model], ADAPTERS]
        rates = np.zeros((rounds, 2))
        for index in range(rounds):
            for side in (0, 1) if index % 2 else (1, 0):
                rates[index, side] = counted_tokens(load) / seconds_of(
                    stream, server, prompts, load, sides[side]
                )
        plain, adapted = np.median(rates, axis=0)
        ratios = rates[:, 1] / rates[:, 0]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        yield f"{workload} | {plain:.1f} | {adapted:.1f} | {median(ratios):.2f} | {spread}"


def load_adapter(server: Server, name: str, path: Path) -> None:
    server.send("/v1/load_lora_adapter", lora_name=name, lora_path=str(path), load_inplace=True)


def update_weights(server: Server, path: Path) -> None:
    assert server.post("/update_weights_from_disk", model_path=str(path))["success"]


def updaters(server: Server, model: str, folder: Path) -> dict[str, Callable[[int], None]]:
    """For each kind, a function whose updates differ from one number to the next."""
    adapters = [write_adapter(model, folder / f"policy-{seed}", seed + 100) for seed in range(2)]
    weights = [write_weights(model, folder / f"weights-{index}", 1.1 + index / 10) for index in range(2)]
    return {
        "adapter": lambda index: load_adapter(server, "policy", adapters[index % 2]),
        "weights": lambda index: update_weights(server, weights[index % 2]),
    }


def updates(server: Server, model: str, folder: Path, rounds: int) -> Iterator[str]:
    prompts = prompts_for(model)
    for kind, update in updaters(server, model, folder).items():
        idle = []
        busy = []
        pauses = []
        for index in range(rounds):
            idle.append(seconds_of(update, 2 * index))
            with ThreadPoolExecutor(1) as pool:
                running = pool.submit(stream, server, prompts, Load(16, 192, STREAMS, STREAMS), [model])
                time.sleep(1)
                busy.append(seconds_of(update, 2 * index + 1))
                assert not running.done(), "the streams must outlast the update"
                pauses += [max(np.diff(timing.arrivals)) for timing in running.result()]
            time.sleep(0.5)
        figures = [median(idle), max(idle), median(busy), max(busy), max(pauses)]
        yield " | ".join([kind, *(f"{seconds:.2f}" for seconds in figures)])


def memory(server: Server, model: str, folder: Path, rounds: int) -> Iterator[str]:
    """After each update a new prompt runs on it, so that a cache which outlived its weights would show."""
    prompts = prompts_for(model)
    for kind, update in updaters(server, model, folder).items():
        sizes = []
        for index in range(1, 201):
            update(index)
            stream(server, prompts, Load(64, 2), ["policy" if kind == "adapter" else model])
            if index in (10, 50, 100, 200):
                time.sleep(1)
                root = psutil.Process(server.pid)
                sizes.append(
                    sum(each.memory_full_info().pss for each in (root, *root.children(recursive=True)))
                )
        yield " | ".join([kind, *(f"{size / 1e6:.0f}" for size in sizes)])


TABLES = {
    "speed": (speed, "Workload | Base | Adapters | Ratio | Range"),
    "updates": (
        updates,
        f"Update | Idle, s | Longest | Beside {STREAMS} streams | Longest | Their longest pause",
    ),
    "memory": (memory, "Update | MB after 10 | 50 | 100 | 200"),
}


@contextmanager
def updatable(model: str, quantization: str) -> Iterator[tuple[Server, Path]]:
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(elinvar_command(model, quantization, "--allow-updates", folder)) as server,
    ):
        yield server, Path(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=[*TABLES, []], default=[])
    parser.add_argument("--formats", nargs="+", default=["int8", "int4", "none"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    options = parser.parse_args()
    print(processor())
    for table in options.tables or TABLES:
        measure, heading = TABLES[table]
        print(f"\n| Weights | {heading} |\n{'|---' * (heading.count('|') + 2)}|")
        for quantization in options.formats:
            with updatable(options.model, quantization) as (server, folder):
                for row in measure(server, options.model, folder, options.rounds):
                    print(f"| {quantization} | {row} |", flush=True)


if __name__ == "__main__":
    main()
