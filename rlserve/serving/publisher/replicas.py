"""The publisher's view of the replicas: which are alive, which have acted on a change, and their mode."""

import asyncio
import contextlib
import time
import uuid
from collections import deque
from dataclasses import dataclass, field

import ray

from rlserve.config import ServeConfig
from rlserve.errors import ConflictError, DeadlineError, StorageError
from rlserve.protocol.messages import Cursor, Version, WorkerReport
from rlserve.protocol.replies import Incident, Mode, ReplicaHealth, ReplicaStatus, RewardStatus
from rlserve.rewards import redact
from rlserve.serving import ray_internals, rpc
from rlserve.serving.publisher.store import Store
from rlserve.waiting import Signal, all_of, spawn

_SILENCE = 30.0  # seconds after which a replica that answers nothing counts as gone


class AllReplicas:
    """The workers and each reward's replicas, and the mode that they all follow: awake, draining or asleep."""

    def __init__(self, config: ServeConfig, store: Store) -> None:
        self.mode = store.read_mode()
        self.workers = ReplicaTracker()
        # Each reward has a tracker of its own, so that a publish neither wakes its replicas nor waits for them.
        self.rewards = {name: ReplicaTracker() for name in config.rewards}
        self._trackers = [self.workers, *self.rewards.values()]
        self._config = config
        self._store = store

    async def set_mode(self, mode: Mode, timeout: float) -> None:
        """Returns once every replica is asleep, or awake."""
        async with self._store.changing:
            if mode == "draining" and self.mode == "asleep":
                return
            if mode == "asleep" and self.mode == "awake":
                raise ConflictError("the service was woken while it was draining for this sleep")
            self.enter_mode(mode)
        if mode != "draining":  # while the service drains, replicas carry on as they are
            await all_of(tracker.wait_for_mode(tracker.cursor, mode, timeout) for tracker in self._trackers)

    async def stop_draining(self) -> None:
        """Undoes the first half of a sleep that failed."""
        async with self._store.changing:
            if self.mode == "draining":
                self.enter_mode("awake")

    def enter_mode(self, mode: Mode) -> None:
        self.mode = mode
        try:
            self._store.write_mode(mode)
        except StorageError as error:
            rpc.log.warning(f"the service is {mode}, but a restart of the publisher would forget that: {error}")
        for tracker in self._trackers:
            tracker.announce()

    def check(self) -> None:
        for tracker in self._trackers:
            tracker.check()

    def forget(self, replica: str, failure: str | None) -> None:
        for tracker in self._trackers:
            tracker.forget(replica, failure and f"failed: {failure}")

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
                "lag": self.workers.lag(report),
                **report.details,
            }
            for report in self.workers.reports()
        ]

    def reward_status(self) -> list[RewardStatus]:
        return [
            {
                **tracker.health(self._config.rewards[name].replicas),
                "name": name,
                "spec": redact(self._config.rewards[name].spec),
                "replicas": [{"id": each.id, "state": each.state, **each.details} for each in tracker.reports()],
            }
            for name, tracker in self.rewards.items()
        ]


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
    """The replicas of one deployment. Each keeps a long poll open, which brings its report and takes back changes."""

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
        """Counts a change, which ends every long poll."""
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

    async def wait_for_all(self, cursor: Cursor, timeout: float) -> None:
        """Returns when every replica has acted on this change, or the time is up."""
        await self._reported.until(lambda: not any(each.is_behind(cursor) for each in self._replicas.values()), timeout)

    async def wait_for_reachable(self, cursor: Cursor, timeout: float) -> None:
        """Like `wait_for_all`, but doesn't wait for replicas that are starting or silent."""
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

    def lag(self, report: WorkerReport) -> int:
        """How many publishes a worker hasn't acted on yet."""
        if report.cursor is None or report.cursor.publisher != self.cursor.publisher:
            return 0
        return sum(change > report.cursor.changes for change in self._publishes)

    def health(self, wanted: int) -> ReplicaHealth:
        return {"min_replicas": wanted, "replicas_lost": self._lost, "last_loss": self._last_loss}

    def forget(self, replica: str, loss: str | None = None) -> None:
        """`loss` says what became of it, unless it was stopped on purpose. A failed start doesn't count as a loss."""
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
                actor = await asyncio.to_thread(ray_internals.replica_actor, tracked.actor)
                await ray_internals.ping(actor)
                tracked.due = time.monotonic()  # it is alive, and busy with its weights
            except (ValueError, ray.exceptions.ActorDiedError):
                self.forget(tracked.report.id, "died")
        tracked.probing = False
