"""The inputs of `client.reward` and `POST /v1/rewards/{name}`. An image is a uint8 array [3, H, W] from here on."""

import base64
import contextlib
import io
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps

from rlserve.config import Strict
from rlserve.diffusion.request import Metadata, Prompts
from rlserve.errors import InvalidRequestError, TooLargeError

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
        raise InvalidRequestError(f"images must be uint8 [N, 3, H, W] or a list, not {_described(images)}", "images")
    arrays = []
    for index, image in enumerate(images):
        if isinstance(image, Image.Image) and image.mode != "F" and min(image.size):
            with _reading(index):
                arrays.append(_as_shown(image))
        elif _is_image_tensor(image):
            arrays.append(image.cpu().numpy())
        else:
            expected = "a PIL image of integers or a uint8 tensor [3, H, W]"
            raise InvalidRequestError(f"image {index} must be {expected}, not {_described(image)}", "images")
    return arrays


def _is_image_tensor(value: Any) -> bool:
    is_bytes = isinstance(value, torch.Tensor) and value.dtype == torch.uint8
    return is_bytes and value.ndim == 3 and len(value) == 3 and value.numel() > 0


def _described(value: Any) -> str:
    if isinstance(value, Image.Image):
        return f"one of mode {value.mode} and size {value.size}"
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"


def _as_shown(picture: Image.Image) -> np.ndarray:
    """Upright and in RGB, on white where it is transparent."""
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip instead of scaling
        picture = Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return np.asarray(picture.convert("RGB")).transpose(2, 0, 1)


def encode(image: np.ndarray) -> str:
    Image.fromarray(image.transpose(1, 2, 0)).save(file := io.BytesIO(), "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()


def count_pixels(text: str, index: int) -> int:
    """From the file's header alone."""
    with _reading(index), _open(text) as picture:
        return picture.width * picture.height


def decode(text: str, index: int) -> np.ndarray:
    with _reading(index), _open(text) as picture:
        return _as_shown(picture)


def _open(text: str) -> Image.Image:
    data = base64.b64decode(text.replace("\n", "").replace("\r", ""), validate=True)
    return Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "WEBP"))


@contextlib.contextmanager
def _reading(index: int) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise TooLargeError(f"image {index} has too many pixels to open; see max_pixels", "images") from None
    except Exception as error:  # Pillow raises many classes for a damaged file
        expected = "a whole PNG, JPEG or WebP file (over HTTP, in plain base64)"
        raise InvalidRequestError(f"image {index} isn't {expected}: {type(error).__name__}", "images") from None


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
