"""Updates for an engine whose workers are other processes."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from elinvar.checkpoint.confinement import Confinement
from elinvar.frontend.client import EngineClient
from elinvar.frontend.updates.adapters import check_updatable, take_adapter
from elinvar.frontend.updates.catalog import Item, key_of, remove_files
from elinvar.frontend.updates.holdings import on_survivors
from elinvar.frontend.updates.tensors import Source
from elinvar.frontend.updates.weights import naming_origin, take_weights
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
            weights = await asyncio.to_thread(
                take_weights,
                source,
                client.folder,
                client.options,
                self._confinement,
                client.catalog.weights.info,
            )
            with naming_origin(weights.snapshot, source):
                async with self._adding(weights):
                    client.catalog.put_weights(weights)
        client.log(logging.INFO, f"New weights, with the same tokenizer and template: {client.fingerprint()}")

    async def keep_first_weights(self) -> None:
        """Copies them if they lie where a trainer writes, so that a new worker can still load them."""
        client = self._client
        folder = client.folder
        is_updatable = client.options.device != "cuda" and client.input_processor.info.task == "generate"
        if is_updatable and self._confinement.allows(folder.root):
            copy = await asyncio.to_thread(
                take_weights,
                folder.root,
                folder,
                client.options,
                self._confinement,
                client.catalog.weights.info,
            )
            client.catalog.weights.source = copy.source
            client.catalog.weights.snapshot = copy.snapshot

    async def reset_prefix_cache(self) -> None:
        replicas = self._client.ready_replicas
        await on_survivors(replica.holdings.call(messages.ResetPrefixCache()) for replica in replicas)

    @asynccontextmanager
    async def _adding(self, item: Item) -> AsyncIterator[None]:
        """Adds an item to every replica, or raises. The block must catalog it without waiting."""
        client = self._client
        client.adding = item
        try:
            await client.load()
            while (lacking := client.lacking(item)) or client.state != "loaded":
                additions = (replica.holdings.add(item) for replica in lacking)
                if failure := next(
                    filter(None, await asyncio.gather(*additions, return_exceptions=True)), None
                ):
                    raise failure
                await client.load()
            yield
        finally:
            client.adding = None
            if key_of(item) not in client.catalog.items:
                remove_files(item)
            client.drop_unused()
