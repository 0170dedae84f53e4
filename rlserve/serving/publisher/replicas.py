"""How replicas follow the publisher: each keeps a long poll open, which sends its report and returns any change.

`Follower` is a replica's end of that. `ReplicaTracker` is the publisher's: who is alive, and who has acted on a change.
"""

import abc
import asyncio
import contextlib
import os
import time
import uuid
from collections import deque
from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import serve

from rlserve.config import ServeConfig
from rlserve.errors import DeadlineError, RLServeError
from rlserve.protocol.api import PublisherApi
from rlserve.protocol.messages import Cursor, DesiredState, Version, WorkerReport
from rlserve.protocol.replies import Incident, Mode, ReplicaDetails, ReplicaHealth, ReplicaStatus
from rlserve.serving import ray_internals, rpc
from rlserve.serving.launch.placement import this_node
from rlserve.waiting import Signal, retry, spawn, within

_SILENCE = 30.0  # seconds after which a replica that answers nothing counts as gone
PUBLISHER_TIMEOUT = 120.0  # seconds for which a replica retries a call to the publisher


class Follower(abc.ABC):
    """The base class of workers and reward replicas. `reward` is the reward's name, or None for a worker."""

    def __init__(self, config: ServeConfig, publisher: Any, secrets: dict[str, str], reward: str | None = None) -> None:
        os.environ.update(secrets)
        ray_internals.keep_replica_private()
        self._config = config
        self._publisher = rpc.stub(PublisherApi, ray_internals.direct(publisher))
        self._reward_name = reward
        self._id = serve.get_replica_context().replica_id.unique_id
        self._actor = str(ray.get_runtime_context().get_actor_name())
        self._node = this_node()
        self._cursor: Cursor | None = None
        self._following: asyncio.Task[None] | None = None

    @abc.abstractmethod
    def _report(self, details: ReplicaDetails) -> WorkerReport:
        """Builds this replica's report. `details` already has its node, process id and rank."""

    @abc.abstractmethod
    async def _apply(self, desired: DesiredState) -> None:
        """Acts on the publisher's answer to a poll. The next poll's cursor confirms that this has finished."""

    @abc.abstractmethod
    def _fail(self, reason: str) -> None:
        """Makes the health check fail, so that Serve replaces this replica."""

    async def _poll(self) -> DesiredState:
        """Waits for a change after `_cursor`. Without a cursor, it returns at once."""

        def report_and_wait() -> Awaitable[DesiredState | None]:
            rank = serve.get_replica_context().rank
            details = ReplicaDetails(node=self._node["NodeID"], pid=os.getpid(), rank=rank.rank if rank else None)
            return self._publisher.poll(self._report(details), self._actor, self._reward_name)

        while (desired := await retry(report_and_wait, PUBLISHER_TIMEOUT, "the publisher")) is None:
            pass
        return desired

    async def _act_on(self, desired: DesiredState) -> None:
        await self._apply(desired)
        self._cursor = desired.cursor

    async def _follow(self) -> None:
        while True:
            try:
                await self._act_on(await self._poll())
            except RLServeError as error:
                rpc.log.warning(f"following the publisher: {error}")
                await asyncio.sleep(1)
            except Exception as error:  # for example, the device has no memory for waking
                rpc.log.exception("following the publisher")
                self._fail(f"the replica failed: {error!r}")
                await asyncio.sleep(1)

    async def _leave(self, failure: str | None) -> None:
        if self._following is not None:
            self._following.cancel()
        with contextlib.suppress(RLServeError):
            await within(1, "the publisher", self._publisher.leave(self._id, failure))


@dataclass
class _Tracked:
    report: WorkerReport
    actor: str  # the name of its Ray actor
    due: float  # when its next poll should have arrived
    probing: bool = False
    heard_at: float = field(default_factory=time.monotonic)

    @property
    def silent(self) -> bool:
        """Whether its poll is late, and it doesn't even answer Ray."""
        return self.probing and time.monotonic() > self.due + 1

    def is_behind(self, cursor: Cursor) -> bool:
        """Whether it has yet to act on this change. A replica that has failed never will."""
        seen = self.report.cursor
        caught_up = seen is not None and seen.publisher == cursor.publisher and seen.changes >= cursor.changes
        return self.report.state != "failed" and not caught_up


class ReplicaTracker:
    """The replicas of one deployment."""

    def __init__(self) -> None:
        self.cursor = Cursor(uuid.uuid4().hex, 0)
        self._replicas: dict[str, _Tracked] = {}
        self._publishes: deque[int] = deque(maxlen=1024)  # the changes that were new versions
        self._lost = 0
        self._last_loss: Incident | None = None
        self._started = time.monotonic()
        self._announced = Signal()
        self._reported = Signal()

    def announce(self, publish: bool = False) -> Cursor:
        """Counts a change, which ends every long poll. `Publisher.poll` then tells each replica what to load."""
        self.cursor = self.cursor._replace(changes=self.cursor.changes + 1)
        if publish:
            self._publishes.append(self.cursor.changes)
        self._announced.notify()
        return self.cursor

    async def poll(self, report: WorkerReport, actor: str) -> bool:
        """Records a replica's report, and waits for a change. Gives False after a heartbeat without one."""
        heartbeat = max(1.0, len(self._replicas) / 50)
        self._replicas[report.id] = _Tracked(report, actor, time.monotonic() + heartbeat)
        self._reported.notify()
        return await self._announced.until(lambda: self.cursor != report.cursor, heartbeat)

    async def wait_for_reachable(self, cursor: Cursor, timeout: float) -> None:
        """Returns when every replica that isn't starting or silent has acted on this change, or the time is up."""
        await self._reported.until(lambda: all(each.silent for each in self._started_and_behind(cursor)), timeout)

    async def wait_for_mode(self, cursor: Cursor, mode: Mode, timeout: float) -> None:
        unwanted = ("ready", "starting") if mode == "asleep" else ("asleep",)

        def late() -> str:
            unchanged = [each for each in self._replicas.values() if each.report.state in unwanted]
            return ", ".join(sorted({each.report.id for each in (*unchanged, *self._started_and_behind(cursor))}))

        await self.settled()
        if not await self._reported.until(lambda: not late(), timeout):
            raise DeadlineError(f"waited {timeout:g} s for replicas {late()} to be {mode}; they will follow")

    def _started_and_behind(self, cursor: Cursor) -> list[_Tracked]:
        return [each for each in self._replicas.values() if each.report.state != "starting" and each.is_behind(cursor)]

    async def settled(self) -> None:
        """A restarted publisher knows no replica until they poll again, so this gives them two seconds."""
        if (left := self._started + 2 - time.monotonic()) > 0:
            await asyncio.sleep(left)

    def reports(self) -> list[WorkerReport]:
        """Each replica's last report. That of a silent replica also says how old it is."""
        now = time.monotonic()
        return [
            each.report._replace(details=each.report.details | {"silent_seconds": now - each.heard_at})
            if each.silent
            else each.report
            for each in self._replicas.values()
        ]

    def worker_status(self, held: list[Version]) -> list[ReplicaStatus]:
        return [
            {
                "id": report.id,
                "state": report.state,
                "adapters": [
                    {"name": each.name, "version": each.version, "digest": each.digest}
                    for each in held
                    if each.digest in report.digests
                ],
                "lag": self.lag(report),
                **report.details,
            }
            for report in self.reports()
        ]

    def lag(self, report: WorkerReport) -> int:
        """How many publishes a worker hasn't acted on yet."""
        if report.cursor is None or report.cursor.publisher != self.cursor.publisher:
            return 0
        return sum(change > report.cursor.changes for change in self._publishes)

    def health(self, wanted: int) -> ReplicaHealth:
        return {"min_replicas": wanted, "replicas_lost": self._lost, "last_loss": self._last_loss}

    def forget(self, replica: str, loss: str | None = None) -> None:
        """`loss` says how the replica was lost, and is None if it was stopped. A failed start isn't counted."""
        tracked = self._replicas.pop(replica, None)
        if tracked and loss and tracked.report.state != "starting":
            self._lost += 1
            error = tracked.report.details.get("error")
            self._last_loss = {"at": time.time(), "reason": f"{replica} {f'failed: {error}' if error else loss}"}
        self._reported.notify()

    def check(self) -> None:
        """A poll outlives the replica that made it, so this asks Ray about any replica whose next poll is late."""
        now = time.monotonic()
        self._reported.notify()  # replicas become silent as time passes
        for tracked in list(self._replicas.values()):
            if now > tracked.due + _SILENCE:
                self.forget(tracked.report.id, f"didn't answer for {_SILENCE:g} s")
            elif now > tracked.due + 0.2 and not tracked.probing:
                spawn(self._probe(tracked))

    async def _probe(self, tracked: _Tracked) -> None:
        tracked.probing = True
        with contextlib.suppress(ray.exceptions.RayError):
            try:
                await ray_internals.ping_replica(tracked.actor)
                tracked.due = time.monotonic()  # it is alive, and busy with its weights
            except (ValueError, ray.exceptions.ActorDiedError):
                self.forget(tracked.report.id, "died")
        tracked.probing = False
