"""An LLM's engine, stepped by hand."""

import itertools
import json
from collections import defaultdict

from msgspec.structs import replace

from elinvar import LLM, SamplingParams
from elinvar.sampling.grammar import Grammar


class Stepper:
    def __init__(self, model, **options):
        self.llm = LLM(model, threads=1, **options)
        self.engine = self.llm._engine
        self.events = defaultdict(list)
        self._ids = itertools.count()

    def add(self, prompt="one", *, unchecked=None, submission=None, sent=None, **settings):
        """Returns the request's id. `unchecked` is a grammar that has got past the frontend's check."""
        params = SamplingParams(**{"seed": 0, "max_tokens": 30, "logprobs": 1} | settings)
        (request,) = self.llm._input_processor.completions([prompt], params)
        if unchecked:
            request = replace(request, grammar=Grammar(json.dumps({"grammars": [unchecked]})))
        request_id = next(self._ids)
        self.engine.add(request_id, request, request_id if submission is None else submission, sent)
        return request_id

    def step(self):
        events = self.engine.step()
        for request_id, event in events:
            self.events[request_id].append(replace(event, cached_tokens=0))
        return events

    def finish(self, request_id):
        """Steps until a request has ended. Returns its events, sample by sample."""
        while request_id in self.engine:
            self.step()
        return sorted(self.events[request_id], key=lambda event: event.index)

    def answer(self, *prompt, **settings):
        return self.finish(self.add(*prompt, **settings))
