"""Input images as FLUX.1 Kontext and Qwen-Image-Edit read them: more tokens, after those of the output.

They join the sample only inside `predict`, so they are never stepped and are no part of a log-prob.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pixel_unshuffle

from rlserve.diffusion.families import common
from rlserve.diffusion.families.base import FROM_IMAGES, Conditioning
from rlserve.diffusion.settings import Settings
from rlserve.errors import InvalidRequestError

_KEY = f"{FROM_IMAGES}latents_"


def as_conditioning(latents: Iterable[Tensor]) -> Conditioning:
    """From each image's latents [C, H, W]. They stay unpacked, since their shape is what tells the token grid."""
    return {f"{_KEY}{index}": each for index, each in enumerate(latents)}


def append(x: Tensor, rows: Sequence[Conditioning], settings: Settings) -> tuple[Tensor, list[tuple[int, int]]]:
    """The packed latents `x` followed by the input images' tokens, and the token grid of each, the output's first."""
    tokens = [x]
    grids = [common.patch_grid(settings)]
    for index in range(sum(key.startswith(_KEY) for key in rows[0])):
        patches = pixel_unshuffle(common.stack(rows, f"{_KEY}{index}", x), 2)
        tokens.append(patches.flatten(2).transpose(1, 2))
        grids.append((patches.shape[2], patches.shape[3]))
    return torch.cat(tokens, dim=1) if len(tokens) > 1 else x, grids


def output_noise(pipe: Any, settings: Settings, generator: torch.Generator, dtype: torch.dtype) -> Tensor:
    """The initial latent, from a pipeline whose `prepare_latents` takes the input images first."""
    shape = 1, pipe.transformer.config.in_channels // 4, settings.height, settings.width
    return pipe.prepare_latents(None, *shape, dtype, torch.device("cpu"), generator)[0]


def check_kept(height: int, width: int, multiple: int) -> None:
    """Refuses an input image that isn't a whole number of tokens, and so can't keep its size."""
    if height % multiple or width % multiple:
        nearest = "x".join(str(max(1, round(side / multiple)) * multiple) for side in (width, height))
        raise InvalidRequestError(
            f"an input image is {width}x{height}; with input_size 'keep' its sides must be multiples of {multiple}, "
            f"such as {nearest}",
            "input_images",
        )
