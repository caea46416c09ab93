"""A worker's side of updates and pauses. Loading happens in a thread, so that steps go on meanwhile."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial

from elinvar.engine.base import BaseEngine
from elinvar.errors import ElinvarError
from elinvar.model.adapter import Adapter, LoraModule
from elinvar.request.events import EngineInfo
from elinvar.worker import messages
from elinvar.worker.messages import Control, Done, Report
from elinvar.worker.variants import Variants

_log = logging.getLogger(__name__)


class Controls:
    def __init__(
        self,
        engine: BaseEngine,
        variants: Variants,
        send: Callable[[Report], None],
        beating: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.is_paused = False
        self._engine = engine
        self._variants = variants
        self._send = send
        self._beating = beating
        self._arriving: dict[str, dict[str, LoraModule]] = {}
        """The modules so far of each adapter whose last piece has yet to come."""
        self._thread = ThreadPoolExecutor(1, "updates")
        """It is one, so that drops and additions keep their order."""

    def handle(self, control: Control) -> None:
        """Is called between steps."""
        variants = self._variants
        work: Callable[[], EngineInfo | None] | None = None
        match control.action:
            case messages.AddWeights(key, source):
                work = partial(variants.add_weights, key, source)
            case messages.DropWeights(key, was_used):
                if was_used:
                    self._engine.discard_prefixes()
                work = partial(variants.drop_weights, key)
            case messages.AddAdapter(piece, is_last):
                self._arriving.setdefault(piece.digest, {}).update(piece.modules)
                if is_last:
                    work = partial(
                        variants.add_adapter, Adapter(piece.digest, self._arriving.pop(piece.digest))
                    )
            case messages.DropAdapter(digest):
                self._arriving.pop(digest, None)
                self._engine.discard_prefixes(digest)
                work = partial(variants.drop_adapter, digest)
            case messages.SetPaused(is_paused):
                self.is_paused = is_paused
            case messages.ResetPrefixCache():
                self._engine.discard_prefixes()
        if work:
            self._thread.submit(self._run, work, control.call_id)
        elif control.call_id is not None:
            self._send(Done(control.call_id))

    def _run(self, work: Callable[[], EngineInfo | None], call_id: int | None) -> None:
        info = None
        refusal = None
        try:
            with self._beating():
                info = work()
        except ElinvarError as error:
            refusal = str(error)
        except Exception as error:
            _log.exception("An update failed unexpectedly: %r", error)
            refusal = "the update failed unexpectedly; the log has the cause"
        if call_id is not None:
            self._send(Done(call_id, info, refusal))
