"""The page's form: how to make a shown sample again, and the routes that answer a rollout with a picture."""

import asyncio
import io
import uuid
from typing import Any, ClassVar, Literal, get_args, get_origin

from fastapi import APIRouter, Request, Response

from rlserve.config import Strict
from rlserve.diffusion.attachments import InputImage
from rlserve.diffusion.batch import Batch
from rlserve.diffusion.request import ImageRequest, RolloutRequest
from rlserve.diffusion.settings import ImageOptions, Profile, RolloutOptions
from rlserve.errors import InvalidRequestError
from rlserve.protocol.messages import MAX_PREVIEW_PROMPT, LoraField, Preview, read_stack
from rlserve.serving.gateway import Answered, Gateway
from rlserve.serving.http.checked_route import CheckedRoute
from rlserve.serving.http.images import stamp_headers
from rlserve.serving.http.input_images import FilesByPrompt, sample_from_files
from rlserve.videos import FPS, to_mp4

_MAX_TREE = 256  # samples. A tree's sample can only be made again with all the others


def form_settings(profile: Profile) -> list[dict[str, Any]]:
    """Every setting of an image that the model takes, with its default, and its choices unless it is a number."""

    def choices(annotation: Any) -> list[Any]:
        kind = get_args(annotation)[0]
        return [True, False] if kind is bool else list(get_args(kind)) if get_origin(kind) is Literal else []

    return [
        {"name": name, "usual": profile.defaults[name], "choices": choices(field.annotation)}
        for name, field in ImageOptions.model_fields.items()
        if name in profile.defaults
    ]


def recipe(answered: Answered, preview: Preview) -> tuple[dict[str, Any] | None, tuple[InputImage, ...]]:
    """What the form needs to make this very sample, and its input images. None if the form can't hold that.

    It has only the settings that the request gave, since a default may mean something else once it is given.
    Seeds are text, since JavaScript would round a large number.
    """
    request, plan = answered.request, answered.plan
    group = [each for each in plan.samples if each.group.id == preview.group]
    sample = next(each for each in group if (each.seed, each.noise_seed) == (preview.seed, preview.noise_seed))
    inputs, tree = sample.group.inputs, plan.sampling.branches
    texts = inputs.prompt, "" if inputs.negative_prompt is None else inputs.negative_prompt
    fits = all(isinstance(text, str) and len(text) <= MAX_PREVIEW_PROMPT for text in texts)
    if not fits or sample.latent is not None or (tree and len(group) > _MAX_TREE):
        return None, ()
    settings = request.model_dump(include=set(ImageOptions.model_fields), exclude_none=True)
    found = {
        "prompt": inputs.prompt,
        "negative_prompt": inputs.negative_prompt if request.negative_prompt else None,
        "input_images": [image.key for image in inputs.images],
        "settings": settings,
        "lora": [
            {"name": each.name, "version": each.version, "digest": each.digest, "scale": scale}
            for each, scale in answered.versions
        ],
    }
    if isinstance(request, RolloutRequest):
        own = RolloutOptions.model_fields.keys() - ImageOptions.model_fields.keys() - {"branches", "same_noise"}
        found["rollout"] = request.model_dump(include=own, exclude_none=True) | {"window": sample.group.window}
        found["noise"] = {"noise_seeds": [str(sample.noise_seed)]}
        if tree:
            found["noise"] |= {"branches": tree, "seeds": [str(each.seed) for each in group]}
            found["place"] = sample.leaf
    return found, inputs.images


class _Fields(Strict):
    long_fields: ClassVar[tuple[str, ...]] = ("input_images",)

    input_images: FilesByPrompt | None = None
    lora: LoraField = None


class _ImageBody(_Fields, ImageRequest):
    pass


class _RolloutBody(_Fields, RolloutRequest):
    pass


def trying_routes(gateway: Gateway) -> APIRouter:
    routes = APIRouter(route_class=CheckedRoute, include_in_schema=False)

    def as_file(batch: Batch, place: int) -> Response:
        if not (0 <= place < len(batch) and batch.pixels is not None):
            raise InvalidRequestError(f"the reply has no picture at place {place}", "place")
        one = batch[place]
        if one.videos is not None:
            video = to_mp4(one.videos[0], gateway.model_info.profile.constants.get("fps", FPS))
            return Response(video, 200, stamp_headers(one), "video/mp4")
        one.pil()[0].save(file := io.BytesIO(), "png", compress_level=1)
        return Response(file.getvalue(), 200, stamp_headers(one), "image/png")

    async def sample(body: _ImageBody | _RolloutBody, http: Request, place: int) -> Response:
        stack, key = read_stack(body.lora), uuid.uuid4().hex
        reply = await sample_from_files(gateway, body, body.input_images, "input_images", stack, http, key)
        return await asyncio.to_thread(lambda: as_file(reply.batch(), place))

    @routes.post("/live/image")
    async def try_image(body: _ImageBody, http: Request) -> Response:
        return await sample(body, http, 0)

    @routes.post("/live/rollout")
    async def try_rollout(body: _RolloutBody, http: Request, place: int = 0) -> Response:
        return await sample(body, http, place)

    return routes
