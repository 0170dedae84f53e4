"""The rewards that need only the pixels: `color:red`, `color:green`, `color:blue` and `compressibility`."""

import io
from typing import Any

import torch
from torch import Tensor

from rlserve.rewards.kinds import to_pil
from rlserve.rewards.registry import CHANNELS
from rlserve.rewards.reward import Scorer


def load_color(argument: str, device: torch.device | str) -> Scorer:
    return lambda images, prompts, metadata: color(images, prompts, CHANNELS.index(argument))


def load_compressibility(argument: str, device: torch.device | str) -> Scorer:
    return lambda images, prompts, metadata: compressibility(images, prompts)


def color(images: Tensor, prompts: list[Any], channel: int) -> Tensor:
    """One channel's mean minus the mean of the other two, from -1 to 1."""
    means = images.float().mean(dim=(2, 3)) / 255
    return means[:, channel] - (means.sum(dim=1) - means[:, channel]) / 2


def compressibility(images: Tensor, prompts: list[Any]) -> Tensor:
    """Minus the size in kB as a JPEG of quality 95, as in DDPO."""
    sizes = []
    for picture in to_pil(images):
        picture.save(file := io.BytesIO(), "JPEG", quality=95)
        sizes.append(file.tell())
    return torch.tensor(sizes) / -1000
