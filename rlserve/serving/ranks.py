"""With `parallel`, a worker is its replica's first rank. This starts the further ranks as Ray actors, and watches them.

The worker owns those actors, so Ray ends them if it dies. They are on its node, and meet it on loopback.
"""

import asyncio
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import ray
import torch

from rlserve import devices
from rlserve.config import ServeConfig
from rlserve.engine import Meeting, follow
from rlserve.errors import ConfigError, RLServeError, UnavailableError, summary
from rlserve.protocol.replies import RankDetails
from rlserve.serving.launch.placement import claim_device, rank_placement
from rlserve.waiting import all_of, spawn, within

T = TypeVar("T")
_SILENCE = 60.0  # seconds for which a rank's process may answer nothing, unless `stall_timeout` is less


class Rank:
    """The actor. One of its threads stays in `follow`, and the other answers `describe`."""

    def claim(self, config: ServeConfig, shared: str | None, secrets: dict[str, str]) -> RankDetails:
        os.environ.update(secrets)
        self._config = config
        self._device = claim_device(config, shared)
        return self.describe()

    def follow(self, asleep: bool, meeting: str, rank: int) -> None:
        follow(self._config, self._device, asleep, meeting, rank)

    def describe(self) -> RankDetails:
        device = torch.device(self._device)
        used, total = devices.reserved_bytes(device), devices.total_bytes(device)
        return RankDetails(pid=os.getpid(), device_bytes=used, device_total_bytes=total)


class FurtherRanks:
    """A worker's ranks from 1 on. Without `parallel` there are none."""

    def __init__(self, config: ServeConfig) -> None:
        self.details: dict[int, RankDetails] = {}  # by rank, and at most a few seconds old
        self._config = config
        self._actors: dict[int, Any] = {}
        self._following: dict[int, asyncio.Task[None]] = {}

    async def start(self, shared: Sequence[str | None], secrets: dict[str, str]) -> None:
        """Returns once each rank has its device. `shared` is from `lock_devices`."""
        actor: Any = ray.remote(Rank)
        for rank in range(1, self._config.parallel.ranks):
            self._actors[rank] = actor.options(max_concurrency=2, **rank_placement(rank)).remote()
        claims = all_of(self._call(rank, "claim", self._config, shared[rank], secrets) for rank in self._actors)
        details = await within(self._config.startup_timeout, "the replica's ranks to start", claims)
        self.details = dict(zip(self._actors, details, strict=True))

    async def load(self, first_rank: Callable[[str | None], T], asleep: bool) -> T:
        """Calls `first_rank` on a thread, with the address at which the others follow it."""
        if not self._actors:
            return await asyncio.to_thread(first_rank, None)
        self._meeting = Meeting()
        for rank in self._actors:
            self._following[rank] = spawn(self._call(rank, "follow", asleep, self._meeting.address, rank))
        loading = spawn(asyncio.to_thread(first_rank, self._meeting.address))
        # If a rank dies before they have met, the first would wait for it until `startup_timeout`.
        for ended in asyncio.as_completed([loading, *self._following.values()]):
            await ended
            if loading.done():
                break
        return loading.result()

    def watch(self, fail: Callable[[str], None]) -> None:
        """Calls `fail` once a rank ends or stops answering. The engine only notices that while it has work."""
        for rank in self._actors:
            spawn(self._watch(rank, fail))

    def close(self) -> None:
        for actor in self._actors.values():
            ray.kill(actor)

    async def _watch(self, rank: int, fail: Callable[[str], None]) -> None:
        following, asking = self._following[rank], spawn(self._call(rank, "describe"))
        silent_seconds = 0  # counted, since a clock would blame the rank for a pause of this process
        try:
            while not following.done():
                if asking.done():
                    self.details[rank] = asking.result()
                    asking, silent_seconds = spawn(self._call(rank, "describe")), 0
                elif (silent_seconds := silent_seconds + 1) > min(_SILENCE, self._config.stall_timeout):
                    raise UnavailableError(f"rank {rank} hasn't answered for {silent_seconds - 1} s")
                await asyncio.wait([following], timeout=1)
            following.result()
            fail(f"rank {rank} has stopped")
        except RLServeError as error:
            fail(str(error))
        self.close()  # which also frees the engine's thread, if it is waiting for a rank

    async def _call(self, rank: int, method: str, *args: Any) -> Any:
        try:
            return await getattr(self._actors[rank], method).remote(*args)
        except ray.exceptions.RayTaskError as error:
            cause: Any = error.cause
            if isinstance(cause, ConfigError):
                raise ConfigError(f"rank {rank}: {cause}", cause.param) from None
            raise UnavailableError(f"rank {rank} failed: {summary(cause)}") from None
        except ray.exceptions.RayError as error:
            raise UnavailableError(f"rank {rank} died ({type(error).__name__})") from None
