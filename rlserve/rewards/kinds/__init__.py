"""The kinds of reward, and the conversions of their inputs that they share.

A row of the registry names a function or class in this package, which gives a `Scorer` from the spec's argument and a
device. Its module is imported only when such a reward is loaded.
"""

import base64
import io
from typing import Any

from PIL import Image
from torch import Tensor

from rlserve.errors import InvalidRequestError

Metadata = list[dict[str, Any]]


def to_pil(images: Tensor) -> list[Image.Image]:
    return [Image.fromarray(pixels) for pixels in images.permute(0, 2, 3, 1).cpu().contiguous().numpy()]


def to_base64_png(picture: Image.Image) -> str:
    picture.save(file := io.BytesIO(), "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()


def require_text(prompts: list[Any]) -> None:
    if not all(isinstance(prompt, str) for prompt in prompts):
        raise InvalidRequestError("it needs prompts as text, not as token ids", "prompts")
