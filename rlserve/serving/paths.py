"""Adapters that a request names by path. They must lie under `lora_dirs`, and are published when they change."""

import asyncio
import contextlib
import os
import re
from collections.abc import Awaitable, Callable, Hashable, Sequence
from pathlib import Path

from cachetools import LRUCache

from rlserve.config import ServeConfig
from rlserve.errors import ConflictError, ForbiddenError, GoneError, InvalidRequestError, NotFoundError, StorageError
from rlserve.lora.formats import adapter_files
from rlserve.lora.formats.locations import file_signature
from rlserve.protocol.api import PublisherApi
from rlserve.protocol.messages import Admitted, Lora, PackedWeights, Version, check_name
from rlserve.serving import rpc
from rlserve.serving.uploads import uploaded
from rlserve.waiting import retry, retry_change
from rlserve.weights.value import Weights

_SETTLE = 2.0  # seconds for which a file must be unchanged before its signature is trusted


def allowed(path: str, roots: Sequence[Path]) -> Path:
    """Finds the path under one of the roots. Its errors never reveal whether a file exists outside them."""
    real_roots = [Path(os.path.realpath(root)) for root in roots]
    if not real_roots or "\0" in path:
        raise ForbiddenError("this service loads no adapter by that path; see --lora-dirs", "local_path")
    given = [root / path for root in real_roots]  # an absolute path stays as it is
    found = next((each for each in given if os.path.exists(each)), given[0])

    def check(*files: Path) -> None:
        if not all(any(Path(os.path.realpath(each)).is_relative_to(root) for root in real_roots) for each in files):
            raise ForbiddenError(f"{path!r} is outside --lora-dirs, or links out of it", "local_path")

    check(found)
    if not os.path.exists(found):
        raise NotFoundError(f"there is no adapter at {path!r}", "local_path")
    check(*filter(None, adapter_files(found)))
    return found


class PathAdapters:
    def __init__(
        self, config: ServeConfig, publisher: PublisherApi, read: Callable[[Path], Awaitable[Weights]]
    ) -> None:
        self._config = config
        self._publisher = publisher
        self._read = read
        self._known: LRUCache[Hashable, Version] = LRUCache(256)  # by the files' signature

    async def admit(self, key: str, lora: Lora, given: str) -> Admitted:
        """Leases the version that the path holds, and first publishes it if its files have changed."""
        if lora.version is not None:
            raise InvalidRequestError("give a version or a local_path, not both", "lora")
        path = allowed(given, self._config.lora_dirs)
        name = lora.name or re.sub(r"[^A-Za-z0-9._-]", "-", path.name).lstrip("._-")[:128]
        lora = lora.model_copy(update={"name": check_name(name)})
        timeout = self._config.request_timeout

        seen = (name, lora.int_id, signature) if (signature := file_signature(path, _SETTLE)) else None
        if (known := self._known.get(seen)) and lora.digest in (None, known.digest):
            exact = lora.model_copy(update={"version": known.version, "digest": known.digest})
            with contextlib.suppress(ConflictError, GoneError, NotFoundError, StorageError):
                return await retry(lambda: self._publisher.admit(key, exact), timeout, "the publisher")
        weights = await self._read(path)
        digest = await asyncio.to_thread(lambda: weights.digest)
        packed = [await rpc.put(PackedWeights.of(weights))]

        async def publish_and_admit() -> Admitted:
            async with uploaded(self._publisher, weights):
                return await self._publisher.admit_path(key, lora, packed, str(path))

        admitted = await retry_change(publish_and_admit, timeout, "the publisher")
        # A retry keeps its first attempt's version, which may not be what the path holds.
        if (
            seen
            and admitted.version
            and admitted.version.digest == digest
            and file_signature(path, _SETTLE) == signature
        ):
            self._known[seen] = admitted.version
        return admitted
