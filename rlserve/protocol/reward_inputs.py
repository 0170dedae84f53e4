"""The inputs of `client.reward` and `POST /v1/rewards/{name}`. An image is a uint8 array [3, H, W] from here on."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rlserve.config import Strict
from rlserve.diffusion.pictures import as_array, described
from rlserve.diffusion.request import Metadata, Prompts
from rlserve.errors import InvalidRequestError

_STACK_IMAGES = 32  # so that several replicas can share one request
_BODY_OVERHEAD = 256  # bytes of a body's own keys and timeout, and of one PNG's headers


class RewardRequest(Strict):
    prompts: Prompts
    """One for each image."""
    metadata: Metadata | None = None
    """A JSON object for each image."""

    def check_count(self, images: int) -> None:
        for name, values in (("prompts", self.prompts), ("metadata", self.metadata)):
            if values is not None and len(values) != images:
                raise InvalidRequestError(f"{name} has {len(values)} entries for {images} images", name)

    def rows(self, indices: Sequence[int]) -> tuple[list[Any], list[dict[str, Any]]]:
        """The prompts and the metadata of these images."""
        return [self.prompts[i] for i in indices], [self.metadata[i] if self.metadata else {} for i in indices]


class ImageStack(NamedTuple):
    """Some of a request's images, all of one size."""

    indices: list[int]
    pixels: int  # in each
    data: Any  # a uint8 array [N, 3, H, W], or a reference to one


def stacks(images: Sequence[np.ndarray]) -> Iterator[ImageStack]:
    by_shape = defaultdict(list)
    for index, image in enumerate(images):
        by_shape[image.shape].append(index)
    for (_, height, width), indices in by_shape.items():
        for start in range(0, len(indices), _STACK_IMAGES):
            some = indices[start : start + _STACK_IMAGES]
            yield ImageStack(some, height * width, np.stack([images[index] for index in some]))


def as_arrays(images: Any) -> list[np.ndarray]:
    """From a uint8 tensor [N, 3, H, W], or a list of PIL images or uint8 tensors [3, H, W]."""
    if not (isinstance(images, list | tuple) or (isinstance(images, torch.Tensor) and images.ndim == 4)):
        raise InvalidRequestError(f"images must be uint8 [N, 3, H, W] or a list, not {described(images)}", "images")
    return [as_array(image, index) for index, image in enumerate(images)]


def split_for_bodies(images: Sequence[np.ndarray], request: RewardRequest, max_bytes: int) -> list[range]:
    """Runs of images whose JSON body fits `max_bytes` even if they don't compress. A larger image goes alone."""
    runs = []
    start = 0
    size = _BODY_OVERHEAD
    for index, image in enumerate(images):
        png = 1.15 * (image.nbytes + image.shape[1]) + _BODY_OVERHEAD  # fast deflate takes up to 9 bits for a byte
        cost = int(png * 4 / 3) + len(json.dumps(request.rows([index])))
        if index > start and size + cost > max_bytes:
            runs.append(range(start, index))
            start = index
            size = _BODY_OVERHEAD
        size += cost
    return [*runs, range(start, len(images))]
