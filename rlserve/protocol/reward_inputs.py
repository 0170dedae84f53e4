"""The inputs of `client.reward` and `POST /v1/rewards/{name}`, and what a served reward gives for them.

From here on an image is a uint8 array [3, H, W], and a video one of [T, 3, H, W]. "Images" may be either.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from rlserve.config import MiB, Strict
from rlserve.diffusion.attachments import InputImage, InputImages
from rlserve.diffusion.pictures import as_array, described, naming
from rlserve.diffusion.request import Metadata, Prompts
from rlserve.errors import InvalidRequestError

T = TypeVar("T")
_STACK_IMAGES = 32  # so that several replicas can share one request
_STACK_BYTES = 256 * MiB
_BODY_OVERHEAD = 256  # bytes of a body's own keys and timeout, and of one PNG's headers
Outputs = dict[str, float]  # one image's score under the reward's name, and its named outputs under NAME/KEY


class RewardRow(NamedTuple):
    """What a reward gets beside one image."""

    prompt: Any
    metadata: dict[str, Any]
    input_images: Sequence[InputImage] = ()


class RewardRequest(Strict):
    prompts: Prompts
    """One for each image."""
    metadata: Metadata | None = None
    """A JSON object for each image."""
    input_images: InputImages | None = None
    """For each image, those that it was made from."""

    def check_count(self, images: int) -> None:
        for name in RewardRequest.model_fields:
            if (values := getattr(self, name)) is not None and len(values) != images:
                raise InvalidRequestError(f"{name} has {len(values)} entries for {images} images", name)

    def part(self, run: range) -> "RewardRequest":
        return self.model_copy(update={name: values and values[run.start : run.stop] for name, values in self})

    def row(self, index: int) -> RewardRow:
        metadata = self.metadata[index] if self.metadata else {}
        return RewardRow(self.prompts[index], metadata, self.input_images[index] if self.input_images else ())


def as_tensors(names: Sequence[str], outputs: Sequence[Outputs]) -> dict[str, torch.Tensor]:
    """fp32 [N] for each of these rewards and of their named outputs, with NaN where an image has none."""
    keys = dict.fromkeys([*names, *(key for each in outputs for key in each)])
    return {key: torch.tensor([each.get(key, math.nan) for each in outputs], dtype=torch.float32) for key in keys}


class ImageSize(NamedTuple):
    pixels: int  # in an image, or in one frame
    frames: int | None = None

    @property
    def all_pixels(self) -> int:
        return self.pixels * (self.frames or 1)


class ImageStack(NamedTuple):
    """Some of a request's images, all of one size."""

    indices: list[int]
    size: ImageSize
    data: Any  # a uint8 array [N, 3, H, W] or [N, T, 3, H, W], or a reference to one


def stacks(images: Sequence[np.ndarray], per_group: bool) -> Iterator[ImageStack]:
    by_shape = defaultdict(list)
    for index, image in enumerate(images):
        by_shape[image.shape].append(index)
    for (*frames, _, height, width), indices in by_shape.items():
        size = ImageSize(height * width, *frames)
        count = len(indices) if per_group else max(1, min(_STACK_IMAGES, _STACK_BYTES // (3 * size.all_pixels)))
        for start in range(0, len(indices), count):
            some = indices[start : start + count]
            yield ImageStack(some, size, np.stack([images[index] for index in some]))


def as_arrays(images: Any, max_pixels: int | None = None) -> list[np.ndarray]:
    """From a uint8 tensor [N, 3, H, W] or [N, T, 3, H, W], or a list. A video in it is a list or tensor of frames."""
    if not (isinstance(images, list | tuple) or (isinstance(images, torch.Tensor) and images.ndim in (4, 5))):
        expected = "uint8 [N, 3, H, W] or [N, T, 3, H, W], or a list"
        raise InvalidRequestError(f"images must be {expected}, not {described(images)}", "images")
    return [
        read_one(image, index, lambda frame: as_array(frame, max_pixels=max_pixels))
        for index, image in enumerate(images)
    ]


def is_video(image: Any) -> bool:
    return isinstance(image, list | tuple) or (isinstance(image, torch.Tensor) and image.ndim == 4)


def map_frames(image: Any, index: int, read: Callable[[Any], T]) -> list[T]:
    """`read` of an image, or of each frame of a video. An error says which it was."""
    if not is_video(image):
        with naming(f"image {index}", "images"):
            return [read(image)]
    if len(image) == 0:
        raise InvalidRequestError(f"video {index} has no frames", "images")
    results = []
    for number, frame in enumerate(image):
        with naming(f"frame {number} of video {index}", "images"):
            results.append(read(frame))
    return results


def read_one(image: Any, index: int, read: Callable[[Any], np.ndarray]) -> np.ndarray:
    frames = map_frames(image, index, read)
    if len({frame.shape for frame in frames}) > 1:
        raise InvalidRequestError(f"the frames of video {index} differ in size", "images")
    return np.stack(frames) if is_video(image) else frames[0]


def split_for_bodies(images: Sequence[np.ndarray], request: RewardRequest, max_bytes: int) -> list[range]:
    """Runs of images whose JSON body fits `max_bytes` even if they don't compress. A larger image goes alone."""
    runs = []
    start = 0
    size = _BODY_OVERHEAD
    for index, image in enumerate(images):
        prompt, metadata, inputs = request.row(index)
        text = json.dumps([[prompt], [metadata]])
        cost = len(text) + sum(map(_file_bytes, [image, *(each.array for each in inputs)]))
        if index > start and size + cost > max_bytes:
            runs.append(range(start, index))
            start = index
            size = _BODY_OVERHEAD
        size += cost
    return [*runs, range(start, len(images))]


def _file_bytes(image: np.ndarray) -> int:
    """The most that an image, or a video's frames, can take as PNG in base64."""
    *frames, _, height, width = image.shape
    png = 1.15 * height * (3 * width + 1) + _BODY_OVERHEAD  # fast deflate takes up to 9 bits for a byte
    return math.prod(frames) * int(png * 4 / 3)
