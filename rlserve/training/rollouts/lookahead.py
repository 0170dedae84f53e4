"""Sampling the next steps on a thread while this one trains."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from rlserve.training.rollouts.service import JobPolicy

T = TypeVar("T")


class Lookahead(Generic[T]):
    """Step s is sampled by the policy of step s - `staleness`, or by the first one there was; never an older one."""

    def __init__(self, sample: Callable[[JobPolicy, int], T], staleness: int, steps: int) -> None:
        self._sample = sample
        self._staleness = staleness
        self._steps = steps
        self._started: dict[int, Future[T]] = {}

    def take(self, policy: JobPolicy, step: int) -> T:
        if self._staleness == 0:
            return self._sample(policy, step)
        for later in range(step, min(step + self._staleness + 1, self._steps)):
            if later not in self._started:
                self._started[later] = Future()
                work = (policy, later, self._started[later], self._started.get(later - 1))
                # A daemon, so that Ctrl-C doesn't wait for a rollout that nobody wants.
                threading.Thread(target=self._run, args=work, name="rlserve-lookahead", daemon=True).start()
        return self._started.pop(step).result()

    def _run(self, policy: JobPolicy, step: int, future: Future[T], earlier: Future[T] | None) -> None:
        try:
            if earlier is not None:
                earlier.result()  # one at a time: a reward needn't be thread-safe
            future.set_result(self._sample(policy, step))
        except BaseException as error:
            future.set_exception(error)
