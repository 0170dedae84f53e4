"""The attempts at requests that the ingress is working on: what a sleep must wait for, and which leases must last."""

import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass

from rlserve.protocol.versions import Version
from rlserve.waiting import Signal


@dataclass(eq=False)
class Attempt:
    """A retry may begin before the attempt that it repeats has ended. Both then share one lease."""

    lease: str | None  # None for the base model
    linger: float = 0.0  # seconds that the lease should outlast the attempt


class Attempts:
    def __init__(self) -> None:
        self._current: set[Attempt] = set()
        self._must_finish: set[Attempt] = set()  # before the service may sleep
        self._sharing: Counter[str] = Counter()  # attempts, by lease
        self._versions: dict[str, Version] = {}  # by lease, while any attempt needs it
        self._release_at: dict[str, float] = {}
        self._releasing: set[str] = set()  # on their way to the publisher
        self._changed = Signal()

    @contextlib.contextmanager
    def running(self, lease: str | None) -> Iterator[Attempt]:
        attempt = Attempt(lease)
        self._current.add(attempt)
        if lease is not None:
            self._sharing[lease] += 1
        try:
            yield attempt
        finally:
            self._current.remove(attempt)
            self._must_finish.discard(attempt)
            if lease is not None:
                self._release_at[lease] = max(self._release_at.get(lease, 0), time.monotonic() + attempt.linger)
                self._sharing[lease] -= 1
                if not self._sharing[lease]:
                    del self._sharing[lease]
                    self._versions.pop(lease, None)
            self._changed.notify()

    async def after_release(self, attempt: Attempt, timeout: float) -> None:
        """A release that is on its way could overtake this attempt's admission, and so end its lease."""
        await self._changed.until(lambda: attempt.lease not in self._releasing, timeout)

    def admitted(self, attempt: Attempt, version: Version | None) -> None:
        self._must_finish.add(attempt)
        if attempt.lease is not None and version is not None:
            self._versions[attempt.lease] = version

    async def drained(self, timeout: float) -> bool:
        """Call it once the publisher refuses new requests. Those that it refuses from then on don't count as work."""
        self._must_finish |= self._current  # the publisher's yes may still be on its way to them
        return await self._changed.until(lambda: not self._must_finish, timeout)

    async def report(self, send: Callable[[dict[str, Version], list[str]], Awaitable[object]], renew: bool) -> bool:
        """Sends the leases in use and those that have ended, if any has ended or to `renew`. Gives whether it did."""
        now = time.monotonic()
        ended = [lease for lease, due in self._release_at.items() if due <= now and lease not in self._sharing]
        if not ended and not (renew and self._versions):
            return False
        for lease in ended:
            del self._release_at[lease]
        self._releasing = set(ended)
        try:
            await send(dict(self._versions), ended)
        finally:
            self._releasing = set()
            self._changed.notify()
        return True
