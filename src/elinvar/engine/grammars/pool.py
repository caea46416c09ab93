"""Gives grammars their processes, and finds the request that is at fault when one fails.

Requests with the same grammar share a process, and one call a step. A failed call blames nobody at first:

    several requests in the call    each gets calls of its own from then on
    one request                     its submission's grammar moves to a private process
    one request, in private         that request fails

Everyone else's matchers are rebuilt from their tokens in a new process. A grammar that is only slow
moves to a private process too, which has a low priority, and which no step waits for. If its tokens
keep taking too long, its request fails.
"""

import select
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from functools import cache

from elinvar.engine.grammars.matcher import GrammarError, Matcher
from elinvar.engine.grammars.process import GrammarProcess
from elinvar.engine.grammars.tenant import Tenant, Turns
from elinvar.errors import UnavailableError
from elinvar.request.events import GRAMMAR_FAILED
from elinvar.sampling.matcher import MatcherHost, PackedVocabulary
from elinvar.sandbox import Sandbox, SandboxError, SandboxLostError, SandboxProcess

_MEMORY_BYTES = 180 * 2**20
# With more grammars than shared processes, several share one. A tenant waits for a private one.
_MAX_SHARED = 24
_MAX_PRIVATE = 8
# Processes without a tenant that are kept, each with its compiled grammar.
_MAX_IDLE = 8
_MAX_LOSSES = 3


class GrammarPool:
    """Its sandbox starts with the first grammar, and ends with the pool. Only `wait` and `exchange` block."""

    def __init__(self, pack_vocabulary: Callable[[], PackedVocabulary]) -> None:
        self._vocabulary = cache(pack_vocabulary)
        self._sandbox = Sandbox()
        self._is_loaded = False
        self._forking = futures.ThreadPoolExecutor(1, "grammar")
        self._processes: list[GrammarProcess] = []
        """Idle ones are in the order of their last use."""
        self._tenants: dict[tuple[int, str], Tenant] = {}
        self._tenant_of: dict[int, Tenant] = {}
        self._process_of: dict[Tenant, GrammarProcess] = {}
        self._turns: Turns = {}

    def prepare(self) -> None:
        """Packs the vocabulary. That holds the GIL for a while, so a worker does it before it serves."""
        self._vocabulary()

    def open(self, request_id: int, submission: int, source: str) -> Matcher:
        """A matcher at the start of a request's grammar. Its `followed` tells when that is compiled."""
        if not (tenant := self._tenants.get((submission, source))):
            tenant = self._tenants[submission, source] = Tenant(source, submission, self._turns)
        tenant.request_ids.add(request_id)
        self._tenant_of[request_id] = tenant
        matcher = Matcher(tenant.source, request_id, tenant.ask)
        matcher.follow([])
        return matcher

    def close(self, request_id: int) -> None:
        """Forgets a request that has ended, whether or not it had a grammar."""
        if not (tenant := self._tenant_of.pop(request_id, None)):
            return
        tenant.forget(request_id)
        if not tenant.request_ids:
            del self._tenants[tenant.submission, tenant.source]
            tenant.end_turn()
            self._evict(tenant)

    def exchange(self, deadline: float = 0) -> None:
        """Sends what matchers have asked, and settles the futures of those that have been answered.

        It waits for answers until `deadline`, by `time.monotonic`, but not twice for the same one.
        """
        if not self._tenants:
            return
        self._send()
        while calling := [process for process in self._processes if process.call]:
            is_expecting = any(process.is_prompt for process in calling)
            patience = max(0, deadline - time.monotonic()) if is_expecting else 0
            answered = _readable(calling, patience)
            for process in answered:
                self._receive(process)
            self._send()
            if not answered or not patience:
                break
        for process in self._processes:
            process.kill_if_silent()
            if deadline:
                process.is_prompt = False

    def wait(self, seconds: float) -> None:
        """Sleeps until `exchange` has something to do, or for so long."""
        if forks := [process.forked for process in self._processes if not process.forked.done()]:
            futures.wait(forks, seconds, futures.FIRST_COMPLETED)
        elif calling := [process for process in self._processes if process.call]:
            _readable(calling, seconds)

    def _send(self) -> None:
        if not self._turns:
            return
        asking: dict[GrammarProcess, list[Tenant]] = {}
        for tenant in list(self._turns):
            if tenant.causes:
                tenant.refuse_failed()
            if not tenant.asking:
                tenant.end_turn()
            elif process := self._process_of.get(tenant) or self._place(tenant):
                asking.setdefault(process, []).append(tenant)
        for process, tenants in asking.items():
            if process.forked.done() and not process.call:
                try:
                    process.send(tenants)
                except (UnavailableError, RuntimeError) as error:
                    for tenant in tenants:
                        tenant.fail_asking(str(error))
                    self._discard(process)

    def _receive(self, process: GrammarProcess) -> None:
        called = {tenant for tenant, _ in process.call}
        try:
            finished = process.receive()
        except SandboxError as error:
            self._blame(process, error)
            self._discard(process)
            return
        for tenant in called:
            if tenant.is_slow and tenant.request_ids and not process.is_private and self._has_private_room:
                tenant.needs_privacy = True
                self._evict(tenant)
                self._place(tenant)
        for tenant, matcher in finished:
            if matcher.request_id not in tenant.request_ids:
                continue
            if matcher.status.problem:
                matcher.followed.set_exception(GrammarError(GRAMMAR_FAILED + matcher.status.problem))
            else:
                matcher.followed.set_result(None)

    def _blame(self, process: GrammarProcess, error: SandboxError) -> None:
        call = list(process.call)
        process.take_back_call()
        request_ids = {matcher.request_id for _, matcher in call}
        for tenant in {tenant for tenant, _ in call}:
            if isinstance(error, SandboxLostError):
                tenant.losses += 1
                if tenant.losses >= _MAX_LOSSES:
                    tenant.fail_asking("the processes for grammars keep being killed; memory may be short")
            elif len(request_ids) > 1:
                tenant.goes_alone = True
            elif not process.is_private:
                tenant.needs_privacy = True
            else:
                tenant.causes |= dict.fromkeys(request_ids, f"{GRAMMAR_FAILED}it {error}")

    @property
    def _has_private_room(self) -> bool:
        return len([process for process in self._processes if process.is_private]) < _MAX_PRIVATE

    def _place(self, tenant: Tenant) -> GrammarProcess | None:
        if process := self._process_for(tenant):
            self._process_of[tenant] = process
            process.tenants.add(tenant)
        return process

    def _process_for(self, tenant: Tenant) -> GrammarProcess | None:
        if tenant.needs_privacy:
            return self._start(tenant) if self._has_private_room else None
        shared = [process for process in self._processes if not process.is_private]
        for process in shared:
            if process.source == tenant.source:
                return process
        if len(shared) == _MAX_SHARED:
            emptiest = min(shared, key=lambda process: len(process.tenants))
            if emptiest.tenants:
                return emptiest
            self._discard(emptiest)
        return self._start(tenant)

    def _start(self, tenant: Tenant) -> GrammarProcess:
        forked = self._forking.submit(self._fork, tenant.needs_privacy)
        process = GrammarProcess(tenant.source, tenant.needs_privacy, forked)
        self._processes.append(process)
        return process

    def _fork(self, is_private: bool) -> SandboxProcess:
        """Runs in a thread, since starting the sandbox takes about a second."""
        if not self._is_loaded:
            self._sandbox.load(MatcherHost, self._vocabulary())
            self._is_loaded = True
        process = self._sandbox.fork(_MEMORY_BYTES)
        if is_private:
            with suppress(SandboxError):  # Its first call will find that it has ended.
                process.call(MatcherHost.lower_priority, seconds=1)
        return process

    def _evict(self, tenant: Tenant) -> None:
        """Takes a tenant out of its process. An empty one stays only if it is small and at rest."""
        if not (process := self._process_of.pop(tenant, None)):
            return
        process.tenants.remove(tenant)
        if process.tenants:
            return
        if process.is_private or process.is_large or process.call:
            self._discard(process)
            return
        self._processes.remove(process)
        self._processes.append(process)
        idle = [each for each in self._processes if not each.tenants]
        if len(idle) > _MAX_IDLE:
            self._discard(idle[0])

    def _discard(self, process: GrammarProcess) -> None:
        self._processes.remove(process)
        process.close()
        for tenant in process.tenants:
            del self._process_of[tenant]


def _readable(processes: list[GrammarProcess], seconds: float) -> list[GrammarProcess]:
    poll = select.poll()
    by_descriptor = {process.fileno(): process for process in processes}
    for descriptor in by_descriptor:
        poll.register(descriptor, select.POLLIN)
    return [by_descriptor[descriptor] for descriptor, _ in poll.poll(1000 * seconds)]
