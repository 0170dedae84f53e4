"""The adapters that a process keeps in host memory."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from rlserve.errors import CacheFullError, CacheInUseError, ConfigError
from rlserve.lora.adapter import Adapter


class AdapterCache:
    """A thread-safe LRU cache by digest, which never evicts an adapter that is pinned or in use.

    `check` may refuse an adapter before it displaces another. `on_drop` is called for each digest removed.
    """

    def __init__(
        self,
        size: int,
        check: Callable[[Adapter], None] = lambda adapter: None,
        on_drop: Callable[[str], None] = lambda digest: None,
    ) -> None:
        if size < 1:
            raise ConfigError(f"the adapter cache must hold at least one adapter, not {size}", "max_cpu_loras")
        self.size = size
        self.on_release: Callable[[], object] = lambda: None  # called when an adapter has lost its last user
        self._check = check
        self._on_drop = on_drop
        self._lock = threading.Lock()
        self._adapters: OrderedDict[str, Adapter] = OrderedDict()  # least recently used first
        self._users: Counter[str] = Counter()
        self._pinned: frozenset[str] = frozenset()
        self._discarded: set[str] = set()  # removed once their last user releases them

    def put(self, adapter: Adapter, *, acquire: bool = False) -> None:
        """Keep an adapter. Putting it again marks it as recently used, and cancels a deferred `discard`."""
        digest = adapter.digest
        if digest not in self:
            self._check(adapter)
        with self._lock_and_report_drops():
            if digest not in self._adapters:
                if len(self._adapters) >= self.size:
                    del self._adapters[self._next_to_evict()]
                self._adapters[digest] = adapter
            self._adapters.move_to_end(digest)
            self._discarded.discard(digest)
            if acquire:
                self._users[digest] += 1

    def acquire(self, digest: str) -> Adapter | None:
        """The adapter, which stays until the matching `release`; None if it isn't here."""
        with self._lock:
            if digest in self._adapters:
                self._adapters.move_to_end(digest)
                self._users[digest] += 1
            return self._adapters.get(digest)

    def release(self, digest: str) -> None:
        with self._lock_and_report_drops():
            self._users[digest] -= 1
            if self._users[digest] <= 0:
                del self._users[digest]
                if digest in self._discarded:
                    self._discarded.remove(digest)
                    del self._adapters[digest]
        if digest not in self._users:
            self.on_release()

    def has_room(self, digests: set[str]) -> bool:
        """Whether these adapters could all be put now."""
        with self._lock:
            fixed = self._users.keys() | (self._pinned & self._adapters.keys())
            return len(fixed | digests) <= self.size

    def set_pinned(self, digests: Iterable[str]) -> None:
        """Replace the pinned set. It may name adapters that are yet to come."""
        self._pinned = frozenset(digests)

    def discard(self, digest: str) -> None:
        """Drop an adapter, pinned or not, as soon as nobody uses it."""
        with self._lock_and_report_drops():
            if digest in self._users:
                self._discarded.add(digest)
            else:
                self._adapters.pop(digest, None)

    def digests(self) -> list[str]:
        with self._lock:
            return list(self._adapters)

    def adapters(self) -> list[Adapter]:
        with self._lock:
            return list(self._adapters.values())

    @property
    def nbytes(self) -> int:
        return sum(adapter.nbytes for adapter in self.adapters())

    def __contains__(self, digest: str) -> bool:
        with self._lock:
            return digest in self._adapters

    def _next_to_evict(self) -> str:
        unpinned = [digest for digest in self._adapters if digest not in self._pinned or digest in self._discarded]
        if not unpinned:
            raise CacheFullError(
                f"all {self.size} places in the adapter cache are pinned: unpin an adapter, or raise max_cpu_loras"
            )
        for digest in unpinned:
            if digest not in self._users:
                return digest
        raise CacheInUseError(
            f"all {self.size} adapters in the cache are pinned or in use: try again shortly, or raise max_cpu_loras"
        )

    @contextmanager
    def _lock_and_report_drops(self) -> Iterator[None]:
        with self._lock:
            before = set(self._adapters)
            yield
            dropped = before - self._adapters.keys()
        # Outside the lock: the listener takes its own, under which it also reads this cache.
        for digest in dropped:
            self._on_drop(digest)
