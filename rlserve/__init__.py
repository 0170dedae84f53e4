"""The rollout service for reinforcement learning on diffusion models.

Names are imported on first use, so that `import rlserve` costs nothing and loads neither torch nor Ray.
"""

from __future__ import annotations

import importlib
import time
from typing import TYPE_CHECKING, Any

from rlserve import errors
from rlserve.errors import RLServeError

if TYPE_CHECKING:
    from rlserve import lora as lora
    from rlserve.client.client import Client, Policy
    from rlserve.client.connecting import connect, connect_async, launch, launch_async
    from rlserve.diffusion.batch import Batch
    from rlserve.training.advantages import tree_advantages
    from rlserve.training.parity import check_parity
    from rlserve.training.score import predict, score
    from rlserve.training.windows import random_window, sliding_window

_imported_at = time.monotonic()  # for `client.publishing._running_for`
_HOMES = {
    "client.client": ("Client", "Policy"),
    "client.connecting": ("connect", "connect_async", "launch", "launch_async"),
    "diffusion.batch": ("Batch",),
    "training.parity": ("check_parity",),
    "training.score": ("predict", "score"),
    "training.advantages": ("tree_advantages",),
    "training.windows": ("random_window", "sliding_window"),
}

__all__ = [
    "Batch",
    "Client",
    "Policy",
    "RLServeError",
    "check_parity",
    "connect",
    "connect_async",
    "errors",
    "launch",
    "launch_async",
    "predict",
    "random_window",
    "score",
    "sliding_window",
    "tree_advantages",
]


if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"rlserve.{module}"), name)
        if name == "lora":
            return importlib.import_module("rlserve.lora")
        raise AttributeError(f"module 'rlserve' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
