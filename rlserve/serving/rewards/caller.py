"""How the workers and the ingress get scores from a reward's replicas: the retries, and when to give up."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rlserve.config import ServeConfig
from rlserve.diffusion.plan import Plan
from rlserve.errors import BusyError, InvalidRequestError, RewardError, RewardValueError, RLServeError
from rlserve.protocol.api import RewardApi
from rlserve.serving import rpc
from rlserve.serving.ray_internals import direct
from rlserve.waiting import all_of, within

ATTEMPTS = 3
RESTART_SECONDS = 120.0  # that a reward gets, beyond its timeout, to have a working replica again


class RewardCaller:
    """One for each reward in a process."""

    def __init__(self, name: str, replicas: RewardApi, patience: float, pause: float = 0.5) -> None:
        """`patience` is the seconds for which no replica may answer, and `pause` those before a second attempt."""
        self._name = name
        self._replicas = replicas
        self._patience = patience
        self._pause = pause
        self._answered_at = 0.0
        self._last_attempt = asyncio.Lock()

    async def score(
        self, images: Any, prompts: list[Any], metadata: list[dict[str, Any]], caller: str = ""
    ) -> list[float]:
        """`images` is a reference to a uint8 array [N, 3, H, W], or [N, T, 3, H, W] of videos."""
        scoring = asyncio.ensure_future(self._with_retries(images, prompts, metadata, caller))
        began = time.monotonic()
        try:
            while not (await asyncio.wait([scoring], timeout=self._patience / 4))[0]:
                with contextlib.suppress(RLServeError):  # a long queue is no failure, so ask if anybody works on it
                    await within(min(self._patience / 4, 10), self._name, self._replicas.ping())
                    self._answered_at = time.monotonic()
                if not scoring.done() and time.monotonic() - max(began, self._answered_at) > self._patience:
                    raise RewardError(f"the reward {self._name} has had no working replica for {self._patience:g} s")
            return scoring.result()
        finally:
            scoring.cancel()

    async def _with_retries(
        self, images: Any, prompts: list[Any], metadata: list[dict[str, Any]], caller: str
    ) -> list[float]:
        failures = 0
        while True:
            await asyncio.sleep(self._pause * failures)
            # A crash fails all that wait on the replica. Last attempts take turns, so that it spares the innocent.
            turn = self._last_attempt if failures == ATTEMPTS - 1 else contextlib.nullcontext()
            async with turn:
                try:
                    values = await self._replicas.score([images], prompts, metadata, alone=failures > 0, caller=caller)
                    self._answered_at = time.monotonic()
                    return values
                except BusyError:  # the replica had failed before it began on these images
                    await asyncio.sleep(self._pause)
                except RLServeError as error:
                    if isinstance(error, InvalidRequestError) and not isinstance(error, RewardError):
                        raise type(error)(f"{self._name}: {error}", error.param) from None
                    failures += 1
                    if failures == ATTEMPTS:
                        kind = RewardValueError if isinstance(error, RewardValueError) else RewardError
                        raise kind(f"the reward {self._name} failed {ATTEMPTS} times. The last time: {error}") from None
                    rpc.log.warning(f"retrying the reward {self._name} on {len(prompts)} images: {error}")


def reward_callers(config: ServeConfig, handles: Mapping[str, Any]) -> dict[str, RewardCaller]:
    return {
        name: RewardCaller(name, rpc.stub(RewardApi, direct(handle)), config.rewards[name].timeout + RESTART_SECONDS)
        for name, handle in handles.items()
    }


class GroupScorer:
    """Scores a plan's groups as they finish, while the engine goes on with the others."""

    def __init__(self, plan: Plan, callers: Mapping[str, RewardCaller]) -> None:
        self._plan = plan
        self._callers = callers
        self._loop = asyncio.get_running_loop()
        self._finished: asyncio.Queue[tuple[list[int], Tensor]] = asyncio.Queue()

    def on_group(self, indices: list[int], images: Tensor) -> None:
        """For the engine, which calls it on a thread of its own."""
        self._loop.call_soon_threadsafe(self._finished.put_nowait, (indices, images))

    async def scores(self) -> dict[str, Tensor]:
        """fp32 [N] for each of the plan's rewards. It raises as soon as any group fails."""
        scores = {name: torch.full([len(self._plan)], torch.nan, dtype=torch.float32) for name in self._plan.rewards}
        if scores:
            groups = {sample.group.id for sample in self._plan.samples}
            await all_of(self._score_next_group(scores) for _ in groups)
        return scores

    async def _score_next_group(self, scores: dict[str, Tensor]) -> None:
        indices, images = await self._finished.get()
        stored = await rpc.put(images.numpy())
        del images
        group = self._plan.samples[indices[0]].group
        prompts = [group.inputs.prompt] * len(indices)
        metadata = [group.metadata] * len(indices)
        results = await all_of(
            self._callers[name].score(stored, prompts, metadata, self._plan.caller) for name in scores
        )
        for name, values in zip(scores, results, strict=True):
            scores[name][indices] = torch.tensor(values, dtype=torch.float32)
