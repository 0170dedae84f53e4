"""The order of the engine's work. The real scheduler runs on rows that only count their steps, and a made-up clock."""

import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from rlserve.config import ServeConfig, parse
from rlserve.diffusion.models import inspect_model
from rlserve.diffusion.plan import make_plan
from rlserve.diffusion.request import ImageRequest, RolloutRequest
from rlserve.diffusion.samplers import Schedule
from rlserve.diffusion.settings import Settings
from rlserve.engine.executor import BusyClock
from rlserve.engine.jobs import Job
from rlserve.engine.loop import WorkClock
from rlserve.engine.scheduler import Scheduler
from tests.diffusion.weights import submit
from tests.local import Local, watch
from tests.service import QUICK, eventually


class Simulation:
    """A pass takes a second."""

    def __init__(self, profile, size=4, change_seconds=2, mixes=True):
        self.config = ServeConfig(model="unused", max_batch_size=size)
        self.scheduler = Scheduler(self.config, torch.device("cpu"), lambda: self.now)
        self.profile, self.change_seconds, self.mixes = profile, change_seconds, mixes
        self.now, self.loaded, self.changes = 0, (), 0
        self.rows = Counter()  # by job

    def add(self, n, caller="", weights=(), adapter="", steps=3, height=32):
        request = parse(ImageRequest, {"prompts": "a", "n": n, "height": height, "seed": 0})
        plan = replace(make_plan(request, self.profile, self.config), caller=caller)
        job = Job(plan, Settings(**vars(plan.sampling)), (), Schedule([0.0] * steps), {})
        job.weights_key, job.stack_key = weights, adapter
        self.scheduler.add(job)
        return job

    def can_mix(self, row, batch):
        return self.mixes or all(other.job.stack_key == row.job.stack_key for other in batch)

    denoiser_name = is_exact = unpadded_shapes = staticmethod(lambda row: None)

    def prepare(self, row):
        if not row.started:
            row.started, row.latent = True, SimpleNamespace(step=0)
        return True

    def run(self, passes):
        for _ in range(passes):
            batch = self.scheduler.next_batch(self, self.prepare)
            [weights] = {row.job.weights_key for row in batch}
            assert len({row.batch_key for row in batch}) == 1
            if weights != self.loaded:
                self.now += self.change_seconds
                self.loaded, self.changes = weights, self.changes + 1
                self.scheduler.weights_changed(weights, self.change_seconds)
            self.now += 1
            for row in batch:
                self.rows[row.job] += 1
                row.latent.step += 1
                if row.done:
                    self.scheduler.remove(row)

    def done(self, job):
        return self.rows[job] == len(job.plan) * len(job.schedule.timesteps)


@pytest.fixture(scope="module")
def profile(sd3):
    return inspect_model(str(sd3))[0]


@pytest.mark.parametrize("caller", ["", "other"])
@pytest.mark.parametrize(("size", "passes"), [(4, 3), (1, 6)])
@pytest.mark.parametrize("pieces", [1, 8])
def test_one_sample_behind_64_joins_the_next_passes(profile, caller, size, passes, pieces):
    engine = Simulation(profile, size)
    for _ in range(pieces):
        engine.add(64 // pieces)
    engine.run(2)
    small = engine.add(1, caller)
    engine.run(passes)
    assert engine.done(small)


@pytest.mark.parametrize("mixes", [True, False])
@pytest.mark.parametrize("size", [1, 3, 8])
@pytest.mark.parametrize("height", [32, 16])
def test_callers_get_equal_rows_however_they_cut_their_work(profile, size, height, mixes):
    engine = Simulation(profile, size, mixes=mixes)
    large = engine.add(200, "one", adapter="a")
    engine.run(10)  # which earns the other nothing
    for _ in range(100):
        engine.add(1, "other", adapter="b", height=height)
    engine.rows.clear()
    engine.run(40)
    assert engine.rows.total() == 40 * size and abs(engine.rows[large] - 20 * size) <= 1
    assert engine.scheduler.count_started() <= 2 * size


def test_requests_of_one_size_run_in_order(profile):
    engine = Simulation(profile)
    jobs = [engine.add(1) for _ in range(12)]
    engine.run(6)
    assert [engine.rows[job] for job in jobs] == [3] * 8 + [0] * 4


def test_a_stream_of_small_requests_leaves_a_large_one_half(profile):
    engine = Simulation(profile)
    large = engine.add(64)
    for _ in range(30):
        engine.add(1), engine.add(1)
        engine.run(1)
    assert engine.rows[large] == 60


@pytest.mark.parametrize("callers", ["aaa", "abc", "aab"])
def test_weights_change_rarely_and_all_get_their_turn(profile, callers):
    engine = Simulation(profile)
    jobs = [engine.add(200, *each) for each in zip(callers, [("new",), (), ("old",)], strict=True)]
    engine.run(240)
    assert engine.changes * engine.change_seconds <= 0.1 * engine.now
    assert min(engine.rows[job] for job in jobs) >= 0.2 * engine.rows.total()


def test_weights_without_work_give_way_at_once(profile):
    engine = Simulation(profile, change_seconds=5)
    first = engine.add(1, weights=("full",))
    engine.run(1)
    second = engine.add(1)
    engine.run(5)
    assert engine.done(first) and engine.done(second) and engine.changes == 2 and not engine.scheduler


@pytest.mark.parametrize("seed", range(20))
def test_no_job_starves_under_endless_other_work(profile, seed):
    draw = random.Random(seed)
    engine = Simulation(profile, draw.choice([1, 2, 4]), change_seconds=0.3, mixes=draw.random() < 0.5)

    def kind():
        choices = {"caller": "ab", "weights": [(), (), ("full",)], "adapter": "xy", "height": [16, 32], "n": [1, 2, 5]}
        return {name: draw.choice(values) for name, values in choices.items()} | {"steps": 2}

    streams = [(each, [engine.add(**each), engine.add(**each)]) for each in (kind() for _ in range(4))]
    victim = engine.add(**kind())
    while not engine.done(victim):
        assert engine.now < 500
        engine.run(1)
        for each, jobs in streams:
            jobs[:] = [engine.add(**each) if engine.done(job) else job for job in jobs]
    for job in (job for _, jobs in streams for job in jobs):
        engine.scheduler.drop(job)
    assert not engine.scheduler


def test_the_engine_lets_a_second_caller_in_and_times_each_job(sd3):
    with Local(sd3, max_batch_size=4) as local:
        sizes = watch(local)
        remove, ended = local.engine._scheduler.remove, []
        local.engine._scheduler.remove = lambda row: ended.append((row.job.future, len(sizes))) or remove(row)
        with local.together():
            large = submit(local, RolloutRequest, "a", n=64, caller="trainer", images=False, **QUICK)
            small = submit(local, RolloutRequest, "b", caller="evaluation", **QUICK)
        timings = small.result(60).timings
        large.cancel()
        eventually(lambda: local.engine.idle)
        assert (small, 3) in ended
        assert min(timings.values()) > 0 and timings["own"] == pytest.approx(timings["encode"] + timings["denoise"] / 4)
        assert local.engine.counts["busy_seconds"] > 0 and 0 < local.engine.usage()["busy_share"] <= 1


def test_the_busy_share_is_of_the_last_ten_seconds():
    clock = BusyClock()
    assert [clock.note(busy, now) for busy, now in [(True, 0), (True, 1), (False, 4), (True, 8)]] == [0, 1, 3, 0]
    assert [clock.share(now) for now in (10, 12, 30)] == pytest.approx([0.6, 0.6, 1])
    assert clock.note(False, 30) == 22 and clock.share(41) == 0


@pytest.mark.cuda
def test_work_on_a_gpu_is_timed_without_waiting_for_it(profile):
    clock, job = WorkClock(torch.device("cuda")), Simulation(profile).add(1)
    with clock.measure("denoise", job):
        torch.cuda._sleep(2_000_000_000)
    assert job.timings["denoise"] == 0
    clock.charge("decode", [job], clock.now(), clock.now(done=True))
    assert job.timings["denoise"] > 0
