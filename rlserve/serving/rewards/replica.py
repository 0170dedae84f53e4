"""A reward's replica: the reward behind a batcher, and a long poll that tells it when to sleep and wake."""

import asyncio
import copy
import math
import sys
from typing import Any

import torch
from torch import Tensor

from rlserve import devices
from rlserve.config import ServeConfig
from rlserve.errors import ConfigError, ReplicaFailedError, RewardValueError, RLServeError
from rlserve.protocol.api import RewardApi
from rlserve.protocol.messages import DesiredState, WorkerReport
from rlserve.protocol.replies import ReplicaDetails, ReplicaState
from rlserve.protocol.reward_inputs import RewardRow
from rlserve.rewards import Reward, check_keys, load_reward
from rlserve.rewards.identity import reward_digest
from rlserve.serving import rpc
from rlserve.serving.launch.placement import assigned_gpu, torch_threads
from rlserve.serving.publisher.replicas import Follower
from rlserve.serving.rewards.batcher import Outcome, RewardBatcher
from rlserve.waiting import Signal, spawn

_WAKE_WAIT = 120.0  # seconds


@rpc.implements(RewardApi)
class RewardReplica(Follower):
    async def __init__(  # type: ignore[misc]
        self, config: ServeConfig, name: str, folder: str, publisher: Any, secrets: dict[str, str]
    ) -> None:
        """`folder` is where the service was launched, and so where a `module:function` may be."""
        super().__init__(config, publisher, secrets, reward=name)
        self._name = name
        self._settings = settings = config.rewards[name]
        self._state: ReplicaState = "starting"
        self._changed = Signal()
        self._reward: Reward | None = None
        self._digest: str | None = None
        self._batcher = RewardBatcher(self._call, settings.batch_size, settings.timeout, settings.per_group)
        check_keys(reward.spec for reward in config.rewards.values())  # this node may have a key of its own
        sys.path.append(folder)

        self._device = await asyncio.to_thread(devices.claim_gpu, assigned_gpu(), f"set rewards.{name}.gpus to 0")
        await self._act_on(await self._poll())
        if self._batcher.failure:
            raise ConfigError(self._batcher.failure, "rewards")
        self._following = spawn(self._follow())

    async def score(
        self, images: list[Any], rows: list[RewardRow], *, alone: bool, caller: str, prefer: str | None
    ) -> list[Outcome]:
        """One attempt. `alone` keeps other callers' images out of the reward's calls. `prefer` is for the router."""
        pixels = await rpc.get(images[0])
        # After a wake, requests are admitted before every replica is back on its device.
        if not await self._changed.until(lambda: self._state != "asleep", _WAKE_WAIT):
            raise ReplicaFailedError("the replica hasn't woken")
        return await self._batcher.score(pixels, rows, alone, caller)

    async def ping(self, *, prefer: str | None) -> None:
        """Raises unless this replica can score."""
        if self._batcher.failure:
            raise ReplicaFailedError(self._batcher.failure)

    def _call(self, images: Tensor, rows: list[RewardRow]) -> list[Outcome]:
        assert self._reward is not None
        return score_rows(self._reward, self._name, images, rows)

    def _wake(self) -> None:
        """A replica that starts during a sleep loads only now, since a user's code may take the GPU as it loads."""
        if self._reward is None:
            torch.set_num_threads(torch_threads(self._config, self._node))
            self._reward = load_reward(self._settings.spec, self._device, per_group=self._settings.per_group)
            self._digest = reward_digest(self._settings.spec)
        else:
            self._reward.to(self._device)

    def _sleep(self) -> None:
        if self._reward is not None:
            self._reward.to("cpu")
            devices.release_memory(torch.device(self._device))

    async def _apply(self, desired: DesiredState) -> None:
        wanted: ReplicaState = "asleep" if desired.mode == "asleep" else "ready"
        if self._state != wanted:
            if wanted == "asleep":
                self._state = wanted  # first, so that no call starts after the reward has left its device
            move = self._sleep if wanted == "asleep" else self._wake
            try:
                await self._batcher.on_thread(move, self._config.startup_timeout)
            except RLServeError as error:
                self._fail(error.message)
            self._state = wanted
            self._changed.notify()

    def _fail(self, reason: str) -> None:
        self._batcher.fail(reason)

    def _report(self, details: ReplicaDetails) -> WorkerReport:
        details |= {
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
        await self._leave(self._batcher.failure)


def score_rows(reward: Reward, name: str, images: Tensor, rows: list[RewardRow]) -> list[Outcome]:
    # The reward gets copies, since it may write to its inputs, and a failed call's parts run again.
    prompts, metadata = [copy.deepcopy(row.prompt) for row in rows], [copy.deepcopy(row.metadata) for row in rows]
    inputs = [[each.pil() for each in row.input_images] for row in rows] if reward.reads_input_images else None
    values, unscored, outputs = reward.scores(images, prompts, metadata, inputs)
    named = {name: values} | {f"{name}/{key}": each for key, each in outputs.items()}
    if (table := torch.stack([each.float() for each in named.values()], dim=1)).isinf().any():
        raise RewardValueError("it gave a number too large for fp32", "reward")
    found = [{key: x for key, x in zip(named, row, strict=True) if not math.isnan(x)} for row in table.tolist()]
    return [unscored.get(index, each) for index, each in enumerate(found)]
