"""The dispatcher when troubles come together, on the simulated clock."""

import asyncio
import gc
import weakref
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlserve.errors import ReplicaFailedError, SampleError
from tests.serving.dispatch.stand_ins import StandIns, for_ever, simulate, simulated, start, work


class Piece:
    pass


@pytest.mark.parametrize("cancelled", [False, True])
@simulated
async def test_replies_are_freed_with_their_request_and_not_by_the_collector(cancelled):
    """Each pins its object in Ray's store."""
    workers, pieces = StandIns(30, 30), []
    run = workers.run

    async def with_pieces(*args, **options):
        reply = await run(*args, **options)
        pieces.append(weakref.ref(piece := Piece()))
        return reply._replace(piece=piece)

    workers.run = with_pieces
    gc.disable()
    try:
        running = start(workers.dispatcher.run(work(16, 8), ()))
        await asyncio.sleep(1.5 if cancelled else 5)
        assert running.cancel() == cancelled
        del running
        await asyncio.sleep(1)
        assert pieces and not any(piece() for piece in pieces)
    finally:
        gc.enable()


@simulated
async def test_a_failed_requests_error_keeps_none_of_its_replies():
    workers, pieces = StandIns(30, 30), []
    run = workers.run

    async def failing_later(*args, **options):
        reply = await run(*args, **options)
        if len(pieces) == 3:
            raise SampleError("no")
        pieces.append(weakref.ref(piece := Piece()))
        return reply._replace(piece=piece)

    workers.run = failing_later
    with pytest.raises(SampleError) as raised:
        await workers.dispatcher.run(work(16, 8), ())
    await asyncio.sleep(1)
    assert raised.value.__traceback__ and not any(piece() for piece in pieces)


@pytest.mark.parametrize("trouble", ["stopped", "crawling"])
@simulated
async def test_a_late_share_runs_a_third_time_if_its_second_replica_dies(trouble):
    workers = StandIns(30, 30, 30)
    await workers.sample(work(3, 8))
    start(for_ever(lambda: workers.sample(work(250, 8, "other"))))  # no replica is ever idle
    late = workers.replicas["0"]
    late.awake.clear() if trouble == "stopped" else setattr(late, "speed", 0.01)
    workers.sent.clear()
    running = start(workers.sample(work(12, 8, "mine")))
    await asyncio.sleep(0.1)
    stuck = next(plan for _, name, plan, _ in workers.sent if name == "0" and plan.caller == "mine")
    while not (second := [name for _, name, plan, _ in workers.sent if plan is stuck and name != "0"]):
        await asyncio.sleep(0.05)
    workers.kill(second[0])
    assert await running <= 30


@simulated
async def test_a_stream_of_new_callers_does_not_starve_a_share_that_must_run_again():
    workers = StandIns(2, 2, batch=1)
    await workers.sample(work(2, 1))
    running = start(workers.sample(work(2, 1, "mine")))
    await asyncio.sleep(0.01)
    for i in range(24):
        start(for_ever(lambda i=i: workers.sample(work(1, 1, f"c{i}", f"p{i}"))))
    await asyncio.sleep(0.1)
    workers.kill("0")
    assert await asyncio.wait_for(running, 60) <= 5


@simulated
async def test_a_slow_replica_takes_a_one_sample_request_while_the_fast_one_has_failed():
    workers = StandIns(30, 5)
    await workers.sample(work(16, 8))

    def unless_fast(call):
        async def checked(*args, prefer, **options):
            if prefer == "0":
                raise ReplicaFailedError("the engine has failed")
            return await call(*args, prefer=prefer, **options)

        return checked

    workers.run, workers.probe = unless_fast(workers.run), unless_fast(workers.probe)
    for _ in range(2):  # before the failure is known, and after
        assert await asyncio.wait_for(workers.sample(work()), 10) <= 1


def scored(plan):
    return replace(plan, rewards=("slow",))


def with_one_reward(workers, seconds):
    """It takes `seconds` for each sample, one share at a time. Gives the samples that it has scored, by caller."""
    run, turn, counts = workers.run, asyncio.Lock(), Counter()

    async def with_scores(plan, *args, **options):
        reply = await run(plan, *args, **options)
        if plan.rewards:
            async with turn:
                await asyncio.sleep(seconds * len(plan))
            counts[plan.caller] += len(plan)
        return reply

    workers.run = with_scores
    return counts


@pytest.mark.parametrize("seconds", [0.25, 100], ids=["slow", "hung"])
@simulated
async def test_one_callers_reward_does_not_keep_the_replicas_from_another(seconds):
    counts = with_one_reward(workers := StandIns(30, 30), seconds)
    start(workers.sample(scored(work(250, 8, "scored"))))
    await asyncio.sleep(5)
    assert await workers.sample(work(125, 8, "other")) <= 1.25 * 1000 / 60
    assert workers.made["scored"] - counts["scored"] <= 6 * 16  # its images don't pile up
    assert counts["scored"] >= 16 * int(20 / seconds / 16)  # and its reward has work


@pytest.mark.slow
@pytest.mark.parametrize("others", [1, 12])
@simulated
async def test_small_requests_for_a_slow_reward_do_not_starve_a_large_one(others):
    counts = with_one_reward(workers := StandIns(30, 30), 0.1)
    start(workers.sample(scored(work(250, 8, "large"))))
    for i in range(24):
        start(for_ever(lambda i=i: workers.sample(scored(work(2, 8, f"c{i % others}")))))
    await asyncio.sleep(60)
    counts.clear()
    await asyncio.sleep(60)
    assert counts["large"] >= 0.8 * counts.total() / (others + 1)


@pytest.mark.slow
@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["send", "send scored", "cancel", "kill", "stop", "crawl", "drain"]),
            st.integers(0, 40),
            st.sampled_from([0, 0.1, 1, 6]),
        ),
        min_size=4,
        max_size=16,
    )
)
def test_any_run_of_troubles_ends_with_every_answer_and_nothing_left(events):
    async def main():
        with_one_reward(workers := StandIns(30, 30, 30), 0.05)
        tasks = [start(workers.sample(work(30, 8), fetch=False))]
        for event, number, pause in events:
            replica = workers.replicas[name := workers.routable[number % 3]]
            if event.startswith("send"):
                plan = work(1 + number, 1 + number % 5, f"c{number % 3}")
                tasks.append(start(workers.sample(plan if event == "send" else scored(plan), fetch=number % 2)))
            elif event == "cancel" and tasks:
                tasks.pop().cancel()
            elif event == "stop":
                replica.awake.clear()
                asyncio.get_running_loop().call_later(20, replica.awake.set)
            elif event == "crawl":
                replica.speed = 0.5
            elif event == "drain" or (event == "kill" and workers.deaths < 2):
                workers.kill(name) if event == "kill" else workers.routable.remove(name)
                workers.add(30)
            await asyncio.sleep(pause)
        await asyncio.gather(*tasks, workers.sample(work()))
        await asyncio.sleep(30)
        dispatcher = workers.dispatcher
        assert not (dispatcher.waiting() or dispatcher._running or dispatcher._demand or dispatcher._retries)
        assert not any(each.waiting or each.running for each in dispatcher._pool._workloads.values())
        assert [(each.fill, each.samples, each.scoring) for each in dispatcher._pool.usable()] == [(0, 0, {})] * 3

    simulate(main)
