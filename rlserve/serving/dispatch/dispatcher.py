"""Sends shares to replicas as they have room, and again if a replica dies or is late. The first answer wins."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple

from cachetools import LRUCache

from rlserve.diffusion.plan import Plan
from rlserve.errors import BusyError, SampleError, UnavailableError
from rlserve.protocol.api import WorkerApi
from rlserve.protocol.messages import Packed, ShareReply, VersionStack
from rlserve.serving import rpc
from rlserve.serving.dispatch import lateness
from rlserve.serving.dispatch.backlog import Backlog
from rlserve.serving.dispatch.placement import Placer, Postponed
from rlserve.serving.dispatch.pool import ReplicaPool
from rlserve.serving.dispatch.replicas import ReplicaLoad, ShareRun
from rlserve.serving.dispatch.retries import Retries
from rlserve.serving.dispatch.shares import QueuedRequest, Share, unit_size
from rlserve.serving.dispatch.workloads import Workload, workload_key
from rlserve.waiting import spawn

_TICK = 0.1  # seconds between looks at Serve's replicas, and at who is late
_BURST = 64  # placements after which the event loop gets a turn
_DRAINING = 2.0  # a replica that fails this long after Serve stopped routing to it was stopped on purpose


class TimedReply(NamedTuple):
    reply: ShareReply
    answered_at: float


class Dispatcher:
    def __init__(self, workers: WorkerApi, routable: Callable[[], Collection[str]]) -> None:
        """`routable` gives the replicas that a call can reach now."""
        self._workers = workers
        self._loop = asyncio.get_running_loop()
        self._pool = ReplicaPool(workers, routable, self._replica_changed)
        self._backlog = Backlog()
        self._retries = Retries()
        self._placer = Placer()
        self._workloads: LRUCache[Hashable, Workload] = LRUCache(256)
        self._requests: dict[QueuedRequest, None] = {}
        self._running: Counter[str] = Counter()  # runs, by caller
        self._demand = 0  # unanswered samples, or trees: the most replicas that could work on them
        self._due: asyncio.Handle | None = None
        self._ticking: asyncio.TimerHandle | None = None

    async def run(self, plan: Plan, versions: VersionStack, fetch: bool = False) -> list[TimedReply]:
        """The replies to the plan's shares, in its order. With `fetch`, none of them holds a reference."""
        if (workload := self._workloads.get(key := workload_key(plan))) is None:
            workload = self._workloads[key] = Workload(plan)
        request = QueuedRequest(plan, versions, fetch, workload, self._loop.time(), self._loop.create_future())
        workload.forget_old(request.arrived)
        self._requests[request] = None
        self._demand += len(plan) // unit_size(plan)
        self._backlog.add(request)
        if self._ticking is None:
            self._pool.refresh(request.arrived)
            self._ticking = self._loop.call_later(_TICK, self._tick)
        self._dispatch_soon()
        try:
            await request.done
            return [TimedReply(share.reply, share.answered_at) for share in request.shares if share.reply is not None]
        finally:
            self._end(request)
            # Shares refer to their request, and that cycle would keep the replies in the object store.
            request.shares.clear()
            request.unanswered.clear()

    def waiting(self) -> Counter[str]:
        """By caller, the samples that no replica has."""
        waiting = self._backlog.waiting.copy()
        for share in self._retries:
            waiting[share.plan.caller] += 0 if share.runs else len(share.plan)
        return waiting

    @property
    def has_replicas(self) -> bool:
        return bool(self._pool)

    def _dispatch_soon(self) -> None:
        if self._due is None:
            self._due = self._loop.call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._due = None
        self._pool.ask_for_a_replica(bool(self._requests))
        replicas = self._pool.usable()
        for share, replica in self._retries.trials(replicas):
            self._send(share, replica)
        for share, replica in self._retries.reruns(replicas):
            self._send(share, replica)
        self._backlog.bring_back()
        placements = 0
        behind: set[tuple[str, ...]] = set()  # rewards. Only work that doesn't need them passes a line that does
        while (line := self._backlog.next_line()) is not None:
            # A new request, and more so a new caller, needn't wait for room: the engine lets it in between steps.
            limit = 1 + 0.5 * (line.first.taken == 0) + 0.5 * (line.caller not in self._running)
            rewards = line.first.plan.rewards
            able = [] if rewards in behind else [each for each in replicas if not each.is_held_by(rewards, limit)]
            if replicas and not able:
                behind.add(rewards)
                self._backlog.pass_over(line.caller)
                continue
            placed = self._placer.place(line, able, limit, self._loop.time())
            if placed is None:
                return  # nothing passes it, or small requests could starve it
            if isinstance(placed, Postponed):
                self._backlog.set_aside(line)
                self._loop.call_at(placed.until, self._dispatch_soon)
                continue
            for share in self._backlog.take(line, placed.samples):
                self._send(share, placed.replica)
            if (placements := placements + 1) == _BURST:
                return self._dispatch_soon()

    def _send(self, share: Share, replica: ReplicaLoad) -> None:
        run = ShareRun(share, replica, share.request.workload.fill(replica.id, len(self._pool), len(share.plan)))
        replica.start(run, self._loop.time())
        self._pool.used(replica)
        self._running[share.plan.caller] += 1
        run.task = spawn(self._call(run))

    async def _call(self, run: ShareRun) -> None:
        """Serve doesn't retry a call that a replica accepted, so this does: same version, same seeds."""
        share, request = run.share, run.share.request
        try:
            reply = await self._workers.run(share.plan, request.versions, prefer=run.replica.id, demand=self._demand)
            answered_at = self._loop.time()
            if request.fetch or run.replica.left_at is not None:  # a reference would die with a replica that drains
                reply = reply._replace(piece=await rpc.get(reply.piece))
        except (BusyError, UnavailableError) as error:
            self._failed(run, error)
        except Exception as error:
            self._end(request, error)
        else:
            self._answered(run, reply, answered_at)

    def _answered(self, run: ShareRun, reply: ShareReply, now: float) -> None:
        share, replica, workload = run.share, run.replica, run.share.request.workload
        if replica.left_at is None:
            workload.answered(reply, len(share.plan), now)
        replica.progressed(now)
        self._release(run)
        for other in share.runs:
            late = other.replica
            if late.computing and not late.silent and late.left_at is None and now > late.progress_at:
                workload.no_faster_than(late.id, late.samples / (now - late.progress_at), now)
        share.reply, share.answered_at = reply, now
        if not self._pool.can_be_read(reply.summary.replica):
            self._pool.refresh(now)  # Serve may have sent the share to a replica that has only just come
        self._review(share)

    def _review(self, share: Share) -> None:
        """A share counts as answered while its reply can be read. Otherwise it runs again."""
        request = share.request
        if share.reply is None or request not in self._requests:
            return
        units = len(share.plan) // unit_size(share.plan)
        by_value = request.fetch or isinstance(share.reply.piece, Packed)
        if not by_value and not self._pool.can_be_read(share.reply.summary.replica):
            self._demand += units * (share not in request.unanswered)
            request.unanswered.add(share)
            if not share.runs:
                self._retries.add(share)
        elif share in request.unanswered:
            self._demand -= units
            request.unanswered.remove(share)
            self._stop(share)
            if not request.unanswered and not request.left:
                self._end(request)

    def _failed(self, run: ShareRun, error: BusyError | UnavailableError) -> None:
        share, replica = run.share, run.replica
        drained = replica.left_at is not None and self._loop.time() - replica.left_at > _DRAINING
        if isinstance(error, UnavailableError) and (replica.silent or not drained):
            if self._retries.died(run):
                self._end(
                    share.request, SampleError(f"{share.deaths} replicas failed while running this request: {error}")
                )
                return self._pool.rest(replica)
            rpc.log.warning(f"retrying {len(share.plan)} samples: {error}")
        self._release(run)
        if not share.runs:
            self._retries.add(share)
        self._pool.rest(replica)

    def _release(self, run: ShareRun) -> None:
        run.replica.end(run)
        caller = run.share.plan.caller
        self._running[caller] -= 1
        if not self._running[caller]:
            del self._running[caller]
        self._dispatch_soon()

    def _stop(self, share: Share) -> None:
        self._retries.discard(share)
        for run in list(share.runs):
            run.task.cancel()
            self._release(run)

    def _end(self, request: QueuedRequest, error: Exception | None = None) -> None:
        if request not in self._requests:
            return
        del self._requests[request]
        self._backlog.remove(request)
        self._demand -= (request.left + sum(len(share.plan) for share in request.unanswered)) // unit_size(request.plan)
        for share in request.unanswered:
            self._stop(share)
        self._dispatch_soon()
        if request.done.done():  # its caller has cancelled it
            return
        if error is None:
            request.done.set_result(None)
        else:
            request.done.set_exception(error)

    def _replica_changed(self, replica: ReplicaLoad) -> None:
        if replica.left_at is not None or replica.silent:
            for workload in self._workloads.values():
                workload.forget(replica.id)
        if replica.silent:
            self._run_elsewhere(replica)
        if replica.progress_at:  # it has had work
            for request in list(self._requests):
                for share in request.shares:
                    if share.reply is not None and share.reply.summary.replica == replica.id:
                        self._review(share)
        self._dispatch_soon()

    def _run_elsewhere(self, replica: ReplicaLoad) -> None:
        for run in replica.runs:
            if all(each.replica.resting for each in run.share.runs):
                self._retries.add(run.share)

    def _tick(self) -> None:
        self._ticking = self._loop.call_later(_TICK, self._tick) if self._requests else None
        now = self._loop.time()
        self._pool.refresh(now)
        busy = self._pool.busy()
        for replica in busy:
            for run in lateness.newly_scoring(replica, len(self._pool), now):
                replica.note_scoring(run)
            if replica.silent or lateness.is_stuck(replica, now):
                self._pool.rest(replica)
                self._run_elsewhere(replica)  # at each tick, since the replica that took a share over may fail too
            elif not replica.resting and lateness.needs_probe(replica, now):
                self._pool.probe(replica)
        if not self._backlog and not self._retries:
            idle = [replica for replica in self._pool.usable() if not replica.runs]
            for share, replica in lateness.takeovers(busy, idle, now):
                self._send(share, replica)
        self._dispatch_soon()
