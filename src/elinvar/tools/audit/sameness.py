"""Checks that ask for one answer in two ways, and compare."""

import asyncio

from elinvar.tools.audit.answers import Answer, Reply, common_prefix_length, difference, text_difference
from elinvar.tools.audit.findings import Finding, failed, inconclusive, passed
from elinvar.tools.audit.probe import COMPLETIONS, Probe, Request, gather_all, story, unseen_text

_ARRIVAL_GAP = 0.02
_FEWEST_SCORED = 4


async def crowd(probe: Probe) -> Finding:
    """Checks that greedy answers are the same alone and among others."""
    requests = [probe.request(story(number)) for number in range(4)]
    alone = [await _warm_answer(probe, request) for request in requests]
    neighbours = [
        probe.request(unseen_text(5 * number), max_tokens=4 * number, temperature=1)
        for number in range(1, 13)
    ]

    async def arrive(turn: int, request: Request) -> Reply:
        # Staggered, so that prompts are read while other answers are being written.
        await asyncio.sleep(turn * _ARRIVAL_GAP)
        return await probe.ask(request)

    replies = await gather_all(arrive(*entry) for entry in enumerate(requests + neighbours))
    changes = [
        (request, change)
        for request, expected, reply in zip(requests, alone, replies, strict=False)
        if (change := difference(expected, reply.answer))
    ]
    if not changes:
        return passed(f"4 answers had the same {compared(alone[0])} alone and among 15 others")
    request, change = min(changes, key=lambda entry: entry[1].same_text)
    return failed(f"{len(changes)} of 4 answers changed among 15 others", request, change)


async def cache(probe: Probe) -> Finding:
    """Checks that a new prompt gets the same answer the second time."""
    for words in (60, 200):
        request = probe.request(unseen_text(words))
        cold = await probe.ask(request)
        warm = await probe.ask(request)
        if change := difference(cold.answer, warm.answer):
            return failed("a new prompt got another answer the second time", request, change)
    if warm.usage.cached_tokens == 0:
        return inconclusive("the server reports that it took nothing from a cache")
    cached = f", with {warm.usage.cached_tokens} tokens cached" if warm.usage.cached_tokens else ""
    return passed(f"2 new prompts got the same {compared(cold.answer)} the second time{cached}")


async def seeds(probe: Probe) -> Finding:
    """Checks that a seed repeats its text in a crowd, and that other seeds give other texts.

    Only text is compared, since a drift in log-probabilities is not the seed's fault.
    """
    unseeded = probe.request(story(4), temperature=1, max_tokens=32)
    requests = [unseeded.changed(seed=seed) for seed in range(1, 5)]
    alone = [(await probe.ask(request)).answer for request in requests]
    replies = await gather_all(map(probe.ask, requests * 3 + [unseeded] * 4))
    for request, expected, reply in zip(requests * 3, alone * 3, replies, strict=False):
        if change := text_difference(expected, reply.answer):
            seed = request.body["seed"]
            return failed(f"seed {seed} gave another text among 15 others", request, change)
    # One pair may agree by chance.
    if (count := len({answer.text for answer in alone})) <= 2:
        return failed(f"4 seeds gave only {count} different text(s)", requests[0])
    if (count := len({reply.answer.text for reply in replies[-4:]})) <= 2:
        return failed(f"4 requests without a seed gave only {count} different text(s)", unseeded)
    return passed("4 seeds gave different texts, and each gave its own 3 more times in a crowd")


async def scoring(probe: Probe) -> Finding:
    """Checks that an answer, sent back as a prompt, has the log-probabilities that it was written with."""
    total = 0
    for number in (5, 6):
        prompt = story(number)
        body = {"model": probe.client.model, "prompt": prompt, "temperature": 0, "logprobs": 1}
        decoded = await probe.ask(Request(COMPLETIONS, body | {"max_tokens": 32}))
        request = Request(
            COMPLETIONS, body | {"prompt": prompt + decoded.answer.text, "max_tokens": 1, "echo": True}
        )
        scored = (await probe.ask(request)).answer
        start = decoded.usage.prompt_tokens
        if not start or len(scored.tokens) <= start:
            return inconclusive("the server gives no log-probabilities for a prompt (echo)")
        # As a prompt, the text may split into other tokens than it was written in.
        tokens = decoded.answer.tokens[: common_prefix_length(decoded.answer.tokens, scored.tokens[start:])]
        expected = Answer(tokens=tokens, logprobs=decoded.answer.logprobs[: len(tokens)])
        found = Answer(tokens=tokens, logprobs=scored.logprobs[start : start + len(tokens)])
        if change := difference(expected, found):
            return failed("an answer scored differently as a prompt", request, change)
        total += len(tokens)
    if total < _FEWEST_SCORED:
        return inconclusive("as prompts, the answers split into other tokens")
    return passed(f"{total} tokens had the same log-probabilities when written and when scored")


async def stream(probe: Probe) -> Finding:
    """Checks that an answer is the same streamed and whole."""
    requests = [
        probe.request(story(7)),
        probe.request(story(8), stop=[" of the", "ing a"]),
        probe.request("Repeat this line three times: 日本語 🙂 naïve Привет 日本語 🙂"),
    ]
    for request in requests:
        whole = await _warm_answer(probe, request)
        streamed = probe.streamed(request)
        if change := difference(whole, (await probe.ask(streamed)).answer):
            if difference(whole, (await probe.ask(request)).answer):
                return inconclusive("even unstreamed, a request does not get the same answer twice")
            return failed("an answer changed when it was streamed", streamed, change)
    return passed(f"3 answers had the same {compared(whole)} streamed and whole")


def compared(answer: Answer) -> str:
    """What a comparison with this answer covers, in words."""
    return "tokens and log-probabilities" if answer.tokens else "text"


async def _warm_answer(probe: Probe, request: Request) -> Answer:
    """The answer once its prompt is cached, so that a faulty cache fails only its own check."""
    await probe.ask(request.changed(max_tokens=1))
    return (await probe.ask(request)).answer
