"""Runs Elinvar, llama.cpp and OpenVINO GenAI in turns on the same weights.

python -m benchmarks.compare [--model ID] [--rounds N] [--formats int8 int4 none] [--chart FILE.svg]
"""

import argparse
import sys
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import astuple, dataclass
from statistics import median

from benchmarks.machine import THREADS, Limits, measure_limits, processor
from benchmarks.peers import llama_cpp, openvino
from benchmarks.servers import WARM_UP, counted_tokens, elinvar_command, prompts_for, serving
from elinvar.checkpoint.locate import locate
from elinvar.model.loading.loader import read_decoder
from elinvar.request.options import DEFAULT_MODEL
from elinvar.tools.bench.workloads import STANDARD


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


def compare(model: str, quantization: str, rounds: int, limits: list[Limits]) -> list[Row]:
    prompts = prompts_for(model)
    decoder = read_decoder(locate(model))
    rates: dict[str, dict[str, list[float]]] = {workload: defaultdict(list) for workload in STANDARD}
    with ExitStack() as stack:
        # Idle engines sleep, so all stay loaded and each workload's turns follow closely.
        engines = {
            "Elinvar": stack.enter_context(serving(elinvar_command(model, quantization))).seconds,
            "llama.cpp": stack.enter_context(serving(llama_cpp.server_command(model, quantization))).seconds,
        }
        for name, settings in openvino.SETTINGS.items() if quantization == "int8" else ():
            engines[f"OpenVINO ({name})"] = stack.enter_context(openvino.running(model, settings))
        for run in engines.values():
            run(prompts, WARM_UP)
        for _ in range(rounds):
            limits.append(measure_limits())
            for workload, load in STANDARD.items():
                tokens = counted_tokens(workload)
                rates[workload]["limit"].append(tokens / limits[-1].seconds(decoder, quantization, load))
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
            f"{row.quantization} / {llama_cpp.FORMATS[row.quantization]}",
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
    for axes, workload in zip(figure.subplots(1, len(STANDARD), sharey=True), STANDARD, strict=True):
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
    parser.add_argument("--formats", nargs="+", choices=llama_cpp.FORMATS, default=list(llama_cpp.FORMATS))
    parser.add_argument("--chart")
    arguments = parser.parse_args()
    limits: list[Limits] = []
    rows = [
        row for name in arguments.formats for row in compare(arguments.model, name, arguments.rounds, limits)
    ]
    typical = Limits(*map(median, zip(*map(astuple, limits), strict=True)))
    print(f"{arguments.model} on {processor()}, {THREADS} threads: {typical}\n")
    print_table(rows)
    if arguments.chart:
        draw_chart(rows, f"{arguments.model.rpartition('/')[2]} on {THREADS} cores", arguments.chart)


if __name__ == "__main__":
    main()
