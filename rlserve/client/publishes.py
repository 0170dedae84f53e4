"""One client's publishes in one process: their order, and what the service is told about their sender."""

import asyncio
import itertools
import logging
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from concurrent.futures import wait as wait_all
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import psutil

import rlserve
from rlserve.client.forking import PerProcess
from rlserve.client.loop import submit
from rlserve.errors import DeadlineError
from rlserve.protocol.versions import Sender

T = TypeVar("T")
log = logging.getLogger("rlserve")
_UNCONFIRMED = 4  # copies of adapters that may wait to be sent before `publish` waits too
# By service and name, the last steps of this process's closed clients. A job that is run again continues from them.
_past_steps: PerProcess[dict[str, dict[str, int]]] = PerProcess(dict)


class Publishes:
    def __init__(self, service: str) -> None:
        self._id = uuid.uuid4().hex
        self._serials = itertools.count()
        self._past_steps = _past_steps.get().setdefault(service, {})
        self._steps: dict[str, int] = {}  # the last one that this client published, by name
        self._unconfirmed: dict[Future[Any], str] = {}  # the publishes under way in order, and their names
        self._unawaited: set[Future[Any]] = set()  # those of them with wait=False
        self._latest: WeakValueDictionary[str, Future[Any]] = WeakValueDictionary()  # by name
        self._ordering = threading.Lock()

    def _under_way(self, name: str | None) -> list[Future[Any]]:
        return [future for future, its_name in self._unconfirmed.copy().items() if its_name == name]

    def wait_for_room(self, name: str, timeout: float) -> None:
        if wait_all(list(self._unconfirmed)[: 1 - _UNCONFIRMED], timeout).not_done:
            raise _never_sent(name)

    def begin(
        self,
        name: str,
        step: int | None,
        left: Callable[[], float],
        send: Callable[[Callable[[], Sender]], Coroutine[Any, Any, T]],
    ) -> Future[T]:
        """Runs `send` once the earlier publishes of this name have ended, so that none of them overtakes it."""

        async def in_order(earlier: list[Future[Any]], serial: int) -> T:
            # Their own callers hear if they fail.
            ended = asyncio.gather(*map(asyncio.wrap_future, earlier), return_exceptions=True)
            if earlier and (await asyncio.wait([ended], timeout=left()))[1]:
                raise _never_sent(name)
            previous = self._steps.get(name, self._past_steps.get(name))
            if step is not None:
                self._steps[name] = step

            def sender() -> Sender:
                return Sender(id=self._id, serial=serial, previous_step=previous, running_for=_running_for())

            try:
                return await send(sender)
            except BaseException:
                # A resume or a rollback that failed must count as one again when it is repeated.
                if previous is None:
                    self._steps.pop(name, None)
                elif step is not None and step < previous:
                    self._steps[name] = previous
                raise

        with self._ordering:
            future = submit(in_order(self._under_way(name), next(self._serials)))
            self._unconfirmed[future] = name
            self._latest[name] = future
        future.add_done_callback(self._unconfirmed.pop)
        return future

    def is_latest(self, name: str, publish: Future[Any]) -> bool:
        return self._latest.get(name) is publish

    def follow(self, name: str, publish: Future[Any]) -> None:
        """Notes a publish whose caller didn't wait, and may never look at its future."""

        def ended(_: object) -> None:
            self._unawaited.discard(publish)
            if not publish.cancelled() and (error := publish.exception()):
                log.error("publishing %s failed: %s", name, error)

        self._unawaited.add(publish)
        publish.add_done_callback(ended)

    def unawaited(self, name: str | None) -> list[Future[Any]]:
        return [future for future in self._under_way(name) if future in self._unawaited]

    async def wait_for_name(self, name: str | None) -> None:
        """A client reads its own writes, even those that it didn't wait for. If the last one fails, so does this."""
        pending = [asyncio.wrap_future(each) for each in self.unawaited(name)]
        if pending:
            await asyncio.shield(asyncio.gather(*pending, return_exceptions=True))
            pending[-1].result()

    def cancel(self) -> None:
        for future in list(self._unconfirmed):
            future.cancel()

    def close(self) -> None:
        """Waits for the publishes under way, each of which has a deadline."""
        wait_all(list(self._unconfirmed))
        self._past_steps.update(self._steps)


def _running_for() -> float:
    """The age of this process's job. Ray starts its workers before they have one, so those count from the import."""
    process = psutil.Process()
    if sys.platform == "linux":  # where `create_time` alone is up to a second early
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - (process.create_time() - psutil.boot_time())
    else:
        age = time.time() - process.create_time()
    if os.environ.get("RAY_RAYLET_PID") == str(process.ppid()):
        age = min(age, time.monotonic() - rlserve._imported_at)
    return max(age, 0.0)


def _never_sent(name: str) -> DeadlineError:
    return DeadlineError(
        f"waited until the deadline for this client's earlier publishes; this one of {name} wasn't sent"
    )
