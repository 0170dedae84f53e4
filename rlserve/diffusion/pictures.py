"""Converts PIL images, tensors and image files to uint8 arrays [3, H, W], and those arrays to PNG files.

An error from here says what is wrong with an image. The caller says which image that is, with `naming`.
"""

import base64
import contextlib
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps

from rlserve.errors import InvalidRequestError, TooLargeError, summary

File = bytes | str  # a PNG, JPEG or WebP file: its bytes, those in base64, or a data: URL
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_FORMATS = ("PNG", "JPEG", "WEBP")
_DAMAGED = "isn't a whole PNG, JPEG or WebP file"
_END_OF_JPEG = b"\xff\xd9"


@contextlib.contextmanager
def naming(subject: str, param: str) -> Iterator[None]:
    """Puts a subject, such as "image 3", before the message of a refusal."""
    try:
        yield
    except (InvalidRequestError, TooLargeError) as error:
        raise type(error)(f"{subject} {error.message}", param) from None


def check_pixels(pixels: int, max_pixels: int | None, setting: str = "max_pixels") -> None:
    if max_pixels is not None and pixels > max_pixels:
        raise TooLargeError(f"has {pixels:,} pixels; {setting} is {max_pixels:,}")


def as_array(image: Any, *, max_pixels: int | None = None, setting: str = "max_pixels") -> np.ndarray:
    """From a PIL image or a uint8 tensor [3, H, W]. `setting` is what an error calls `max_pixels`."""
    if isinstance(image, Image.Image) and image.mode != "F" and min(image.size):
        check_pixels(image.width * image.height, max_pixels, setting)  # `Image.open` has only read the header
        with _reading("can't be read"):
            return _as_shown(image)
    is_bytes = isinstance(image, torch.Tensor) and image.dtype == torch.uint8
    if is_bytes and image.ndim == 3 and len(image) == 3 and image.numel() > 0:
        check_pixels(image[0].numel(), max_pixels, setting)
        return image.cpu().numpy()
    if isinstance(image, str | bytes | os.PathLike):
        raise InvalidRequestError(
            f"is {described(image)}, and rlserve reads no path and fetches no URL: "
            "give PIL.Image.open(file), or a uint8 tensor [3, H, W]"
        )
    raise InvalidRequestError(f"must be a PIL image of integers or a uint8 tensor [3, H, W], not {described(image)}")


def described(value: Any) -> str:
    if isinstance(value, Image.Image):
        return f"one of mode {value.mode} and size {value.size}"
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"


def open_photo(path: str | Path) -> Image.Image:
    """Reads a local file into an RGB image, as a viewer would show it, and closes the file."""
    try:
        with Image.open(path) as picture:
            return Image.fromarray(_as_shown(picture).transpose(1, 2, 0))
    except Image.DecompressionBombError:
        raise TooLargeError(f"{path} has too many pixels to open") from None
    except Image.UnidentifiedImageError:
        raise InvalidRequestError(f"{path} isn't an image that Pillow reads, such as PNG, JPEG or WebP") from None
    except Exception as error:  # Pillow raises many classes for a damaged file
        reason = getattr(error, "strerror", None) or summary(error)
        raise InvalidRequestError(f"can't read the image {path}: {reason}") from None


def _as_shown(picture: Image.Image) -> np.ndarray:
    """The pixels as a viewer shows them: upright, in sRGB, and on white where they are transparent."""
    if picture.mode == "F":
        raise ValueError("its pixels are floats, which have no fixed range")
    picture = ImageOps.exif_transpose(picture)
    profile = picture.info.get("icc_profile")
    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip instead of scaling
        picture = Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
    alpha = None
    if picture.has_transparency_data:
        picture = picture.convert("LA" if picture.mode in ("L", "LA") else "RGBA")
        alpha = picture.getchannel("A")
    colours = picture.convert({"L": "L", "LA": "L", "CMYK": "CMYK"}.get(picture.mode, "RGB"))
    if profile:
        with contextlib.suppress(ImageCms.PyCMSError):  # viewers too ignore a profile that is damaged or doesn't fit
            srgb = ImageCms.createProfile("sRGB")
            colours = ImageCms.profileToProfile(colours, io.BytesIO(profile), srgb, outputMode="RGB") or colours
    colours = colours.convert("RGB")
    if alpha is not None:
        colours = Image.composite(colours, Image.new("RGB", colours.size, "white"), alpha)
    return np.asarray(colours).transpose(2, 0, 1)


def encode(image: np.ndarray) -> str:
    Image.fromarray(image.transpose(1, 2, 0)).save(file := io.BytesIO(), "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()


def count_pixels(file: File) -> int:
    """Counts the pixels without decoding the file, and refuses a file that is cut short."""
    stream = io.BytesIO(data := _bytes_of(file))
    with _reading(_DAMAGED), Image.open(stream, formats=_FORMATS) as picture:
        if picture.format == "JPEG" and data.find(_END_OF_JPEG, stream.tell()) < 0:
            raise EOFError("it is truncated")
        picture.verify()  # checks that a PNG has all its chunks. For a WebP, `open` has checked that
        return picture.width * picture.height


def decode(file: File) -> np.ndarray:
    stream = io.BytesIO(_bytes_of(file))
    with _reading(_DAMAGED), Image.open(stream, formats=_FORMATS) as picture:
        return _as_shown(picture)


def _bytes_of(file: File) -> bytes:
    if isinstance(file, bytes):
        return file
    text = file[prefix.end() :] if (prefix := _DATA_URL.match(file)) else file
    try:
        return base64.b64decode(text.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        message = f"{_DAMAGED} in base64 or as a data: URL. The service fetches no URL and reads no path"
        raise InvalidRequestError(message) from None


@contextlib.contextmanager
def _reading(problem: str) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise TooLargeError("has too many pixels to open; shrink it") from None
    except Image.UnidentifiedImageError:
        raise InvalidRequestError(problem) from None
    except Exception as error:  # Pillow raises many classes for a damaged file
        raise InvalidRequestError(f"{problem} ({summary(error)})") from None
