"""Why a replica runs slower code than its settings ask for."""

import logging

_KEPT = 8
_log = logging.getLogger("ray.serve")  # the dashboard shows its lines for each replica


class Fallbacks:
    def __init__(self) -> None:
        self.reasons: tuple[str, ...] = ()  # replaced whole, so that any thread may read it

    def add(self, reason: str) -> None:
        if reason not in self.reasons:
            _log.warning(reason)
            self.reasons = (*self.reasons, reason)[-_KEPT:]
