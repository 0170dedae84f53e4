"""`compressibility`."""

import io
from typing import Any

import torch
from torch import Tensor

from rlserve.rewards.inputs import to_pil
from rlserve.rewards.reward import Scorer


def load(argument: str, device: torch.device | str) -> Scorer:
    return lambda images, prompts, metadata: compressibility(images, prompts)


def compressibility(images: Tensor, prompts: list[Any]) -> Tensor:
    """Minus the size in kB as a JPEG of quality 95, as in DDPO."""
    sizes = []
    for picture in to_pil(images):
        picture.save(file := io.BytesIO(), "JPEG", quality=95)
        sizes.append(file.tell())
    return torch.tensor(sizes) / -1000
