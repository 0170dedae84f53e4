"""How large a batch may be after the device ran out of memory."""

import math

_FIRST_WAIT = 16  # batches that must succeed before a larger one is tried
_LONGEST_WAIT = 1024


class BatchLimit:
    """Halves when memory runs out, and doubles again later: another process may have held that memory for a moment.

    Each time that the same size fails again the wait doubles, so a size that never fits wastes few attempts.
    """

    def __init__(self) -> None:
        self._limit = math.inf
        self._failed_size = math.inf  # the latest that failed, until one as large succeeds
        self._wait = _FIRST_WAIT
        self._successes = 0

    def cap(self, size: int) -> int:
        return int(min(size, self._limit))

    def failed(self, size: int) -> None:
        if size >= self._failed_size:
            self._wait = min(2 * self._wait, _LONGEST_WAIT)
        self._failed_size = size
        self._limit = size // 2
        self._successes = 0

    def succeeded(self, size: int) -> None:
        if size >= self._failed_size:
            self._failed_size = math.inf
            self._wait = _FIRST_WAIT
        self._successes += 1
        if self._successes >= self._wait:
            self._limit *= 2.0  # as a float, which ends at infinity instead of growing without bound
            self._successes = 0
