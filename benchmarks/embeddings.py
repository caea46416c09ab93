"""Runs an embedder or a reranker in Elinvar, sentence-transformers, llama.cpp and ONNX Runtime, in turns.

python -m benchmarks.embeddings [--model ID] [--rerank] [--texts N] [--rounds N] [--engines ...]

An embedder must pool by the mean, as the peers are told to.
"""

import argparse
import base64
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from statistics import median

import numpy as np
from numpy.typing import NDArray

from benchmarks.embedding_texts import QUERY, Run, Subject, passages
from benchmarks.machine import THREADS, processor
from benchmarks.peers import llama_cpp, llama_cpp_source, onnx_runtime, sentence_transformers
from benchmarks.servers import Server, elinvar_command, serving
from elinvar import LLM

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_QUERIES = 30
"""How often the query is timed in a round."""
_ALONE = 16
"""How many of the texts are also run alone, to compare their bits."""
_SHORT_TRIAL_SECONDS = 1.5
"""A shorter trial is repeated, so that noise does not choose a peer's setting."""
_SETTLE_SECONDS = 0.1
"""Threads spin for a while after their work, which must not slow the next engine."""


def in_process(quantization: str, subject: Subject, stack: ExitStack) -> dict[str, Run]:
    llm = LLM(subject.model, quantization=quantization, threads=THREADS)

    def run(texts: list[str]) -> NDArray[np.float32]:
        if not subject.reranks:
            return llm.embed(texts, progress=False)
        ranking = llm.rerank(QUERY, texts, raw_scores=True, progress=False)
        return np.array([each.score for each in sorted(ranking, key=lambda each: each.index)], np.float32)

    return {"": run}


def over_http(quantization: str, subject: Subject, stack: ExitStack) -> dict[str, Run]:
    server = stack.enter_context(serving(elinvar_command(subject.model, quantization)))
    return {"": partial(_ask, subject, server)}


def in_llama_cpp(subject: Subject, stack: ExitStack) -> dict[str, Run]:
    commands = llama_cpp.encoder_commands(subject.model, subject.reranks)
    servers = {name: stack.enter_context(serving(command)) for name, command in commands.items()}
    return {name: partial(_ask, subject, server) for name, server in servers.items()}


def _ask(subject: Subject, server: Server, texts: list[str]) -> NDArray[np.float32]:
    if subject.reranks:
        results = server.post("/v1/rerank", query=QUERY, documents=texts, use_activation=False)["results"]
        in_order = sorted(results, key=lambda result: result["index"])
        return np.array([result["relevance_score"] for result in in_order], np.float32)
    rows = server.post("/v1/embeddings", input=texts, encoding_format="base64")["data"]
    return np.stack([np.frombuffer(base64.b64decode(row["embedding"]), np.float32) for row in rows])


ENGINES: dict[str, Callable[[Subject, ExitStack], dict[str, Run]]] = {
    "elinvar-int8": partial(in_process, "int8"),
    "elinvar-int8-http": partial(over_http, "int8"),
    "elinvar": partial(in_process, "none"),
    "elinvar-http": partial(over_http, "none"),
    "sentence-transformers": lambda subject, _: sentence_transformers.settings(subject),
    "sentence-transformers-bf16": lambda subject, _: sentence_transformers.settings(subject, "bfloat16"),
    "llama.cpp": in_llama_cpp,
    "onnxruntime-int8": lambda subject, _: onnx_runtime.settings(subject),
}
"""Each starts an engine, and gives the settings that are worth trying, by name."""
_USUAL_ENGINES = [name for name in ENGINES if not name.endswith("bf16")]
"""bf16 is not sentence-transformers' default, and helps only where the processor has it."""


def seconds(run: Run, texts: list[str]) -> float:
    started = time.perf_counter()
    run(texts)
    return time.perf_counter() - started


@dataclass
class Contender:
    """An engine at its fastest settings, and its times, one entry a round."""

    setting: str
    run: Run
    run_query: Run
    """The setting that is fastest for one short text may be another."""
    batch_seconds: list[float] = field(default_factory=list)
    query_seconds: list[float] = field(default_factory=list)
    results: NDArray[np.float32] = field(init=False)

    def take_turn(self, texts: list[str]) -> None:
        time.sleep(_SETTLE_SECONDS)
        started = time.perf_counter()
        self.results = self.run(texts)
        self.batch_seconds.append(time.perf_counter() - started)
        time.sleep(_SETTLE_SECONDS)
        self.query_seconds.append(_latency(self.run_query, _QUERIES))

    def changed_alone(self, texts: list[str]) -> int:
        """How many of the first texts get other bits alone than they did among all."""
        pairs = zip(texts[:_ALONE], self.results, strict=False)
        return sum(self.run([text]).tobytes() != result.tobytes() for text, result in pairs)


def _latency(run: Run, repeats: int) -> float:
    return median(seconds(run, [QUERY]) for _ in range(repeats))


def tune(name: str, settings: dict[str, Run], texts: list[str]) -> Contender:
    """Warms each setting up, and tries it on the texts and on the query."""
    batch: dict[str, float] = {}
    query: dict[str, float] = {}
    for setting, run in settings.items():
        time.sleep(_SETTLE_SECONDS)
        run(texts[:_ALONE])
        if len(settings) == 1:
            return Contender(setting, run, run)
        query[setting] = _latency(run, _QUERIES // 3)
        batch[setting] = seconds(run, texts)
        if batch[setting] < _SHORT_TRIAL_SECONDS:
            batch[setting] = min(batch[setting], seconds(run, texts))
        times = f"{batch[setting]:.2f} s, one query {query[setting] * 1e3:.2f} ms"
        print(f"Tried {name} {setting}: {times}", file=sys.stderr)
    fastest = min(batch, key=batch.__getitem__)
    return Contender(fastest, settings[fastest], settings[min(query, key=query.__getitem__)])


def agreement(results: NDArray[np.float32], reference: NDArray[np.float32]) -> float:
    """The mean cosine of vectors, or the correlation of scores."""
    ours, theirs = results.astype(np.float64), reference.astype(np.float64)
    if ours.ndim == 1:
        return float(np.corrcoef(ours, theirs)[0, 1])
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    return float(np.mean((ours * theirs).sum(axis=1) / lengths))


def print_table(subject: Subject, tokens: dict[str, int], contenders: dict[str, Contender]) -> None:
    """Ratios are of the first engine's speed to each one's."""
    texts = list(tokens)
    reference = contenders.get("sentence-transformers")
    first = min(next(iter(contenders.values())).batch_seconds)
    columns = ["Engine", "Setting", "Texts/s", "Tokens/s", "Ratio", "One query, ms"]
    columns += ["Correlation" if subject.reranks else "Mean cosine", "Bits change with the batch"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name, contender in contenders.items():
        best = min(contender.batch_seconds)
        changed = contender.changed_alone(texts)
        cells = [
            name,
            contender.setting,
            f"{len(texts) / best:,.1f}",
            f"{sum(tokens.values()) / best:,.0f}",
            f"{best / first:.2f}",
            f"{min(contender.query_seconds) * 1e3:.2f}",
            f"{agreement(contender.results, reference.results):.5f}" if reference else "",
            f"in {changed} of {len(texts[:_ALONE])}" if changed else "no",
        ]
        print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help=f"by default {EMBEDDER}, or {RERANKER} with --rerank")
    parser.add_argument("--rerank", action="store_true")
    parser.add_argument("--texts", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=_USUAL_ENGINES)
    arguments = parser.parse_args()
    subject = Subject(arguments.model or (RERANKER if arguments.rerank else EMBEDDER), arguments.rerank)
    tokens = passages(subject, arguments.texts)
    texts = list(tokens)
    with ExitStack() as stack:
        # Idle engines sleep, so all stay loaded and their turns follow closely.
        contenders = {}
        for name in arguments.engines:
            try:
                contenders[name] = tune(name, ENGINES[name](subject, stack), texts)
            except llama_cpp_source.UnknownModelError as error:
                print(f"{name} cannot run this model: {error}\n")
        for _ in range(arguments.rounds):
            for contender in contenders.values():
                contender.take_turn(texts)
        lengths = sorted(tokens.values())
        print(
            f"{subject.model} on {processor()}, {THREADS} threads, the best of {arguments.rounds} rounds: "
            f"{len(texts)} texts of {lengths[0]} to {lengths[-1]} tokens, {sum(lengths):,} in all\n"
        )
        if contenders:
            print_table(subject, tokens, contenders)


if __name__ == "__main__":
    main()
