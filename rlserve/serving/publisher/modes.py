"""Whether the service is awake, draining for a sleep, or asleep."""

from collections.abc import Sequence

from rlserve.errors import AsleepError, ConflictError, DeadlineError, StorageError
from rlserve.protocol.messages import Cursor
from rlserve.protocol.replies import Mode
from rlserve.serving import rpc
from rlserve.serving.publisher.replica_tracker import ReplicaTracker
from rlserve.serving.publisher.store import Store
from rlserve.waiting import all_of


class Modes:
    def __init__(self, store: Store, trackers: Sequence[ReplicaTracker]) -> None:
        """`trackers` are the workers' and each reward's."""
        self.current = store.read_mode()
        self._store = store
        self._trackers = trackers

    def require_awake(self, admitted_before: bool) -> None:
        """While the service drains, only the retry of an admitted request gets in."""
        if self.current == "asleep":
            raise AsleepError("the service is asleep; call wake first")
        if self.current == "draining" and not admitted_before:
            raise AsleepError("the service is finishing its work and will then be asleep; call wake first")

    async def set(self, mode: Mode, timeout: float) -> None:
        """Returns once every replica is asleep, or awake."""
        async with self._store.changing:
            if mode == "draining" and self.current == "asleep":
                return
            if mode == "asleep" and self.current == "awake":
                raise ConflictError("the service was woken while it was draining for this sleep")
            self.enter(mode)
        cursors = {tracker: tracker.announce() for tracker in self._trackers}
        if mode != "draining":  # during which replicas carry on as they are
            await all_of(self._followed(tracker, cursor, mode, timeout) for tracker, cursor in cursors.items())

    async def _followed(self, tracker: ReplicaTracker, cursor: Cursor, mode: Mode, timeout: float) -> None:
        unwanted = ("ready", "starting") if mode == "asleep" else ("asleep",)

        def late() -> str:
            behind = {report.id for report in tracker.behind(cursor) if report.state != "starting"}
            unchanged = {report.id for report in tracker.reports() if report.state in unwanted}
            return ", ".join(sorted(behind | unchanged))

        await tracker.settled()
        if not await tracker.until(lambda: not late(), timeout):
            raise DeadlineError(f"waited {timeout:g} s for replicas {late()} to be {mode}; they will follow")

    async def stop_draining(self) -> None:
        """Undoes the first half of a sleep that failed."""
        async with self._store.changing:
            if self.current == "draining":
                self.enter("awake")
                for tracker in self._trackers:
                    tracker.announce()

    def enter(self, mode: Mode) -> None:
        self.current = mode
        try:
            self._store.write_mode(mode)
        except StorageError as error:
            rpc.log.warning(f"the service is {mode}, but a restart of the publisher would forget that: {error}")
