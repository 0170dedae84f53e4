"""Copies of the adapter's weights that follow the trained ones: the EMA, and an algorithm's old adapter."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn


class MovingAverage:
    """It starts equal to the model's trained weights."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._values = [parameter.detach().clone() for parameter in self._parameters]

    @torch.no_grad()
    def update(self, decay: float) -> None:
        """average ← decay × average + (1 − decay) × trained"""
        for value, parameter in zip(self._values, self._parameters, strict=True):
            value.lerp_(parameter, 1 - decay)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Inside it, the model holds the average in place of its trained weights, and gradients are off."""
        trained = [parameter.data for parameter in self._parameters]
        try:
            for parameter, value in zip(self._parameters, self._values, strict=True):
                parameter.data = value
            with torch.no_grad():
                yield
        finally:
            for parameter, value in zip(self._parameters, trained, strict=True):
                parameter.data = value
