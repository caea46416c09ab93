"""The CPU's program behind a GPU's interface, so that the engine runs passes ahead without one."""

from contextlib import contextmanager
from unittest import mock

from elinvar.backend.base import Span
from elinvar.worker.runner import LocalRunner


class InOrder:
    """An `AsyncProgram` that does at once what a device does later, in the same order."""

    def __init__(self, program):
        self.passes = []
        """Of each: whether it ran ahead, and its number of rows."""
        self.repeats = 0
        self._program = program
        self._requests = []
        self._faults = []
        self.pools = program.pools
        for name in ("step", "copy_block", "read_block", "write_block", "logits", "set_logits"):
            setattr(self, name, getattr(program, name))

    @property
    def passes_ahead(self):
        return sum(is_ahead for is_ahead, _ in self.passes)

    def warm_up(self, capacity):
        raise AssertionError("only a GPU is warmed up")

    def launch(self, spans, is_ahead=False):
        self.passes.append((is_ahead, sum(len(span.tokens) for span in spans)))
        self._faults, _ = self._program.step(spans, ())

    def collect(self, requests, ahead=None):
        self._requests = requests
        outcome = self._faults, self._program.sample(requests)
        if ahead:
            tokens = [max(0, token) for token, *_ in outcome[1]]
            spans = [Span([tokens[source]], at, 1, tables) for source, at, tables in zip(*ahead, strict=True)]
            self.launch(spans, is_ahead=True)
        return outcome

    def collect_again(self, ahead):
        self.repeats += 1
        return self.collect([each._replace(position=each.position + 1) for each in self._requests], ahead)

    def sample(self, requests):
        return self._program.sample(requests)


@contextmanager
def overlapping():
    """Engines that are built within it overlap their passes. Yields their programs."""
    programs = []
    compile = LocalRunner.compile

    def compile_in_order(runner, blocks):
        programs.append(InOrder(compile(runner, blocks)))
        return programs[-1]

    with mock.patch.object(LocalRunner, "compile", compile_in_order):
        yield programs
