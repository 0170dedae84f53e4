"""The replicas that Serve routes to, and which of them may be given work."""

import asyncio
from collections.abc import Callable, Collection

from rlserve.errors import DeadlineError, RLServeError
from rlserve.protocol.api import WorkerApi
from rlserve.serving import rpc
from rlserve.serving.dispatch.replicas import ReplicaLoad
from rlserve.waiting import spawn, within

_PROBE_SECONDS = 3.0
_PAUSE = 0.25
_START_SECONDS = 60.0


class ReplicaPool:
    def __init__(
        self, workers: WorkerApi, routable: Callable[[], Collection[str]], changed: Callable[[ReplicaLoad], None]
    ) -> None:
        """`changed` hears of each replica that has come, left, fallen silent or answered again."""
        self._workers = workers
        self._routable = routable
        self._changed = changed
        self._present: dict[str, ReplicaLoad] = {}  # least recently used first
        self._leaving: list[ReplicaLoad] = []  # they may still finish what they have
        self._asking: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return len(self._present)

    def usable(self) -> list[ReplicaLoad]:
        return [replica for replica in self._present.values() if not replica.resting]

    def busy(self) -> list[ReplicaLoad]:
        return [replica for replica in (*self._present.values(), *self._leaving) if replica.runs]

    def can_be_read(self, replica: str) -> bool:
        """What a replica has put into the object store dies with it."""
        return replica in self._present and not self._present[replica].silent

    def used(self, replica: ReplicaLoad) -> None:
        self._present[replica.id] = self._present.pop(replica.id)

    def refresh(self, now: float) -> None:
        routable = dict.fromkeys(self._routable())
        self._leaving = [replica for replica in self._leaving if replica.runs]
        for name in [name for name in self._present if name not in routable]:
            self._leaving.append(replica := self._present.pop(name))
            replica.left_at = now
            self._changed(replica)
        for name in routable:
            if name not in self._present:
                self._present[name] = ReplicaLoad(name)
                self._changed(self._present[name])

    def ask_for_a_replica(self, wanted: bool) -> None:
        """Serve starts the first replica only for a call that waits in its own router."""
        if wanted and not self._present and (self._asking is None or self._asking.done()):
            self._asking = spawn(self._wait_for_a_replica())
        elif not wanted and self._asking is not None:
            self._asking.cancel()
            self._asking = None

    async def _wait_for_a_replica(self) -> None:
        try:
            await within(_START_SECONDS, "a replica", self._workers.probe(prefer=None))
        except RLServeError:
            await asyncio.sleep(_PAUSE)

    def rest(self, replica: ReplicaLoad) -> None:
        """Gives it no work until it has nothing late, and answers a probe."""
        replica.resting = True
        self.probe(replica)

    def probe(self, replica: ReplicaLoad) -> None:
        if not replica.probing and replica.left_at is None:
            replica.probing = True
            spawn(self._probe(replica))

    async def _probe(self, replica: ReplicaLoad) -> None:
        try:
            if not replica.resting:
                await self._probe_once(replica)
            while replica.resting and replica.left_at is None:
                await asyncio.sleep(_PAUSE)
                self.refresh(asyncio.get_running_loop().time())  # nobody else does while the service is idle
                if replica.left_at is not None:
                    break
                was_silent = replica.silent
                if await self._probe_once(replica) and (was_silent or not replica.computing):
                    replica.resting = replica.silent = False
                    replica.requests_at_death = 0
                    replica.progressed(replica.probed_at)
                    self._changed(replica)
        finally:
            replica.probing = False

    async def _probe_once(self, replica: ReplicaLoad) -> bool:
        """Gives whether it can serve."""
        try:
            reply = await within(_PROBE_SECONDS, "a replica", self._workers.probe(prefer=replica.id))
            answered = reply.replica == replica.id  # Serve turns to another if it can't reach this one
        except DeadlineError:
            answered = False
        except RLServeError:
            replica.resting = True
            return False
        finally:
            replica.probed_at = asyncio.get_running_loop().time()
        if answered:
            replica.computing = reply.computing and bool(replica.runs)
        elif not replica.silent and replica.left_at is None:
            rpc.log.warning(f"replica {replica.id} doesn't answer, so others take its work")
            replica.resting = replica.silent = True
            self._changed(replica)
        return answered
