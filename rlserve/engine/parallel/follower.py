"""A replica's further ranks. Each runs the first rank's commands, and decides nothing itself."""

import contextlib
import traceback
from collections.abc import Collection, Mapping
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from rlserve import devices
from rlserve.diffusion.batch import map_shared
from rlserve.diffusion.families.base import Conditioning, Family, autocast
from rlserve.diffusion.loading.offload import drop_tables, place
from rlserve.diffusion.settings import Settings
from rlserve.engine.executor import log, new_manager
from rlserve.engine.parallel.part import Outcome, Part
from rlserve.engine.parallel.sequence import RankLeftError
from rlserve.errors import RLServeError, summary
from rlserve.lora.runtime import Scaled
from rlserve.weights.deltas import Run
from rlserve.weights.replacing import WeightsKey
from rlserve.weights.value import Branches, Weights


class Pass(NamedTuple):
    """A rank's rows of one forward pass."""

    family: type[Family]
    denoiser: str  # the pipeline's name for it
    latents: Tensor
    timesteps: Tensor
    conditioning: list[Conditioning]
    settings: Settings
    stacks: list[list[tuple[str, float]]]  # for each row, the digests and scales of the adapters on the denoisers
    weights: WeightsKey | None
    split: bool  # whether all ranks have these rows, and split their tokens


class Follower:
    """Every public method but `run` is a command."""

    def __init__(self, part: Part, asleep: bool) -> None:
        self._part = part
        self._device = part.link.device
        self._asleep = asleep
        self._weights: WeightsKey | None = ()

    def run(self) -> None:
        """Returns when the first rank says so, and raises `UnavailableError` if that is lost."""
        link = self._part.link
        with contextlib.closing(link), torch.no_grad():
            while (command := link.receive(0, idle=True)) is not None:
                name, arguments = command
                link.send(0, self._reply(self._part.attempt(partial(getattr(self, name), *arguments))))

    def load(self, dtype: torch.dtype, threads: int) -> dict[str, str]:
        torch.set_num_threads(threads)  # a CPU's sums depend on it
        devices.avoid_cudnn_attention()
        device = devices.HOST if self._asleep else self._device
        identity = self._part.load(dtype, device)
        self._part.shards.settle(device)
        self._pipeline = SimpleNamespace(**self._part.denoisers)
        self._manager = new_manager(self._pipeline, self._part.config, self._device)
        return identity

    def checksum(self, dtype: str) -> str:
        return self._part.checksum(dtype)

    def start(self) -> None:
        """Loading has ended on all ranks."""
        self._part.link.timeout = self._part.config.stall_timeout

    def serve(self) -> None:
        """No work of its own: the rank only sends the weights that others need."""

    def write(self, name: str) -> None:
        self._part.shards.write(name)

    def patch(self, name: str, deltas: list[list[Run]]) -> bool:
        return self._part.shards.patch(name, deltas)

    def hold(self, kept: Collection[str], new: Mapping[str, Branches]) -> None:
        """Keeps just these adapters, which are known by their digests."""
        cache = self._manager.cache
        for digest in set(cache.digests()) - set(kept):
            cache.discard(digest)
        for digest, branches in new.items():
            cache.put(Weights(branches).with_digest(digest))

    def predict(self, work: Pass) -> Tensor | None:
        if work.weights != self._weights:
            self._manager.forget_gains()
            self._weights = work.weights
        held = {weights.digest: weights for weights in self._manager.cache.values()}
        stacks = [tuple(Scaled(held[digest], scale) for digest, scale in stack) for stack in work.stacks]
        self._manager.activate_stacks(stacks)
        latents, timesteps = work.latents.to(self._device), work.timesteps.to(self._device)
        conditioning = map_shared(work.conditioning, lambda tensor: tensor.to(self._device))
        model = self._part.denoisers[work.denoiser]
        with self._part.splitting(model, work.split), autocast(self._device, work.settings):
            predictions = work.family.predict(model, latents, timesteps, conditioning, work.settings)
        return None if work.split else predictions

    def sleep(self) -> None:
        self._manager.offload()
        self._move(devices.HOST)
        if devices.is_accelerator(self._device):
            drop_tables(self._pipeline)
            devices.release_memory(self._device)

    def wake(self) -> None:
        self._move(self._device)

    def _move(self, device: torch.device) -> None:
        self._part.shards.move(partial(place, self._pipeline, (), device), device)

    def _reply(self, outcome: Outcome) -> Outcome:
        """The outcome with an error that can be pickled, and that names this rank."""
        error = outcome.error
        if error is None or isinstance(error, RLServeError | RankLeftError):
            return outcome
        message = f"on rank {self._part.link.rank}: {summary(error)}"
        if not devices.is_out_of_memory(error):
            log.warning("a command failed:\n%s", "".join(traceback.format_exception(error)))
            return Outcome(error=RuntimeError(message))
        devices.drop_tracebacks(error)
        devices.empty_cache(self._device)  # for the libraries that allocate outside torch
        return Outcome(error=torch.OutOfMemoryError(message))
