"""The queue's count, and when it tells callers to come back."""

import contextlib
import heapq
from types import SimpleNamespace

import pytest

from rlserve.config import ServeConfig
from rlserve.errors import BusyError
from rlserve.serving.ingress import admission
from tests.diffusion.test_plan import plan


@pytest.mark.parametrize("pace", [0.05, 0.3])
def test_a_crowd_comes_back_no_faster_than_it_is_served_and_keeps_the_queue_full(monkeypatch, pace):
    """On a simulated clock: 80 callers with one sample each, room for 8, and a sample every `pace` seconds."""
    now, free = 0.0, 0.0
    monkeypatch.setattr(admission, "time", SimpleNamespace(monotonic=lambda: now))
    queue, one = admission.Admission(ServeConfig(model="toy", max_queued_samples=8)), plan("a")
    events, waits = [(caller / 80, caller, None) for caller in range(80)], []
    while now < 600:
        now, caller, running = heapq.heappop(events)
        if running:
            running.close()
        try:
            (running := contextlib.ExitStack()).enter_context(queue.admit(one))
            free = max(free, now) + pace
            heapq.heappush(events, (free, caller, running))
        except BusyError as error:
            waits.append(error.retry_after)
            heapq.heappush(events, (now + error.retry_after, caller, None))
    assert queue.totals["answered"] >= 0.99 * 600 / pace
    assert queue.totals["refused"] <= 1.2 * queue.totals["answered"]
    assert set(waits) <= set(range(1, 31))
