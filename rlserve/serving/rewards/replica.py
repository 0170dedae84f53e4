"""A reward's replica: the reward behind a batcher, and a long poll that tells it when to sleep and wake."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Mapping
from typing import Any

import ray
import torch
from ray import serve
from torch import Tensor

from rlserve import devices
from rlserve.config import ServeConfig
from rlserve.errors import ConfigError, ReplicaFailedError, RLServeError
from rlserve.protocol.api import PublisherApi, RewardApi
from rlserve.protocol.messages import Cursor, WorkerReport
from rlserve.protocol.replies import ReplicaDetails, ReplicaState
from rlserve.rewards import Reward, check_keys, load_reward
from rlserve.rewards.identity import reward_digest
from rlserve.rewards.reward import Scores
from rlserve.serving import rpc
from rlserve.serving.launch.placement import claim_reward_device, this_node, torch_threads
from rlserve.serving.ray_internals import direct, keep_replica_private
from rlserve.serving.rewards.batcher import Outcome, RewardBatcher
from rlserve.waiting import Signal, retry, spawn, within

_POLL_TIMEOUT = 120.0


@rpc.implements(RewardApi)
class RewardReplica:
    async def __init__(  # type: ignore[misc]
        self, config: ServeConfig, name: str, folder: str, publisher: Any, variables: Mapping[str, str] | None = None
    ) -> None:
        """`folder` is where the service was launched, and so where a `module:function` may be.

        `variables` are the launcher's keys for this reward, which a joined cluster's environment lacks.
        """
        keep_replica_private()
        os.environ.update(variables or {})
        check_keys(reward.spec for reward in config.rewards.values())  # this node may have a key of its own
        self._config = config
        self._name = name
        self._publisher = rpc.stub(PublisherApi, direct(publisher))
        self._id = serve.get_replica_context().replica_id.unique_id
        self._actor = str(ray.get_runtime_context().get_actor_name())
        self._node = this_node()
        self._state: ReplicaState = "starting"
        self._changed = Signal()
        self._cursor: Cursor | None = None
        self._reward: Reward | None = None
        self._digest: str | None = None
        self._follower: asyncio.Task[None] | None = None
        self._batcher = RewardBatcher(self._call, config.rewards[name].batch_size, config.rewards[name].timeout)
        sys.path.append(folder)

        self._device = await asyncio.to_thread(claim_reward_device, name)
        await self._follow_once()
        if self._batcher.failure:
            raise ConfigError(self._batcher.failure, "rewards")
        self._follower = spawn(self._follow())

    async def score(
        self,
        images: list[Any],
        prompts: list[Any],
        metadata: list[dict[str, Any]],
        *,
        alone: bool,
        caller: str,
        prefer: str | None,
    ) -> list[Outcome]:
        """One attempt. `alone` keeps other callers' images out of the reward's calls. `prefer` is for the router."""
        pixels = await rpc.get(images[0])
        # After a wake, requests are admitted before every replica is back on its device.
        if not await self._changed.until(lambda: self._state != "asleep", _POLL_TIMEOUT):
            raise ReplicaFailedError("the replica hasn't woken")
        return await self._batcher.score(pixels, prompts, metadata, alone, caller)

    async def ping(self, *, prefer: str | None) -> None:
        """Raises unless this replica can score."""
        if self._batcher.failure:
            raise ReplicaFailedError(self._batcher.failure)

    def _call(self, images: Tensor, prompts: list[Any], metadata: list[dict[str, Any]]) -> Scores:
        assert self._reward is not None
        return self._reward.scores(images, prompts, metadata)

    def _wake(self) -> None:
        """A replica that starts during a sleep loads only now, since a user's code may take the GPU as it loads."""
        if self._reward is None:
            torch.set_num_threads(torch_threads(self._config, self._node))
            spec = self._config.rewards[self._name].spec
            self._reward = load_reward(spec, self._device)
            self._digest = reward_digest(spec)
        else:
            self._reward.to(self._device)

    def _sleep(self) -> None:
        if self._reward is not None:
            self._reward.to("cpu")
            devices.release_memory(torch.device(self._device))

    async def _follow(self) -> None:
        while True:
            try:
                await self._follow_once()
            except RLServeError as error:
                rpc.log.warning(f"following the publisher: {error}")
                await asyncio.sleep(1)

    async def _follow_once(self) -> None:
        change = await retry(
            lambda: self._publisher.poll_mode(self._name, self._report(), self._actor), _POLL_TIMEOUT, "the publisher"
        )
        if change is None:
            return
        wanted: ReplicaState = "asleep" if change.mode == "asleep" else "ready"
        if self._state != wanted:
            if wanted == "asleep":
                self._state = wanted  # first, so that no call starts after the reward has left its device
            move = self._sleep if wanted == "asleep" else self._wake
            try:
                await self._batcher.on_thread(move, self._config.startup_timeout)
            except RLServeError as error:
                self._batcher.fail(error.message)
            self._state = wanted
            self._changed.notify()
        self._cursor = change.cursor

    def _report(self) -> WorkerReport:
        rank = serve.get_replica_context().rank
        details: ReplicaDetails = {
            "node": self._node["NodeID"],
            "pid": os.getpid(),
            "rank": rank.rank if rank else None,
            "device": self._device,
            "counts": dict(self._batcher.counts),
            "error": self._batcher.failure,
            "digest": self._digest,
            "last_error": self._batcher.last_error,
            "call_seconds": self._batcher.call_seconds,
        }
        return WorkerReport(self._id, "failed" if self._batcher.failure else self._state, self._cursor, [], details)

    async def check_health(self) -> None:
        """Serve replaces a replica whose reward hangs."""
        if self._batcher.failure:
            raise RuntimeError(self._batcher.failure)

    async def __del__(self) -> None:
        if self._follower is not None:
            self._follower.cancel()
        with contextlib.suppress(RLServeError):
            await within(1, "the publisher", self._publisher.leave(self._id, self._batcher.failure))
