"""Requests take turns at the object store when their whole tensors don't all fit into it.

They wait here, before they are dispatched. A share that waited on a replica would keep out the very shares that must
finish to make room for it.
"""

import asyncio
import contextlib
import time
from typing import NamedTuple

from rlserve.errors import ObjectStoreFullError, TooLargeError, UnavailableError
from rlserve.protocol.versions import Version
from rlserve.serving.publisher.adapter_refs import AdapterRefs
from rlserve.serving.publisher.versions import Versions
from rlserve.serving.publisher.whole.resident import ROOM_WAIT
from rlserve.waiting import spawn

_POLL = 10.0  # seconds after which the ingress is told to ask again


class _Waiter(NamedTuple):
    versions: list[Version]  # those with whole tensors
    outcome: asyncio.Future[Exception | None]


class Turns:
    def __init__(self, refs: AdapterRefs, versions: Versions) -> None:
        self._refs = refs
        self._resident = refs.resident
        self._versions = versions
        self._waiters: dict[tuple[str, ...], _Waiter] = {}  # by their leases, oldest first

    def is_ready(self, version: Version | None) -> bool:
        """Whether a request needs no turn. While any waits, those for versions that could make room queue behind it."""
        if version is None or not (version.whole_tensors and version.durable):
            return True
        return self._resident.has(version) and not self._waiters

    async def take(self, leases: dict[str, Version]) -> bool:
        """Gives whether the request may be dispatched. It keeps its place for as long as its leases last."""
        if (waiter := self._waiters.get(key := tuple(leases))) is None:
            if not self._waiters:
                spawn(self._serve())
            wanted = [each for each in leases.values() if each.whole_tensors]
            waiter = self._waiters[key] = _Waiter(wanted, asyncio.get_running_loop().create_future())
            self._resident.waiting.update(key)
        done, _ = await asyncio.wait([waiter.outcome], timeout=_POLL)
        if done and (error := waiter.outcome.result()):
            raise error
        return bool(done)

    async def _serve(self) -> None:
        while self._waiters:
            key, first = next(iter(self._waiters.items()))
            try:
                await self._bring_in(key, first.versions)
            except Exception as error:
                self._let_go(key, error)
                continue
            self._let_go(key)
            # All whose weights are in the store go with it, so that one read from the disk serves many requests.
            for key, waiter in list(self._waiters.items()):
                if all(map(self._resident.has, waiter.versions)):
                    self._let_go(key)

    def _let_go(self, key: tuple[str, ...], error: Exception | None = None) -> None:
        self._resident.waiting.difference_update(key)
        self._waiters.pop(key).outcome.set_result(error)

    async def _bring_in(self, leases: tuple[str, ...], versions: list[Version]) -> None:
        with contextlib.ExitStack() as stack:
            for version in versions:
                stack.enter_context(self._resident.using(version.digest))
            for version in versions:
                with self._refs.noting_damage(version):
                    await self._load(leases, version)

    async def _load(self, leases: tuple[str, ...], version: Version) -> None:
        sizes = await self._resident.bucket_sizes(version)
        deadline = time.monotonic() + ROOM_WAIT
        while any(lease in self._versions.leases for lease in leases):
            with contextlib.suppress(ObjectStoreFullError):  # an upload has taken the room meanwhile
                if self._resident.make_room(sizes):
                    await self._resident.load(version)
                    return
            if self._resident.room_may_come():
                deadline = time.monotonic() + ROOM_WAIT
            elif time.monotonic() > deadline:
                raise TooLargeError(self._resident.no_room())
            await asyncio.sleep(0.05)
        raise UnavailableError(f"the request's lease ended while it waited for room for {version.name}")
