"""The route that scores a caller's own images or videos."""

import asyncio
from typing import Annotated, ClassVar

from fastapi import APIRouter, Path, Request
from pydantic import ConfigDict, Discriminator, Field, Tag

from rlserve.config import MAX_LENGTH
from rlserve.diffusion.pictures import count_pixels, decode
from rlserve.diffusion.request import MAX_TEXT
from rlserve.protocol import replies
from rlserve.protocol.reward_inputs import ImageSize, ImageStack, RewardRequest, is_video, map_frames, read_one, stacks
from rlserve.serving import rpc
from rlserve.serving.gateway import Gateway
from rlserve.serving.http.checked_route import CheckedRoute
from rlserve.serving.http.guard import ANY_KEY, caller_of
from rlserve.serving.http.input_images import Base64File

Name = Annotated[str, Path(description="One of the service's rewards.", max_length=MAX_TEXT, examples=["pickscore"])]
Frames = Annotated[list[Base64File], Field(min_length=1, max_length=MAX_LENGTH, fail_fast=True)]
ImageOrVideo = Annotated[
    Annotated[Base64File, Tag("[image]")] | Annotated[Frames, Tag("[video]")],
    Discriminator(lambda value: "[video]" if isinstance(value, list) else "[image]"),
]


class RewardBody(RewardRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"images": ["iVBORw0KGgo…"], "prompts": ["a red fox"]}]})
    long_fields: ClassVar[tuple[str, ...]] = ("images", "metadata")

    images: list[ImageOrVideo] = Field(min_length=1, max_length=MAX_LENGTH, fail_fast=True)
    """PNG, JPEG or WebP files in base64, or for a video a list of them. Their sizes may differ."""
    timeout: float | None = Field(default=None, gt=0, le=1e9)
    """Seconds. By default the service's request_timeout."""


def reward_routes(gateway: Gateway) -> APIRouter:
    routes = APIRouter(route_class=CheckedRoute)

    @routes.post("/v1/rewards/{name}", dependencies=ANY_KEY)
    async def reward(name: Name, body: RewardBody, http: Request) -> replies.Scores:
        """One score for each image or video, from one of the service's rewards."""

        async def load() -> list[ImageStack]:
            images = [await asyncio.to_thread(read_one, each, index, decode) for index, each in enumerate(body.images)]
            stacked = await asyncio.to_thread(lambda: list(stacks(images)))
            return [each._replace(data=await rpc.put(each.data)) for each in stacked]

        gateway.check_reward(name, body, len(body.images))
        sizes = await asyncio.to_thread(lambda: [_size(each, index) for index, each in enumerate(body.images)])
        return {"name": name, "rewards": await gateway.score(name, body, sizes, load, body.timeout, caller_of(http))}

    return routes


def _size(image: str | list[str], index: int) -> ImageSize:
    pixels = map_frames(image, index, count_pixels)
    return ImageSize(max(pixels), len(pixels) if is_video(image) else None)
