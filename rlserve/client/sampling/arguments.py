"""A caller's arguments become a request. Images and latents are converted off the event loop."""

import asyncio
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from torch import distributed

from rlserve.client.forking import PerProcess
from rlserve.config import parse
from rlserve.diffusion.attachments import read_images
from rlserve.diffusion.pictures import naming
from rlserve.diffusion.request import ImageRequest, RolloutRequest
from rlserve.diffusion.settings import fingerprint
from rlserve.protocol.replies import ServiceInfo
from rlserve.protocol.reward_inputs import as_arrays

T = TypeVar("T")
Request = TypeVar("Request", bound=ImageRequest)
# Pillow decodes an opened file when its pixels are first read. Two calls with one image must not do that at once.
_converting = PerProcess(threading.Lock)


async def read_request(kind: type[Request], prompts: Any, options: dict[str, Any], info: ServiceInfo) -> Request:
    request = await _read(kind, {"prompts": prompts, **options}, info)
    if isinstance(request, RolloutRequest) and request.seed is not None and (rank := _rank()):
        # Every rank of a trainer passes `seed=step`, and equal samples on all of them would waste all but one.
        return request.model_copy(update={"seed": int(fingerprint(request.seed, "rank", rank)[:15], 16)})
    return request


def _rank() -> int:
    """This process's rank in torch.distributed, or the one that its launcher gave it."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0


async def _read(kind: type[Request], values: dict[str, Any], info: ServiceInfo) -> Request:
    if values.get("input_images") is None and values.get("latents") is None:
        return parse(kind, values)

    def read() -> Request:
        if values.get("input_images") is not None:
            with naming("input_images:", "input_images"):
                values["input_images"] = read_images(values["input_images"], info.get("max_input_pixels"))
        return parse(kind, values)

    return await _off_the_loop(read)


async def read_reward_images(images: Any, info: ServiceInfo) -> list[np.ndarray]:
    return await _off_the_loop(lambda: as_arrays(images, info.get("max_pixels")))


async def _off_the_loop(convert: Callable[[], T]) -> T:
    def in_turn() -> T:
        with _converting.get():
            return convert()

    return await asyncio.to_thread(in_turn)
