"""Sharing a service, on a simulated clock: the real dispatcher, and replicas that only wait."""

import asyncio
import itertools
import sys
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlserve.errors import SampleError
from rlserve.fair_queue import FairQueue
from rlserve.protocol.messages import Version
from tests.serving.dispatch.stand_ins import StandIns, for_ever, now, simulate, simulated, start, work


def one_by_one(workers, groups, n, caller=""):
    return asyncio.gather(*(workers.sample(work(1, 1, caller, f"p{i % groups}")) for i in range(groups * n)))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(1, 5), st.integers(1, 70), st.sampled_from("xy"), st.booleans()), max_size=5),
    st.lists(st.sampled_from([5, 30, 100]), min_size=1, max_size=4),
    st.sampled_from(["nothing", "death", "stop", "new", "cancel"]),
    st.floats(0, 2),
)
def test_every_sample_is_answered_once_in_order_and_nothing_stays(requests, speeds, event, when):
    async def main():
        workers = StandIns(*speeds, 30)
        plans = [work(groups, n, caller, same_noise=shared) for groups, n, caller, shared in requests]
        tasks = [start(workers.sample(plan, fetch=False)) for plan in plans]
        await asyncio.sleep(when)
        if event == "cancel" and tasks:
            tasks.pop().cancel()
        events = {"death": lambda: workers.kill("0"), "stop": workers.replicas["0"].awake.clear}
        (events | {"new": lambda: workers.add(50)}).get(event, list)()
        await asyncio.gather(*tasks)
        await asyncio.sleep(1)
        dispatcher = workers.dispatcher
        assert all(len(plan) <= 64 for _, _, plan, _ in workers.sent)
        assert not (dispatcher.waiting() or dispatcher._running or dispatcher._demand or dispatcher._pool.busy())
        assert not any(each.waiting or each.running for each in dispatcher._pool._workloads.values())

    simulate(main)


@pytest.mark.parametrize(("groups", "n", "sizes"), [(2, 8, [8, 8]), (1, 8, [4, 4]), (40, 12, None), (8, 48, None)])
@simulated
async def test_a_group_that_shares_steps_is_split_only_so_that_no_replica_idles(groups, n, sizes):
    workers = StandIns(20, 20)
    await workers.sample(work(groups, n, same_noise=True))
    assert sizes in (None, [len(plan) for _, _, plan, _ in workers.sent])
    parts = Counter(group for _, _, plan, _ in workers.sent for group in {sample.group.id for sample in plan.samples})
    assert sum(count > 1 for count in parts.values()) <= 1


@simulated
async def test_a_streams_first_group_waits_for_the_second_instead_of_being_split():
    workers = StandIns(1, 1)
    first = start(workers.sample(work(1, 8, same_noise=True)))
    await asyncio.sleep(0.02)
    await asyncio.gather(first, workers.sample(work(1, 8, prompt="b", same_noise=True)))
    assert sorted((name, len(plan)) for _, name, plan, _ in workers.sent) == [("0", 8), ("1", 8)]


@pytest.mark.parametrize(("replicas", "groups", "n", "batch"), [(8, 48, 24, 8), (8, 16, 24, 4), (4, 4, 16, 2)])
@simulated
async def test_the_replicas_finish_a_stream_of_separate_noise_together(replicas, groups, n, batch):
    async def group(number):
        await asyncio.sleep(0.004 * number)
        await workers.sample(work(1, n, prompt=f"p{number}"))

    workers = StandIns(*(2 + 0.01 * each for each in range(replicas)), batch=batch)
    for _ in range(3):  # the first round has no speeds to go by
        began = now()
        await asyncio.gather(*map(group, range(groups)))
        assert now() - began < 1.04 * groups * n / sum(each.speed for each in workers.replicas.values())


@simulated
async def test_groups_of_several_batches_stay_whole_and_let_a_small_request_in():
    workers = StandIns(1, 1, batch=1)
    await workers.sample(work(2, 8))
    await workers.sample(work(2, 8))
    assert [len(plan) for _, _, plan, _ in workers.sent] == [8] * 4
    start(workers.sample(work(20, 8, same_noise=True)))
    await asyncio.sleep(0.5)
    assert await workers.sample(work()) <= 2.1


@simulated
async def test_an_idle_service_stops_probing_a_replica_that_has_left():
    workers = StandIns(30, 30)
    workers.replicas["0"].awake.clear()
    await workers.sample(work(1, 8))
    await asyncio.sleep(1)
    workers.kill("0")
    await asyncio.sleep(10)
    assert asyncio.all_tasks() - {workers.replicas["0"]._engine} == {asyncio.current_task()}


@simulated
async def test_one_sample_requests_of_many_groups_stay_with_their_groups():
    workers = StandIns(20, 20, 20)
    await one_by_one(workers, 64, 8)
    assert len({(name, plan.samples[0].group.inputs.key) for _, name, plan, _ in workers.sent}) <= 64 + 4


@pytest.mark.parametrize("caller", ["trainer", "other"])
@simulated
async def test_a_one_sample_rollout_does_not_wait_for_one_of_2000(caller):
    workers = StandIns(30, 30)
    start(workers.sample(work(250, 8, "trainer")))
    for _ in range(10):
        await asyncio.sleep(1.37)
        assert await workers.sample(work(caller=caller)) <= 2 * workers.batch / 30 + 0.01  # two batches


@pytest.mark.parametrize("kind", ["equal", "one-sample requests", "eight at a time", "twice the steps"])
@simulated
async def test_two_trainers_each_get_half_of_the_work(kind):
    workers = StandIns(30, 30)
    second = {
        "equal": lambda: workers.sample(work(64, 8, "second", steps=10)),
        "one-sample requests": lambda: asyncio.gather(
            *(workers.sample(work(1, 1, "second", f"p{i // 8}", steps=10)) for i in range(512))
        ),
        "eight at a time": lambda: workers.sample(work(2, 8, "second", steps=10)),
        "twice the steps": lambda: workers.sample(work(64, 8, "second", steps=20)),
    }[kind]
    start(for_ever(lambda: workers.sample(work(64, 8, "first", steps=10))))
    for _ in range(8 if kind == "eight at a time" else 1):
        start(for_ever(second))
    await asyncio.sleep(40)
    done = workers.made["second"] * (2 if kind == "twice the steps" else 1)
    assert 0.45 <= done / (done + workers.made["first"]) <= 0.55


@simulated
async def test_a_callers_small_requests_do_not_starve_its_large_one():
    workers = StandIns(30, 30)
    for i in range(24):
        start(for_ever(lambda i=i: workers.sample(work(1, 8, prompt=f"p{i}"))))
    await asyncio.sleep(5)
    assert await workers.sample(work(16, 8)) <= 2 * 25 * 128 / 60  # twice the time at an equal part of 25


@pytest.mark.parametrize("groups", [16, 64])
@pytest.mark.parametrize("speeds", [(30, 10), (10, 30)])
@simulated
async def test_a_replica_at_a_third_of_the_speed_takes_a_quarter(speeds, groups):
    workers = StandIns(*speeds)
    for _ in range(2):  # before its speed is known, and after
        assert await workers.sample(work(groups, 8)) <= 1.15 * groups * 8 / 40


@pytest.mark.parametrize("batch", [4, 16])
@simulated
async def test_a_replica_that_slows_down_is_soon_given_less(batch):
    workers = StandIns(30, 30, batch=batch)
    await workers.sample(work(16, 8))
    workers.replicas["0"].speed = 10
    assert await workers.sample(work(64, 8)) <= 1.15 * 512 / 40


@pytest.mark.parametrize("trouble", ["stopped", "crawling"])
@pytest.mark.parametrize("beside", [False, True])
@simulated
async def test_a_stopped_or_crawling_replica_does_not_hold_up_the_end(trouble, beside):
    workers = StandIns(30, 30)
    if beside:  # then no replica is ever idle
        start(for_ever(lambda: workers.sample(work(250, 8, "other"))))
    running = start(workers.sample(work(32, 8), fetch=False))
    await asyncio.sleep(2)
    replica = workers.replicas["0"]
    replica.awake.clear() if trouble == "stopped" else setattr(replica, "speed", 0.2)
    assert await running <= (1 + beside) * 256 / 30 + 12
    replica.awake.set()
    replica.speed = 30
    await asyncio.sleep(70)
    assert await workers.sample(work(32, 8)) <= 1.2 * (1 + beside) * 256 / 60  # it is used again


@simulated
async def test_a_replica_that_stopped_while_idle_delays_only_one_request():
    workers = StandIns(30, 30)
    workers.replicas["0"].awake.clear()
    assert await workers.sample(work(1, 8)) <= 5
    assert await workers.sample(work(1, 8)) <= 0.3


@simulated
async def test_slow_rewards_leave_no_replica_idle_and_run_nothing_twice():
    workers = StandIns(30, 30, reward=3)
    assert await workers.sample(work(250, 8)) <= 2000 / 60 + 4 * 3
    assert sum(len(plan) for _, _, plan, _ in workers.sent) == 2000


@pytest.mark.parametrize("replicas", [0, 1, 2])
@simulated
async def test_a_new_or_replaced_replica_joins_a_running_request(replicas):
    workers = StandIns(*[30] * replicas)
    running = start(workers.sample(work(250, 8)))
    await asyncio.sleep(3)
    if replicas == 2:
        workers.kill("0")
    ready, name = now(), workers.add(30)
    await running
    assert min(at for at, replica, _, _ in workers.sent if replica == name) - ready <= 0.2


@simulated
async def test_answers_that_died_with_their_replica_are_made_again():
    workers = StandIns(30, 30)
    running = start(workers.dispatcher.run(work(64, 8), ()))
    await asyncio.sleep(3)
    workers.kill("0")
    assert {reply.summary.replica for reply, _ in await running} == {"1"}


@simulated
async def test_after_two_deaths_48_healthy_requests_still_run_together():
    workers = StandIns(1, batch=64)
    await workers.sample(work())  # so that the batch size is known
    requests = one_by_one(workers, 1, 48)
    for name in "01":
        await asyncio.sleep(0.3)
        workers.kill(name)
        workers.add(1)
    await asyncio.sleep(0.3)
    assert len(workers.replicas["2"].shares) == 48
    await requests


@pytest.mark.parametrize("replicas", [1, 2, 5])
@pytest.mark.parametrize("healthy", [0, 2, 48])
@simulated
async def test_only_the_request_that_kills_replicas_is_blamed(replicas, healthy):
    workers = StandIns(*[30] * replicas)
    workers.kills = lambda plan: plan.samples[0].group.inputs.prompt == "killer"
    killer, others = start(workers.sample(work(prompt="killer"))), one_by_one(workers, healthy, 1)
    with pytest.raises(SampleError, match="replicas failed while running this request"):
        await killer
    await others
    assert workers.deaths == 3 or (workers.deaths == 4 and healthy == 48)


@simulated
async def test_scaling_down_drains_and_is_no_death():
    workers = StandIns(0.1)
    running = start(workers.sample(work()))
    for name in "0123":  # each is ended with the share unfinished
        await asyncio.sleep(1)
        workers.routable.remove(name)
        workers.add(0.1)
        await asyncio.sleep(3)
        assert workers.replicas[name].shares
        workers.kill(name)
    await asyncio.sleep(1)
    workers.routable.remove("4")  # and this one finishes it
    await running
    assert len(workers.sent) == 5


@simulated
async def test_two_trainers_full_weights_each_stay_on_a_replica():
    workers = StandIns(30, 30)
    versions = {name: ((Version(name, name, 0, 1, full=True), 1.0),) for name in "xy"}
    await asyncio.gather(*(workers.sample(work(125, 8, name), weights) for name, weights in versions.items()))
    for replica in "01":
        order = [weights for _, name, _, weights in workers.sent if name == replica]
        assert sum(one != other for one, other in itertools.pairwise(order)) <= len(order) / 10


@pytest.mark.parametrize(("groups", "n"), [(4, 4), (4, 1), (8, 4)])
@simulated
async def test_each_version_of_full_weights_is_spread_as_evenly_as_an_adapter(groups, n):
    workers = StandIns(1, 1, 1, 1, batch=n)
    for number in (1, 2, 3):
        version = Version("policy", f"digest {number}", 0, number, full=True)
        assert await workers.sample(work(groups, n), ((version, 1.0),)) <= 1.05 * groups * n / 4


@simulated
async def test_small_requests_in_turn_leave_the_base_and_the_full_weights_where_they_are():
    workers = StandIns(30, 30, 30)
    full = ((Version("policy", "digest", 0, 1, full=True), 1.0),)
    for weights in [full, (), (), full] * 3:
        await workers.sample(work(), weights)
    holding = [name for _, name, _, weights in workers.sent if weights]
    assert not set(holding) & {name for _, name, _, weights in workers.sent if not weights}
    assert len(set(holding)) == 1


@simulated
async def test_the_demand_is_the_unanswered_samples_and_waiting_is_by_caller():
    workers = StandIns(30)
    tasks = [start(workers.sample(work(25, 8, caller))) for caller in "xy"]
    await asyncio.sleep(0.01)
    assert workers.dispatcher.waiting() + Counter(p.caller for _, _, p, _ in workers.sent for _ in p.samples) == {
        "x": 200,
        "y": 200,
    }
    await asyncio.gather(*tasks)
    assert workers.demands[0] == 400 and workers.demands[-1] <= 64


def test_cancelling_costs_in_proportion():
    """Counted in calls, Python's and built-in."""

    def cost(count):
        async def main():
            calls = 0

            def counter(*_):
                nonlocal calls
                calls += 1

            workers = StandIns(1, 1)
            tasks = [start(workers.sample(work(1, 1 + i % 2, f"c{i % 3}"))) for i in range(count)]
            await asyncio.sleep(0.1)
            sys.setprofile(counter)
            try:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
            finally:
                sys.setprofile(None)
            assert not workers.dispatcher.waiting()
            return calls

        return simulate(main)

    assert cost(2000) <= 2.2 * cost(1000)


def test_a_fair_queue_stays_small_and_newcomers_do_not_starve_a_member():
    queue, turns = FairQueue(remember=8), 0
    queue.add("old")
    for newcomer in range(5000):
        queue.add(newcomer)
        while (first := queue.first()) == "old":
            queue.charge(first, 10)
            turns += 1
        queue.charge(first, 1)
        queue.discard(first)
    assert turns >= 100
    assert len(queue._heap) + len(queue._left) < 40


def test_a_fair_queue_goes_in_a_circle_interleaves_by_work_and_limits_credit():
    queue = FairQueue()
    for member in "abc":
        queue.add(member)
    queue.end_turn("a")
    assert list(queue) == ["b", "c", "a"]
    order = ""
    for member in queue.interleave({"a": iter("aaaa"), "b": iter("bbb")}):
        queue.charge(member, {"a": 1, "b": 2}[member])
        order += member
    assert order == "baabaab"
    queue.limit_credit(1)
    queue.charge("c", 1.5)
    assert list(queue) == ["a", "b", "c"]
