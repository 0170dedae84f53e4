"""The arrays that a request may carry: input images and initial latents. In JSON they are base64."""

import base64
import math
from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Any, TypeVar

import numpy as np
import xxhash
from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

from rlserve.errors import InvalidRequestError

_MAX_AXES = 8
_MAX_SIZE = 2**31 - 1
_MAX_LATENTS = 1 << 16  # each latent becomes an object, which may take far more memory than its JSON


class Attachment:
    """An array with a `key`, which is a hash of its contents."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = np.array(array, order="C")  # a copy, since the caller may change its own before a retry
        digest = xxhash.xxh3_128(repr(self.array.shape).encode())
        digest.update(self.array.data)
        self.key = digest.hexdigest()


class InputImage(Attachment):
    """uint8 [3, H, W]."""

    @property
    def size(self) -> tuple[int, int]:
        """Height and width."""
        return self.array.shape[1], self.array.shape[2]

    def pil(self) -> Any:
        from PIL import Image

        return Image.fromarray(self.array.transpose(1, 2, 0))

    @cached_property
    def png(self) -> str:
        """The image as a PNG in base64. It is cached for retries, and for the other groups of a stream."""
        from rlserve.diffusion.pictures import encode

        return encode(self.array)


A = TypeVar("A", bound=Attachment)


def shared(attachments: Iterable[A]) -> list[A]:
    """Replaces equal attachments by one object, so that it is held, pickled and counted once."""
    by_key: dict[str, A] = {}
    return [by_key.setdefault(each.key, each) for each in attachments]


def one_list_a_prompt(value: Any) -> Any:
    if not (isinstance(value, list | tuple) and value and all(isinstance(each, list | tuple) for each in value)):
        raise InvalidRequestError("must hold a list of images for each prompt, such as [[image]]")
    return value


def image_name(index: int, prompt: int, prompts: int) -> str:
    return f"image {index} of prompt {prompt}" if prompts > 1 else f"image {index}"


def read_images(value: Any, max_pixels: int | None = None) -> list[list[InputImage]]:
    """Converts a Python caller's images. An image that several prompts share is converted once."""
    from rlserve.diffusion import pictures

    firsts: dict[int, tuple[Any, str]] = {}
    for prompt, images in enumerate(one_list_a_prompt(value)):
        for index, image in enumerate(images):
            firsts.setdefault(id(image), (image, image_name(index, prompt, len(value))))

    def convert(image: Any, name: str) -> InputImage:
        with pictures.naming(name, "input_images"):
            if isinstance(image, InputImage):
                return image
            return InputImage(pictures.as_array(image, max_pixels=max_pixels, setting="max_input_pixels"))

    converted = dict(zip(firsts, shared(convert(*first) for first in firsts.values()), strict=True))
    return [[converted[id(image)] for image in images] for images in value]


def _write_images(value: list[list[InputImage]]) -> list[list[str | int]]:
    """Each distinct image is sent once, as a file. A repeat is sent as that file's number, from 0."""
    numbers: dict[str, int] = {}

    def entry(image: InputImage) -> str | int:
        if image.key in numbers:
            return numbers[image.key]
        numbers[image.key] = len(numbers)
        return image.png

    return [[entry(image) for image in images] for images in value]


def _read_latents(value: Any) -> list[Attachment]:
    if isinstance(value, list) and value and all(isinstance(each, Attachment) for each in value):
        return value
    if isinstance(value, dict) and value.keys() == {"shape", "data"}:
        array = _from_json(value["shape"], value["data"])
    elif hasattr(value, "is_floating_point") and value.is_floating_point():
        array = value.detach().float().cpu().numpy()
    else:
        raise ValueError('must be a float tensor; over HTTP, {"shape": [...], "data": its fp32 bytes in base64}')
    if array.ndim < 2 or array.size == 0 or len(array) > _MAX_LATENTS:
        raise ValueError(
            f"has the shape {list(array.shape)}; its first axis counts up to {_MAX_LATENTS:,} latents, "
            "and none may be empty"
        )
    if not np.isfinite(array).all():
        raise ValueError("holds NaN or infinity")
    return shared(map(Attachment, array))


def _from_json(shape: Any, data: Any) -> np.ndarray:
    is_short_list = isinstance(shape, list) and len(shape) <= _MAX_AXES
    if not (is_short_list and all(type(length) is int and 0 < length <= _MAX_SIZE for length in shape)):
        raise ValueError(f"shape must be a list of up to {_MAX_AXES} positive integers of 32 bits")
    try:
        raw = base64.b64decode(data, validate=True)
    except (TypeError, ValueError):
        raise ValueError("data must be base64") from None
    if len(raw) != 4 * math.prod(shape):
        raise ValueError(f"data has {len(raw):,} bytes, which isn't 4 for each value of the shape {shape}")
    return np.frombuffer(raw, "<f4").reshape(shape)


def _write_latents(value: list[Attachment]) -> dict[str, Any]:
    array = np.stack([each.array for each in value]).astype("<f4")
    return {"shape": list(array.shape), "data": base64.b64encode(array.data).decode()}


# The HTTP routes declare `input_images` anew, since they must check a file's size before they decode it.
InputImages = Annotated[
    list[list[InputImage]], PlainValidator(lambda value: read_images(value)), PlainSerializer(_write_images)
]
_LATENTS_IN_JSON = {
    "shape": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": _MAX_SIZE}, "maxItems": _MAX_AXES},
    "data": {"type": "string", "maxLength": _MAX_SIZE, "description": "Little-endian fp32, row by row, in base64."},
}
Latents = Annotated[
    list[Attachment],
    PlainValidator(_read_latents),
    PlainSerializer(_write_latents),
    WithJsonSchema({"type": "object", "properties": _LATENTS_IN_JSON, "required": list(_LATENTS_IN_JSON)}),
]
