"""The queue's count, and when it tells callers to come back."""

import contextlib
import heapq
from collections import defaultdict
from types import SimpleNamespace

import pytest

from rlserve.config import ServeConfig
from rlserve.errors import BusyError
from rlserve.serving import admission
from tests.diffusion.plans import plan
from tests.serving.dispatch.stand_ins import work


@pytest.mark.slow
@pytest.mark.parametrize("pace", [0.05, 0.3])
def test_a_crowd_comes_back_no_faster_than_it_is_served_and_keeps_the_queue_full(monkeypatch, pace):
    """On a simulated clock: 80 callers with one sample each, room for 8, and a sample every `pace` seconds."""
    now, free = 0.0, 0.0
    monkeypatch.setattr(admission, "time", SimpleNamespace(monotonic=lambda: now, time=lambda: now))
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


def crowd(monkeypatch, senders, limit, seconds=120):
    """On a simulated clock, with a sample every 20 ms. Each sender is (caller, samples), and honours Retry-After.

    Gives the times at which each was admitted, and the samples answered.
    """
    now, free = 0.0, 0.0
    monkeypatch.setattr(admission, "time", SimpleNamespace(monotonic=lambda: now, time=lambda: now))
    queue = admission.Admission(ServeConfig(model="toy", max_queued_samples=limit))
    events, admitted = [(index / 1000, index, None) for index in range(len(senders))], defaultdict(list)
    while now < seconds:
        now, index, running = heapq.heappop(events)
        if running:
            running.close()
        caller, samples = senders[index]
        try:
            (running := contextlib.ExitStack()).enter_context(queue.admit(work(1, samples, caller)))
            admitted[caller, samples].append(now)
            free = max(free, now) + 0.02 * samples
            heapq.heappush(events, (free, index, running))
        except BusyError as error:
            heapq.heappush(events, (now + error.retry_after, index, None))
        assert queue.queued["samples"] <= limit
    for _, _, running in events:
        if running:
            running.close()
    assert not queue.callers
    assert queue.totals["answered"] >= 0.9 * seconds / 0.02
    return admitted


@pytest.mark.parametrize("callers", [1, 24])
@pytest.mark.parametrize("large", [128, 256])
def test_a_large_request_gets_in_beside_many_small_ones(monkeypatch, callers, large):
    admitted = crowd(monkeypatch, [*((f"c{i % callers}", 8) for i in range(24)), ("c0", large)], 256)
    assert admitted["c0", large][0] < 15
    assert all(admitted[f"c{i}", 8][-1] > 60 for i in range(callers))


def test_a_small_request_gets_in_beside_large_ones_that_fill_the_queue(monkeypatch):
    assert len(crowd(monkeypatch, [("large", 128), ("large", 128), ("small", 1)], 256)["small", 1]) >= 10


@pytest.mark.slow
def test_a_caller_with_more_requests_gets_no_more_of_a_full_queue(monkeypatch):
    admitted = crowd(monkeypatch, [("first", 1)] * 1000 + [("second", 1)] * 200, 256, seconds=300)
    first, second = (sum(at > 60 for at in admitted[caller, 1]) for caller in ("first", "second"))
    assert 0.4 <= second / (first + second) <= 0.6
