"""What a worker tells the ingress about a share. The samples themselves may go straight to the caller."""

import io
import math
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from rlserve.config import ServeConfig
from rlserve.diffusion.batch import Batch
from rlserve.diffusion.settings import Prompt
from rlserve.protocol.messages import ShareSummary

SIDE = 192  # pixels of a preview's longer side, at most
MAX_PROMPT = 2000  # characters
_PER_SHARE = 4
_PER_SECOND = 2
_MAX_IDS = 48
_LOSSLESS_SIDE = 64  # JPEG would smear so small a picture


class Preview(NamedTuple):
    """One sample as the live page shows it."""

    file: bytes
    media_type: str
    prompt: str
    group: str  # its id
    seed: int
    noise_seed: int
    rewards: dict[str, float]


class _Pace:
    """Keeps a process to `_PER_SECOND` previews on average, however fast it samples."""

    def __init__(self) -> None:
        self._next = 0.0

    def due(self) -> bool:
        return time.monotonic() >= self._next

    def spend(self, previews: int) -> None:
        self._next = time.monotonic() + previews / _PER_SECOND


_pace = _Pace()


class ScoredFrames:
    """Keeps a few small frames of the samples on their way to a reward, since the batch may come without images."""

    def __init__(self, on_group: Callable[[list[int], Tensor], None], config: ServeConfig) -> None:
        self._on_group = on_group
        self._most = min(_PER_SHARE, config.page_samples)
        self.frames: dict[int, np.ndarray] = {}  # by the sample's place in the share

    def on_group(self, indices: list[int], images: Tensor) -> None:
        self._on_group(indices, images)
        if len(self.frames) < self._most and _pace.due():
            # A new dict, since this is the decoder's thread and `summarise` may be reading the old one.
            self.frames = self.frames | {indices[0]: _small_frame(images[0])}


def summarise(
    batch: Batch, replica: str, config: ServeConfig, scored: Mapping[int, np.ndarray] | None = None
) -> ShareSummary:
    """`scored` is the share's `ScoredFrames.frames`."""
    rewards = {name: values.tolist() for name, values in batch.rewards.items()}
    if not (config.page_samples and _pace.due()):
        return ShareSummary(replica, batch.timings, rewards)
    frames = scored or {}
    if (pixels := batch.pixels) is not None:
        count = min(_PER_SHARE, config.page_samples, len(batch))
        places = [i * len(batch) // count for i in range(count)]  # spread out, so as to meet several prompts
        frames = {place: _small_frame(pixels[place]) for place in places}
    _pace.spend(len(frames))
    return ShareSummary(replica, batch.timings, rewards, tuple(_preview(batch, *each) for each in frames.items()))


def _small_frame(pixels: Tensor) -> np.ndarray:
    """[3, H, W] of an image or of a video's middle frame, with rows and columns skipped down to twice `SIDE`."""
    frame = pixels[len(pixels) // 2] if pixels.ndim == 4 else pixels
    stride = math.ceil(max(frame.shape[1:]) / (2 * SIDE))
    return frame[:, ::stride, ::stride].cpu().numpy().copy()


def _preview(batch: Batch, place: int, frame: np.ndarray) -> Preview:
    image = Image.merge("RGB", [Image.fromarray(channel) for channel in frame])
    if max(image.size) > SIDE:
        image = image.reduce(2)
    kind = "png" if max(image.size) <= _LOSSLESS_SIDE else "jpeg"
    image.save(file := io.BytesIO(), kind, quality=85, compress_level=1)
    row = int(batch.prompt_index[place])
    return Preview(
        file=file.getvalue(),
        media_type=f"image/{kind}",
        prompt=_as_text(batch.prompts[row]),
        group=batch.group_ids[row],
        seed=int(batch.seeds[place]),
        noise_seed=int(batch.noise_seeds[place]),
        rewards={name: float(values[place]) for name, values in batch.rewards.items()},
    )


def _as_text(prompt: Prompt) -> str:
    """Ids stay ids: the tokenizers belong to the engine's thread."""
    if isinstance(prompt, dict):
        text = "; ".join(f"{encoder} {_as_text(ids)}" for encoder, ids in prompt.items())
    elif isinstance(prompt, str):
        text = prompt
    else:
        text = f"token ids {' '.join(map(str, prompt[:_MAX_IDS]))}{' …' if len(prompt) > _MAX_IDS else ''}"
    return text if len(text) <= MAX_PROMPT else f"{text[: MAX_PROMPT - 1]}…"
