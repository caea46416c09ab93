"""Measures how much of conversations and long prompts is read again, in memory and after a restart.

python -m benchmarks.reuse [MODEL]
"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks.peers import llama_cpp
from benchmarks.servers import WARM_UP, Server, elinvar_command, prompts_for, serving
from elinvar.request.options import DEFAULT_MODEL
from elinvar.tools.bench.prompts import Prompts

USERS = 12
HISTORY = 800
QUESTION = 24
LONG_PROMPT = 8000
ROUNDS = 3


def complete(server: Server, prompt: list[int]) -> tuple[int, float]:
    """The prompt's cached tokens, and the seconds."""
    started = time.perf_counter()
    usage = server.post("/v1/completions", prompt=prompt, max_tokens=1, temperature=0)["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"], time.perf_counter() - started


def take_turns(name: str, server: Server, histories: list[list[int]], prompts: Prompts) -> None:
    """Each user adds a question, one after another."""
    for history in histories:
        history += prompts.take(QUESTION)
    cached, seconds = zip(*(complete(server, history) for history in histories), strict=True)
    share = sum(cached) / sum(map(len, histories))
    print(f"{name}: {share:.1%} reused, {median(seconds):.2f} s to the first token", flush=True)


def begin_conversations(server: Server, prompts: Prompts) -> list[list[int]]:
    histories = [prompts.take(HISTORY) for _ in range(USERS)]
    for history in histories:
        complete(server, history)
    return histories


def arrive_together(server: Server, prompts: Prompts) -> None:
    shared = prompts.take(1024)
    requests = [shared + prompts.take(QUESTION) for _ in range(USERS)]
    with ThreadPoolExecutor(USERS) as clients:
        cached = sum(count for count, _ in clients.map(lambda prompt: complete(server, prompt), requests))
    times = (USERS * len(shared) - cached) / len(shared)
    print(f"{USERS} requests at once compute their shared prefix {times:.2f} times")


def pauses(plain: Server, writing: Server, prompts: Prompts) -> None:
    """The stall workload, whose long prompt is written to the disk meanwhile."""
    rounds = [[server.run(prompts, None) for server in (plain, writing)] for _ in range(ROUNDS)]
    for name, results in zip(("in memory", "writing to disk"), zip(*rounds, strict=True), strict=True):
        longest = median(result.pause.longest for result in results)
        rate = median(result.prompt_tokens_per_second for result in results)
        print(f"stall, {name}: longest pause {longest:.3f} s, {rate:.0f} prompt tokens a second", flush=True)


def main(model: str = DEFAULT_MODEL) -> None:
    prompts = prompts_for(model)
    # Its cache of idle slots in memory is on, as it is by default.
    with serving(llama_cpp.file_command(llama_cpp.weights_of(model, "Q8_0"), "--cache-ram", "8192")) as peer:
        take_turns("turns, llama.cpp", peer, begin_conversations(peer, prompts), prompts)
    with tempfile.TemporaryDirectory() as folder, serving(elinvar_command(model, "int8")) as plain:
        take_turns("turns", plain, begin_conversations(plain, prompts), prompts)
        arrive_together(plain, prompts)
        with_disk = elinvar_command(model, "int8", "--prefix-cache-dir", folder)
        long = prompts.take(LONG_PROMPT)
        with serving(with_disk) as server:
            histories = begin_conversations(server, prompts)
            _, reading = complete(server, long)
            pauses(plain, server, prompts)
        with serving(with_disk) as server:
            server.run(prompts, WARM_UP)
            take_turns("turns after a restart", server, histories, prompts)
            cached, restoring = complete(server, long)
        print(
            f"{LONG_PROMPT} tokens: read in {reading:.1f} s; {cached} restored, and the rest read, in "
            f"{restoring:.2f} s; {reading / restoring:.0f} times as fast"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
