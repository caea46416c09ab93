"""Runs Elinvar, llama.cpp and OpenVINO GenAI in turns on the same weights.

python -m benchmarks.compare [--model ID] [--rounds N] [--formats ...] [--workloads ...] [--chart FILE]
"""

import argparse
import sys
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import astuple, dataclass
from statistics import median
from typing import NamedTuple

from benchmarks.machine import THREADS, Limits, measure_limits, processor
from benchmarks.peers import llama_cpp, openvino
from benchmarks.servers import LONG, WARM_UP, counted_tokens, elinvar_command, prompts_for, serving
from elinvar.checkpoint.locate import locate
from elinvar.model.loading.loader import read_decoder
from elinvar.request.options import DEFAULT_MODEL
from elinvar.tools.bench.workloads import STANDARD


class Recipe(NamedTuple):
    quantization: str
    """Elinvar's; or the peer's type, if Elinvar serves the very same file."""
    peer_type: str
    attention: str = "f32"


RECIPES = {
    "int8": Recipe("int8", "Q8_0"),
    "int8+attention": Recipe("int8", "Q8_0", "int8"),
    "int4": Recipe("int4", "Q4_0"),
    "Q4_K_M": Recipe("Q4_K_M", "Q4_K_M"),
    "none": Recipe("none", "BF16"),
}
WORKLOADS = STANDARD | {"long": LONG}


@dataclass(frozen=True)
class Row:
    """Tokens a second, one entry a round."""

    quantization: str
    workload: str
    rates: dict[str, list[float]]
    limit: list[float]

    def ratio(self, other: list[float]) -> float:
        """The median of the rounds' own ratios, which cancels the machine's drift."""
        return median(ours / theirs for ours, theirs in zip(self.rates["Elinvar"], other, strict=True))


def commands(model: str, recipe: Recipe, workloads: list[str]) -> dict[str, list[str]]:
    file = llama_cpp.weights_of(model, recipe.peer_type)
    source, quantization = (
        (str(file), "none") if recipe.quantization == recipe.peer_type else (model, recipe.quantization)
    )
    # Each of llama.cpp's slots has an equal part of its context.
    slots = ["--parallel", "4"] if "long" in workloads else []
    return {
        "Elinvar": elinvar_command(source, quantization, "--attention", recipe.attention),
        "llama.cpp": llama_cpp.file_command(file, *slots),
    }


def compare(
    model: str, quantization: str, workloads: list[str], rounds: int, limits: list[Limits]
) -> list[Row]:
    recipe = RECIPES[quantization]
    prompts = prompts_for(model)
    decoder = read_decoder(locate(model))
    rates: dict[str, dict[str, list[float]]] = {workload: defaultdict(list) for workload in workloads}
    with ExitStack() as stack:
        # Idle engines sleep, so all stay loaded and each workload's turns follow closely.
        engines = {
            name: stack.enter_context(serving(command)).seconds
            for name, command in commands(model, recipe, workloads).items()
        }
        for name, settings in openvino.SETTINGS.items() if recipe.quantization == "int8" else ():
            engines[f"OpenVINO ({name})"] = stack.enter_context(openvino.running(model, settings))
        for run in engines.values():
            run(prompts, WARM_UP)
        for _ in range(rounds):
            for workload in workloads:
                limits.append(measure_limits())
                load = WORKLOADS[workload]
                tokens = counted_tokens(load)
                least = limits[-1].seconds(decoder, recipe.quantization, load, recipe.attention)
                rates[workload]["limit"].append(tokens / least)
                for name, run in engines.items():
                    rates[workload][name].append(tokens / run(prompts, load))
                print(
                    quantization,
                    workload,
                    {k: round(v[-1], 1) for k, v in rates[workload].items()},
                    file=sys.stderr,
                )
    return [_row(quantization, workload, found) for workload, found in rates.items()]


def _row(quantization: str, workload: str, found: dict[str, list[float]]) -> Row:
    rates = {name: found[name] for name in ("Elinvar", "llama.cpp")}
    if variants := [rounds for name, rounds in found.items() if name.startswith("OpenVINO")]:
        rates["OpenVINO"] = max(variants, key=median)
    return Row(quantization, workload, rates, found["limit"])


def print_table(rows: list[Row]) -> None:
    print(
        "| Weights | Workload | Elinvar | llama.cpp | Ratio | OpenVINO | Ratio | Share of limit |\n"
        + "|---" * 8
        + "|"
    )
    for row in rows:
        cells = [
            f"{row.quantization} / {RECIPES[row.quantization].peer_type}",
            row.workload,
            _rate(row.rates["Elinvar"]),
        ]
        for peer in ("llama.cpp", "OpenVINO"):
            cells += (
                [_rate(row.rates[peer]), f"{row.ratio(row.rates[peer]):.2f}"]
                if peer in row.rates
                else ["", ""]
            )
        print("|", " | ".join([*cells, f"{row.ratio(row.limit):.0%}"]), "|")


def _rate(rounds: list[float]) -> str:
    return f"{median(rounds):,.{1 if median(rounds) < 100 else 0}f}"


def draw_chart(rows: list[Row], title: str, path: str) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    colours = {"Elinvar": "#1f6feb", "llama.cpp": "#8c959f", "OpenVINO": "#d4a72c"}
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    figure.suptitle(f"{title}: tokens a second")
    workloads = list(dict.fromkeys(row.workload for row in rows))
    for axes, workload in zip(
        figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0], workloads, strict=True
    ):
        bars = [(row, name) for row in rows if row.workload == workload for name in row.rates]
        labels = [f"{name} {row.quantization.replace('none', 'bf16')}" for row, name in bars]
        drawn = axes.barh(
            labels, [median(row.rates[name]) for row, name in bars], color=[colours[name] for _, name in bars]
        )
        axes.bar_label(drawn, [_rate(row.rates[name]) for row, name in bars], padding=3)
        axes.set(title=workload, xticks=[], xmargin=0.2, ylim=(len(bars) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--formats", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(STANDARD))
    parser.add_argument("--chart")
    arguments = parser.parse_args()
    if {"long", "crowd"} <= set(arguments.workloads):
        parser.error("llama.cpp needs other slots for long than for crowd; run them apart")
    limits: list[Limits] = []
    rows = [
        row
        for name in arguments.formats
        for row in compare(arguments.model, name, arguments.workloads, arguments.rounds, limits)
    ]
    typical = Limits(*map(median, zip(*map(astuple, limits), strict=True)))
    print(f"{arguments.model} on {processor()}, {THREADS} threads: {typical}\n")
    print_table(rows)
    if arguments.chart:
        draw_chart(rows, f"{arguments.model.rpartition('/')[2]} on {THREADS} cores", arguments.chart)


if __name__ == "__main__":
    main()
