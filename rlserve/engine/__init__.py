"""What runs inside a replica. A worker knows only `loop.Engine`.

`loop` has the threads that run `jobs`. It asks the `scheduler` which rows come next, has the `executor` run them on the
device, and decodes the finished ones.
"""

from typing import TYPE_CHECKING

import torch

from rlserve import devices
from rlserve.config import ServeConfig

if TYPE_CHECKING:
    from rlserve.engine.loop import Engine


def load_engine(config: ServeConfig, device: str, asleep: bool = False) -> "Engine":
    """Loads `config.model`. If `asleep`, it stays off the accelerator until `wake`."""
    # Imported here, once a worker has claimed its GPU, because importing diffusers may start CUDA.
    from rlserve.diffusion.families import Family
    from rlserve.diffusion.models import load_for_replica
    from rlserve.engine.executor import FamilyExecutor
    from rlserve.engine.loop import StepEngine
    from rlserve.engine.no_family import PipelineEngine, PipelineExecutor

    place = torch.device(device)
    dtype = config.dtype or devices.default_dtype(devices.is_accelerator(place))
    family = load_for_replica(config, getattr(torch, dtype), place, asleep)
    if isinstance(family, Family):
        return StepEngine(FamilyExecutor(family, config, place, dtype), config).start()
    return PipelineEngine(PipelineExecutor(family, config, place, dtype), config).start()
