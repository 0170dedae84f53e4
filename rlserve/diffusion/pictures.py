"""Images as callers have them, to uint8 arrays [3, H, W] of what they show, and back to files."""

import base64
import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps

from rlserve.errors import InvalidRequestError, TooLargeError, summary


def as_array(image: Any, index: int) -> np.ndarray:
    """From a PIL image or a uint8 tensor [3, H, W]."""
    if isinstance(image, Image.Image) and image.mode != "F" and min(image.size):
        with _reading(index):
            return _as_shown(image)
    if _is_image_tensor(image):
        return image.cpu().numpy()
    expected = "a PIL image of integers or a uint8 tensor [3, H, W]"
    raise InvalidRequestError(f"image {index} must be {expected}, not {described(image)}", "images")


def _is_image_tensor(value: Any) -> bool:
    is_bytes = isinstance(value, torch.Tensor) and value.dtype == torch.uint8
    return is_bytes and value.ndim == 3 and len(value) == 3 and value.numel() > 0


def described(value: Any) -> str:
    if isinstance(value, Image.Image):
        return f"one of mode {value.mode} and size {value.size}"
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"


def open_photo(path: str | Path) -> Image.Image:
    """What a local file shows, as an RGB image that no longer needs the file."""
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
    """Upright and in sRGB, on white where it is transparent."""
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
