"""Runs workloads against a server, and tabulates the results."""

from collections.abc import Mapping, Sequence

from rich.box import SIMPLE_HEAD
from rich.table import Table

from elinvar.tools.bench.prompts import Prompts, tokenize_corpus
from elinvar.tools.bench.workloads import Load, Result, measure, measure_stall
from elinvar.tools.openai_client import connect

_WARM_UP = Load(64, 4)


async def run_bench(
    url: str,
    loads: Mapping[str, Load | None],
    model: str | None = None,
    api_key: str | None = None,
    tokenizer: str | None = None,
) -> list[Result]:
    """Measures each load in turn, after a warm-up. A load of None is the stall workload."""
    async with connect(url, model, api_key) as client:
        prompts = Prompts(await tokenize_corpus(client, tokenizer))
        await measure(client, prompts, "warm-up", _WARM_UP)
        return [
            await (measure(client, prompts, name, load) if load else measure_stall(client, prompts))
            for name, load in loads.items()
        ]


def as_table(results: Sequence[Result]) -> Table:
    table = Table(
        "workload", box=SIMPLE_HEAD, caption="Rates are tokens a second, and times are milliseconds."
    )
    for heading in (
        "prompt\nrate",
        "output\nrate",
        "first token\nmedian",
        "\np99",
        "pause\nmedian",
        "\np99",
        "\nlongest",
    ):
        table.add_column(heading, justify="right")
    for result in results:
        first = result.first_token
        pause = result.pause
        times: list[float | None] = [first.median, first.p99] if first else [None] * 2
        times += [pause.median, pause.p99, pause.longest] if pause else [None] * 3
        rates = f"{result.prompt_tokens_per_second:,.1f}", f"{result.output_tokens_per_second:,.1f}"
        table.add_row(
            result.workload, *rates, *("-" if time is None else f"{1000 * time:,.1f}" for time in times)
        )
    return table
