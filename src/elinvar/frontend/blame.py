"""Decides whether a request is what crashes workers.

There are two pieces of evidence: how the worker ended, and whose turn it was. A suspect runs in
forward passes of its own, its turns, and is blamed only for crashes that come during them.
"""

from dataclasses import dataclass

from elinvar.worker.launcher import Exit
from elinvar.worker.messages import Turn

# So many tokens of each sample show that a request has got past the place of a crash.
_CLEARING_TOKENS = 4
# A request is blamed for this many faults in its own turns.
_MAX_OWN_FAULTS = 2
# A kill may come from outside at any moment, so it counts only if it keeps coming at the same tokens.
_MAX_OWN_KILLS = 4
# Crashes in nobody's turn must not go on for ever either, while a request gets nowhere.
_MAX_UNEXPLAINED_FAULTS = 8
_MAX_UNEXPLAINED_CRASHES = 50


@dataclass(slots=True)
class CrashRecord:
    """What is known about one request from the crashes that it has been through."""

    num_faults: int = 0
    """Faults that it may have caused."""
    num_own_faults: int = 0
    num_own_kills: int = 0
    """Kills in a row during its turns, all at `killed_at`."""
    killed_at: range = range(0)
    """The positions that all those turns ran."""
    num_stalled_crashes: int = 0
    """Crashes that it may have caused, since it last got past the place of one."""
    num_stalled_faults: int = 0
    """The faults among them."""
    tokens_to_clear: int = 0

    def isolated_tokens(self, num_samples: int) -> int:
        """For how many tokens it runs in turns of its own on its next worker.

        One kill raises no suspicion. Each fault lengthens the time, since a request may crash workers
        a little later each time.
        """
        if not self.num_faults and self.num_stalled_crashes < 2:
            return 0
        return num_samples * int(_CLEARING_TOKENS ** min(max(1, self.num_faults), 8))

    def on_token(self) -> None:
        self.tokens_to_clear -= 1
        if self.tokens_to_clear == 0:
            self.num_stalled_crashes = 0
            self.num_stalled_faults = 0
            self.num_own_kills = 0

    def on_crash(self, worker_exit: Exit, own_turn: Turn | None, num_samples: int) -> str | None:
        """Notes a crash in its own turn or in nobody's. Returns why the request must fail, if it must."""
        self.tokens_to_clear = num_samples * _CLEARING_TOKENS
        self.num_stalled_crashes += 1
        if worker_exit.is_fault:
            self.num_faults += 1
            self.num_stalled_faults += 1
        if own_turn and (cause := self._on_own_crash(worker_exit, own_turn)):
            return cause
        if (
            self.num_stalled_faults >= _MAX_UNEXPLAINED_FAULTS
            or self.num_stalled_crashes >= _MAX_UNEXPLAINED_CRASHES
        ):
            return (
                f"{self.num_stalled_crashes} workers in a row were lost before this request could go on; "
                f"the last {worker_exit.how}"
            )
        return None

    def _on_own_crash(self, worker_exit: Exit, turn: Turn) -> str | None:
        if worker_exit.is_fault:
            self.num_own_faults += 1
            if self.num_own_faults < _MAX_OWN_FAULTS:
                return None
            return (
                f"this request keeps ending the worker process, which {worker_exit.how} "
                "while it ran nothing else"
            )
        shared = range(max(self.killed_at.start, turn.first), min(self.killed_at.stop, turn.last + 1))
        self.num_own_kills = self.num_own_kills + 1 if shared else 1
        self.killed_at = shared or range(turn.first, turn.last + 1)
        if self.num_own_kills < _MAX_OWN_KILLS:
            return None
        return (
            f"the worker {worker_exit.how} {_MAX_OWN_KILLS} times in a row at the same tokens of this "
            "request, while it ran nothing else; memory may be short"
        )
