"""The route that scores a caller's own images."""

import asyncio
from typing import Annotated, ClassVar

from fastapi import APIRouter, Path
from pydantic import ConfigDict, Field

from rlserve.config import MAX_LENGTH
from rlserve.diffusion.pictures import count_pixels, decode
from rlserve.diffusion.request import MAX_TEXT
from rlserve.protocol import replies
from rlserve.protocol.reward_inputs import ImageStack, RewardRequest, stacks
from rlserve.serving import rpc
from rlserve.serving.ingress.gateway import Gateway
from rlserve.serving.ingress.http.checked_route import CheckedRoute
from rlserve.serving.ingress.http.guard import ANY_KEY

Name = Annotated[str, Path(description="One of the service's rewards.", max_length=MAX_TEXT, examples=["pickscore"])]
Base64File = Annotated[str, Field(strict=True, max_length=2**31)]


class RewardBody(RewardRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"images": ["iVBORw0KGgo…"], "prompts": ["a red fox"]}]})
    holds_files: ClassVar[bool] = True

    images: list[Base64File] = Field(min_length=1, max_length=MAX_LENGTH, fail_fast=True)
    """PNG, JPEG or WebP files in base64. Their sizes may differ."""
    timeout: float | None = Field(default=None, gt=0, le=1e9)
    """Seconds. By default the service's request_timeout."""


def reward_routes(gateway: Gateway) -> APIRouter:
    routes = APIRouter(route_class=CheckedRoute)

    @routes.post("/v1/rewards/{name}", dependencies=ANY_KEY)
    async def reward(name: Name, body: RewardBody) -> replies.Scores:
        """One score for each image, from one of the service's rewards."""

        async def load() -> list[ImageStack]:
            images = [await asyncio.to_thread(decode, text, index) for index, text in enumerate(body.images)]
            return [each._replace(data=await rpc.put(each.data)) for each in stacks(images)]

        gateway.check_reward(name, body, len(body.images))
        pixels = await asyncio.to_thread(lambda: [count_pixels(text, index) for index, text in enumerate(body.images)])
        return {"name": name, "rewards": await gateway.score(name, body, pixels, load, body.timeout)}

    return routes
