"""Deadlines and retries. Every wait in rlserve ends, and says what it waited for."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from rlserve.errors import BusyError, DeadlineError, NotFoundError, RLServeError, UnavailableError

T = TypeVar("T")
_running: set[asyncio.Task[Any]] = set()


def countdown(seconds: float) -> Callable[[], float]:
    """One deadline for a call of several stages. The function gives the seconds that are left, at least 0.001."""
    deadline = time.monotonic() + seconds
    return lambda: max(round(deadline - time.monotonic(), 3), 0.001)


async def within(timeout: float, what: str | Callable[[], str], work: Awaitable[T]) -> T:
    try:
        return await asyncio.wait_for(work, timeout)
    except asyncio.TimeoutError:
        raise DeadlineError(f"waited {timeout:g} s for {what() if callable(what) else what}") from None


async def retry(attempt: Callable[[], Awaitable[T]], timeout: float, what: str, outage: float = float("inf")) -> T:
    """Repeats a call while its target is busy, or down for less than `outage` seconds."""
    last: Exception | None = None
    deadline = time.monotonic() + timeout

    async def attempts() -> T:
        nonlocal last
        down_since = None
        while True:
            try:
                return await attempt()
            except BusyError as error:
                last = error
                down_since = None
                await asyncio.sleep(min(error.retry_after, max(1, (deadline - time.monotonic()) / 2)))
            except UnavailableError as error:
                last = error
                down_since = down_since or time.monotonic()
                if time.monotonic() - down_since >= outage:
                    raise
                await asyncio.sleep(0.25)

    return await within(timeout, lambda: f"{what} (last: {last})" if last else what, attempts())


async def retry_change(
    attempt: Callable[[], Awaitable[T]], timeout: float, what: str, outage: float = float("inf")
) -> T:
    """`retry` for a call that changes the service. If an attempt got no answer, the error has `outcome_unknown`."""
    unanswered = 0

    async def counted() -> T:
        nonlocal unanswered
        unanswered += 1
        try:
            return await attempt()
        except RLServeError as error:
            if not isinstance(error, UnavailableError):
                unanswered -= 1
            raise

    try:
        return await retry(counted, timeout, what, outage)
    except RLServeError as error:
        if unanswered:
            raise error.with_unknown_outcome() from None
        raise


def removal(attempt: Callable[[], Awaitable[object]]) -> Callable[[], Awaitable[None]]:
    """Makes a removal safe to retry: after a lost reply, finding nothing left to remove counts as success."""
    lost = False

    async def once() -> None:
        nonlocal lost
        try:
            await attempt()
        except UnavailableError:
            lost = True
            raise
        except NotFoundError:
            if not lost:
                raise

    return once


async def all_of(works: Iterable[Awaitable[T]]) -> list[T]:
    """`asyncio.gather`, except that the first failure stops the rest."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Starts a background task and keeps a reference to it, which the event loop doesn't."""
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_running.discard)
    return task


def in_background(work: Callable[..., T], *arguments: Any) -> Future[T]:
    """Runs on a daemon thread. With an executor's thread, Ctrl-C would wait for work that nobody wants."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="rlserve-background", daemon=True).start()
    return future


class Signal:
    """Lets tasks of one event loop wait for a condition on state that others change."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def until(self, condition: Callable[[], bool], timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while not condition():
            try:
                await asyncio.wait_for(self._event.wait(), deadline - time.monotonic())
            except asyncio.TimeoutError:
                return condition()
        return True
