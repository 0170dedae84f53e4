"""`color:red`, `color:green` and `color:blue`."""

from typing import Any

import torch
from torch import Tensor

from rlserve.rewards.registry import CHANNELS
from rlserve.rewards.reward import Scorer


def load(argument: str, device: torch.device | str) -> Scorer:
    return lambda images, prompts, metadata: color(images, prompts, CHANNELS.index(argument))


def color(images: Tensor, prompts: list[Any], channel: int) -> Tensor:
    """One channel's mean minus the mean of the other two, from -1 to 1."""
    means = images.float().mean(dim=(2, 3)) / 255
    return means[:, channel] - (means.sum(dim=1) - means[:, channel]) / 2
