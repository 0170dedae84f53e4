"""The routes that follow OpenAI's API, with vLLM-Omni's additions."""

import asyncio
import base64
import io
import json
import time
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import PurePath
from typing import Annotated, Any, Literal, cast

from fastapi import APIRouter, Body, Path, Request
from fastapi.responses import JSONResponse, Response
from PIL import Image

from rlserve.diffusion.batch import Batch
from rlserve.diffusion.request import MAX_TEXT, ImageRequest
from rlserve.errors import InvalidRequestError, NotFoundError, RLServeError
from rlserve.protocol import replies
from rlserve.protocol.messages import Lora, LoraStack, read_stack
from rlserve.serving.gateway import Gateway
from rlserve.serving.http import guard
from rlserve.serving.http.checked_route import CheckedRoute
from rlserve.serving.http.forms import MULTIPART
from rlserve.serving.http.image_body import THEIR_NAMES, EditBody, ImageBody, PromptBody
from rlserve.serving.http.input_images import sample_from_files


class StackMember(replies.Stamp):
    scale: float
    step: int | None
    full: bool
    """Whether it is full weights."""


class StampedImages(replies.Images):
    adapters: list[StackMember]
    """Every member of the stack, in order; `lora` is the last."""


_FILES: dict[str, Any] = {kind: {} for kind in ("image/png", "image/jpeg", "image/webp", "application/zip")}
_REPLIES: dict[int | str, Any] = {200: {"model": StampedImages, "content": _FILES}}


def image_routes(gateway: Gateway) -> APIRouter:
    routes = APIRouter(route_class=CheckedRoute)

    @routes.get("/v1/models", dependencies=guard.ANY_KEY)
    async def list_models() -> replies.Models:
        """The base model and every adapter."""
        return {"object": "list", "data": list((await _models(gateway)).values())}

    @routes.get("/v1/models/{model:path}", dependencies=guard.ANY_KEY)
    async def get_model(model: Annotated[str, Path(max_length=MAX_TEXT)]) -> replies.Model:
        """The base model or an adapter. The last part of the base model's id will do, unless an adapter has it."""
        return await _model(gateway, model)

    async def images(body: ImageBody, http: Request, field: str) -> Response:
        profile = gateway.model_info.profile
        if "frames" in profile.defaults:
            raise InvalidRequestError(f"{profile.family} makes videos: use POST /v1/videos/sync", "model")
        if profile.min_input_images and not body.files():
            raise InvalidRequestError(f"{profile.family} edits an image: use POST /v1/images/edits", "model")
        batch = await sample(gateway, body, body.request(), http, THEIR_NAMES | {"input_images": field})
        return await asyncio.to_thread(_reply, batch, body)

    @routes.post("/v1/images/generations", dependencies=guard.ANY_KEY, responses=_REPLIES)
    async def generate(body: ImageBody, http: Request) -> Response:
        """Images as the diffusers pipeline makes them, with the adapter version that made them."""
        return await images(body, http, "input_images")

    @routes.post("/v1/images/edits", dependencies=guard.ANY_KEY, responses=_REPLIES)
    async def edit(body: Annotated[EditBody, Body(media_type=MULTIPART)], http: Request) -> Response:
        """The same from one or several input images, for a model that edits."""
        if not body.files():
            raise InvalidRequestError("image: give the file to edit", "image")
        return await images(body, http, "image" if body.image else "url" if body.url else "images")

    return routes


async def _models(gateway: Gateway) -> dict[str, replies.Model]:
    base = gateway.config.model
    rows = [replies.Model(id=base, object="model", created=0, owned_by="rlserve", parent=None)]
    for each in (await gateway.status())["adapters"]:
        rows.append(rows[0] | {"id": each["name"], "created": int(each["published_at"]), "parent": base})
    return {row["id"]: row for row in rows}


async def _model(gateway: Gateway, model: str) -> replies.Model:
    base = gateway.config.model
    known = await _models(gateway)
    if model not in known and model != PurePath(base).name:
        raise NotFoundError(f"{model!r:.150} is neither the base model, {base}, nor an adapter", "model")
    return known.get(model, known[base])


async def _chosen(gateway: Gateway, body: PromptBody) -> LoraStack:
    base = gateway.config.model
    stack = read_stack(body.lora)
    if body.model is None or body.model == base or any(member.name == body.model for member in stack):
        return stack
    last = stack[-1] if stack else Lora()
    # Any other name alone is an adapter's. Not asking the publisher about it keeps a refusal cheap.
    ambiguous = body.model == PurePath(base).name or last.name or last.local_path
    if ambiguous and (await _model(gateway, body.model))["parent"] is None:
        return stack
    if last.name not in (None, body.model):
        raise InvalidRequestError(f"model names the adapter {body.model!r} and lora {last.name!r}", "model")
    return (*stack[:-1], last.model_copy(update={"name": body.model}))


async def sample(
    gateway: Gateway, body: PromptBody, request: ImageRequest, http: Request, names: Mapping[str, str]
) -> Batch:
    """`names` gives the body's name for each of the request's fields, `input_images` among them."""
    stack = await _chosen(gateway, body)
    files = [body.files()] if body.files() else None
    try:
        reply = await sample_from_files(gateway, request, files, names["input_images"], stack, http, uuid.uuid4().hex)
    except RLServeError as error:
        if isinstance(error, NotFoundError | InvalidRequestError) and body.model and body.model != gateway.config.model:
            await _model(gateway, body.model)  # says so, if the model is what is unknown
        error.param = names.get(error.param or "", error.param)
        raise
    return await asyncio.to_thread(reply.batch)


def stamp_headers(batch: Batch) -> dict[str, str]:
    """For a reply that is a file: the first sample's seed, and the versions unless it is the base model."""
    about = {"Seed": int(batch.seeds[0]), "Lora": batch.name, "Version": batch.version, "Digest": batch.digest}
    if batch.adapters:
        about["Adapters"] = json.dumps(_members(batch), separators=(",", ":"))
    return {f"X-Rlserve-{key}": str(value) for key, value in about.items() if value is not None}


def _members(batch: Batch) -> list[StackMember]:
    return [cast(StackMember, each._asdict()) for each in batch.adapters]


def _reply(batch: Batch, body: ImageBody) -> Response:
    kind: Literal["png", "jpeg", "webp"] = "jpeg" if body.output_format == "jpg" else body.output_format or "png"
    files = [_encode(image, kind, body.output_compression) for image in batch.pil()]
    seeds = batch.seeds.tolist()
    stamp: replies.Stamp | None = None
    if batch.name and batch.version and batch.digest:
        stamp = {"name": batch.name, "version": batch.version, "digest": batch.digest}
    if body.response_format == "file":
        return _download(files, kind, body.output_format or kind, stamp_headers(batch))
    pairs = zip(files, seeds, strict=True)
    pictures = [replies.Picture(b64_json=base64.b64encode(data).decode(), seed=seed) for data, seed in pairs]
    size = f"{batch.settings.width}x{batch.settings.height}"
    reply = replies.Images(created=int(time.time()), data=pictures, output_format=kind, size=size, lora=stamp)
    return JSONResponse(reply | {"adapters": _members(batch)})


def _download(files: list[bytes], kind: str, suffix: str, headers: dict[str, str]) -> Response:
    def attachment(content: bytes, media_type: str, name: str) -> Response:
        return Response(content, 200, headers | {"Content-Disposition": f'attachment; filename="{name}"'}, media_type)

    if len(files) == 1:
        return attachment(files[0], f"image/{kind}", f"image.{suffix}")
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as zipped:
        for i, data in enumerate(files):
            zipped.writestr(f"image_{i}.{suffix}", data)
    return attachment(archive.getvalue(), "application/zip", "images.zip")


def _encode(image: Image.Image, kind: str, compression: int | None) -> bytes:
    quality = 100 if compression is None else compression
    image.save(file := io.BytesIO(), kind, quality=quality, compress_level=1 + round(8 * (100 - quality) / 100))
    return file.getvalue()
