"""Input images as the edit models read them: more tokens, beside those of the output.

They join the sample only inside `predict`, so they are never stepped and are no part of a log-prob.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pixel_unshuffle

from rlserve.diffusion.families import common
from rlserve.diffusion.families.base import FROM_IMAGES, Conditioning, Rows
from rlserve.diffusion.settings import Sampling, Settings
from rlserve.errors import InvalidRequestError

_KEY = f"{FROM_IMAGES}latents_"


def as_conditioning(latents: Iterable[Tensor]) -> Conditioning:
    """Names each image's latents [C, H, W]. They stay unpacked, since their shape is what tells the token grid."""
    return {f"{_KEY}{index}": each for index, each in enumerate(latents)}


def latents_in(conditioning: Conditioning) -> list[Tensor]:
    return [conditioning[f"{_KEY}{index}"] for index in range(sum(key.startswith(_KEY) for key in conditioning))]


def pack(latents: Tensor) -> Tensor:
    """Latents [B, C, H, W] as tokens of 2x2 latent pixels: [B, tokens, 4C]."""
    return pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2)


def bind(
    model: Any, x: Tensor, timesteps: Tensor, rows: Rows, settings: Settings
) -> tuple[Callable[..., Tensor], list[tuple[int, int]]]:
    """The model as a function of its other inputs, and the token grid of each image, the output's first.

    The model reads the packed latents `x` followed by the input images' tokens. The function returns only `x`'s part.
    """
    t = timesteps.to(x) / 1000  # rounded to the model's dtype before the division, as in the pipelines
    images = [torch.stack(each).to(x) for each in zip(*map(latents_in, rows), strict=True)]
    tokens = torch.cat([x, *map(pack, images)], dim=1) if images else x

    def call(**inputs: Any) -> Tensor:
        return model(hidden_states=tokens, timestep=t, return_dict=False, **inputs)[0][:, : x.shape[1]]

    return call, [common.patch_grid(settings), *((each.shape[2] // 2, each.shape[3] // 2) for each in images)]


def position_ids(first: int, sizes: Sequence[int], device: torch.device) -> Tensor:
    """[tokens, 1 + len(sizes)]: `first`, which tells images apart, and then each token's place along each axis."""
    axes = [torch.arange(size, device=device) for size in sizes]
    return torch.cartesian_prod(axes[0].new_full([1], first), *axes)


def resized(height: int, width: int, area: int, sampling: Sampling) -> tuple[int, int]:
    """An input image's size for Qwen's models: with "auto", its shape at about this area, in multiples of 32."""
    if sampling.input_size == "keep":
        return height, width
    ratio = width / height
    new_width = math.sqrt(area * ratio)
    return round(new_width / ratio / 32) * 32, round(new_width / 32) * 32


def check_kept(height: int, width: int, multiple: int) -> None:
    """Refuses an input image that can't keep its size, because its sides aren't multiples of `multiple`."""
    if height % multiple or width % multiple:
        nearest = "x".join(str(max(1, round(side / multiple)) * multiple) for side in (width, height))
        rule = f"with input_size 'keep' its sides must be multiples of {multiple}, such as {nearest}"
        raise wrong_size(height, width, rule)


def wrong_size(height: int, width: int, rule: str) -> InvalidRequestError:
    return InvalidRequestError(f"an input image is {width}x{height}; {rule}", "input_images")
