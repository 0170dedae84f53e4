"""The rollout service for reinforcement learning on diffusion models.

Names are imported on first use, so that `import rlserve` costs nothing and loads neither torch nor Ray.
"""

import importlib
import time
from typing import TYPE_CHECKING, Any

from rlserve import errors as errors
from rlserve.errors import RLServeError as RLServeError

if TYPE_CHECKING:
    from rlserve import algorithms as algorithms
    from rlserve import lora as lora
    from rlserve.client.client import Client as Client
    from rlserve.client.client import Policy as Policy
    from rlserve.client.connecting import connect as connect
    from rlserve.client.connecting import connect_async as connect_async
    from rlserve.client.connecting import launch as launch
    from rlserve.client.connecting import launch_async as launch_async
    from rlserve.diffusion.batch import Batch as Batch
    from rlserve.training.advantages import tree_advantages as tree_advantages
    from rlserve.training.launch import train as train
    from rlserve.training.parity import check_parity as check_parity
    from rlserve.training.score import predict as predict
    from rlserve.training.score import score as score
    from rlserve.training.windows import random_window as random_window
    from rlserve.training.windows import sliding_window as sliding_window

_imported_at = time.monotonic()  # for `client.publish_queue._running_for`
_HOMES = {
    "client.client": ("Client", "Policy"),
    "client.connecting": ("connect", "connect_async", "launch", "launch_async"),
    "diffusion.batch": ("Batch",),
    "training.launch": ("train",),
    "training.parity": ("check_parity",),
    "training.score": ("predict", "score"),
    "training.advantages": ("tree_advantages",),
    "training.windows": ("random_window", "sliding_window"),
}

if not TYPE_CHECKING:  # a type checker reads the imports above, and with `__getattr__` would accept any misspelt name
    __all__ = ["RLServeError", "errors", *(name for names in _HOMES.values() for name in names)]

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"rlserve.{module}"), name)
        if name in ("algorithms", "lora"):
            return importlib.import_module(f"rlserve.{name}")
        raise AttributeError(f"module 'rlserve' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
