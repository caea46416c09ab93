"""One sandbox process, and the grammars that it serves."""

import time
from collections import deque
from concurrent.futures import Future
from functools import cached_property
from typing import NamedTuple

import msgspec

from elinvar.engine.grammars.matcher import Home, Matcher
from elinvar.engine.grammars.tenant import Tenant
from elinvar.sampling.matcher import Call, MatcherHost, Reply
from elinvar.sandbox import SandboxError, SandboxProcess

# The CPU time of one call. A private process gets more, since running out there fails a request.
_SHARED_SECONDS = 1
_PRIVATE_SECONDS = 3
# A process that is silent for this long has been stopped from outside.
_SILENT_SECONDS = 120
_ORDERS_PER_CALL = 256
# A token that takes this long would hold up the others in a process. Longer ones are charged.
_SLOW_TOKEN_SECONDS = 0.02
# A process that has used more memory is not kept idle.
_MAX_IDLE_BYTES = 32 * 2**20

_reply_decoder = msgspec.msgpack.Decoder(Reply)


class Asked(NamedTuple):
    tenant: Tenant
    matcher: Matcher


class GrammarProcess:
    """Has at most one call under way, in which its tenants take turns."""

    def __init__(self, source: str, is_private: bool, forked: Future[SandboxProcess]) -> None:
        self.source = source
        """The grammar that it was started for."""
        self.is_private = is_private
        self.forked = forked
        self.tenants: set[Tenant] = set()
        self.call: list[Asked] = []
        self.is_prompt = False
        """Whether its call is expected back soon, so that a step may wait for it."""
        self.is_large = False
        self._home = Home()
        self._sent_at = 0.0

    @cached_property
    def _process(self) -> SandboxProcess:
        return self.forked.result()

    def fileno(self) -> int:
        return self._process.fileno()

    def send(self, asking: list[Tenant]) -> None:
        """Starts a call for some of its tenants. It raises if the process could not be forked."""
        process = self._process
        self.call = _next_call(asking)
        for tenant in dict.fromkeys(tenant for tenant, _ in self.call):
            tenant.end_turn()
        dropped_ids = self._home.dropped_ids
        self._home.dropped_ids = []
        orders = [matcher.order(self._home) for _, matcher in self.call]
        seconds = _PRIVATE_SECONDS if self.is_private else _SHARED_SECONDS
        process.send(MatcherHost.advance, msgspec.msgpack.encode(Call(dropped_ids, orders)), seconds=seconds)
        self.is_prompt = not self.is_private
        self._sent_at = time.monotonic()

    def kill_if_silent(self) -> None:
        if self.call and time.monotonic() - self._sent_at > _SILENT_SECONDS:
            self._process.kill()

    def receive(self) -> list[Asked]:
        """Returns the matchers that have followed all their tokens. It may raise `SandboxError`."""
        try:
            reply = _reply_decoder.decode(self._process.receive())
        except RuntimeError as error:  # llguidance raised, and has left its matchers in an unknown state.
            raise SandboxError("crash") from error
        self.is_large = reply.touched_bytes > _MAX_IDLE_BYTES
        finished = []
        unfinished = []
        for asked, progress in zip(self.call, reply.progress, strict=False):
            asked.tenant.losses = 0
            if progress.slowest_token > _SLOW_TOKEN_SECONDS:
                asked.tenant.is_slow = True
            asked.tenant.charge(asked.matcher.request_id, progress.slowest_token - _SLOW_TOKEN_SECONDS)
            if asked.matcher.record(self._home, progress):
                finished.append(asked)
            else:
                unfinished.append(asked)
        self.call = unfinished + self.call[len(reply.progress) :]
        self.take_back_call()
        return finished

    def take_back_call(self) -> None:
        """Puts the call's matchers back at the front of their tenants' queues."""
        while self.call:
            tenant, matcher = self.call.pop()
            if matcher.request_id in tenant.request_ids:
                tenant.ask(matcher, first=True)

    def close(self) -> None:
        self.forked.add_done_callback(_close)


def _next_call(tenants: list[Tenant]) -> list[Asked]:
    """One request's matchers if the first tenant goes alone, or else one of each tenant's in turns."""
    call: list[Asked] = []
    first = tenants[0]
    if first.goes_alone:
        request_id = first.asking[0].request_id
        while first.asking and first.asking[0].request_id == request_id and len(call) < _ORDERS_PER_CALL:
            call.append(Asked(first, first.asking.popleft()))
        return call
    turns = deque(tenant for tenant in tenants if not tenant.goes_alone)
    while turns and len(call) < _ORDERS_PER_CALL:
        tenant = turns.popleft()
        call.append(Asked(tenant, tenant.asking.popleft()))
        if tenant.asking:
            turns.append(tenant)
    return call


def _close(forked: Future[SandboxProcess]) -> None:
    if not forked.exception():
        forked.result().close()
