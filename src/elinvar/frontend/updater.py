"""Updates for an engine whose workers are other processes."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from elinvar.checkpoint.confinement import ANYWHERE, Confinement
from elinvar.frontend.client import EngineClient
from elinvar.frontend.updates.adapters import check_updatable, take_adapter
from elinvar.frontend.updates.catalog import Item, WeightSet, key_of, remove_files
from elinvar.frontend.updates.holdings import on_survivors
from elinvar.frontend.updates.snapshot import Snapshot
from elinvar.frontend.updates.tensors import Source
from elinvar.frontend.updates.weights import naming_origin, take_weights
from elinvar.model.adapter import Adapter
from elinvar.request.options import adapter_name
from elinvar.worker import messages


class Updater:
    """Updates take turns. Each is added to every replica first, and only then do new requests get it."""

    def __init__(self, client: EngineClient, root: Path | None = None) -> None:
        """With a `root`, only paths inside that are read."""
        self._client = client
        self._confinement = Confinement(root)
        self._lock = asyncio.Lock()

    async def load_adapter(self, name: str, source: Source, config: object, replace: bool) -> None:
        client = self._client
        name = adapter_name(name)
        check_updatable(client.folder, client.options, "LoRA adapters")
        async with self._lock:
            info = client.catalog.weights.info
            adapter = await asyncio.to_thread(
                take_adapter, source, config, client.folder, client.options, info, self._confinement
            )
            client.catalog.check_name(name, adapter, replace)
            async with self._adding(adapter):
                client.catalog.put_adapter(name, adapter)
        client.log(logging.INFO, f"Loaded the adapter {name!r}: {client.fingerprint(name)}")

    async def unload_adapter(self, name: str) -> None:
        async with self._lock:
            self._client.catalog.remove_adapter(name)
            self._client.drop_unused()
        self._client.log(logging.INFO, f"Unloaded the adapter {name!r}")

    async def update_weights(self, source: Source) -> None:
        client = self._client
        check_updatable(client.folder, client.options, "new weights")
        async with self._lock:
            weights, snapshot = await self._take_weights(source)
            with naming_origin(snapshot, source):
                async with self._adding(weights, meanwhile=snapshot.copy_linked):
                    snapshot.check_unchanged()
                    client.catalog.put_weights(weights)
        client.log(logging.INFO, f"New weights, with the same tokenizer and template: {client.fingerprint()}")

    async def keep_first_weights(self) -> None:
        """Copies them if they lie where a trainer writes, so that a new worker can still load them."""
        client = self._client
        first = client.catalog.weights
        is_updatable = client.options.device != "cuda" and first.info.task == "generate"
        if is_updatable and self._confinement.allows(client.folder.root):
            # The operator has named these, so their links may lead anywhere.
            copy, snapshot = await self._take_weights(client.folder.root, is_trusted=True)
            await asyncio.to_thread(snapshot.copy_linked)
            first.source = copy.source
            first.snapshot = snapshot

    async def reset_prefix_cache(self) -> None:
        replicas = self._client.ready_replicas
        await on_survivors(replica.holdings.call(messages.ResetPrefixCache()) for replica in replicas)

    async def _take_weights(self, source: Source, is_trusted: bool = False) -> tuple[WeightSet, Snapshot]:
        client = self._client
        confinement = ANYWHERE if is_trusted else self._confinement
        # A cluster's other machines see only the folder that is shared with the trainer.
        parent = self._confinement.root if client.options.ray_address is not None else None
        info = client.catalog.weights.info
        weights = await asyncio.to_thread(
            take_weights, source, client.folder, client.options, info, confinement, parent
        )
        assert weights.snapshot
        return weights, weights.snapshot

    @asynccontextmanager
    async def _adding(self, item: Item, meanwhile: Callable[[], None] | None = None) -> AsyncIterator[None]:
        """Adds an item to every replica, or raises. The block must catalog it without waiting."""
        client = self._client
        client.adding = item
        try:
            # An adapter has been checked here, so a model that has left memory need not come back for it.
            if isinstance(item, Adapter) and not client.is_resident:
                yield
                return
            await client.load()
            side_work = [asyncio.to_thread(meanwhile)] if meanwhile else []
            while (lacking := client.lacking(item)) or side_work or client.state != "loaded":
                additions = [*(replica.holdings.add(item) for replica in lacking), *side_work]
                side_work = []
                # All must have ended before any is undone.
                errors = await asyncio.gather(*additions, return_exceptions=True)
                if failure := next(filter(None, errors), None):
                    raise failure
                await client.load()
            yield
        finally:
            client.adding = None
            if key_of(item) not in client.catalog.items:
                remove_files(item)
            client.drop_unused()
