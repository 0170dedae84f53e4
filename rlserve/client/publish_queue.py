"""What a client remembers from one publish to the next: their order, their steps, and its mirror of full weights."""

import asyncio
import contextlib
import itertools
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from concurrent.futures import wait as wait_all
from typing import Any, TypeVar

import psutil

import rlserve
from rlserve.client.connection import Connection, PerProcess, submit
from rlserve.errors import DeadlineError
from rlserve.lora.table import LayerTable
from rlserve.protocol.messages import Sender
from rlserve.weights.mirror import Mirror

T = TypeVar("T")
NewSender = Callable[[], Sender]  # called for each attempt, since a `Sender` says how old its process is
_MAX_UNDER_WAY = 4  # with this many publishes under way, each with its copy of an adapter, `publish` waits
# By service and name, the last steps of this process's closed clients. A job that is run again continues from them.
_past_steps: PerProcess[dict[str, dict[str, int]]] = PerProcess(dict)


class PublishQueue:
    """One client's publishes in one process. Those of one name reach the service in the order of their calls."""

    def __init__(self, connection: Connection, table: LayerTable) -> None:
        self.connection, self.table = connection, table
        self._id = uuid.uuid4().hex
        self._serials = itertools.count()
        self._past_steps = _past_steps.get().setdefault(f"{connection.info['session']}/{connection.info['name']}", {})
        self._steps: dict[str, int] = {}  # by name, the last step that this client published
        self._under_way: dict[Future[Any], str] = {}  # in order, each with its name
        self._last_mirror: list[Mirror | None] = [None]  # empty while a publish has it
        self._ordering = threading.Lock()

    def wait_for_room(self, name: str, timeout: float, for_mirror: bool) -> None:
        """`for_mirror` also waits for the name's earlier publishes, one of which may have the mirror."""
        earlier = [*list(self._under_way)[: 1 - _MAX_UNDER_WAY], *(self._publishes_of(name) if for_mirror else ())]
        if wait_all(earlier, timeout).not_done:
            raise _never_sent(name)

    @contextlib.contextmanager
    def next_mirror(self, compares: bool) -> Iterator[Mirror | None]:
        """A client has one mirror, so this gives None while another publish has it. A failed publish loses it."""
        try:
            previous = self._last_mirror.pop()
        except IndexError:
            mirror = None
        else:
            mirror = Mirror(previous if compares else None)
            del previous
        try:
            yield mirror
        finally:
            if mirror:
                self._last_mirror.append(mirror if mirror.specs else None)

    def start(
        self,
        name: str,
        step: int | None,
        left: Callable[[], float],
        send: Callable[[NewSender], Coroutine[Any, Any, T]],
    ) -> Future[T]:
        """Runs `send` on the clients' loop, once the earlier publishes of the same name have ended."""

        async def in_turn(earlier: list[Future[Any]], serial: int) -> T:
            # If the earlier ones fail, their own callers hear of it.
            ended = asyncio.gather(*map(asyncio.wrap_future, earlier), return_exceptions=True)
            if earlier and (await asyncio.wait([ended], timeout=left()))[1]:
                raise _never_sent(name)
            previous = self._steps.get(name, self._past_steps.get(name))
            if step is not None:
                self._steps[name] = step
            try:
                return await send(
                    lambda: Sender(id=self._id, serial=serial, previous_step=previous, running_for=_running_for())
                )
            except BaseException:
                # A resume or a rollback that failed must be recognised as one again when it is repeated.
                if previous is None:
                    self._steps.pop(name, None)
                elif step is not None and step < previous:
                    self._steps[name] = previous
                raise

        with self._ordering:
            future = submit(in_turn(self._publishes_of(name), next(self._serials)))
            self._under_way[future] = name
        future.add_done_callback(self._under_way.pop)
        return future

    def _publishes_of(self, name: str) -> list[Future[Any]]:
        return [future for future, its_name in self._under_way.copy().items() if its_name == name]

    def cancel(self) -> None:
        for future in list(self._under_way):
            future.cancel()

    def close(self) -> None:
        """Waits for the publishes under way, each of which has a deadline."""
        wait_all(list(self._under_way))
        self._past_steps.update(self._steps)
        self._last_mirror.clear()


def _never_sent(name: str) -> DeadlineError:
    return DeadlineError(
        f"waited until the deadline for this client's earlier publishes; this one of {name} wasn't sent"
    )


def _running_for() -> float:
    """The age of this process's job. Ray starts its workers before they have a job, so they count from the import."""
    process = psutil.Process()
    if sys.platform == "linux":  # where `create_time` alone is up to a second early
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - (process.create_time() - psutil.boot_time())
    else:
        age = time.time() - process.create_time()
    if os.environ.get("RAY_RAYLET_PID") == str(process.ppid()):
        age = min(age, time.monotonic() - rlserve._imported_at)
    return max(age, 0.0)
