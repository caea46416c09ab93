"""Each layout's memory and time a step, on this machine's private Ray.

    unshare -rn sh -c 'ip link set lo up && python -m benchmarks.layouts [MODEL]'

The namespace keeps Ray off the network, so the model must be in the cache.
"""

import sys

import psutil

from benchmarks.servers import elinvar_command, prompts_for, serving
from elinvar.request.options import DEFAULT_MODEL
from elinvar.tools.bench.workloads import STANDARD, Load

LAYOUTS = {
    "One process, 2 threads": ["--threads", "2"],
    "One process, 1 thread": ["--threads", "1"],
    "2 replicas": ["--threads", "1", "--replicas", "2"],
    "2 stages": ["--threads", "1", "--pipeline-parallel-size", "2"],
    "2 ranks": ["--threads", "1", "--tensor-parallel-size", "2"],
}


def main(model: str = DEFAULT_MODEL) -> None:
    prompts = prompts_for(model)
    print(
        "| Layout | Step of one stream | Prefill | Crowd | Largest process | All processes |\n"
        + "|---" * 6
        + "|"
    )
    for name, flags in LAYOUTS.items():
        with serving([*elinvar_command(model, "int8")[:-2], *flags]) as server:
            server.run(prompts, Load(16, 8, concurrency=4, requests=4))
            family = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
            sizes = [process.memory_full_info().pss / 1e6 for process in family]
            solo, prefill, crowd = (server.run(prompts, load) for load in STANDARD.values())
        rates = f"{prefill.prompt_tokens_per_second:,.0f} | {crowd.output_tokens_per_second:,.0f}"
        print(
            f"| {name} | {1000 * solo.pause.median:.0f} ms | {rates} | {max(sizes):,.0f} MB | "
            f"{sum(sizes):,.0f} MB |",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
