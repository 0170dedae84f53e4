"""Copies of the trained weights: the EMA, an algorithm's old policy, and the frozen reference of full weights."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from rlserve.training.masters import masters


class WeightCopy:
    """Other `values` for the model's trained parameters, by name. By default, what those hold now."""

    def __init__(self, model: nn.Module, values: dict[str, torch.Tensor] | None = None) -> None:
        self._parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
        self.values = {name: each.detach().clone() for name, each in (values or self._parameters).items()}

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Inside it, the model holds the copy in place of its trained weights, and gradients are off."""
        trained = {name: parameter.data for name, parameter in self._parameters.items()}
        try:
            for name, parameter in self._parameters.items():
                parameter.data = self.values[name].to(parameter.dtype)
            with torch.no_grad():
                yield
        finally:
            for name, parameter in self._parameters.items():
                parameter.data = trained[name]


class MovingAverage(WeightCopy):
    """In float32. It starts equal to the trained weights."""

    def __init__(self, model: nn.Module) -> None:
        self._masters = masters(model)
        super().__init__(model, self._masters)

    @torch.no_grad()
    def update(self, decay: float) -> None:
        """average ← decay × average + (1 − decay) × trained"""
        for name, value in self.values.items():
            value.lerp_(self._masters[name], 1 - decay)
