"""Updates for an engine in the caller's own process."""

import threading

from elinvar.checkpoint.confinement import ANYWHERE
from elinvar.frontend.updates.adapters import FoundModel, check_updatable, take_adapter
from elinvar.frontend.updates.catalog import Catalog, WeightSet, local_key
from elinvar.frontend.updates.tensors import Source
from elinvar.frontend.updates.weights import naming_origin, take_weights
from elinvar.model.adapter import Adapter
from elinvar.worker.build import Built
from elinvar.worker.messages import WeightsSource


class LocalUpdater:
    """Other threads go on stepping while one loads. `engine_lock` guards the engine and the catalog."""

    def __init__(self, found: FoundModel, built: Built, engine_lock: threading.Condition) -> None:
        first = WeightSet(WeightsSource(found.model))
        first.info = built.engine.info
        self.catalog = Catalog(first)
        self.first_weights = first.key
        self._folder = found.folder
        self._options = found.options
        self._engine, self._variants = built
        self._engine_lock = engine_lock
        self._lock = threading.Lock()
        for name, path in found.adapters.items():
            self.load_adapter(name, path, None, replace=False)

    def load_adapter(self, name: str | None, source: Source, config: object, replace: bool) -> None:
        check_updatable(self._folder, self._options, "LoRA adapters")
        catalog = self.catalog
        with self._lock:
            adapter = take_adapter(
                source, config, self._folder, self._options, catalog.weights.info, ANYWHERE
            )
            if name is not None:
                catalog.check_name(name, adapter, replace)
            with self._engine_lock:
                is_new = adapter.digest not in catalog.items
                if not is_new:
                    catalog.put_adapter(name, adapter)
            if is_new:
                try:
                    self._variants.add_adapter(adapter)
                except BaseException:
                    self._variants.drop_adapter(adapter.digest)
                    raise
            with self._engine_lock:
                # No worker is ever started again here, so the matrices need not be kept twice.
                catalog.put_adapter(name, Adapter(adapter.digest, {}))
                self.drop_unused()

    def unload_adapter(self, name: str) -> None:
        with self._lock, self._engine_lock:
            self.catalog.remove_adapter(name)
            self.drop_unused()

    def update_weights(self, source: Source) -> None:
        check_updatable(self._folder, self._options, "new weights")
        with self._lock:
            weights = take_weights(source, self._folder, self._options, self._engine.info, ANYWHERE, None)
            assert weights.snapshot
            try:
                with naming_origin(weights.snapshot, source):
                    weights.info = self._variants.add_weights(weights.key, weights.source)
                    weights.snapshot.check_unchanged()
            except BaseException:
                self._variants.drop_weights(weights.key)
                raise
            finally:
                weights.snapshot.remove()
            with self._engine_lock:
                self.catalog.put_weights(weights)
                self.drop_unused()

    def drop_unused(self) -> None:
        """The caller holds `engine_lock`."""
        for item in self.catalog.take_unused():
            if isinstance(item, WeightSet):
                self._engine.discard_prefixes()
                self._variants.drop_weights(local_key(item.key, self.first_weights))
            else:
                self._engine.discard_prefixes(item.digest)
                self._variants.drop_adapter(item.digest)
