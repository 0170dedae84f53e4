"""The routes that follow OpenAI's API, with vLLM-Omni's additions and its route for videos.

Each field that their clients send is either honoured, or accepted because it changes nothing, or refused.
"""

import asyncio
import base64
import io
import json
import math
import time
import zipfile
from collections.abc import Mapping
from pathlib import PurePath
from typing import Annotated, Any, ClassVar, Literal, cast
from urllib.parse import quote

from fastapi import APIRouter, Body, Path, Request
from fastapi.responses import JSONResponse, Response
from PIL import Image
from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from rlserve.config import MAX_LENGTH, Strict, parse
from rlserve.diffusion.batch import Batch
from rlserve.diffusion.pictures import File
from rlserve.diffusion.request import MAX_SEED, MAX_TEXT, Count, ImageRequest, PromptText, Text
from rlserve.diffusion.settings import Profile, options
from rlserve.errors import InvalidRequestError, NotFoundError, RLServeError
from rlserve.protocol import replies
from rlserve.protocol.messages import Lora, LoraField, LoraStack, read_stack
from rlserve.serving.gateway import Gateway
from rlserve.serving.http.bodies import MULTIPART, FormBody
from rlserve.serving.http.guard import ANY_KEY
from rlserve.serving.http.sampling import Base64File, UploadedFiles, sample_from_files
from rlserve.videos import FPS, MAX_FPS, require_encoder, to_mp4

_EXAMPLE: Any = {"prompt": "a red fox", "seed": 0, "num_inference_steps": 8, "lora": {"name": "policy"}}
_Options: Any = options(without=("height", "width", "steps"))  # those are size and num_inference_steps here
_SAME_NAME = {"n", "negative_prompt", *_Options.model_fields}
_THEIR_NAMES = {"prompts": "prompt", "steps": "num_inference_steps", "width": "size", "height": "size"}
_LIST = Field(max_length=MAX_LENGTH, fail_fast=True)


def _no_mask(value: Any) -> None:
    if value is not None:
        raise ValueError("no model here takes a mask: leave it out, and say in the prompt what to change")


Off = Annotated[Literal[False], BeforeValidator(lambda value: False if value in ("false", "False", "0") else value)]
NoMask = Annotated[None, BeforeValidator(_no_mask)]


class ExtraParams(Strict):
    """Those of vLLM-Omni's settings for single models that have a meaning here."""

    flow_shift: float | None = None
    max_sequence_length: Count | None = None


class ImageReference(Strict):
    image_url: Base64File
    """A data: URL. The service fetches no other."""


class PromptBody(_Options):
    """The fields that images and videos have in common."""

    prompt: PromptText
    """An unconditional model ignores it."""
    model: Text | None = None
    """The base model's id, or an adapter's name."""
    lora: LoraField = Lora()
    """A list is a stack, and null the base model. If absent, the start-up adapter where there is one."""
    size: Text | None = None
    """WIDTHxHEIGHT, or auto for what the pipeline would choose."""
    seed: int | None = Field(default=None, ge=-MAX_SEED - 1, le=MAX_SEED)
    """Image i uses seed + i. Random if absent."""
    negative_prompt: PromptText | None = Field(default=None, description="What guidance steers away from.")
    num_inference_steps: int | None = Field(default=None, ge=1, le=200, description="Denoising steps.")
    extra_params: ExtraParams | None = Field(default=None, description="vLLM-Omni's further settings.")
    user: Text | None = None
    """It changes nothing."""

    @model_validator(mode="before")
    @classmethod
    def _without_unset(cls, body: Any) -> Any:
        """Clients send null for the fields of models that aren't served here, such as `style` and `layers`."""
        if not isinstance(body, dict):
            return body
        return {key: value for key, value in body.items() if value is not None or key in cls.model_fields}

    @field_validator("output_format", "size", mode="before", check_fields=False)
    @classmethod
    def _lower_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    def files(self) -> list[File]:
        """The input images."""
        return []

    def request(self) -> ImageRequest:
        """The request without its input images, which are decoded later."""
        values = self.model_dump(include=_SAME_NAME, exclude_none=True)
        for key, value in (self.extra_params or ExtraParams()).model_dump(exclude_none=True).items():
            if values.setdefault(key, value) != value:
                raise InvalidRequestError(f"{key} is given twice: {values[key]} and {value}", "extra_params")
        if self.size not in (None, "", "auto"):
            try:
                values["width"], values["height"] = map(int, str(self.size).split("x"))
            except ValueError:
                raise InvalidRequestError("size must be WIDTHxHEIGHT, such as 512x512, or auto", "size") from None
        if self.seed is not None:
            # Torch's CPU generator reads the low 32 bits, so this is the image that a negative seed gives there.
            values["seed"] = self.seed % 2**32 if self.seed < 0 else self.seed
        try:
            return parse(ImageRequest, {"prompts": [self.prompt], "steps": self.num_inference_steps, **values})
        except InvalidRequestError as error:
            error.param = _THEIR_NAMES.get(error.param or "", error.param)
            raise


class ImageBody(PromptBody):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    n: int | None = Field(default=None, ge=1, le=10, description="How many images to make.")
    response_format: Literal["b64_json", "file"] | None = None
    """file gives the image itself, or a zip of several."""
    output_format: Literal["png", "jpeg", "jpg", "webp"] | None = Field(default=None, description="By default png.")
    output_compression: int | None = Field(default=None, ge=0, le=100)
    """The quality of a JPEG or WebP; by default 100. A PNG stays lossless, and lower is smaller and slower."""

    # These change no image.
    safety_identifier: Text | None = None
    moderation: Literal["auto", "low"] | None = None
    return_stage_metrics: bool | None = None
    vae_use_slicing: bool | None = None

    # These would change the image, so each accepts only the value that leaves it as it is.
    generator_device: Literal["cpu"] | None = None
    quality: Literal["auto", "standard"] | None = None
    background: Literal["auto", "opaque"] | None = None
    vae_use_tiling: Off | None = None
    stream: Off | None = None
    partial_images: int | None = Field(default=None, ge=0, le=0)


class EditBody(ImageBody, FormBody):
    list_fields: ClassVar[tuple[str, ...]] = ("image", "url")
    object_fields: ClassVar[tuple[str, ...]] = ("lora", "extra_params")
    long_fields: ClassVar[tuple[str, ...]] = ("image", "url", "images", "mask")

    image: UploadedFiles | None = None
    """PNG, JPEG or WebP files. Also spelt image[]."""
    url: Annotated[list[Base64File], _LIST] | None = None
    """Further images as data: URLs. The service fetches no other URL."""
    images: Annotated[list[ImageReference], _LIST] | None = None
    """The same, as OpenAI's client sends them in a JSON body."""
    mask: NoMask = None
    mask_image: NoMask = None
    store: Off | None = None

    def files(self) -> list[File]:
        return [*(self.image or ()), *(self.url or ()), *(each.image_url for each in self.images or ())]


class VideoBody(PromptBody, FormBody):
    list_fields: ClassVar[tuple[str, ...]] = ("input_reference",)
    object_fields: ClassVar[tuple[str, ...]] = ("lora", "extra_params", "image_reference")
    long_fields: ClassVar[tuple[str, ...]] = ("input_reference", "image_reference", "image_url")

    input_reference: UploadedFiles | None = None
    """A PNG, JPEG or WebP file: the first frame, for a model that starts from an image. A second is the last."""
    image_reference: ImageReference | None = None
    """The same as a data: URL."""
    width: Count | None = Field(default=None, description="The width in pixels.")
    height: Count | None = Field(default=None, description="The height in pixels.")
    num_frames: Count | None = Field(default=None, description="The frames of the video.")
    seconds: int | None = Field(default=None, ge=1, le=3600)
    """From the first frame to the last, so there are seconds × fps + 1."""
    fps: int | None = Field(default=None, ge=1, le=MAX_FPS)
    """How fast the file plays. By default the rate that the model was trained at."""

    # These would change the video, so each accepts only the value that leaves it as it is.
    boundary_ratio: float | None = None
    """The model's own."""
    generate_sound: Off | None = None
    enable_frame_interpolation: Off | None = None

    def files(self) -> list[File]:
        if self.image_reference is None:
            return self.input_reference or []
        if self.input_reference is not None:
            raise InvalidRequestError("give input_reference or image_reference, not both", "image_reference")
        return [self.image_reference.image_url]

    def video_request(self, fps: int) -> tuple[ImageRequest, dict[str, str]]:
        """The request, and this body's name for each of its fields. Fields that set the same thing must agree."""
        request = self.request()
        names = _THEIR_NAMES | {"input_images": "image_reference" if self.image_reference else "input_reference"}
        for name, field, value in [
            ("width", "width", self.width),
            ("height", "height", self.height),
            ("num_frames", "frames", self.num_frames),
            ("seconds", "frames", self.seconds and self.seconds * fps + 1),
        ]:
            if value is None:
                continue
            if (before := getattr(request, field)) not in (None, value):
                other = names.get(field, field)
                raise InvalidRequestError(f"{name} makes {field} {value}, but {other} makes it {before}", name)
            request = request.model_copy(update={field: value})
            names[field] = name
        return request, names


_FILES: dict[str, Any] = {kind: {} for kind in ("image/png", "image/jpeg", "image/webp", "application/zip")}
_REPLIES: dict[int | str, Any] = {200: {"model": replies.Images, "content": _FILES}}
_MP4: dict[int | str, Any] = {200: {"content": {"video/mp4": {}}, "description": "The video"}}


def add_openai_routes(routes: APIRouter, gateway: Gateway) -> None:
    @routes.get("/v1/models", dependencies=ANY_KEY)
    async def list_models() -> replies.Models:
        """The base model and every adapter."""
        return {"object": "list", "data": list((await _models(gateway)).values())}

    @routes.get("/v1/models/{model:path}", dependencies=ANY_KEY)
    async def get_model(model: Annotated[str, Path(max_length=MAX_TEXT)]) -> replies.Model:
        """The base model or an adapter. The last part of the base model's id will do, unless an adapter has it."""
        return await _model(gateway, model)

    async def images(body: ImageBody, http: Request, field: str) -> Response:
        profile = gateway.model_info.profile
        if "frames" in profile.defaults:
            raise InvalidRequestError(f"{profile.family} makes videos: use POST /v1/videos/sync", "model")
        if profile.min_input_images and not body.files():
            raise InvalidRequestError(f"{profile.family} edits an image: use POST /v1/images/edits", "model")
        batch = await _sample(gateway, body, body.request(), http, _THEIR_NAMES | {"input_images": field})
        return await asyncio.to_thread(_reply, batch, body)

    @routes.post("/v1/images/generations", dependencies=ANY_KEY, responses=_REPLIES)
    async def generate(body: ImageBody, http: Request) -> Response:
        """Images as the diffusers pipeline makes them, with the adapter version that made them."""
        return await images(body, http, "input_images")

    @routes.post("/v1/images/edits", dependencies=ANY_KEY, responses=_REPLIES)
    async def edit(body: Annotated[EditBody, Body(media_type=MULTIPART)], http: Request) -> Response:
        """The same from one or several input images, for a model that edits."""
        if not body.files():
            raise InvalidRequestError("image: give the file to edit", "image")
        return await images(body, http, "image" if body.image else "url" if body.url else "images")

    @routes.post("/v1/videos/sync", dependencies=ANY_KEY, response_class=Response, responses=_MP4)
    async def video(body: Annotated[VideoBody, Body(media_type=MULTIPART)], http: Request) -> Response:
        """One video as the diffusers pipeline makes it. The headers have its seed and the adapter's version."""
        began = time.monotonic()
        profile = gateway.model_info.profile
        _check_video_model(body, profile)
        await asyncio.to_thread(require_encoder)
        fps = body.fps or profile.constants.get("fps", FPS)
        request, names = body.video_request(fps)
        batch = await _sample(gateway, body, request, http, names)
        assert batch.videos is not None
        data = await asyncio.to_thread(to_mp4, batch.videos[0], fps)
        theirs = {"X-Model": quote(gateway.config.model), "X-Inference-Time-S": f"{time.monotonic() - began:.3f}"}
        return Response(data, 200, stamp_headers(batch) | theirs, "video/mp4")


def _check_video_model(body: VideoBody, profile: Profile) -> None:
    if "frames" not in profile.defaults:
        route = "edits" if profile.min_input_images else "generations"
        raise InvalidRequestError(f"{profile.family} makes images: use POST /v1/images/{route}", "model")
    if profile.min_input_images and not body.files():
        raise InvalidRequestError(f"{profile.family} starts from an image: send input_reference", "input_reference")
    own = profile.constants.get("boundary_ratio")
    if body.boundary_ratio is not None and (own is None or not math.isclose(own, body.boundary_ratio)):
        reason = "has one denoiser, so no boundary_ratio" if own is None else f"has a fixed boundary_ratio of {own}"
        raise InvalidRequestError(f"this {profile.family} {reason}", "boundary_ratio")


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


async def _chosen_stack(gateway: Gateway, body: PromptBody) -> LoraStack:
    """The body's `lora`, joined with its `model`, which may name an adapter too."""
    base = gateway.config.model
    stack = read_stack(body.lora)
    if body.model is None or body.model == base or any(member.name == body.model for member in stack):
        return stack
    last = stack[-1] if stack else Lora()
    # Ask the publisher only where the name may mean the base model. So a request that is refused stays cheap.
    ambiguous = body.model == PurePath(base).name or last.name or last.local_path
    if ambiguous and (await _model(gateway, body.model))["parent"] is None:
        return stack
    if last.name not in (None, body.model):
        raise InvalidRequestError(f"model names the adapter {body.model!r} and lora {last.name!r}", "model")
    return (*stack[:-1], last.model_copy(update={"name": body.model}))


async def _sample(
    gateway: Gateway, body: PromptBody, request: ImageRequest, http: Request, names: Mapping[str, str]
) -> Batch:
    """`names` gives the body's name for each of the request's fields, `input_images` among them."""
    stack = await _chosen_stack(gateway, body)
    files = [body.files()] if body.files() else None
    try:
        reply = await sample_from_files(gateway, request, files, names["input_images"], stack, http)
    except RLServeError as error:
        if isinstance(error, NotFoundError | InvalidRequestError) and body.model and body.model != gateway.config.model:
            await _model(gateway, body.model)  # raises a clearer error if the model is unknown
        error.param = names.get(error.param or "", error.param)
        raise
    return await asyncio.to_thread(reply.batch)


def stamp_headers(batch: Batch) -> dict[str, str]:
    """The headers of a reply that is a file: the first sample's seed, and any versions that made it."""
    about = {"Seed": int(batch.seeds[0]), "Lora": batch.name, "Version": batch.version, "Digest": batch.digest}
    if batch.adapters:
        about["Adapters"] = json.dumps(_members(batch), separators=(",", ":"))
    return {f"X-Rlserve-{key}": str(value) for key, value in about.items() if value is not None}


def _members(batch: Batch) -> list[replies.StackMember]:
    return [cast(replies.StackMember, each._asdict()) for each in batch.adapters]


def _reply(batch: Batch, body: ImageBody) -> Response:
    kind: Literal["png", "jpeg", "webp"] = "jpeg" if body.output_format == "jpg" else body.output_format or "png"
    files = [encode_image(image, kind, body.output_compression) for image in batch.pil()]
    stamp: replies.Stamp | None = None
    if batch.name and batch.version and batch.digest:
        stamp = {"name": batch.name, "version": batch.version, "digest": batch.digest}
    if body.response_format == "file":
        return _download(files, kind, body.output_format or kind, stamp_headers(batch))
    pairs = zip(files, batch.seeds.tolist(), strict=True)
    pictures = [replies.Picture(b64_json=base64.b64encode(data).decode(), seed=seed) for data, seed in pairs]
    size = f"{batch.settings.width}x{batch.settings.height}"
    reply = replies.Images(
        created=int(time.time()), data=pictures, output_format=kind, size=size, lora=stamp, adapters=_members(batch)
    )
    return JSONResponse(reply)


def _download(files: list[bytes], kind: str, suffix: str, headers: dict[str, str]) -> Response:
    content, media_type, name = files[0], f"image/{kind}", f"image.{suffix}"
    if len(files) > 1:
        with zipfile.ZipFile(archive := io.BytesIO(), "w") as zipped:
            for i, data in enumerate(files):
                zipped.writestr(f"image_{i}.{suffix}", data)
        content, media_type, name = archive.getvalue(), "application/zip", "images.zip"
    return Response(content, 200, headers | {"Content-Disposition": f'attachment; filename="{name}"'}, media_type)


def encode_image(image: Image.Image, kind: str, compression: int | None = None) -> bytes:
    quality = 100 if compression is None else compression
    image.save(file := io.BytesIO(), kind, quality=quality, compress_level=1 + round(8 * (100 - quality) / 100))
    return file.getvalue()
