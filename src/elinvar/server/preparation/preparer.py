"""Runs all that reads a client's bytes in sandbox processes: parsing, rendering, tokenizing, grammars.

So the event loop does none of it, and no input can crash the server, or take more than its share.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

from elinvar.errors import RequestError
from elinvar.sandbox import Sandbox, SandboxError
from elinvar.sandbox.pool import SandboxPool
from elinvar.server.limits import Limits
from elinvar.server.preparation import decompression  # noqa: F401  The fork server imports it once, here.
from elinvar.server.preparation.served_model import ServedModel

_P = ParamSpec("_P")
_T = TypeVar("_T")

Reader: TypeAlias = Callable[Concatenate[ServedModel, bytes | bytearray, _P], _T]
"""A module's function that turns a body into what its route needs. Its result must hold little else."""

LARGE_BODY_BYTES = 1 << 16
# A body gets --max-prepare-seconds once, and again for each so many bytes.
_BYTES_PER_ALLOWANCE = 1 << 20
_FLAGS = {"time": " (--max-prepare-seconds)", "memory": " (--max-request-mb)"}


class Preparer:
    def __init__(self, limits: Limits, warm_up: Callable[[], None]) -> None:
        """`warm_up` runs in the fork server, and does there what each new process would otherwise repeat."""
        self._limits = limits
        self._warm_up = warm_up
        self._sandbox = Sandbox()
        self._pool = SandboxPool(self._sandbox, limits.max_request_bytes)

    async def launch(self) -> None:
        """Starts the fork server. It needs no model yet, so it can start while that loads."""
        await asyncio.to_thread(self._sandbox.load, self._warm_up)

    async def load(self, models: Mapping[str, ServedModel]) -> None:
        await asyncio.to_thread(self._sandbox.load, _warmed, self._warm_up, models)

    async def run(
        self,
        names: tuple[str, str],
        reader: Reader[_P, _T],
        data: bytes | bytearray,
        /,
        *arguments: _P.args,
        **named: _P.kwargs,
    ) -> _T:
        """The reader's result, for the model of the first name, under the second: its own or an adapter's.

        Cancelling this kills its process.
        """
        seconds = self._limits.max_prepare_seconds * (1 + len(data) / _BYTES_PER_ALLOWANCE)
        try:
            result: _T = await self._pool.run(
                _read,
                names,
                reader,
                data,
                arguments,
                named,
                seconds=seconds,
                is_heavy=len(data) > LARGE_BODY_BYTES,
            )
        except SandboxError as error:
            raise RequestError(error.subject or "body", f"{error}{_FLAGS.get(error.cause, '')}") from None
        return result

    def close(self) -> None:
        self._pool.close()


def _warmed(warm_up: Callable[[], None], models: Mapping[str, ServedModel]) -> Mapping[str, ServedModel]:
    warm_up()
    for model in models.values():
        with suppress(RequestError):
            model.input_processor.templates.choose(has_tools=False)
    return models


def _read(
    models: Mapping[str, ServedModel],
    names: tuple[str, str],
    reader: Any,
    data: bytes | bytearray,
    arguments: Any,
    named: Any,
) -> Any:
    model, name = names
    return reader(models[model].for_request(name, len(data)), data, *arguments, **named)
