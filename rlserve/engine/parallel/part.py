"""What every rank of a replica holds and does, the first as well as the others."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from rlserve import devices
from rlserve.config import ServeConfig
from rlserve.diffusion.loading.identity import base_checksum, describe_kernels, weights_digest
from rlserve.diffusion.loading.memory import weigh
from rlserve.diffusion.models import open_model
from rlserve.engine.parallel.link import Link
from rlserve.engine.parallel.sequence import SequenceSplit
from rlserve.engine.parallel.shards import Shards
from rlserve.weights.keys import canonical_name, component


class Outcome(NamedTuple):
    result: Any = None
    error: Exception | None = None


class Part:
    def __init__(self, config: ServeConfig, device: torch.device, meeting: str, rank: int) -> None:
        """Waits until all ranks have met."""
        self.config = config
        self.link = Link(rank, config.parallel.ranks, device)
        self.denoisers: dict[str, nn.Module] = {}  # by the pipeline's names for them
        try:
            self.link.connect(meeting, config.startup_timeout, config.stall_timeout)
            self.link.try_devices(all_to_all=config.parallel.sequence > 1)
            self._split = SequenceSplit(self.link) if config.parallel.sequence > 1 else None
        except BaseException:
            self.link.close()
            raise
        self.shards = Shards({}, self.link, sharded=False, head_start=0)  # until `load`

    def load(self, dtype: torch.dtype, device: torch.device) -> dict[str, str]:
        """Reads this rank's tensors of the denoisers, one at a time. Gives what must be the same on all ranks."""
        config = self.config
        sizes = weigh(config.model, dtype, config.revision, config.offload)
        others = sum(size for name, size in sizes.on_device.items() if name not in sizes.denoisers)
        with open_model(config.model, config.revision, config.variant) as checkpoint:
            digest = weights_digest({name: checkpoint.weights(name)[1] for name in checkpoint.denoisers})
            self.denoisers = {name: checkpoint.empty_network(name, dtype) for name in checkpoint.denoisers}
            by_prefix = {component(f"{name}."): denoiser for name, denoiser in self.denoisers.items()}
            self.shards = Shards(by_prefix, self.link, config.parallel.weights > 1, others)
            for name, denoiser in self.denoisers.items():
                checkpoint.fill(name, denoiser, device, partial(self._holds, name))
        return {"the denoiser's weights": digest} | describe_kernels(self.link.device)

    def checksum(self, dtype: str) -> str:
        """This rank's term of the denoisers' `base_checksum`."""
        return base_checksum(self.denoisers, dtype, self.shards.others_count())

    def splitting(self, denoiser: nn.Module, split: bool) -> contextlib.AbstractContextManager[None]:
        return self._split.of(denoiser) if split and self._split else contextlib.nullcontext()

    def attempt(self, work: Callable[[], Any]) -> Outcome:
        """Does this rank's work on a command. However that ends, it then serves the others until all are done."""
        try:
            return Outcome(work())
        except Exception as error:
            if devices.is_device_error(error):
                with self.link.guard(f"when the device of rank {self.link.rank} failed"):
                    raise
            return Outcome(error=error)  # in a variable, it would form a cycle that keeps the activations alive
        finally:
            self.shards.serve()

    def _holds(self, denoiser: str, key: str) -> bool:
        return self.shards.holds(canonical_name(f"{denoiser}.{key}"))
