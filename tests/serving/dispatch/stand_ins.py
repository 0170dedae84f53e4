"""Replicas that only wait, for the dispatcher, and an event loop on which waiting takes no time."""

import asyncio
import inspect
import selectors
from collections import Counter
from dataclasses import replace
from functools import cache

from rlserve.errors import UnavailableError
from rlserve.protocol.messages import ProbeReply, ShareReply, ShareSummary
from rlserve.serving.dispatch.dispatcher import Dispatcher
from tests.diffusion.plans import plan


def simulate(main):
    """Runs `main()` on a clock that jumps to the next timer. An error in a callback or a lost task fails it."""
    now, errors = 1000.0, []

    class Jumping(selectors.DefaultSelector):
        def select(self, timeout=None):
            nonlocal now
            assert timeout is not None and now < 2500, "it would wait for ever"
            now += timeout
            return []

    loop = asyncio.SelectorEventLoop(Jumping())
    loop.time = lambda: now
    loop.set_exception_handler(lambda _, context: errors.append(context))
    try:
        return loop.run_until_complete(main())
    finally:
        for task in (tasks := asyncio.all_tasks(loop)):
            task.cancel()
        loop.run_until_complete(asyncio.wait([*tasks, loop.create_task(asyncio.sleep(0))]))
        loop.close()
        assert not errors, errors


def now():
    return asyncio.get_running_loop().time()


@cache
def _work(groups, n, prompt, options):
    return plan([f"{prompt}{i or ''}" for i in range(groups)], n=n, seed=0, **dict(options))


def work(groups=1, n=1, caller="", prompt="a", **options):
    return replace(_work(groups, n, prompt, tuple(options.items())), caller=caller)


class StandIn:
    """Makes `batch` samples at a time, from its oldest shares, with a place for the smallest, as the engine does."""

    def __init__(self, speed, batch):
        self.speed, self.batch = speed, batch
        self.awake = asyncio.Event()  # cleared, it is a stopped process
        self.awake.set()
        self.shares = {}  # for each answer that it owes, the samples left
        self._busy_seconds, self._busy_since = 0.0, None
        self._engine = None

    async def make(self, samples):
        self.shares[answer := asyncio.get_running_loop().create_future()] = samples
        if self._engine is None or self._engine.done():
            self._engine = asyncio.ensure_future(self._run())
        try:
            await answer
        finally:
            self.shares.pop(answer, None)

    def busy_until_now(self):
        return self._busy_seconds + (0 if self._busy_since is None else now() - self._busy_since)

    async def _run(self):
        self._busy_since = now()
        await self._passes()
        self._busy_seconds, self._busy_since = self.busy_until_now(), None

    async def _passes(self):
        while self.shares:
            rows = Counter()
            rows[min(self.shares, key=self.shares.get)] = 1
            for answer in self.shares:
                rows[answer] = min(self.shares[answer], self.batch - rows.total() + rows[answer])
            await asyncio.sleep(rows.total() / self.speed)
            await self.awake.wait()
            for answer in [each for each in rows if each in self.shares]:
                self.shares[answer] -= rows[answer]
                if not self.shares[answer] and not answer.done():
                    del self.shares[answer]
                    answer.set_result(None)


class StandIns:
    """Serve's handle to such replicas. A reply's piece is its share's samples, and counts as a reference."""

    def __init__(self, *speeds, batch=4, latency=0.005, reward=0.0):
        self.batch, self.latency, self.reward = batch, latency, reward
        self.replicas, self.routable = {}, []
        self.sent = []  # (time, replica, plan, weights)
        self.made = Counter()  # by caller
        self.demands = []
        self.kills = lambda plan: False
        self.deaths = 0
        for speed in speeds:
            self.add(speed)
        self.dispatcher = Dispatcher(self, lambda: self.routable)

    def add(self, speed):
        self.replicas[name := str(len(self.replicas))] = StandIn(speed, self.batch)
        self.routable.append(name)
        return name

    def kill(self, name, replaced_after=None):
        self.deaths += 1
        if name in self.routable:
            self.routable.remove(name)
        for answer in self.replicas[name].shares:
            if not answer.done():
                answer.set_exception(UnavailableError("lost the Worker replica"))
        if replaced_after is not None:
            asyncio.get_running_loop().call_later(replaced_after, self.add, self.replicas[name].speed)

    async def _route(self, prefer):
        while not self.routable:
            await asyncio.sleep(0.05)
        return prefer if prefer in self.routable else self.routable[0]

    async def run(self, plan, weights, *, prefer, demand):
        await asyncio.sleep(self.latency)
        replica = self.replicas[name := await self._route(prefer)]
        self.sent.append((now(), name, plan, weights))
        self.demands.append(demand)
        if self.kills(plan):
            asyncio.get_running_loop().call_later(0.001, lambda: name in self.routable and self.kill(name, 5))
        await replica.make(len(plan))
        await asyncio.sleep(self.reward)
        self.made[plan.caller] += len(plan)
        summary = ShareSummary(name, {"reward": self.reward}, {})
        return ShareReply(plan.samples, summary, self.batch, len(plan) / replica.speed)

    async def probe(self, *, prefer):
        replica = self.replicas[name := await self._route(prefer)]
        await replica.awake.wait()
        return ProbeReply(name, bool(replica.shares))

    async def sample(self, plan, weights=(), fetch=True):
        """Gives the seconds that it took."""
        began = now()
        replies = await self.dispatcher.run(plan, weights, fetch)
        assert [sample for reply, _ in replies for sample in reply.piece] == plan.samples
        return now() - began


def simulated(test):
    def run(*args, **kwargs):
        simulate(lambda: test(*args, **kwargs))

    run.__name__, run.__signature__ = test.__name__, inspect.signature(test)
    return run


def start(coroutine):
    return asyncio.ensure_future(coroutine)


async def for_ever(step):
    while True:
        await step()
