"""Elinvar alone: stalls, long contexts, crowds, speculation, formats, memory and start-up.

python -m benchmarks.scaling [--model ID] [SECTION ...]
"""

import argparse
import tempfile
import threading
import time
from pathlib import Path
from statistics import median

import httpx
import psutil

from benchmarks.servers import LONG, Server, elinvar_command, prompts_for, serving
from elinvar.backend.cpu import CpuBackend
from elinvar.checkpoint.locate import locate
from elinvar.model.loading.loader import read_decoder
from elinvar.request.options import DEFAULT_MODEL, EngineOptions
from elinvar.tools.bench.workloads import STALL_PROMPT, STANDARD, Load
from elinvar.tools.convert import convert_model

PASSAGE = (
    "Charles Guillaume spent years testing alloys of iron and nickel. He found one that hardly expands "
    "when it is warmed, and another whose stiffness hardly changes. Watchmakers soon used the second for "
    "hairsprings, because a watch with such a spring keeps its rate on a summer afternoon and on a winter "
    "night. Before that, they had to build balances from two metals, which bent to make up for the error, "
    "and adjusting one could take a skilled worker several weeks."
)
CODE = """def price(items, tax):
    total = 0
    for item in items:
        if item.in_stock and not item.is_gift:
            total += item.price * item.quantity
    if total > 100:
        total -= 10
    return round(total * (1 + tax), 2)
"""
TASKS = {
    "edit": f"Rename the variable `total` to `amount` in this code:\n\n```python\n{CODE}```",
    "extract": f"{PASSAGE}\n\nQuote the last two sentences of the text above, word for word.",
    "story": "Write a short story about a lighthouse keeper.",
    "explain": "Explain how vaccines work.",
}
PEOPLE = {
    "type": "array",
    "minItems": 40,
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string"}, "born": {"type": "integer"}, "work": {"type": "string"}},
        "required": ["name", "born", "work"],
        "additionalProperties": False,
    },
}


def stall(model: str) -> None:
    prompts = prompts_for(model)
    for quantization in ("int8", "none"):
        with serving(elinvar_command(model, quantization)) as server:
            runs = [(server.run(prompts, Load(STALL_PROMPT, 1)), server.run(prompts, None)) for _ in range(3)]
        pauses = [mixed.pause for _, mixed in runs]
        share = median(alone.seconds / mixed.seconds for alone, mixed in runs)
        print(
            f"stall, {quantization}: median pause {median(p.median for p in pauses):.3f} s, longest "
            f"{max(p.longest for p in pauses):.3f} s; the prompt is read at {share:.0%} of its speed alone"
        )


def context(model: str) -> None:
    """Each prompt is read once, and is then in the prefix cache for the later rounds."""
    prompt = prompts_for(model).take(8000)
    flags = ["--kv-cache-tokens", "16384", "--kv-cache-dtype"]
    with (
        serving(elinvar_command(model, "int8", *flags, "f16")) as f16,
        serving(elinvar_command(model, "int8", *flags, "int8")) as int8,
    ):
        cases = [
            (name, server, length)
            for length in (512, 4096, 8000)
            for name, server in (("f16", f16), ("int8", int8))
        ]
        rounds = [[server.decoding_rate(prompt[:length]) for _, server, length in cases] for _ in range(3)]
    for (name, _, length), rates in zip(cases, zip(*rounds, strict=True), strict=True):
        print(f"decoding after {length} tokens, {name} KV: {median(rates):.1f} tokens/s")


def long(model: str, rounds: int = 3) -> None:
    """The long workload, with each kind of attention in turn."""
    prompts = prompts_for(model)
    with (
        serving(elinvar_command(model, "int8")) as f32,
        serving(elinvar_command(model, "int8", "--attention", "int8")) as int8,
    ):
        for _ in range(rounds):
            slow, fast = (LONG.input_tokens / server.seconds(prompts, LONG) for server in (f32, int8))
            print(
                f"long: {slow:.0f} tokens/s; with int8 attention {fast:.0f}, {fast / slow:.2f}x", flush=True
            )


def clients(model: str) -> None:
    prompts = prompts_for(model)
    with serving(elinvar_command(model, "int8")) as server:
        for count in (1, 4, 16, 64, 256):
            result = server.run(prompts, Load(128, 128, count, count))
            print(
                f"{count} clients: {result.output_tokens_per_second:.0f} tokens/s, median pause "
                f"{result.pause.median:.3f} s"
            )


def speculation(model: str) -> None:
    def answer(server: Server, task: str, temperature: float) -> tuple[float, object]:
        body = {
            "messages": [{"role": "user", "content": task}],
            "temperature": temperature,
            "seed": 0,
            "max_tokens": 128,
        }
        reply = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=600, trust_env=False)
        return reply.elapsed.total_seconds(), reply.json()["choices"]

    command = elinvar_command(model, "int8", "--no-enable-prefix-caching")
    with serving(command) as plain, serving([*command, "--speculate", "ngram"]) as guessing:
        for name, task in TASKS.items():
            for temperature in (0, 0.8):
                runs = [
                    (answer(plain, task, temperature), answer(guessing, task, temperature)) for _ in range(5)
                ]
                assert all(without[1] == guessed[1] for without, guessed in runs)
                print(
                    f"speculation, {name} at temperature {temperature}: "
                    f"{median(a[0] / b[0] for a, b in runs):.2f}x"
                )


def formats(model: str) -> None:
    """The schema asks for more than fits, so both kinds of answer run to the same limit."""

    def seconds(server: Server, samples: int, **fields: object) -> float:
        body = {"prompt": "Famous people, as JSON:", "seed": 0, "n": samples, "max_tokens": 128, **fields}
        reply = httpx.post(f"{server.url}/v1/completions", json=body, timeout=600, trust_env=False)
        assert reply.json()["usage"]["completion_tokens"] == samples * 128
        return reply.elapsed.total_seconds()

    with serving(elinvar_command(model, "int8")) as server:
        for samples in (1, 16):
            shares = [
                seconds(server, samples, ignore_eos=True) / seconds(server, samples, guided_json=PEOPLE)
                for _ in range(7)
            ]
            print(f"{samples} at once under a JSON schema: {median(shares):.0%} of the speed without")


def memory(model: str) -> None:
    """The peak covers loading and the crowd workload."""
    crowd = STANDARD["crowd"]
    block = sum(map(CpuBackend(1).block_bytes, read_decoder(locate(model)).cache_shapes("f16")))
    cache = crowd.requests * (crowd.input_tokens + crowd.output_tokens) // 32 * block
    prompts = prompts_for(model)
    for quantization in ("none", "int8", "int4"):
        with tempfile.TemporaryDirectory() as folder:
            weights = convert_model(model, Path(folder), EngineOptions(quantization=quantization))
            for source, name in ((model, quantization), (folder, f"{quantization}, converted")):
                command = elinvar_command(source, quantization)
                starts = []
                for _ in range(3):
                    with serving(command) as server:
                        starts.append(server.seconds_to_start)
                with PeakMemory() as peak, serving(command) as server:
                    server.run(prompts, crowd)
                    idle = _idle_cpu(server)
                print(
                    f"{name}: ready in {median(starts):.1f} s; peak {peak.bytes / 1e6:.0f} MB = "
                    f"weights {weights / 1e6:.0f} + "
                    f"KV {cache / 1e6:.0f} + {(peak.bytes - weights - cache) / 1e6:.0f}; idle CPU {idle:.1%}"
                )


class PeakMemory(threading.Thread):
    """Samples the summed proportional set size of this process's descendants."""

    bytes = 0

    def __enter__(self) -> "PeakMemory":
        self._done = threading.Event()
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        self.join()

    def run(self) -> None:
        while not self._done.wait(0.05):
            try:
                sizes = [child.memory_full_info().pss for child in psutil.Process().children(recursive=True)]
            except psutil.Error:
                continue
            self.bytes = max(self.bytes, sum(sizes))


def _idle_cpu(server: Server, seconds: float = 3) -> float:
    family = [psutil.Process(server.pid), *psutil.Process(server.pid).children()]
    before = sum(sum(process.cpu_times()[:2]) for process in family)
    time.sleep(seconds)
    return (sum(sum(process.cpu_times()[:2]) for process in family) - before) / seconds


SECTIONS = {
    section.__name__: section for section in (stall, context, long, clients, speculation, formats, memory)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    arguments = parser.parse_args()
    for section in arguments.sections or SECTIONS:
        SECTIONS[section](arguments.model)
