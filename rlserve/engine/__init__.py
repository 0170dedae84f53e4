"""What runs inside a replica. A worker knows only `loop.Engine`.

`loop` has the threads that run `jobs`. It asks the `scheduler` which rows come next, has the `executor` run them on the
device, and decodes the finished ones.
"""

from typing import TYPE_CHECKING

import torch

from rlserve import devices
from rlserve.config import ServeConfig
from rlserve.engine.parallel.link import Meeting
from rlserve.errors import ConfigError

if TYPE_CHECKING:
    from rlserve.engine.loop import Engine

__all__ = ["Meeting", "follow", "load_engine"]


def load_engine(config: ServeConfig, device: str, asleep: bool = False, meeting: str | None = None) -> "Engine":
    """Loads `config.model`. If `asleep`, it stays off the accelerator until `wake`.

    With `parallel`, this process is the first rank. `meeting` is the address of a `Meeting`, with which a process for
    each further rank calls `follow`. A process can be a rank of only one replica at a time.
    """
    # Imported here, once a worker has claimed its GPU, because importing diffusers may start CUDA.
    from rlserve.diffusion.families import Family
    from rlserve.diffusion.models import load_for_replica
    from rlserve.engine.executor import FamilyExecutor
    from rlserve.engine.loop import StepEngine
    from rlserve.engine.no_family import PipelineEngine, PipelineExecutor

    place = torch.device(device)
    dtype = config.dtype or devices.default_dtype(devices.is_accelerator(place))
    if not devices.is_accelerator(place):
        # Freeing one large block tells glibc to keep smaller ones, or else each pass maps its activations anew.
        torch.empty(31 << 20, dtype=torch.uint8)
    if config.parallel.ranks > 1:
        from rlserve.engine.parallel.leader import lead

        if meeting is None:
            raise ConfigError("with parallel, the engine needs the address at which its ranks meet", "parallel")
        return lead(config, place, dtype, asleep, meeting)
    family = load_for_replica(config, getattr(torch, dtype), place, asleep)
    if isinstance(family, Family):
        return StepEngine(FamilyExecutor(family, config, place, dtype), config).start()
    return PipelineEngine(PipelineExecutor(family, config, place, dtype), config).start()


def follow(config: ServeConfig, device: str, asleep: bool, meeting: str, rank: int) -> None:
    """Runs a further rank of a replica, until its engine closes. Raises `UnavailableError` if a rank is lost."""
    from rlserve.engine.parallel.follower import Follower
    from rlserve.engine.parallel.part import Part

    Follower(Part(config, torch.device(device), meeting, rank), asleep).run()
