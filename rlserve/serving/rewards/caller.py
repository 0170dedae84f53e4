"""How the workers and the ingress get scores from a reward's replicas: the retries, and when to give up."""

import asyncio
import contextlib
import math
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from rlserve.config import ServeConfig
from rlserve.diffusion.plan import Plan
from rlserve.errors import BusyError, InvalidRequestError, RewardError, RewardValueError, RLServeError
from rlserve.protocol.api import RewardApi
from rlserve.protocol.reward_inputs import Outputs, RewardRow, as_tensors
from rlserve.serving import rpc
from rlserve.serving.ray_internals import direct, routable_replicas
from rlserve.waiting import all_of, spawn

ATTEMPTS = 3
RESTART_SECONDS = 120.0  # that a reward gets, beyond its timeout, to have a working replica again
_Call = Callable[[str | None, bool], Awaitable[list[Outputs]]]  # one attempt on this replica, alone or not


@dataclass(eq=False)
class RewardCaller:
    """Calls one reward's replicas. A process has one of these for each reward."""

    name: str
    replicas: RewardApi
    routable: Callable[[], list[str]]
    timeout: float  # seconds for which one replica may be silent
    patience: float  # seconds for which all of them may be
    pause: float = 0.5  # seconds before a second attempt

    def __post_init__(self) -> None:
        self._answered_at = 0.0
        self._last_attempt = asyncio.Lock()
        self._in_flight: Counter[str | None] = Counter()  # calls, by replica
        self._pinged_at: dict[str | None, float] = {}  # when each replica's unanswered ping was sent

    async def score(
        self, images: Any, rows: list[RewardRow], caller: str = "", allow_unscored: bool = False
    ) -> list[Outputs]:
        """`images` is a reference to uint8 [N, 3, H, W], or [N, T, 3, H, W] of videos. An unscored one gives {}."""

        async def call(replica: str | None, alone: bool) -> list[Outputs]:
            values = await self.replicas.score([images], rows, alone=alone, caller=caller, prefer=replica)
            self._answered_at = time.monotonic()
            for row, value in zip(rows, values, strict=True):
                if isinstance(value, str):
                    reason = f"no score for an image of {row.prompt!r:.60}: {value}"
                    if not allow_unscored:
                        raise RewardError(reason)
                    rpc.log.warning(f"the reward {self.name} gave {reason}")
            return [{} if isinstance(value, str) else value for value in values]

        scoring = asyncio.ensure_future(self._with_retries(call))
        began = time.monotonic()
        try:
            while not (await asyncio.wait([scoring], timeout=self.patience / 4))[0]:
                # A long queue is no failure: a replica that works on it answers pings.
                if time.monotonic() - max(began, self._answered_at) > self.patience:
                    raise RewardError(f"the reward {self.name} has had no working replica for {self.patience:g} s")
            return scoring.result()
        finally:
            scoring.cancel()

    async def _with_retries(self, call: _Call) -> list[Outputs]:
        replica = None
        failures = 0
        while True:
            await asyncio.sleep(self.pause * failures)
            # A crash fails every call on the replica. Last attempts run one at a time, so one can't fail another.
            turn = self._last_attempt if failures == ATTEMPTS - 1 else contextlib.nullcontext()
            async with turn:
                replica = self._choose(tried=replica)
                try:
                    return await self._watched(call(replica, failures > 0), replica)
                except BusyError:  # the replica had failed before it began on these images
                    await asyncio.sleep(self.pause)
                except RLServeError as error:
                    if isinstance(error, InvalidRequestError) and not isinstance(error, RewardError):
                        raise type(error)(f"{self.name}: {error}", error.param) from None
                    failures += 1
                    if failures == ATTEMPTS:
                        kind = RewardValueError if isinstance(error, RewardValueError) else RewardError
                        raise kind(f"the reward {self.name} failed {ATTEMPTS} times. The last time: {error}") from None
                    rpc.log.warning(f"retrying the reward {self.name}: {error}")

    def _choose(self, tried: str | None) -> str | None:
        """The least busy replica that answers, and if possible not the one just tried. None leaves it to Serve."""
        return min(
            self.routable(),
            key=lambda each: (self._is_silent(each), each == tried, self._in_flight[each], random.random()),
            default=None,
        )

    async def _watched(self, call: Awaitable[list[Outputs]], replica: str | None) -> list[Outputs]:
        """A frozen process can't enforce its own timeout, and Serve needs three failed health checks to replace it.

        So the caller pings the replica, and leaves it if it is silent for longer than any call may take.
        """
        scoring = asyncio.ensure_future(call)
        self._in_flight[replica] += 1
        try:
            while not (await asyncio.wait([scoring], timeout=min(self.timeout / 10, 5)))[0]:
                if replica not in self._pinged_at:
                    self._pinged_at[replica] = time.monotonic()
                    spawn(self._ping(replica))
                elif self._is_silent(replica) and not all(map(self._is_silent, self.routable())):
                    raise RewardError(f"its replica didn't answer for {self.timeout:g} s")
            return scoring.result()
        finally:
            scoring.cancel()
            self._in_flight -= Counter([replica])

    async def _ping(self, replica: str | None) -> None:
        """It has no deadline: it ends when the replica thaws or dies."""
        try:
            with contextlib.suppress(RLServeError):
                await self.replicas.ping(prefer=replica)
                self._answered_at = time.monotonic()
        finally:
            del self._pinged_at[replica]

    def _is_silent(self, replica: str | None) -> bool:
        return time.monotonic() - self._pinged_at.get(replica, math.inf) > self.timeout


def reward_callers(config: ServeConfig, handles: Mapping[str, Any]) -> dict[str, RewardCaller]:
    callers = {}
    for name, handle in handles.items():
        replicas, timeout = rpc.stub(RewardApi, direct(handle)), config.rewards[name].timeout
        routable = partial(routable_replicas, handle)
        callers[name] = RewardCaller(name, replicas, routable, timeout, patience=timeout + RESTART_SECONDS)
    return callers


class GroupScorer:
    """Scores a plan's groups as they finish, while the engine goes on with the others."""

    def __init__(self, plan: Plan, callers: Mapping[str, RewardCaller]) -> None:
        self._plan = plan
        self._callers = callers
        self._loop = asyncio.get_running_loop()
        self._finished: asyncio.Queue[tuple[list[int], Tensor]] = asyncio.Queue()

    def on_group(self, indices: list[int], images: Tensor) -> None:
        """The decoder's thread calls this. It passes the images to `scores`, on the worker's event loop."""
        self._loop.call_soon_threadsafe(self._finished.put_nowait, (indices, images))

    async def scores(self) -> dict[str, Tensor]:
        """fp32 [N] for each of the plan's rewards and their named outputs. It raises as soon as any group fails."""
        outputs: list[Outputs] = [{} for _ in self._plan.samples]
        groups = {sample.group.id for sample in self._plan.samples}
        await all_of(self._score_next_group(outputs) for _ in groups)
        return as_tensors(self._plan.rewards, outputs)

    async def _score_next_group(self, outputs: list[Outputs]) -> None:
        indices, images = await self._finished.get()
        stored = await rpc.put(images.numpy())
        del images
        plan, group = self._plan, self._plan.samples[indices[0]].group
        rows = [RewardRow(group.inputs.prompt, group.metadata, group.inputs.images)] * len(indices)
        calls = (self._callers[name].score(stored, rows, plan.caller, plan.allow_unscored) for name in plan.rewards)
        for results in await all_of(calls):
            for index, result in zip(indices, results, strict=True):
                outputs[index] |= result
