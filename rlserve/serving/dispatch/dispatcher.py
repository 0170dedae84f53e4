"""Admitted plans wait here, and go to the replicas in shares as those have room.

`Dispatcher` follows each request from its arrival to its last answer. It asks `_Backlog` whose turn it is, `_place`
which replica gets how many samples, and `_Retries` what must run again because a replica has died or is late.
"""

from __future__ import annotations

import asyncio
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

from cachetools import LRUCache

from rlserve.diffusion.plan import Plan
from rlserve.errors import BusyError, SampleError, UnavailableError
from rlserve.fair_queue import FairQueue
from rlserve.protocol.api import WorkerApi
from rlserve.protocol.messages import Packed, ShareReply, VersionStack
from rlserve.serving import rpc
from rlserve.serving.dispatch.replicas import MARGIN, MOST_SAMPLES, Replica, ReplicaPool, Workload, add_count
from rlserve.waiting import spawn

_TICK = 0.1  # seconds between checks for replicas that have come, have left or are late
_BURST = 64  # placements after which the event loop gets a turn
_DRAINING = 2.0  # a replica that fails this many seconds after Serve stopped routing to it was stopped on purpose

_MOST_BYTES = 256 << 20  # in one share's reply
_SMALL_GROUP = 16  # a group up to this size isn't split even if it shares no steps, so its prompt is encoded once
_STRETCH = 1.25  # a replica takes up to this multiple of its portion to finish a group that shares steps
_OTHER_WEIGHTS = 0.75  # added to the fill of a replica that would have to load other full weights
_SLACK = 2  # a group stays on its replica while that has at most this many samples more than the emptiest one
_PATIENCE = 0.1  # seconds that samples wait to stay with their group, in case other groups even out the load

_MAX_DEATHS = 3  # replicas that may die under one share before its request is blamed
_FEW = 4  # up to this many suspects can each run alone, in turn, without delaying other requests much
_RERUN_FILL = 2  # a rerun may fill a replica as far as a new caller's share may, or be starved by those


class TimedReply(NamedTuple):
    reply: ShareReply
    answered_at: float


@dataclass(eq=False)
class Share:
    """A run of a request's samples. A request arrives as one share, and smaller ones are split off its front."""

    plan: Plan
    versions: VersionStack
    fetch: bool  # whether the ingress reads a large reply from the object store, as it must for an HTTP client
    workload: Workload
    arrived: float
    request: asyncio.Future[None]  # identifies its request, and is done when that has ended
    group: str | None  # for a request of one sample, the key of its prompt and input images
    calls: dict[Replica[Share], asyncio.Task[None]] = field(default_factory=dict)  # several, if a replica is late
    deaths: int = 0  # how many replicas have died while running it
    answer: TimedReply | None = None

    @property
    def full_weights(self) -> str | None:
        return next((version.digest for version, _ in self.versions if version.full), None)

    @property
    def line(self) -> Hashable:
        """Its key in the fair queue. The one-sample requests of a group have one key, as they belong on one replica."""
        return self.request if self.group is None else (self.plan.caller, self.group, self.workload, self.full_weights)

    @property
    def demand(self) -> int:
        """The most replicas that could work on it at once."""
        return len(self.plan) // _unit(self.plan)

    def split_off(self, samples: int) -> Share:
        """Gives its first samples as a new share, and keeps the rest."""
        first = replace(self, plan=self.plan[:samples], calls={})
        self.plan = self.plan[samples:]
        return first


class Dispatcher:
    def __init__(self, workers: WorkerApi, routable: Callable[[], Collection[str]]) -> None:
        """`routable` gives the replicas that a call can reach now."""
        self._workers = workers
        self._loop = asyncio.get_running_loop()
        self._pool: ReplicaPool[Share] = ReplicaPool(workers, routable, self._replica_changed)
        self._backlog = _Backlog()
        self._homes: LRUCache[str, str] = LRUCache(4096)  # the replica that got each group's last one-sample request
        self._retries = _Retries()
        self._sent: dict[asyncio.Future[None], list[Share]] = {}  # by request, in its plan's order
        self._unanswered: dict[asyncio.Future[None], set[Share]] = {}  # by request, whether sent or not
        self._demand = 0  # of all unanswered shares, for the autoscaler
        self._running: Counter[str] = Counter()  # calls to replicas, by caller
        self._due: asyncio.Handle | None = None
        self._ticking: asyncio.TimerHandle | None = None

    async def run(self, plan: Plan, versions: VersionStack, fetch: bool = False) -> list[TimedReply]:
        """The replies to the plan's shares, in its order. With `fetch`, none of them holds a reference."""
        now, request = self._loop.time(), self._loop.create_future()
        group = plan.samples[0].group.inputs.key if len(plan) == 1 else None
        share = Share(plan, versions, fetch, self._pool.workload(plan, now), now, request, group)
        sent = self._sent[request] = []
        self._unanswered[request] = {share}
        self._demand += share.demand
        self._backlog.add(share)
        if self._ticking is None:
            self._pool.refresh(now)
            self._ticking = self._loop.call_later(_TICK, self._tick)
        self._dispatch_soon()
        try:
            await request
            return [each.answer for each in sent if each.answer is not None]
        finally:
            self._end(request)
            # An error's traceback refers to this frame, which would keep the replies in the object store.
            for each in sent:
                each.answer = None

    def waiting(self) -> Counter[str]:
        """By caller, the samples that no replica has."""
        waiting = self._backlog.waiting.copy()
        for share in self._retries:
            waiting[share.plan.caller] += 0 if share.calls else len(share.plan)
        return waiting

    def _dispatch_soon(self) -> None:
        if self._due is None:
            self._due = self._loop.call_soon(self._dispatch)

    def _dispatch(self) -> None:
        """Sends the shares that must run again, and then the backlog's, until the replicas are full."""
        self._due = None
        self._pool.ask_for_a_replica(bool(self._sent))
        replicas = self._pool.usable()
        for share, replica in chain(self._retries.trials(replicas), self._retries.reruns(replicas)):
            self._send(share, replica)
        self._backlog.bring_back()
        placements = 0
        behind: set[tuple[str, ...]] = set()  # rewards with a backlog. Callers that need them are passed over
        while (first := self._backlog.first()) is not None:
            # A new request, and more so a new caller, needn't wait for room: the engine lets it in between steps.
            limit = 1 + 0.5 * (not self._sent[first.request]) + 0.5 * (first.plan.caller not in self._running)
            rewards = first.plan.rewards
            able = [] if rewards in behind else [each for each in replicas if not each.is_held_by(rewards, limit)]
            if replicas and not able:
                behind.add(rewards)
                self._backlog.pass_over(first.plan.caller)
                continue
            placed = _place(first, able, limit, self._loop.time(), self._homes)
            if placed is None:
                return  # no other share may overtake this one, or small requests could starve it
            replica, samples = placed
            if not samples:
                self._backlog.set_aside(first)
                self._loop.call_at(first.arrived + _PATIENCE, self._dispatch_soon)
                continue
            for share in self._backlog.take(first, samples):
                self._sent[share.request].append(share)
                self._unanswered[share.request].add(share)
                self._send(share, replica)
            if (placements := placements + 1) == _BURST:
                return self._dispatch_soon()

    def _send(self, share: Share, replica: Replica[Share]) -> None:
        replica.start(share, share.workload, len(share.plan), share.full_weights, self._loop.time())
        self._pool.used(replica)
        self._running[share.plan.caller] += 1
        share.calls[replica] = spawn(self._call(share, replica))

    async def _call(self, share: Share, replica: Replica[Share]) -> None:
        """Calls `Worker.run` in the replica's process. Each call is a task of its own."""
        try:
            reply = await self._workers.run(share.plan, share.versions, prefer=replica.id, demand=self._demand)
            answered_at = self._loop.time()
            if share.fetch or replica.left_at is not None:  # a reference would die with a replica that drains
                reply = reply._replace(piece=await rpc.get(reply.piece))
        except (BusyError, UnavailableError) as error:
            self._failed(share, replica, error)
        except Exception as error:
            self._end(share.request, error)
        else:
            self._answered(share, replica, reply, answered_at)

    def _answered(self, share: Share, replica: Replica[Share], reply: ShareReply, now: float) -> None:
        """The first answer wins: every run of a share has the same versions and seeds, so it gives the same samples."""
        replica.answered(share, reply, now)
        replica.answered_weights = share.full_weights
        self._release(share, replica)
        for late in share.calls:
            late.overtaken(share, now)
        share.answer = TimedReply(reply, now)
        if not self._pool.can_be_read(reply.summary.replica):
            self._pool.refresh(now)  # Serve may have sent the share to a replica that has only just come
        self._review(share)

    def _review(self, share: Share) -> None:
        """A share counts as answered while its reply can be read. Otherwise it runs again."""
        if share.answer is None or (unanswered := self._unanswered.get(share.request)) is None:
            return
        reply = share.answer.reply
        if not (share.fetch or isinstance(reply.piece, Packed) or self._pool.can_be_read(reply.summary.replica)):
            self._demand += share.demand * (share not in unanswered)
            unanswered.add(share)
            if not share.calls:
                self._retries.add(share)
        elif share in unanswered:
            unanswered.remove(share)
            self._stop(share)
            if not unanswered:
                self._end(share.request)

    def _failed(self, share: Share, replica: Replica[Share], error: BusyError | UnavailableError) -> None:
        """Serve doesn't retry a call that a replica has accepted, so the dispatcher does."""
        drained = replica.left_at is not None and self._loop.time() - replica.left_at > _DRAINING
        if isinstance(error, UnavailableError) and (replica.silent or not drained):
            if self._retries.is_blamed_for_death(share, replica):
                blame = SampleError(f"{share.deaths} replicas failed while running this request: {error}")
                self._end(share.request, blame)
                return replica.rest()
            rpc.log.warning(f"retrying {len(share.plan)} samples: {error}")
        self._release(share, replica)
        if not share.calls:
            self._retries.add(share)
        replica.rest()

    def _release(self, share: Share, replica: Replica[Share]) -> None:
        del share.calls[replica]
        replica.end(share)
        add_count(self._running, share.plan.caller, -1)
        self._dispatch_soon()

    def _stop(self, share: Share) -> None:
        """Ends all work on a share that no longer needs an answer."""
        self._demand -= share.demand
        self._backlog.discard(share)
        self._retries.discard(share)
        for replica, call in list(share.calls.items()):
            call.cancel()
            self._release(share, replica)

    def _end(self, request: asyncio.Future[None], error: Exception | None = None) -> None:
        if self._sent.pop(request, None) is None:
            return
        for share in self._unanswered.pop(request):
            self._stop(share)
        self._dispatch_soon()
        if request.done():  # its caller has cancelled it
            return
        if error is None:
            request.set_result(None)
        else:
            request.set_exception(error)

    def _tick(self) -> None:
        """Looks for late replicas, while any request is under way."""
        self._ticking = self._loop.call_later(_TICK, self._tick) if self._sent else None
        now = self._loop.time()
        self._pool.refresh(now)
        busy = self._pool.busy()
        for replica in busy:
            replica.note_scoring(now)
            if replica.silent or replica.is_stuck(now):
                replica.rest()
                self._run_elsewhere(replica)  # at each tick, since the replica that took a share over may fail too
            else:
                replica.probe_if_late(now)
        if not self._backlog and not self._retries:
            self._take_over(busy, now)
        self._dispatch_soon()

    def _run_elsewhere(self, replica: Replica[Share]) -> None:
        for share in replica.shares:
            if all(each.resting for each in share.calls):
                self._retries.add(share)

    def _take_over(self, busy: list[Replica[Share]], now: float) -> None:
        """Sends a busy replica's last share to an idle one as well, if the idle one would finish it much sooner."""
        idle = [replica for replica in self._pool.usable() if not replica.shares]
        for replica in busy:
            if not idle:
                return
            left = replica.seconds_left(now)
            if left < MARGIN or not (alone := [share for share in replica.shares if len(share.calls) == 1]):
                continue
            share = alone[-1]
            workload = share.workload
            other = max(idle, key=lambda each: workload.speed(each.id))
            seconds = len(share.plan) / workload.speed(other.id) + workload.reward_seconds
            if left > 2 * seconds + MARGIN and other.full_weights == share.full_weights:
                idle.remove(other)
                self._send(share, other)

    def _replica_changed(self, replica: Replica[Share]) -> None:
        if replica.silent:
            self._run_elsewhere(replica)
        elif replica.left_at is None:
            self._retries.recovered(replica)
        if replica.progress_at:  # it has had work, so its replies may have become readable or unreadable
            for shares in list(self._sent.values()):
                for share in shares:
                    if share.answer is not None and share.answer.reply.summary.replica == replica.id:
                        self._review(share)
        self._dispatch_soon()


class _Backlog:
    """The shares that no replica has had yet. Callers get equal parts of the work, and so do a caller's lines.

    A line is one request, or all the one-sample requests of one group.
    """

    def __init__(self) -> None:
        self.waiting: Counter[str] = Counter()  # samples, by caller
        self._lines: dict[Hashable, OrderedDict[Share, None]] = {}  # by `Share.line`
        self._callers: FairQueue[str] = FairQueue(remember=4096)
        self._turns: dict[str, FairQueue[Hashable]] = {}  # each caller's lines
        self._aside: dict[Hashable, str] = {}  # lines, with their callers
        self._passed_over: list[str] = []  # callers

    def __bool__(self) -> bool:
        return bool(self._lines)

    def add(self, share: Share) -> None:
        if (line := share.line) not in self._lines:
            self._lines[line] = OrderedDict()
            self._enter(line, share.plan.caller)
        self._lines[line][share] = None
        self._count(share, len(share.plan))

    def discard(self, share: Share) -> None:
        if share not in self._lines.get(line := share.line, ()):
            return
        self._count(share, -len(share.plan))
        del self._lines[line][share]
        if not self._lines[line]:
            del self._lines[line]
            if self._aside.pop(line, None) is None:
                self._leave(line, share.plan.caller)

    def first(self) -> Share | None:
        """The share whose turn it is."""
        return next(iter(self._lines[self._turns[self._callers.first()].first()])) if self._callers else None

    def take(self, first: Share, samples: int) -> list[Share]:
        """Takes up to `samples` from the line that `first` heads: the front of `first`, or one-sample requests."""
        if first.group is not None:
            samples = min(samples, len(self._lines[first.line]))
        work = samples * first.workload.work
        self._callers.charge(first.plan.caller, work)
        self._turns[first.plan.caller].charge(first.line, work)
        if samples < len(first.plan):
            self._count(first, -samples)
            return [first.split_off(samples)]
        shares = list(islice(self._lines[first.line], samples))
        for share in shares:
            self.discard(share)
        return shares

    def set_aside(self, share: Share) -> None:
        """Lets the other lines overtake this share's, until `bring_back`."""
        self._leave(share.line, share.plan.caller)
        self._aside[share.line] = share.plan.caller

    def pass_over(self, caller: str) -> None:
        """Lets the other callers overtake this one, until `bring_back`."""
        self._callers.discard(caller)
        self._passed_over.append(caller)

    def bring_back(self) -> None:
        for caller in self._passed_over:
            if caller in self._turns:
                self._callers.add(caller)
        self._passed_over.clear()
        for line, caller in self._aside.items():
            self._enter(line, caller)
        self._aside.clear()

    def _count(self, share: Share, samples: int) -> None:
        add_count(self.waiting, share.plan.caller, samples)
        share.workload.waiting += samples

    def _enter(self, line: Hashable, caller: str) -> None:
        if caller not in self._turns:
            self._turns[caller] = FairQueue()
            self._callers.add(caller)
        self._turns[caller].add(line)

    def _leave(self, line: Hashable, caller: str) -> None:
        self._turns[caller].discard(line)
        if not self._turns[caller]:
            del self._turns[caller]
            self._callers.discard(caller)


def _place(
    first: Share, replicas: list[Replica[Share]], limit: float, now: float, homes: LRUCache[str, str]
) -> tuple[Replica[Share], int] | None:
    """Decides which replica gets the next samples of the line that `first` heads, and how many.

    Gives None if no replica is less full than `limit`, or only ones that are too slow or have their portion.
    Gives 0 samples if the line should wait a moment, so that its group may stay on one replica.
    """
    workload = first.workload
    able = replicas
    while True:
        if not any(each.fill < limit for each in able):
            return None
        best = _emptiest(able, first)
        if not workload.would_finish_last(best.id, len(replicas), _unit(first.plan)):
            break
        others = [each for each in able if each is not best]
        if not any(workload.relative_speed(each.id) >= 1 for each in others):
            break  # there is no fast replica to wait for
        able = others
    if first.group is None:
        usual, portion = workload.share_size(best.id, len(replicas)), workload.portion(best, replicas, now)
        if portion <= 0 < best.fill and limit == 1:
            return None
        # A new request doesn't wait for a replica with a portion left. It gets a usual share, not a tiny one.
        size, samples = cut(first.plan, usual, portion if portion > 0 else usual), first.plan.samples
        # Both halves of a split group would compute its shared steps. A stream's other groups may be about to arrive.
        splits = size < len(samples) and samples[size].start == samples[size - 1].start
        is_long = len(samples) > workload.speed(best.id) * 10 * _PATIENCE
        return best, 0 if splits and is_long and now < first.arrived + _PATIENCE else size

    rollout = first.plan.sampling.sampler is not None
    home_id = homes.get(first.group)
    home = next((each for each in able if each.id == home_id), None)
    if home is not None and home is not best and home.full_weights == first.full_weights:
        others_have_work = rollout and best.fill >= 0.5 and home.fill < best.fill + 1
        if others_have_work or home.samples <= best.samples + _SLACK:
            best = home
        elif rollout and now < first.arrived + _PATIENCE:
            return home, 0
    homes[first.group] = best.id
    most = MOST_SAMPLES if rollout else workload.share_size(best.id, len(able))
    return best, max(1, min(most, math.ceil(workload.portion(best, able, now))))


def _emptiest(replicas: Collection[Replica[Share]], share: Share) -> Replica[Share]:
    weights = share.full_weights
    # Weights that no replica has run yet, as at each step of a trainer, load on all the idle ones at the same time.
    if all(each.answered_weights != weights for each in replicas):
        replicas = [each for each in replicas if not each.shares] or replicas
    return min(replicas, key=lambda each: each.fill + _OTHER_WEIGHTS * (each.full_weights != weights))


def _unit(plan: Plan) -> int:
    """How many samples are never split: a group that a reward needs whole, or a tree, or else 1.

    Replicas may round a tree's shared steps differently.
    """
    return plan.scored_together or math.prod(plan.sampling.branches or ())


def cut(plan: Plan, usual: int, portion: float) -> int:
    """How many of the plan's first samples make the next share.

    That is the `usual` number, or the replica's `portion` if less, moved to the end of a group where one is near.
    Samples that start from one latent share their first steps, so only the portion separates them.
    """
    most = min(MOST_SAMPLES, _MOST_BYTES // max(plan.sample_bytes, 1))
    wanted = max(1, min(usual, math.ceil(portion), most))
    if (unit := _unit(plan)) > 1:
        return min(max(wanted // unit, 1) * unit, len(plan))
    if wanted >= len(plan):
        return len(plan)

    samples = plan.samples
    group = samples[wanted].group.id
    if group_start := next((i for i in range(wanted, 0, -1) if samples[i - 1].group.id != group), 0):
        return group_start
    shared = samples[wanted].start == samples[wanted - 1].start
    reach = int(min(most, _STRETCH * portion if shared else min(math.ceil(portion), max(usual, _SMALL_GROUP))))
    for i in range(wanted + 1, reach + 1):
        if i == len(plan) or samples[i].group.id != group:
            return i
    return max(1, min(math.ceil(portion), most)) if shared and portion < len(plan) else wanted


class _Retries:
    """The shares that must run again, and which request is to blame when replicas keep dying.

    A request is blamed only for the death of a replica that ran nothing else. So a share that has met several deaths
    becomes a suspect, and gets a trial: a run on a replica of its own.
    """

    def __init__(self) -> None:
        self._again: OrderedDict[Share, None] = OrderedDict()
        self._suspects: OrderedDict[Share, None] = OrderedDict()
        self._trials: dict[Replica[Share], Share] = {}
        # For each failed replica: how many requests it was running, and how many of those had met a death before.
        self._at_death: WeakKeyDictionary[Replica[Share], tuple[int, int]] = WeakKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._again or self._suspects)

    def __iter__(self) -> Iterator[Share]:
        yield from (*self._again, *self._suspects)

    def add(self, share: Share) -> None:
        # The share itself may be what makes replicas hang, so each late call counts as a death that may yet come.
        if share not in self._suspects and (not share.calls or share.deaths + len(share.calls) < _MAX_DEATHS):
            self._again[share] = None

    def discard(self, share: Share) -> None:
        self._again.pop(share, None)
        self._suspects.pop(share, None)

    def is_blamed_for_death(self, share: Share, replica: Replica[Share]) -> bool:
        """Counts the replica's death against the share, and gives whether the share's request must fail for it."""
        if replica not in self._at_death:  # this is the first of its calls to fail
            self._at_death[replica] = (
                len({each.request for each in replica.shares}),
                len({each.request for each in replica.shares if each.deaths}),
            )
        requests, repeaters = self._at_death[replica]
        share.deaths += 1
        if share.deaths >= _MAX_DEATHS and requests == 1:
            return True
        # Many requests that have met two deaths together are most likely unlucky, and get one more try together.
        if share.deaths >= _MAX_DEATHS or (share.deaths == _MAX_DEATHS - 1 and repeaters <= _FEW):
            self._again.pop(share, None)
            self._suspects[share] = None
        return False

    def recovered(self, replica: Replica[Share]) -> None:
        self._at_death.pop(replica, None)

    def trials(self, replicas: list[Replica[Share]]) -> Iterator[tuple[Share, Replica[Share]]]:
        """Pairs suspects with empty replicas. It removes its picks from `replicas`, so that they get no other work."""
        self._trials = {
            replica: share for replica, share in self._trials.items() if replica in replicas and replica in share.calls
        }
        most = max(1, len(replicas) // 2)
        for replica in self._trials:
            replicas.remove(replica)
        suspects = [share for share in self._suspects if not share.calls]
        for share in suspects[: min(max(most - len(self._trials), 0), len(replicas))]:
            replicas.remove(replica := min(replicas, key=lambda each: (bool(each.scoring), each.fill)))
            if not replica.shares:
                del self._suspects[share]
                self._trials[replica] = share
                yield share, replica

    def reruns(self, replicas: list[Replica[Share]]) -> Iterator[tuple[Share, Replica[Share]]]:
        for share in list(self._again):
            if not (roomy := [each for each in replicas if each.fill < _RERUN_FILL]):
                return
            if others := [each for each in roomy if each not in share.calls]:
                del self._again[share]
                yield share, _emptiest(others, share)
