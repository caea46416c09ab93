"""The weights and adapters that an engine has, and which of them a new request gets.

A request is bound to a `Variant` once. What has been replaced or unloaded stays until its last request
has ended, so an update never waits for a sequence, and never reaches one.
"""

import threading
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from elinvar.backend.base import Variant
from elinvar.errors import RequestError, SetupError
from elinvar.frontend.updates.snapshot import Snapshot
from elinvar.model.adapter import Adapter
from elinvar.model.loading.peft_config import MAX_RANK
from elinvar.request.events import EngineInfo
from elinvar.request.fingerprint import Fingerprint
from elinvar.worker.messages import WeightsSource

MAX_ADAPTERS = 1024
MAX_LORA_RANK = MAX_RANK


@dataclass(eq=False)
class WeightSet:
    source: WeightsSource
    snapshot: Snapshot | None = None
    """Holds the files that `source` names, unless they are the user's own."""
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    """It is unique even among servers, since it salts the prefix cache on disk."""
    info: EngineInfo = field(init=False)
    """Exists once a worker has loaded them."""


Item: TypeAlias = WeightSet | Adapter
AdapterNames: TypeAlias = str | Sequence[str | None] | None
"""A call's adapter, or one for each of its prompts."""


def key_of(item: Item) -> str:
    return item.key if isinstance(item, WeightSet) else item.digest


def remove_files(item: Item) -> None:
    if isinstance(item, WeightSet) and item.snapshot:
        threading.Thread(target=item.snapshot.remove).start()  # Large files take long to delete.


def local_key(key: str, first_weights: str) -> str:
    """An engine knows the weights that it started with by no key."""
    return "" if key == first_weights else key


def names_for_each(adapter: AdapterNames, count: int) -> list[str | None]:
    if adapter is None or isinstance(adapter, str):
        return [adapter] * count
    is_list = isinstance(adapter, list | tuple) and all(isinstance(name, str | None) for name in adapter)
    if not is_list or len(adapter) != count:
        raise RequestError("adapter", f"must be one name, or a list of {count} names or Nones")
    return list(adapter)


class Catalog:
    def __init__(self, weights: WeightSet) -> None:
        self.weights = weights
        """Those that new requests get."""
        self.names: dict[str, str] = {}
        """The digest of each adapter that requests may name."""
        self.default_adapter = ""
        """The digest for requests that name none, if the model was given as an adapter."""
        self.items: dict[str, Item] = {weights.key: weights}
        """All that workers must have, by key."""
        self._users: Counter[str] = Counter()

    def bind(self, adapter: str | None) -> Variant:
        """What a request that names this adapter, or none, would run on now."""
        if adapter is None:
            return Variant(self.weights.key, self.default_adapter)
        if not isinstance(adapter, str) or adapter not in self.names:
            loaded = ", ".join(map(repr, self.names))[:500] or "none"
            raise RequestError("adapter", f"{repr(adapter)[:200]} is not loaded; the adapters are: {loaded}")
        return Variant(self.weights.key, self.names[adapter])

    def fingerprint(self, variant: Variant) -> str:
        weights = self.items[variant.weights]
        assert isinstance(weights, WeightSet)
        plain = weights.info.fingerprint
        return str(Fingerprint.parse(plain).with_adapter(variant.adapter)) if variant.adapter else plain

    def fingerprints(self) -> dict[str, str]:
        """By the adapters' names."""
        return {name: self.fingerprint(self.bind(name)) for name in self.names}

    def hold(self, variant: Variant) -> None:
        for key in variant:
            self._users[key] += 1

    def release(self, variant: Variant) -> bool:
        """Returns whether `take_unused` may have something."""
        for key in variant:
            self._users[key] -= 1
        return len(self.items) > 1 and not all(self._users[key] for key in variant)

    def check_name(self, name: str, adapter: Adapter, replace: bool) -> None:
        """Raises unless `put_adapter` may follow."""
        if self.names.get(name, adapter.digest) != adapter.digest and not replace:
            raise SetupError(f"another adapter is loaded as {name!r}; unload it first, or ask to replace it")
        if name not in self.names and len(self.names) >= MAX_ADAPTERS:
            raise SetupError(f"{MAX_ADAPTERS} adapters are loaded, which is the most; unload one first")

    def put_adapter(self, name: str | None, adapter: Adapter) -> None:
        """Without a name, it is the default."""
        self.items.setdefault(adapter.digest, adapter)
        if name is None:
            self.default_adapter = adapter.digest
        else:
            self.names[name] = adapter.digest

    def remove_adapter(self, name: str) -> None:
        self.bind(name or "")
        del self.names[name]

    def put_weights(self, weights: WeightSet) -> None:
        self.items[weights.key] = weights
        self.weights = weights

    def take_unused(self) -> list[Item]:
        """Forgets what no request has, and no new one can get."""
        offered = {self.weights.key, self.default_adapter, *self.names.values()}
        unused = [key for key in self.items if key not in offered and not self._users[key]]
        for key in unused:
            del self._users[key]
        return [self.items.pop(key) for key in unused]
