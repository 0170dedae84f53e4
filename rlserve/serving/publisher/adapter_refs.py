"""The publisher's adapters as bytes: which are fit to serve, and a reference to each in the object store."""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from cachetools import LRUCache

from rlserve.config import ServeConfig
from rlserve.errors import GoneError, RLServeError, StorageError, TooLargeError
from rlserve.lora.runtime import check_weights
from rlserve.lora.table import LayerTable
from rlserve.protocol.messages import PackedWeights, Version
from rlserve.serving import rpc
from rlserve.serving.publisher.resident import Resident
from rlserve.serving.publisher.store import Store
from rlserve.weights.value import DTYPES, Weights


class AdapterRefs:
    """Workers read the object that the trainer put. If the trainer dies, so does that, and the disk's copy is put."""

    def __init__(self, store: Store, table: LayerTable, config: ServeConfig, resident: Resident) -> None:
        self._store = store
        self.resident = resident
        self._table = table
        self._config = config
        self._refs: LRUCache[str, Any] = LRUCache(config.max_cpu_loras)
        self._damaged: dict[tuple[str, int], RLServeError] = {}
        self._loading = asyncio.Lock()

    def validate(self, weights: Weights) -> None:
        """Refuses all that a worker would refuse later."""
        config = self._config
        if weights.full:  # whoever packed its buckets has looked for NaN, while each tensor was in the CPU's cache
            self._table.check(weights)
            return
        if weights.nbytes > (limit := config.max_adapter_bytes):
            raise TooLargeError(f"the adapter has {weights.nbytes:,} bytes; max_adapter_bytes is {limit:,}")
        lora_dtype = DTYPES[config.lora_dtype] if config.lora_dtype else None
        slot_rank = config.max_lora_rank if config.compile else None
        check_weights(weights, self._table, lora_dtype, slot_rank, config.max_device_lora_bytes)
        weights.check_finite()

    def verify(self, versions: Iterable[Version]) -> None:
        for version in versions:
            try:
                self.validate(self._store.read(version))
            except RLServeError as error:
                self._mark(version, error)

    async def verify_shards(self, versions: Iterable[Version]) -> None:
        """Full weights take too long to read for a start to wait. A request that comes first checks them itself."""
        for version in versions:
            if version.full and self.damage(version) is None:
                buckets = self._store.read_buckets(version)
                try:
                    while await asyncio.to_thread(next, buckets, None):
                        pass
                except StorageError as error:
                    if self._store.folder(version).exists():  # or it was freed meanwhile
                        self._mark(version, error)

    def _mark(self, version: Version, error: RLServeError) -> None:
        message = error.message
        if not isinstance(error, StorageError | GoneError):
            message = f"the stored version {version.version} of {version.name} doesn't fit this service: {message}"
        self._damaged[version.name, version.version] = (GoneError if isinstance(error, GoneError) else StorageError)(
            message
        )
        rpc.log.error(message)

    def damage(self, version: Version) -> str | None:
        error = self._damaged.get((version.name, version.version))
        return None if error is None else error.message

    def require(self, version: Version) -> None:
        if error := self._damaged.get((version.name, version.version)):
            raise type(error)(f"{error.message}. Publish it again")

    @contextlib.contextmanager
    def noting_damage(self, version: Version) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            self._mark(version, error)
            raise

    def keep(self, version: Version, ref: Any) -> None:
        self._refs[version.digest] = ref

    def cached(self, version: Version) -> Any:
        return self._refs.get(version.digest)

    async def reference(self, version: Version, lost: str | None) -> Any:
        async with self._loading:  # all workers ask at once, and one read serves them
            ref = self.cached(version)
            if ref is None or (lost and ref.hex() == lost):
                if version.full and (whole := self.resident.whole(version)):
                    weights = Weights(whole=whole)
                else:
                    with self.noting_damage(version):
                        weights = await asyncio.to_thread(self._store.read, version)
                self.keep(version, ref := await rpc.put(PackedWeights.of(weights)))
            return ref

    def forget_others(self, held: list[Version]) -> bool:
        """Gives whether any bytes were let go."""
        unused = self._refs.keys() - {version.digest for version in held}
        for digest in unused:
            del self._refs[digest]
        for key in self._damaged.keys() - {(version.name, version.version) for version in held}:
            del self._damaged[key]
        return bool(unused)
