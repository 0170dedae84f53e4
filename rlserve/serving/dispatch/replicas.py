"""What the dispatcher knows of the replicas: which exist, what each has to do, whether it answers, and its speed."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from cachetools import LRUCache

from rlserve.diffusion.plan import Plan
from rlserve.errors import DeadlineError, RLServeError
from rlserve.protocol.api import WorkerApi
from rlserve.protocol.messages import ShareReply
from rlserve.serving import rpc
from rlserve.waiting import spawn, within

K = TypeVar("K", bound=Hashable)
S = TypeVar("S", bound=Hashable)  # the dispatcher's shares, which are only keys here

MARGIN = 0.5  # seconds of lateness that count as noise, and aren't worth a second run
_PROBE_EVERY = 1.0
_PROBE_SECONDS = 3.0  # the time that a replica gets to answer a probe
_PAUSE = 0.25
_START_SECONDS = 60.0

MOST_SAMPLES = 64  # in one share, which bounds what a replica's death costs
_SHARE_SECONDS = 0.5  # how long a usual share runs, which makes the cost of its call small
_SECONDS_PER_REPLICA = 0.01  # with many replicas shares are longer, so the ingress makes about 100 calls a second
_CALL_SECONDS = 0.05
_MOST_SHARES = 16  # on one replica, however slow the rewards are
_FIRST_BATCH, _FIRST_VALUES = 16, 1 << 22  # a guess at the engine's batch, until a replica has reported it
_NOISE = 0.2  # a speed this near the mean counts as the mean, so equal replicas get equal shares
_MEMORY = 60.0  # seconds for which a speed counts. A replica that was too slow to be used then gets another try


class ReplicaPool(Generic[S]):
    """The replicas that Serve routes to, and their speeds at each kind of work."""

    def __init__(
        self, workers: WorkerApi, routable: Callable[[], Collection[str]], changed: Callable[[Replica[S]], None]
    ) -> None:
        """`changed` is called with each replica that has come, left, fallen silent or recovered."""
        self.workers = workers
        self._routable = routable
        self._changed = changed
        self._present: dict[str, Replica[S]] = {}  # least recently used first
        self._leaving: list[Replica[S]] = []  # they may still finish what they have
        self._workloads: LRUCache[Hashable, Workload] = LRUCache(256)
        self._asking: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return len(self._present)

    def usable(self) -> list[Replica[S]]:
        return [replica for replica in self._present.values() if not replica.resting]

    def busy(self) -> list[Replica[S]]:
        return [replica for replica in (*self._present.values(), *self._leaving) if replica.shares]

    def can_be_read(self, replica: str) -> bool:
        """Whether the replica's replies can still be read. What it has put into the object store dies with it."""
        return replica in self._present and not self._present[replica].silent

    def used(self, replica: Replica[S]) -> None:
        self._present[replica.id] = self._present.pop(replica.id)

    def workload(self, plan: Plan, now: float) -> Workload:
        key = plan.sizes, _steps(plan), plan.passes, plan.sampling.branches, plan.decodes, plan.rewards
        if (workload := self._workloads.get(key)) is None:
            workload = self._workloads[key] = Workload(plan)
        workload.forget_old(now)
        return workload

    def refresh(self, now: float) -> None:
        """Takes note of the replicas that Serve has added or removed."""
        routable = dict.fromkeys(self._routable())
        self._leaving = [replica for replica in self._leaving if replica.shares]
        for name in [name for name in self._present if name not in routable]:
            self._leaving.append(replica := self._present.pop(name))
            replica.left_at = now
            self.announce(replica)
        for name in routable:
            if name not in self._present:
                self._present[name] = Replica(name, self)
                self.announce(self._present[name])

    def announce(self, replica: Replica[S]) -> None:
        """Tells the dispatcher that a replica's state has changed."""
        if replica.left_at is not None or replica.silent:
            for workload in self._workloads.values():
                workload.forget(replica.id)
        self._changed(replica)

    def ask_for_a_replica(self, wanted: bool) -> None:
        """Serve starts the first replica only for a call that waits in its own router, so this makes one."""
        if wanted and not self._present and (self._asking is None or self._asking.done()):
            self._asking = spawn(self._wait_for_a_replica())
        elif not wanted and self._asking is not None:
            self._asking.cancel()
            self._asking = None

    async def _wait_for_a_replica(self) -> None:
        try:
            await within(_START_SECONDS, "a replica", self.workers.probe(prefer=None))
        except RLServeError:
            await asyncio.sleep(_PAUSE)


@dataclass
class _Load:
    """What one share costs a replica."""

    workload: Workload
    samples: int
    fill: float
    started_at: float
    scoring: bool = False  # it seems only to wait for its rewards, so the engine is free for other shares


class Replica(Generic[S]):
    """One replica's load and health."""

    def __init__(self, id: str, pool: ReplicaPool[S]) -> None:
        self.id = id
        self.shares: dict[S, _Load] = {}  # oldest first
        self.samples = 0
        self.fill = 0.0  # 1 when it has just enough work to stay busy. Shares that are being scored don't count
        self.scoring: Counter[tuple[str, ...]] = Counter()  # those shares, by their rewards
        self.full_weights: str | None = None  # of the last share that it was sent
        self.answered_weights: str | None = None  # the full weights of the last share that it answered
        self.progress_at = 0.0  # when it last answered, or stopped being idle
        self.left_at: float | None = None  # when Serve stopped routing to it
        self.resting = False  # it gets no work until it answers a probe
        self.silent = False  # it has left a probe unanswered
        self._computing = False  # a probe since `progress_at` found its engine busy, so it isn't waiting for a reward
        self._probing: asyncio.Task[None] | None = None
        self._probed_at = 0.0
        self._pool = pool

    def start(self, share: S, workload: Workload, samples: int, full_weights: str | None, now: float) -> None:
        if not self.shares:
            self._progressed(now)
        load = self.shares[share] = _Load(workload, samples, workload.fill(self.id, len(self._pool), samples), now)
        self.fill += load.fill
        self.samples += samples
        self.full_weights = full_weights
        add_count(workload.running, self.id, samples)

    def answered(self, share: S, reply: ShareReply, now: float) -> None:
        if self.left_at is None:
            self.shares[share].workload.answered(reply, self.shares[share].samples, now)
        self._progressed(now)

    def overtaken(self, share: S, now: float) -> None:
        """Another replica has answered this share first. That bounds this one's speed, which no reply will measure."""
        if self._computing and not self.silent and self.left_at is None and now > self.progress_at:
            workload = self.shares[share].workload
            if (speed := self.samples / (now - self.progress_at)) < workload.speed(self.id):
                workload.set_speed(self.id, speed, now)

    def end(self, share: S) -> None:
        load = self.shares.pop(share)
        if load.scoring:
            add_count(self.scoring, load.workload.rewards, -1)
        self.fill = round(self.fill - load.fill * (not load.scoring), 9) if self.shares else 0.0
        self.samples -= load.samples
        add_count(load.workload.running, self.id, -load.samples)

    def note_scoring(self, now: float) -> None:
        """Frees the room of shares with rewards that the engine should have finished long ago."""
        for load in self.shares.values():
            if load.workload.rewards and not load.scoring and not self._computing:
                usual = max(1, load.workload.share_size(self.id, len(self._pool)) / load.samples)
                if now - load.started_at > 4 * self._seconds(load) * usual + MARGIN:
                    load.scoring = True
                    self.scoring[load.workload.rewards] += 1
                    self.fill = round(self.fill - load.fill, 9)

    def is_held_by(self, rewards: tuple[str, ...], limit: float) -> bool:
        """Whether these rewards have a backlog, and the shares that need them already fill this replica to `limit`."""
        if rewards not in self.scoring:
            return False
        return round(sum(load.fill for load in self.shares.values() if load.workload.rewards == rewards), 9) >= limit

    def seconds_left(self, now: float) -> float:
        """The seconds until it should have answered all its shares, or 0 if its speed is unknown."""
        if not (expected := self._expected_seconds()):
            return 0.0
        left = self.progress_at + expected - now
        return abs(left) if self._computing else left  # the later it is, the longer it is likely to take yet

    def is_stuck(self, now: float) -> bool:
        """Whether it is so late that its shares should run elsewhere, ahead of the waiting work."""
        if not self._computing and self.left_at is None:  # a replica that has left can't be probed
            return False
        if not (expected := self._expected_seconds()):
            return False
        # A replica that is known to be slow gets no more time than the others would.
        expected *= min(1, max(load.workload.relative_speed(self.id) for load in self.shares.values()))
        return now - self.progress_at > 4 * expected + 10 * MARGIN

    def probe_if_late(self, now: float) -> None:
        """A late replica may have stopped, be slow, or only be waiting for a reward. A probe tells which."""
        waited = now - self.progress_at
        if self.resting or waited < MARGIN or now - self._probed_at < max(_PROBE_EVERY, min(waited / 4, 10)):
            return
        if waited > self._expected_seconds() + MARGIN:
            self._start_probing()

    def rest(self) -> None:
        """Stops giving it work, until it answers a probe and has no late shares."""
        self.resting = True
        self._start_probing()

    def _progressed(self, now: float) -> None:
        self.progress_at = now
        self._computing = False

    def _seconds(self, load: _Load) -> float:
        speed = load.workload.speed(self.id)
        return load.samples / speed if speed else 0.0

    def _expected_seconds(self) -> float:
        """The seconds from `progress_at` until it should have answered all its shares, or 0 if that is unknown."""
        seconds = [self._seconds(load) for load in self.shares.values()]
        if not seconds or not all(seconds):
            return 0.0
        return sum(seconds) + max(load.workload.reward_seconds for load in self.shares.values())

    def _start_probing(self) -> None:
        if self.left_at is None and (self._probing is None or self._probing.done()):
            self._probing = spawn(self._probe_until_well())

    async def _probe_until_well(self) -> None:
        if not self.resting:
            await self._probe()
        while self.resting and self.left_at is None:
            await asyncio.sleep(_PAUSE)
            self._pool.refresh(asyncio.get_running_loop().time())  # an idle dispatcher doesn't refresh the pool
            if self.left_at is not None:
                break
            was_silent = self.silent
            if await self._probe() and (was_silent or not self._computing):
                self.resting = self.silent = False
                self._progressed(self._probed_at)
                self._pool.announce(self)

    async def _probe(self) -> bool:
        """Calls the replica, and gives whether it answered without an error."""
        try:
            reply = await within(_PROBE_SECONDS, "a replica", self._pool.workers.probe(prefer=self.id))
            answered = reply.replica == self.id  # Serve turns to another if it can't reach this one
        except DeadlineError:
            answered = False
        except RLServeError:
            self.resting = True
            return False
        finally:
            self._probed_at = asyncio.get_running_loop().time()
        if answered:
            self._computing = reply.computing and bool(self.shares)
        elif not self.silent and self.left_at is None:
            rpc.log.warning(f"replica {self.id} doesn't answer, so others take its work")
            self.resting = self.silent = True
            self._pool.announce(self)
        return answered


class Workload:
    """Samples that cost about the same: how fast each replica makes them, and so how many it should be given.

    Speeds are in samples a second. `replicas` is always the number of replicas that share the work.
    """

    def __init__(self, plan: Plan) -> None:
        values = plan.passes * max(plan.sizes.latent_values, 1)
        self.work = values * _steps(plan)  # of one sample, as the fair queue counts it
        self.rewards = plan.rewards
        self.waiting = 0  # samples
        self.running: Counter[str] = Counter()  # samples, by replica
        self.reward_seconds = 0.0  # that a share waits for its scores, while its replica is free for others
        self._batch = max(1, min(_FIRST_BATCH, _FIRST_VALUES // values))
        self._speeds: dict[str, float] = {}
        self._measured_at: dict[str, float] = {}
        self._mean = 0.0

    def speed(self, replica: str) -> float:
        """0 until some replica has been measured."""
        return self._mean * self.relative_speed(replica)

    def relative_speed(self, replica: str) -> float:
        ratio = self._speeds[replica] / self._mean if replica in self._speeds else 1.0
        return 1.0 if abs(ratio - 1) < _NOISE else ratio

    def share_size(self, replica: str, replicas: int) -> int:
        """The samples in a usual share, which is one or more full batches."""
        seconds = max(_SHARE_SECONDS, _SECONDS_PER_REPLICA * replicas)
        return min(self._batch * max(1, round(self.speed(replica) * seconds / self._batch)), MOST_SAMPLES)

    def fill(self, replica: str, replicas: int, samples: int) -> float:
        """A share's part of the work that keeps a replica busy.

        That work is one share that runs, the next, and those that are in transit or being scored. A long share counts
        as a usual one, so that the next is there when it ends, and a new request can get in.
        """
        size = self.share_size(replica, replicas)
        away = self.speed(replica) * (_CALL_SECONDS + self.reward_seconds)
        return min(samples / size, 1) / min(2 + round(away / size), _MOST_SHARES)

    def portion(self, replica: Replica[S], replicas: Collection[Replica[S]], now: float) -> float:
        """The samples that a replica should still get, so that all replicas finish together."""
        # A long share may be nearly done, so what a replica should have made since its last answer doesn't count.
        left = {one: max(self.running[one.id] - self.speed(one.id) * (now - one.progress_at), 0) for one in replicas}
        return (self.waiting + sum(left.values())) * self.relative_speed(replica.id) / len(replicas) - left[replica]

    def would_finish_last(self, replica: str, replicas: int, samples: int) -> bool:
        """Whether this replica is so slow that these samples had better wait for another."""
        if (speed := self.relative_speed(replica)) >= 1:
            return False
        others = (self.waiting + self.running.total()) / replicas + samples
        return (self.running[replica] + samples) / speed > others

    def answered(self, reply: ShareReply, samples: int, now: float) -> None:
        """Updates the moving averages. A share of less than a batch says less about the speed, so it counts less."""
        self._batch = reply.batch_size or self._batch
        self.reward_seconds += (reply.summary.seconds.get("reward", 0.0) - self.reward_seconds) / 4
        if reply.own_seconds > 0:
            replica, speed = reply.summary.replica, samples / reply.own_seconds
            before = self._speeds.get(replica, speed)
            self.set_speed(replica, before * (speed / before) ** (min(1, samples / self._batch) / 2), now)

    def forget(self, replica: str) -> None:
        if self._speeds.pop(replica, None):
            del self._measured_at[replica]
            self._average()

    def forget_old(self, now: float) -> None:
        for replica in [each for each, at in self._measured_at.items() if now - at > _MEMORY]:
            if not self.running[replica]:
                self.forget(replica)

    def set_speed(self, replica: str, speed: float, now: float) -> None:
        self._speeds[replica] = speed
        self._measured_at[replica] = now
        self._average()

    def _average(self) -> None:
        if self._speeds:
            self._mean = sum(self._speeds.values()) / len(self._speeds)


def _steps(plan: Plan) -> int:
    return len(plan.steps_taken(plan.samples[0].group))


def add_count(counts: Counter[K], key: K, change: int) -> None:
    """Drops a count that reaches 0. `Counter`'s own operators would visit every key to do that."""
    counts[key] += change
    if not counts[key]:
        del counts[key]
