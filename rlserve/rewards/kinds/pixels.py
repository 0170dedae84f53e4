"""The rewards that need only the pixels: `color:red`, `color:green`, `color:blue` and `compressibility`."""

import io
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from rlserve.rewards.kinds import to_pil
from rlserve.rewards.registry import CHANNELS
from rlserve.rewards.reward import Scorer


def load_color(argument: str, device: torch.device | str) -> Scorer:
    return lambda images, prompts, metadata: color(images, prompts, CHANNELS.index(argument))


def load_compressibility(argument: str, device: torch.device | str) -> Scorer:
    """Minus the size in kB as a JPEG of quality 95, as in DDPO."""
    return lambda images, prompts, metadata: torch.tensor([_jpeg_bytes(each) for each in to_pil(images)]) / -1000


def color(images: Tensor, prompts: list[Any], channel: int) -> Tensor:
    """One channel's mean minus the mean of the other two, from -1 to 1."""
    means = images.float().mean(dim=(2, 3)) / 255
    return means[:, channel] - (means.sum(dim=1) - means[:, channel]) / 2


def _jpeg_bytes(picture: Image.Image) -> int:
    picture.save(file := io.BytesIO(), "JPEG", quality=95)
    return file.tell()
