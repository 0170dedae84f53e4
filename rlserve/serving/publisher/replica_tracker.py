"""The publisher's view of the workers, or of a reward's replicas: who is alive, and who has acted on which change."""

import asyncio
import contextlib
import time
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import ray

from rlserve.protocol.messages import Cursor, WorkerReport
from rlserve.protocol.replies import Incident
from rlserve.serving import ray_internals
from rlserve.waiting import Signal, spawn

_SILENCE = 30.0  # seconds after which a worker that answers nothing counts as gone


@dataclass
class _TrackedWorker:
    report: WorkerReport
    actor: str  # its name
    due: float  # when its next poll should have arrived
    probing: bool = False
    heard_at: float = field(default_factory=time.monotonic)


class ReplicaTracker:
    def __init__(self) -> None:
        self.cursor = Cursor(uuid.uuid4().hex, 0)
        self.lost = 0
        self.last_loss: Incident | None = None
        self._workers: dict[str, _TrackedWorker] = {}
        self._publishes: deque[int] = deque(maxlen=1024)  # the changes that were new versions
        self._started = time.monotonic()
        self._announced = Signal()
        self._reports = Signal()

    def reports(self) -> list[WorkerReport]:
        return [worker.report for worker in self._workers.values()]

    def reachable(self) -> list[WorkerReport]:
        """Without those that don't even answer Ray: no publish waits for them."""
        return [report for report in self.reports() if not self.silent_for(report.id)]

    def announce(self, publish: bool = False) -> Cursor:
        """Ends every long poll."""
        self.cursor = self.cursor._replace(changes=self.cursor.changes + 1)
        if publish:
            self._publishes.append(self.cursor.changes)
        self._announced.notify()
        return self.cursor

    async def poll(self, report: WorkerReport, actor: str) -> bool:
        """Records a worker's report, and waits for a change. Gives False after a heartbeat without one."""
        heartbeat = max(1.0, len(self._workers) / 50)
        self._workers[report.id] = _TrackedWorker(report, actor, time.monotonic() + heartbeat)
        self._reports.notify()
        return await self._announced.until(lambda: self.cursor != report.cursor, heartbeat)

    def silent_for(self, replica: str) -> float:
        """The seconds since its last report, if it doesn't even answer Ray; otherwise 0."""
        worker, now = self._workers[replica], time.monotonic()
        return now - worker.heard_at if worker.probing and now > worker.due + 1 else 0.0

    def forget(self, replica: str, loss: str | None = None) -> None:
        """`loss` says what became of it, unless it was stopped on purpose. A failed start is no loss."""
        worker = self._workers.pop(replica, None)
        if worker and loss and worker.report.state != "starting":
            self.lost += 1
            error = worker.report.details.get("error")
            self.last_loss = {"at": time.time(), "reason": f"{replica} {f'failed: {error}' if error else loss}"}
        self._reports.notify()

    def behind(self, cursor: Cursor) -> list[WorkerReport]:
        """The workers that haven't acted on this change yet."""

        def caught_up(seen: Cursor | None) -> bool:
            return seen is not None and seen.publisher == cursor.publisher and seen.changes >= cursor.changes

        return [report for report in self.reports() if report.state != "failed" and not caught_up(report.cursor)]

    def lag(self, report: WorkerReport) -> int:
        """How many publishes a worker hasn't acted on yet."""
        if report.cursor is None or report.cursor.publisher != self.cursor.publisher:
            return 0
        return sum(change > report.cursor.changes for change in self._publishes)

    async def until(self, condition: Callable[[], bool], timeout: float) -> bool:
        return await self._reports.until(condition, timeout)

    async def settled(self) -> None:
        """A restarted publisher knows no worker until they poll again, which takes them a moment."""
        if (left := self._started + 2 - time.monotonic()) > 0:
            await asyncio.sleep(left)

    def check(self) -> None:
        """A poll outlives the worker that made it, so ask Ray about any worker whose next one is late."""
        now = time.monotonic()
        self._reports.notify()  # `reachable` changes with time
        for worker in list(self._workers.values()):
            if now > worker.due + _SILENCE:
                self.forget(worker.report.id, f"didn't answer for {_SILENCE:g} s")
            elif now > worker.due + 0.2 and not worker.probing:
                spawn(self._probe(worker))

    async def _probe(self, worker: _TrackedWorker) -> None:
        worker.probing = True
        with contextlib.suppress(ray.exceptions.RayError):
            try:
                actor = await asyncio.to_thread(ray_internals.replica_actor, worker.actor)
                await ray_internals.ping(actor)
                worker.due = time.monotonic()  # alive, and busy with its weights
            except (ValueError, ray.exceptions.ActorDiedError):
                self.forget(worker.report.id, "died")
        worker.probing = False
