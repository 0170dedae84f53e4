"""Float32 master weights for trained parameters of a narrower dtype.

The model keeps the service's dtype, so it computes with exactly the weights that are published. bfloat16 would round a
small update away, so the optimiser steps a float32 copy, which is then rounded into the model.
"""

from typing import Any

import torch
from torch import Tensor, nn


def add_masters(model: nn.Module) -> None:
    """From now on, gradients are summed on the masters."""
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
    """Call it whenever the masters have changed."""
    for parameter in model.parameters():
        if hasattr(parameter, "master"):
            parameter.copy_(parameter.master)


def _move_gradient(parameter: Any) -> None:
    if parameter.master.grad is None:
        parameter.master.grad = parameter.grad.float()
    else:
        parameter.master.grad += parameter.grad
    parameter.grad = None
