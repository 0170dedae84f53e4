"""Copies of the trained weights: float32 masters, moving averages, and the frozen reference.

The model keeps the service's dtype, so it computes with exactly the weights that are published. bfloat16 would round a
small update away, so the optimiser steps a float32 master copy, which is then rounded into the model. Sharded full
weights need none: they are float32, and FSDP rounds them for each pass. A copy of a sharded weight is sharded too.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rlserve import devices
from rlserve.training.sharding import is_sharded, own_rows


def add_masters(model: nn.Module) -> None:
    """Gives each trained parameter that isn't float32 a master, on which its gradients are then summed."""
    parameter: Any
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.dtype != torch.float32:
            parameter.master = parameter.detach().float()
            parameter.register_post_accumulate_grad_hook(_move_gradient)


def masters(model: nn.Module) -> dict[str, Tensor]:
    """The trained weights in float32, by their parameters' names. A float32 parameter is its own master."""
    return {name: getattr(each, "master", each) for name, each in model.named_parameters() if each.requires_grad}


@torch.no_grad()
def round_masters(model: nn.Module) -> None:
    """Copies the masters into the model. Call it whenever they have changed."""
    for parameter in model.parameters():
        if hasattr(parameter, "master"):
            parameter.copy_(parameter.master)


def _move_gradient(parameter: Any) -> None:
    if parameter.master.grad is None:
        parameter.master.grad = parameter.grad.float()
    else:
        parameter.master.grad += parameter.grad
    parameter.grad = None


class WeightCopy:
    """A second set of `values` for the model's trained parameters, by name. By default it copies their values."""

    def __init__(self, model: nn.Module, values: dict[str, torch.Tensor] | None = None) -> None:
        self._parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
        self.values = {name: each.detach().clone() for name, each in (values or self._parameters).items()}

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Inside it, the model holds the copy in place of its trained weights, and gradients are off."""
        others = {each: self.values[name].to(each.dtype) for name, each in self._parameters.items()}
        swapped = []
        try:
            for parameter, other in others.items():
                swapped.append((parameter, _swap(parameter, other)))
            with torch.no_grad():
                yield
        finally:
            for parameter, trained in swapped:
                _swap(parameter, trained)
            if swapped and is_sharded(first := swapped[0][0]):
                devices.wait_for_stream(first.device)  # FSDP's backward pass gathers on a stream that wouldn't wait


def _swap(parameter: Tensor, values: Tensor) -> Tensor:
    """Gives the parameter these values, and gives back those that it had."""
    if not is_sharded(parameter):
        before, parameter.data = parameter.data, values
        return before
    # FSDP keeps reading a shard's first memory, so the two exchange their contents instead.
    before = own_rows(parameter).clone()
    own_rows(parameter).copy_(own_rows(values))
    own_rows(values).copy_(before)
    return values


class MovingAverage(WeightCopy):
    """A float32 average of the trained weights, such as the EMA or an old policy. It starts equal to them."""

    def __init__(self, model: nn.Module) -> None:
        self._masters = masters(model)
        super().__init__(model, self._masters)

    @torch.no_grad()
    def update(self, decay: float) -> None:
        """average ← decay × average + (1 − decay) × trained"""
        for name, value in self.values.items():
            value.lerp_(self._masters[name], 1 - decay)
