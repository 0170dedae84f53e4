"""One event loop, on a thread of its own, does all the clients' work. Blocking calls are twins of async ones."""

import asyncio
import functools
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

from rlserve.errors import RLServeError

P = ParamSpec("P")
T = TypeVar("T")
_THREAD = "rlserve-client"
_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process, since a fork inherits no thread


def _loop() -> asyncio.AbstractEventLoop:
    if (pid := os.getpid()) not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(pid, loop) is loop:
            threading.Thread(target=loop.run_forever, name=_THREAD, daemon=True).start()
    return _loops[pid]


def submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, _loop())


async def on_loop(work: Coroutine[Any, Any, T]) -> T:
    """Awaits, from any event loop, work that must run on ours."""
    return await (work if asyncio.get_running_loop() is _loop() else asyncio.wrap_future(submit(work)))


def can_wait() -> bool:
    return not sys.is_finalizing() and threading.current_thread().name != _THREAD


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    if not can_wait():
        work.close()
        raise RLServeError("a blocking call can't run in a future's callback, or while Python exits")
    future = submit(work)
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C, so that the service stops too


def blocking(method: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    @functools.wraps(method, assigned=("__module__", "__doc__"))
    def twin(*args: P.args, **kwargs: P.kwargs) -> T:
        return wait_for(method(*args, **kwargs))

    twin.__name__, twin.__qualname__ = (name.removesuffix("_async") for name in (method.__name__, method.__qualname__))
    return twin
