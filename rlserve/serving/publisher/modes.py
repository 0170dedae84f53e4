"""Whether the service is awake, draining for a sleep, or asleep."""

from rlserve.errors import AsleepError, ConflictError, DeadlineError, StorageError
from rlserve.protocol.replies import Mode
from rlserve.serving import rpc
from rlserve.serving.publisher.replica_tracker import ReplicaTracker
from rlserve.serving.publisher.store import Store


class Modes:
    def __init__(self, store: Store, tracker: ReplicaTracker) -> None:
        self.current = store.read_mode()
        self._store = store
        self._tracker = tracker

    def require_awake(self, admitted_before: bool) -> None:
        """While the service drains, only the retry of an admitted request gets in."""
        if self.current == "asleep" or (self.current == "draining" and not admitted_before):
            raise AsleepError("the service is asleep; call wake first")

    async def set(self, mode: Mode, timeout: float) -> None:
        """Returns once every worker is asleep, or awake."""
        async with self._store.changing:
            if mode == "draining" and self.current == "asleep":
                return
            if mode == "asleep" and self.current == "awake":
                raise ConflictError("the service was woken while it was draining for this sleep")
            self._enter(mode)
        cursor = self._tracker.announce()
        if mode == "draining":  # workers carry on as they are
            return
        unwanted = ("ready", "starting") if mode == "asleep" else ("asleep",)

        def late() -> str:
            behind = {report.id for report in self._tracker.behind(cursor) if report.state != "starting"}
            unchanged = {report.id for report in self._tracker.reports() if report.state in unwanted}
            return ", ".join(sorted(behind | unchanged))

        await self._tracker.settled()
        if not await self._tracker.until(lambda: not late(), timeout):
            raise DeadlineError(f"waited {timeout:g} s for replicas {late()} to be {mode}; they will follow")

    async def stop_draining(self) -> None:
        """Undoes the first half of a sleep that failed."""
        async with self._store.changing:
            if self.current == "draining":
                self._enter("awake")
                self._tracker.announce()

    def _enter(self, mode: Mode) -> None:
        self.current = mode
        try:
            self._store.write_mode(mode)
        except StorageError as error:
            rpc.log.warning(f"the service is {mode}, but a restart of the publisher would forget that: {error}")
