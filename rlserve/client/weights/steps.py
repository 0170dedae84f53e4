"""Work that stays on its caller's thread, and pauses for the client's loop: written once, run blocking or async."""

import asyncio
import contextlib
from collections.abc import AsyncIterable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

T = TypeVar("T")
Steps = Generator[Future[Any], None, T]  # each future has a deadline, and is done before the work goes on


def run_blocking(steps: Steps[T]) -> T:
    with contextlib.closing(steps):
        while isinstance(step := _next(steps), Future):
            wait([step])
        return step[0]


async def run_async(steps: Steps[T], on_thread: bool = False) -> T:
    """The event loop is free during the pauses, and with `on_thread` all the time."""
    loop = asyncio.get_running_loop()
    thread = ThreadPoolExecutor(1, "rlserve-publish") if on_thread else None
    try:
        while isinstance(step := await loop.run_in_executor(thread, _next, steps) if thread else _next(steps), Future):
            await asyncio.wait([paused := asyncio.wrap_future(step)])
            if not paused.cancelled():
                paused.exception()  # the work raises it; asyncio needn't report it too
        return step[0]
    finally:
        if thread is None:
            steps.close()
        else:
            thread.submit(steps.close)  # after a step that is still running there
            thread.shutdown(wait=False)


def _next(steps: Steps[T]) -> Future[Any] | tuple[T]:
    try:
        return next(steps)
    except StopIteration as end:
        return (end.value,)


class AsyncItems(Iterator[Any]):
    """An async stream, for another thread to iterate. Its items are made on the event loop that made this."""

    def __init__(self, stream: AsyncIterable[Any]) -> None:
        self._items = aiter(stream)
        self._loop = asyncio.get_running_loop()
        self._asked: Future[Any] | None = None
        self._stopped = False

    def __next__(self) -> Any:
        async def following() -> Any:
            if self._stopped:
                raise asyncio.CancelledError
            return await anext(self._items, self)

        self._asked = asyncio.run_coroutine_threadsafe(following(), self._loop)
        if (item := self._asked.result()) is self:
            raise StopIteration
        return item

    def stop(self) -> None:
        """Frees the thread that waits for an item."""
        self._stopped = True
        if self._asked is not None:
            self._asked.cancel()
