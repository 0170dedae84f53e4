"""Data parallelism through accelerate. With one process, all of this does nothing."""

import atexit
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather, reduce
from torch import Tensor

from rlserve import devices
from rlserve.errors import RLServeError

T = TypeVar("T")
_PATIENCE = timedelta(hours=1)  # the other ranks wait while the first rank starts the service
_VALUES_IN_A_REDUCTION = 1 << 25


class Ranks:
    def __init__(self) -> None:
        state = PartialState(cpu=not devices.has_gpu(), timeout=_PATIENCE)
        devices.report_unused_accelerator()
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
        """Runs once for each optimiser step, instead of DDP. It reduces in bounded chunks, to need little memory."""
        if self.count == 1:
            return
        used = reduce(torch.tensor([each.grad is not None for each in parameters], device=self.device).float(), "sum")
        # A parameter that no rank has used keeps no gradient, so AdamW skips it. With zeros it would take a step.
        for some in _chunks([each for each, anywhere in zip(parameters, used.tolist(), strict=True) if anywhere]):
            gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in some]
            means = reduce(torch.cat([each.flatten() for each in gradients]), "sum") / self.count
            for parameter, mean in zip(some, means.split([each.numel() for each in some]), strict=True):
                parameter.grad = mean.view_as(parameter)


def _chunks(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    chunk: list[Tensor] = []
    values = 0
    for tensor in tensors:
        chunk.append(tensor)
        values += tensor.numel()
        if values >= _VALUES_IN_A_REDUCTION or tensor is tensors[-1]:
            yield chunk
            chunk, values = [], 0
