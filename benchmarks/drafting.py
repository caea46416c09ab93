"""Measures what drafting gains, and what it loses where it does not pay.

python -m benchmarks.drafting [drafted] [peer] [useless] [crowded] [mtp] [--rounds N]
"""

import argparse
import json
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from safetensors.numpy import load_file, save_file

from benchmarks import shapes
from benchmarks.machine import THREADS, processor, work_path
from benchmarks.peers import llama_cpp
from benchmarks.random_model import write_random_model
from benchmarks.servers import Server, counted_tokens, elinvar_command, prompts_for, serving
from elinvar import LLM, SamplingParams
from elinvar.checkpoint.locate import locate
from elinvar.tools.bench.workloads import STANDARD, Load

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "Why is the sky blue?",
    "Explain how a mechanical watch keeps time.",
    "Write a Python function that merges two sorted lists.",
    "What caused the French Revolution?",
    "Give me some advice for a first job interview.",
    "Tell me a short story about a lighthouse keeper.",
]
ANSWER_TOKENS = 96

Trial = Callable[[Server, int], tuple[int, float]]
"""Given a server and a number for the seed, returns tokens and seconds."""


def ask(question: str, temperature: float, server: Server, seed: int) -> tuple[int, float]:
    started = time.perf_counter()
    reply = server.post(
        "/v1/chat/completions",
        messages=[{"role": "user", "content": question}],
        max_tokens=ANSWER_TOKENS,
        temperature=temperature,
        seed=seed,
    )
    return reply["usage"]["completion_tokens"], time.perf_counter() - started


def put_load(model: str, load: Load) -> Trial:
    prompts = prompts_for(model)
    return lambda server, seed: (counted_tokens(load), server.seconds(prompts, load))


def questions(*temperatures: float) -> dict[str, list[Trial]]:
    return {
        f"temperature {temperature}": [partial(ask, question, temperature) for question in QUESTIONS]
        for temperature in temperatures
    }


def take_turns(
    name: str, command: list[str], flags: list[str], trials: dict[str, list[Trial]], rounds: int
) -> None:
    """Runs each trial on a plain server and on one with the `flags`. The side that goes first alternates."""
    with ExitStack() as stack:
        servers = [stack.enter_context(serving(each)) for each in (command, command + flags)]
        for workload, own in trials.items():
            rates = []
            for seed in range(rounds):
                results: list[list[tuple[int, float]]] = [[], []]
                for index, trial in enumerate(own):
                    for side in (0, 1) if (seed + index) % 2 else (1, 0):
                        results[side].append(trial(servers[side], seed))
                rates.append([sum(n for n, _ in side) / sum(s for _, s in side) for side in results])
            plain, drafted = map(median, zip(*rates, strict=True))
            ratios = [second / first for first, second in rates]
            print(
                f"| {name} | {workload} | {plain:.1f} | {drafted:.1f} | {median(ratios):.2f} | "
                f"{min(ratios):.2f} to {max(ratios):.2f} |",
                flush=True,
            )


def useless_drafter() -> Path:
    """Random weights in the drafter's shape, with its vocabulary."""
    real = locate(DRAFTER).path
    settings = json.loads((real / "config.json").read_text())
    del settings["torch_dtype"]
    folder = write_random_model(work_path("useless-drafter"), settings)
    (folder / "tokenizer.json").write_bytes((real / "tokenizer.json").read_bytes())
    return folder


def model_with_head() -> Path:
    """Qwen3.5-0.8B's shape, with a random head."""
    folder = write_random_model(work_path("Qwen3.5-0.8B-shape"), shapes.QWEN_3_5_08B)
    index_file = folder / "model.safetensors.index.json"
    index = json.loads(index_file.read_text())
    if "mtp.fc.weight" in index["weight_map"]:
        return folder
    head = {}
    for file in {file for name, file in index["weight_map"].items() if ".layers.3." in name}:
        tensors = load_file(folder / file).items()
        head |= {
            f"mtp.layers.0.{name.split('.layers.3.')[1]}": each
            for name, each in tensors
            if ".layers.3." in name
        }
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"mtp.{name}.weight"] = head["mtp.layers.0.input_layernorm.weight"]
    head["mtp.fc.weight"] = head["mtp.layers.0.self_attn.o_proj.weight"]  # It is [hidden, 2 * hidden] too.
    save_file(head, folder / "mtp.safetensors")
    index["weight_map"] |= dict.fromkeys(head, "mtp.safetensors")
    index_file.write_text(json.dumps(index))
    return folder


def head_cost(folder: Path) -> None:
    """A guess pays once its chance of being right is more than its share of a plain step's time."""
    llm = LLM(folder, quantization="int8", speculate="mtp", threads=THREADS)
    prompts = prompts_for(str(folder))
    llm.generate(prompts.take(16), SamplingParams(max_tokens=256, ignore_eos=True), progress=False)
    proposer = llm._engine._scheduler._proposer
    step = proposer._step_time.of(1)
    guess = proposer._guess_seconds.value
    row = proposer._step_time.per_row
    print(
        f"mtp: a step takes {1000 * step:.1f} ms, a guess {1000 * guess:.1f} ms "
        f"and its row {1000 * row:.1f} ms; it pays above an acceptance of {(guess + row) / step:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=["drafted", "peer", "useless", "crowded", "mtp"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    kinds = arguments.kinds
    compare = partial(take_turns, rounds=arguments.rounds)
    plain = elinvar_command(TARGET, "int8")
    print(f"On {processor()}\n")
    print("| Drafter | Workload | Plain | Drafted | Ratio | Its range |\n" + "|---" * 6 + "|")
    if "drafted" in kinds:
        compare("135M", plain, ["--draft-model", DRAFTER], questions(0, 0.7))
    if "peer" in kinds:
        target, drafter = (llama_cpp.weights_of(model, "Q8_0") for model in (TARGET, DRAFTER))
        command = llama_cpp.file_command(target, "--parallel", "1", "--ctx-size", "2048")
        flags = ["--spec-type", "draft-simple", "--model-draft", str(drafter)]
        compare("135M, in llama.cpp", command, flags, questions(0))
    if "useless" in kinds:
        compare("Random weights", plain, ["--draft-model", str(useless_drafter())], questions(0))
    if "crowded" in kinds:
        load = Load(16, 48, concurrency=8, requests=8)
        compare("135M", plain, ["--draft-model", DRAFTER], {"8 clients": [put_load(TARGET, load)] * 2})
    if "mtp" in kinds:
        folder = model_with_head()
        trials = {name: [put_load(str(folder), STANDARD[name])] * 2 for name in ("solo", "prefill")}
        compare("A random head", elinvar_command(str(folder), "int8"), ["--speculate", "mtp"], trials)
        head_cost(folder)


if __name__ == "__main__":
    main()
