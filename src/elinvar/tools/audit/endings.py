"""Checks that every answer is there, and says truly why it ended."""

from elinvar.tools.audit.answers import Reply
from elinvar.tools.audit.findings import Finding, failed, inconclusive, passed
from elinvar.tools.audit.probe import Probe, Request, gather_all, story
from elinvar.tools.openai_client import ServerError

_REASONS = ("stop", "length", "tool_calls", "function_call", "content_filter")
_CUT_AT = 5


async def finish(probe: Probe) -> Finding:
    """Checks that each choice has one true finish reason, also in the replies to the earlier checks."""
    request = probe.request(story(9))
    text = (await probe.ask(request)).answer.text
    stop = text[len(text) // 2 :][:4]
    cut = request.changed(max_tokens=_CUT_AT)
    stopped = request.changed(stop=[stop or "."])
    short = probe.request("Is ice cold? Answer in one word.", max_tokens=64)
    requests = [form for each in (cut, stopped, short) for form in (each, probe.streamed(each))]
    replies = await gather_all(map(probe.ask, requests))
    several = request.changed(n=3, temperature=1, max_tokens=16)
    try:
        await gather_all(map(probe.ask, [several, probe.streamed(several)]))
    except ServerError as error:
        if not error.is_refusal:
            raise

    for sent, reply in probe.history:
        if fault := _fault(sent, reply):
            return failed(fault, sent)
    for sent, reply in zip(requests[:2], replies[:2], strict=True):
        # The same answer is known to go on, so only the limit can have ended it.
        if text.startswith(reply.answer.text) and text != reply.answer.text and _reason(reply) != "length":
            return failed(f"an answer that max_tokens cut says {_reason(reply)!r}", sent)
    for sent, reply in zip(requests[2:4], replies[2:4], strict=True):
        if stop and reply.answer.text == text.partition(stop)[0] and _reason(reply) != "stop":
            return failed(f"an answer that a stop string ended says {_reason(reply)!r}", sent)
    return passed(f"{sum(len(reply.answers) for _, reply in probe.history)} choices had one true reason each")


def _reason(reply: Reply) -> str:
    return reply.answer.finish_reasons[0]


def _fault(request: Request, reply: Reply) -> str | None:
    """What is wrong with a reply's finish reasons, if anything."""
    for index, answer in enumerate(reply.answers):
        if len(answer.finish_reasons) != 1:
            return f"choice {index} has {len(answer.finish_reasons)} finish reasons"
        if answer.finish_reasons[0] not in _REASONS:
            return f"choice {index} ends with {answer.finish_reasons[0][:40]!r}, which OpenAI does not define"
    count = reply.usage.completion_tokens
    limit = request.body.get("max_tokens", 0)
    if len(reply.answers) == 1 and _reason(reply) == "length" and count is not None and count < limit:
        return f"an answer says 'length' after {count} of {limit} tokens"
    return None


async def empty(probe: Probe) -> Finding:
    """Checks that no answer in a crowd is empty."""
    requests = [probe.request(story(number), max_tokens=16) for number in range(16)]
    requests[::2] = map(probe.streamed, requests[::2])
    replies = await gather_all(map(probe.ask, requests))
    blank = [request for request, reply in zip(requests, replies, strict=True) if not reply.answer.text]
    if not blank:
        return passed("16 requests at once all got text")
    for request in blank:
        again = await probe.ask(request)
        if again.answer.text:
            return failed(f"{len(blank)} of 16 answers were empty in a crowd, but not alone", request)
        if again.answer.finish_reasons != ["stop"] or (again.usage.completion_tokens or 0) > 1:
            return failed(f"{len(blank)} of 16 answers were empty, though the model did not stop", request)
    return inconclusive(f"{len(blank)} of 16 answers were empty even alone; the model may end them at once")
