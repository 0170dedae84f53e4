"""The latents that rows move along. Rows that hold the same one share its forward passes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor


@dataclass(eq=False)
class SharedLatent:
    """A latent, how far it has come, and what was recorded on the way."""

    value: Tensor  # [1, ...]
    step: int = 0
    # Set where the rows part: the prediction at a stochastic step, from which each child is drawn.
    prediction: Tensor | None = None
    # A sum for each step, finite if that step was. Read at the end, so that no step waits for the device.
    sums: list[Tensor] = field(default_factory=list)
    states: tuple[Tensor, ...] = ()
    log_probs: tuple[Tensor, ...] = ()
    means: tuple[Tensor, ...] = ()

    def move(self, latent: Tensor, prediction: Tensor) -> None:
        self.value = latent
        self.step += 1
        self.sums.append(prediction.sum(dtype=torch.float32) + latent.sum(dtype=torch.float32))

    def child(self) -> SharedLatent:
        return replace(self, prediction=None, sums=list(self.sums))


class Meetings:
    """Keeps a latent that several of a job's rows pass through, until the last of them has it.

    Rows move at their own pace, so the first may have finished before the last starts.
    """

    def __init__(self, keys: Iterable[Hashable]) -> None:
        """`keys` names each latent once for every row that will ask for it."""
        self._expected = Counter(keys)
        self._latents: dict[Hashable, SharedLatent] = {}

    def take(self, key: Hashable, make: Callable[[], SharedLatent]) -> SharedLatent:
        latent = self._latents.pop(key, None) or make()
        self._expected[key] -= 1
        if self._expected[key] > 0:
            self._latents[key] = latent
        return latent
