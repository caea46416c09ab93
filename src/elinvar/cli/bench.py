"""elinvar bench"""

import dataclasses
import json as json_text
from typing import Annotated, Literal

import rich
import uvloop
from cyclopts import Parameter

_Custom = Parameter(group="A load of your own")


def bench(
    url: str,
    *,
    workload: Annotated[
        list[Literal["solo", "prefill", "crowd", "stall"]] | None, Parameter(consume_multiple=True)
    ] = None,
    model: str | None = None,
    tokenizer: str | None = None,
    api_key: str | None = None,
    json: Annotated[bool, Parameter(negative=())] = False,
    input_tokens: Annotated[int | None, _Custom] = None,
    output_tokens: Annotated[int | None, _Custom] = None,
    concurrency: Annotated[int | None, _Custom] = None,
    rate: Annotated[float | None, _Custom] = None,
    requests: Annotated[int | None, _Custom] = None,
) -> None:
    """Measure any OpenAI-compatible server: throughput, time to first token, and pauses between tokens.

    Args:
        url: The server, such as http://127.0.0.1:8000.
        workload: Which standard workloads to run. By default all four, unless you give a load of your own.
        model: The model to ask for. By default, the first that the server lists.
        tokenizer: A Hugging Face id or a folder, for a server without /tokenize.
        api_key: Sent as a bearer token.
        json: Print JSON instead of a table.
        input_tokens: Tokens in each prompt (128).
        output_tokens: Tokens in each answer (128).
        concurrency: Requests in flight at once (1, or no limit with --rate).
        rate: Requests that arrive in a second, at random times.
        requests: Requests in all (one for each client, or 32 with --rate).
    """
    from elinvar.tools.bench.run import as_table, run_bench
    from elinvar.tools.bench.workloads import STANDARD, Load

    custom = (input_tokens, output_tokens, concurrency, rate, requests) != (None,) * 5
    names: list[str] = list(workload or ())
    if not names and not custom:
        names = [*STANDARD, "stall"]
    loads = {name: STANDARD.get(name) for name in names}
    if custom:
        if requests is None:
            requests = 32 if rate else _or(concurrency, 1)
        if concurrency is None:
            concurrency = requests if rate else 1
        loads["custom"] = Load(_or(input_tokens, 128), _or(output_tokens, 128), concurrency, requests, rate)
    results = uvloop.run(run_bench(url, loads, model, api_key, tokenizer))
    if json:
        print(json_text.dumps([dataclasses.asdict(result) for result in results], indent=2))
    else:
        rich.print(as_table(results))


def _or(value: int | None, default: int) -> int:
    return default if value is None else value
