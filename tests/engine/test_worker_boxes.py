"""The worker takes commands fairly, and sends reports that are quick to decode."""

from types import SimpleNamespace

import msgspec

from elinvar import SamplingParams
from elinvar.request.events import Event, Logprob, Stats
from elinvar.sampling import checks
from elinvar.worker import messages
from elinvar.worker.inbox import Inbox
from elinvar.worker.loop import _Outbox


def received(*commands):
    return messages.Unframer(messages.Received).feed(b"".join(map(messages.frame, commands)))


def test_a_small_submission_and_a_cancellation_overtake_a_large_submission(tiny_llm):
    (request,) = tiny_llm._input_processor.completions("one", None)
    large = [messages.Submit(index, request, 0, {0: b""}, True) for index in range(1000)]
    inbox = Inbox()
    for command in received(*large, messages.Submit(-1, request, 1, {0: b""}, True), messages.Cancel(999)):
        inbox.put(command)
    assert inbox.samples == 1001
    taken = []
    while inbox:
        taken += [(isinstance(each, messages.Cancel), each.request_id) for each in inbox.take()]
    assert taken[:4] == [(False, 0), (False, -1), (False, 999), (True, 999)]
    assert taken[4:] == [(False, index) for index in range(1, 999)] and not inbox.samples


def test_a_request_arrives_whole_and_is_not_checked_again(tiny_llm, monkeypatch):
    params = SamplingParams(logit_bias={5: 1.5}, stop=["a"], json_schema={"type": "null"})
    (request,) = tiny_llm._input_processor.completions("one", params)
    monkeypatch.setattr(checks, "integer", None)
    (submit,) = received(messages.Submit(0, request, 0, {0: b""}, True))
    assert msgspec.msgpack.encode(messages.decode_request(submit)) == msgspec.msgpack.encode(request)


def test_many_events_are_sent_in_small_reports():
    reports = []
    outbox = _Outbox(SimpleNamespace(send=reports.append), SimpleNamespace(stats=Stats()), Inbox())
    logprob = Logprob(5, -1.0, [(token, -1.0) for token in range(100)])
    events = [(0, Event(index=index, seed=0, token_id=5, logprob=logprob)) for index in range(1000)]
    outbox.put(events, urgent=False)
    assert [each for report in reports for each in report.events] == events
    assert max(len(messages.frame(report)) for report in reports) < 100_000
