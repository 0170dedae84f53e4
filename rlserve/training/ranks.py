"""Data parallelism through accelerate. With one process, all of this does nothing."""

import atexit
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather, reduce
from torch import Tensor

from rlserve.errors import RLServeError

T = TypeVar("T")
_PATIENCE = timedelta(hours=1)  # the others wait while the first rank starts the service


class Ranks:
    def __init__(self) -> None:
        state = PartialState(cpu=not torch.cuda.is_available(), timeout=_PATIENCE)
        self.index: int = state.process_index
        self.count: int = state.num_processes
        self.device: torch.device = state.device
        self.first = self.index == 0
        if self.count > 1:
            atexit.register(state.destroy_process_group)

    def on_first(self, work: Callable[[], T]) -> T:
        """The first rank does the work, and every rank gets its result or its error."""
        if self.count == 1:
            return work()
        outcome: list[Any] = [None]
        if self.first:
            try:
                outcome = [work()]
            except RLServeError as error:
                outcome = [error]
        result = broadcast_object_list(outcome)[0]
        if isinstance(result, RLServeError):
            raise result
        return result

    def gather(self, values: Tensor) -> Tensor:
        """Every rank's values, joined along the first dimension."""
        return gather(values.to(self.device).contiguous()).cpu()

    def wait_for_all(self) -> None:
        self.gather(torch.zeros(1))

    def average_gradients(self, parameters: Sequence[Tensor]) -> None:
        """An adapter's gradients are small, so one reduction for each optimiser step does instead of DDP."""
        if self.count == 1:
            return
        gradients = [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters]
        used = gradients[0].new_tensor([p.grad is not None for p in parameters])
        *means, used = (reduce(torch.cat([*gradients, used]), "sum") / self.count).split(
            [*map(len, gradients), len(used)]
        )
        for parameter, mean, anywhere in zip(parameters, means, used.tolist(), strict=True):
            # AdamW passes over a denoiser that no rank has used, as in a single process. On zeros it would take a step.
            parameter.grad = mean.view_as(parameter) if anywhere else None
