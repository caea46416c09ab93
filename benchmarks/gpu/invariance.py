"""The promise: an answer has the same bits alone, in a crowd, in other chunks and from the cache."""

from dataclasses import replace
from itertools import zip_longest

from benchmarks.gpu import engines
from benchmarks.gpu.run import Run
from benchmarks.gpu.sizes import Batch
from elinvar import LLM, SamplingParams
from elinvar.backend.base import BLOCK_SIZE
from elinvar.request.events import Logprob
from elinvar.request.outputs import RequestOutput

Workload = list[tuple[list[int], SamplingParams]]
Answers = list[list[Logprob]]
"""Each answer's tokens, with their log-probabilities and the likeliest alternatives."""

_SETTINGS = (
    {"temperature": 0},
    {"temperature": 1.0},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 0},
    {"temperature": 1.2, "top_k": 40, "repetition_penalty": 1.2},
    {"temperature": 0.7, "min_p": 0.02, "frequency_penalty": 0.5},
)
_ALTERNATIVES = 3
_REREAD = 16
"""The answers that are read again as prompts."""
_SHOWN = 4
"""The differences that are described."""


def check_invariance(run: Run) -> None:
    workload = _workload(run)
    # This engine comes first, so that the next stage finds the other still loaded.
    squeezed, preemptions = _squeezed(run, workload)
    llm = engines.load(run, "shallow")
    run.say(f"Fingerprint: {llm.fingerprint}")
    alone = [_answers(_generate(llm, [request], f"alone {i}"))[0] for i, request in enumerate(workload)]

    crowd = _answers(_generate(llm, workload, "crowd"))
    longest = run.sizes.crowd_lengths[0]
    _compare(run, alone, crowd, f"in a crowd, greedy and sampled, with prompts of up to {longest:,} tokens")
    _compare(run, alone, squeezed, f"in chunks of {run.sizes.odd_chunk}, with {preemptions} preemptions")
    again = _generate(llm, workload[::-1], "crowd")[::-1]
    cached = sum(output.num_cached_tokens for output in again)
    _compare(run, alone, _answers(again), f"in reverse order, with {cached:,} tokens from the prefix cache")
    _compare(run, alone[:_REREAD], _reread(llm, workload[:_REREAD], alone), "in prefill as in decode")

    run.check(cached > 0, "the prefix cache was used")
    _check_sensitivity(run, llm, workload, alone)


def _workload(run: Run) -> Workload:
    """Answers differ in length, so that the batch passes through many sizes."""
    workload = []
    for index, length in enumerate(run.sizes.crowd_lengths):
        (prompt,) = engines.random_prompts(run, Batch(1, length), seed=index)
        params = SamplingParams(
            **_SETTINGS[index % len(_SETTINGS)],
            seed=index,
            max_tokens=max(run.sizes.steps // 2 - index % 19, 4),
            ignore_eos=True,
            logprobs=_ALTERNATIVES,
        )
        workload.append((prompt, params))
    return workload


def _squeezed(run: Run, workload: Workload) -> tuple[Answers, int]:
    """The answers from small steps and a cache that the longest nearly fills, and the preemptions."""
    room = (run.sizes.crowd_lengths[0] + run.sizes.steps) // BLOCK_SIZE * BLOCK_SIZE + BLOCK_SIZE
    llm = engines.load(
        run, "shallow", max_model_len=room, kv_cache_tokens=room, max_num_batched_tokens=run.sizes.odd_chunk
    )
    return _answers(_generate(llm, workload, "squeezed")), llm._engine.stats.preemptions


def _reread(llm: LLM, workload: Workload, answers: Answers) -> Answers:
    """The scores of each answer, when it is given as the end of its prompt."""
    params = SamplingParams(max_tokens=0, prompt_logprobs=_ALTERNATIVES)
    requests = [
        (prompt + [score.token_id for score in answer], params)
        for (prompt, _), answer in zip(workload, answers, strict=False)
    ]
    outputs = _generate(llm, requests, "reread")
    return [output.prompt_logprobs[-len(answer) :] for output, answer in zip(outputs, answers, strict=False)]


def _check_sensitivity(run: Run, llm: LLM, workload: Workload, alone: Answers) -> None:
    """Answers that repeated themselves, or ignored their context, would be equal whatever the kernels did."""
    greedy = [
        score.token_id
        for (_, params), answer in zip(workload, alone, strict=True)
        if params.temperature == 0
        for score in answer
    ]
    distinct = len(set(greedy))
    run.check(2 * distinct > len(greedy), f"{distinct} of {len(greedy)} greedy tokens are distinct")
    prompt, params = workload[0]
    (changed,) = _answers(_generate(llm, [([prompt[0] ^ 1, *prompt[1:]], params)], "changed"))
    run.check(changed != alone[0], "the first token of the longest prompt reaches its answer's bits")


def _generate(llm: LLM, workload: Workload, salt: str) -> list[RequestOutput]:
    """Only calls with the same salt share cached prefixes."""
    prompts = [prompt for prompt, _ in workload]
    outputs = llm.generate(prompts, [replace(each, cache_salt=salt) for _, each in workload], progress=False)
    for output in outputs:
        if output.outputs[0].finish_reason != "length":
            raise RuntimeError(f"an answer ended early: {output.outputs[0].stop_reason}")
    return outputs


def _answers(outputs: list[RequestOutput]) -> Answers:
    return [output.outputs[0].logprobs for output in outputs]


def _compare(run: Run, alone: Answers, found: Answers, setting: str) -> None:
    wrong = [index for index, pair in enumerate(zip(alone, found, strict=True)) if pair[0] != pair[1]]
    run.check(not wrong, f"{len(alone) - len(wrong)} of {len(alone)} answers have the same bits {setting}")
    for index in wrong[:_SHOWN]:
        pairs = enumerate(zip_longest(alone[index], found[index]))
        place, (expected, other) = next((place, pair) for place, pair in pairs if pair[0] != pair[1])
        run.say(
            f"      token {place} after a prompt of {run.sizes.crowd_lengths[index]}, "
            f"with {_SETTINGS[index % len(_SETTINGS)]}:\n        {expected}\n        {other}"
        )
