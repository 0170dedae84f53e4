"""What runs inside a replica. A worker knows only the interface `Engine`.

`loop` has the thread that runs `jobs`. It asks the `scheduler` which rows come next, has the `executor` run them on the
device, and hands finished ones to the `decoder`.
"""

from collections import Counter
from concurrent.futures import Future
from typing import Protocol, TypedDict

import torch

from rlserve import devices
from rlserve.config import ServeConfig
from rlserve.diffusion.batch import Batch
from rlserve.diffusion.plan import Plan
from rlserve.engine.jobs import OnGroup
from rlserve.lora.runtime import Stack, WeightsCache
from rlserve.weights.value import Weights


class Usage(TypedDict):
    """How much of its device a replica uses."""

    busy_share: float
    device_bytes: int | None
    device_total_bytes: int | None
    weights: str | None


class Engine(Protocol):
    """Makes samples for any number of requests at once. Any thread may call it."""

    device: torch.device
    dtype: str
    cache: WeightsCache
    counts: Counter[str]  # of samples, forward passes and cache hits, for the metrics
    failure: str | None  # set once it can't serve again
    fallbacks: tuple[str, ...]  # why it runs slower code than its settings ask for

    @property
    def idle(self) -> bool: ...
    def submit(self, plan: Plan, stack: Stack = (), on_group: OnGroup | None = None) -> Future[Batch]: ...
    def batch_size(self, plan: Plan) -> int: ...  # the most rows of it in one forward pass
    def preload(self, weights: Weights) -> None: ...
    def usage(self) -> Usage: ...
    def stalled_for(self) -> float: ...
    def sleep(self) -> None: ...
    def wake(self) -> None: ...
    def close(self, reason: str = ...) -> None: ...


def load_engine(config: ServeConfig, device: str, asleep: bool = False) -> Engine:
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
