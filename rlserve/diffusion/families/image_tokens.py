"""Input images as the edit models read them: more tokens, beside those of the output.

They join the sample only inside `predict`, so they are never stepped and are no part of a log-prob.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pixel_unshuffle

from rlserve.diffusion.families import common
from rlserve.diffusion.families.base import FROM_IMAGES, Conditioning, Rows
from rlserve.diffusion.settings import Settings
from rlserve.errors import InvalidRequestError

_KEY = f"{FROM_IMAGES}latents_"


def as_conditioning(latents: Iterable[Tensor]) -> Conditioning:
    """Names each image's latents [C, H, W]. They stay unpacked, since their shape is what tells the token grid."""
    return {f"{_KEY}{index}": each for index, each in enumerate(latents)}


def latents_in(conditioning: Conditioning) -> list[Tensor]:
    return [conditioning[f"{_KEY}{index}"] for index in range(sum(key.startswith(_KEY) for key in conditioning))]


def append(x: Tensor, rows: Rows, settings: Settings) -> tuple[Tensor, list[tuple[int, int]]]:
    """The packed latents `x` followed by the input images' tokens, and the token grid of each, the output's first."""
    tokens = [x]
    grids = [common.patch_grid(settings)]
    for images in zip(*map(latents_in, rows), strict=True):
        patches = pixel_unshuffle(torch.stack(images).to(x), 2)
        tokens.append(patches.flatten(2).transpose(1, 2))
        grids.append((patches.shape[2], patches.shape[3]))
    return torch.cat(tokens, dim=1) if len(tokens) > 1 else x, grids


def position_ids(first: int, sizes: Sequence[int], device: torch.device) -> Tensor:
    """[tokens, 1 + len(sizes)]: `first`, which tells images apart, and then each token's place along each axis."""
    axes = [torch.arange(size, device=device) for size in sizes]
    return torch.cartesian_prod(axes[0].new_full([1], first), *axes)


def output_noise(pipe: Any, settings: Settings, generator: torch.Generator, dtype: torch.dtype) -> Tensor:
    """The initial latent, from a pipeline whose `prepare_latents` takes the input images first."""
    shape = 1, pipe.transformer.config.in_channels // 4, settings.height, settings.width
    return pipe.prepare_latents(None, *shape, dtype, torch.device("cpu"), generator)[0]


def with_area(height: int, width: int, area: int) -> tuple[int, int]:
    """The height and width of about this area in the same shape, in multiples of 32, as Qwen's pipelines round."""
    ratio = width / height
    new_width = math.sqrt(area * ratio)
    return round(new_width / ratio / 32) * 32, round(new_width / 32) * 32


def check_kept(height: int, width: int, multiple: int) -> None:
    """Refuses an input image whose sides aren't multiples of a token's, and which so can't keep its size."""
    if height % multiple or width % multiple:
        nearest = "x".join(str(max(1, round(side / multiple)) * multiple) for side in (width, height))
        raise InvalidRequestError(
            f"an input image is {width}x{height}; with input_size 'keep' its sides must be multiples of {multiple}, "
            f"such as {nearest}",
            "input_images",
        )
