"""The arrays that a request may carry: input images and initial latents. In JSON they are base64."""

import base64
import math
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import xxhash
from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

_MAX_AXES = 8


class Attachment:
    """An array that is told from others by a hash of its contents."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = np.array(array, order="C")  # a copy, since the caller may change its own before a retry

    @cached_property
    def key(self) -> str:
        digest = xxhash.xxh3_128(repr(self.array.shape).encode())
        digest.update(self.array.data)
        return digest.hexdigest()


class InputImage(Attachment):
    """uint8 [3, H, W]."""

    @property
    def size(self) -> tuple[int, int]:
        """Height and width."""
        return self.array.shape[1], self.array.shape[2]

    def pil(self) -> Any:
        from PIL import Image

        return Image.fromarray(self.array.transpose(1, 2, 0))


def _read_images(value: Any) -> list[list[InputImage]]:
    from rlserve.diffusion import pictures

    if not (isinstance(value, list | tuple) and value and all(isinstance(each, list | tuple) for each in value)):
        raise ValueError("must hold a list of images for each prompt, such as [[image]]")

    def read(image: Any, index: int) -> InputImage:
        if isinstance(image, InputImage):
            return image
        return InputImage(pictures.decode(image, index) if isinstance(image, str) else pictures.as_array(image, index))

    return [[read(image, index) for index, image in enumerate(images)] for images in value]


def _write_images(value: list[list[InputImage]]) -> list[list[str]]:
    from rlserve.diffusion import pictures

    return [[pictures.encode(image.array) for image in images] for images in value]


def _read_latents(value: Any) -> list[Attachment]:
    if isinstance(value, list) and value and all(isinstance(each, Attachment) for each in value):
        return value
    if isinstance(value, dict) and value.keys() == {"shape", "data"}:
        array = _from_json(value["shape"], value["data"])
    elif hasattr(value, "is_floating_point") and value.is_floating_point():
        array = value.detach().float().cpu().numpy()
    else:
        raise ValueError('must be a float tensor; over HTTP, {"shape": [...], "data": its fp32 bytes in base64}')
    if array.ndim < 2 or array.size == 0:
        raise ValueError(f"has the shape {list(array.shape)}; its first axis counts latents, and none may be empty")
    if not np.isfinite(array).all():
        raise ValueError("holds NaN or infinity")
    return [Attachment(each) for each in array]


def _from_json(shape: Any, data: Any) -> np.ndarray:
    if not (isinstance(shape, list) and len(shape) <= _MAX_AXES and all(type(n) is int and n > 0 for n in shape)):
        raise ValueError(f"shape must be a list of up to {_MAX_AXES} positive integers")
    if not isinstance(data, str):
        raise ValueError("data must be base64")
    raw = base64.b64decode(data, validate=True)
    if len(raw) != 4 * math.prod(shape):
        raise ValueError(f"data has {len(raw):,} bytes, which isn't 4 for each value of the shape {shape}")
    return np.frombuffer(raw, "<f4").reshape(shape)


def _write_latents(value: list[Attachment]) -> dict[str, Any]:
    array = np.stack([each.array for each in value]).astype("<f4")
    return {"shape": list(array.shape), "data": base64.b64encode(array.data).decode()}


InputImages = Annotated[
    list[list[InputImage]],
    PlainValidator(_read_images),
    PlainSerializer(_write_images),
    WithJsonSchema({"type": "array", "items": {"type": "array", "items": {"type": "string"}}}),
]
Latents = Annotated[
    list[Attachment],
    PlainValidator(_read_latents),
    PlainSerializer(_write_latents),
    WithJsonSchema(
        {
            "type": "object",
            "properties": {"shape": {"type": "array", "items": {"type": "integer"}}, "data": {"type": "string"}},
            "required": ["shape", "data"],
        }
    ),
]
