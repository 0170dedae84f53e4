"""vLLM-Omni's route that answers with a video."""

import asyncio
import math
import time
from typing import Annotated, Any, ClassVar
from urllib.parse import quote

from fastapi import APIRouter, Body, Request
from fastapi.responses import Response
from pydantic import Field

from rlserve.diffusion.pictures import File
from rlserve.diffusion.request import Count, ImageRequest
from rlserve.diffusion.settings import Profile
from rlserve.errors import InvalidRequestError
from rlserve.serving.gateway import Gateway
from rlserve.serving.http.checked_route import CheckedRoute
from rlserve.serving.http.forms import MULTIPART, FormBody
from rlserve.serving.http.guard import ANY_KEY
from rlserve.serving.http.image_body import THEIR_NAMES, ImageReference, Off, PromptBody
from rlserve.serving.http.images import sample, stamp_headers
from rlserve.serving.http.input_images import UploadedFiles
from rlserve.videos import FPS, MAX_FPS, require_encoder, to_mp4

_MP4: dict[int | str, Any] = {200: {"content": {"video/mp4": {}}, "description": "The video"}}


class VideoBody(PromptBody, FormBody):
    list_fields: ClassVar[tuple[str, ...]] = ("input_reference",)
    object_fields: ClassVar[tuple[str, ...]] = ("lora", "extra_params", "image_reference")
    long_fields: ClassVar[tuple[str, ...]] = ("input_reference", "image_reference", "image_url")

    input_reference: UploadedFiles | None = None
    """A PNG, JPEG or WebP file: the first frame, for a model that starts from an image. A second is the last."""
    image_reference: ImageReference | None = None
    """The same as a data: URL."""
    width: Count | None = None
    height: Count | None = None
    num_frames: Count | None = None
    seconds: int | None = Field(default=None, ge=1, le=3600)
    """From the first frame to the last, so there are seconds × fps + 1."""
    fps: int | None = Field(default=None, ge=1, le=MAX_FPS)
    """How fast the file plays. By default the rate that the model was trained at."""

    # These would change the video, so only the value that asks for nothing is taken.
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
        """The request, and this body's name for each of its fields. Two ways to say one thing must agree."""
        request = self.request()
        names = THEIR_NAMES | {"input_images": "image_reference" if self.image_reference else "input_reference"}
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


def video_routes(gateway: Gateway) -> APIRouter:
    routes = APIRouter(route_class=CheckedRoute)

    @routes.post("/v1/videos/sync", dependencies=ANY_KEY, response_class=Response, responses=_MP4)
    async def video(body: Annotated[VideoBody, Body(media_type=MULTIPART)], http: Request) -> Response:
        """One video as the diffusers pipeline makes it. The headers have its seed and the adapter's version."""
        began = time.monotonic()
        profile = gateway.model_info.profile
        _check_model(body, profile)
        await asyncio.to_thread(require_encoder)
        fps = body.fps or profile.constants.get("fps", FPS)
        request, names = body.video_request(fps)
        batch = await sample(gateway, body, request, http, names)
        assert batch.videos is not None
        data = await asyncio.to_thread(to_mp4, batch.videos[0], fps)
        theirs = {"X-Model": quote(gateway.config.model), "X-Inference-Time-S": f"{time.monotonic() - began:.3f}"}
        return Response(data, 200, stamp_headers(batch) | theirs, "video/mp4")

    return routes


def _check_model(body: VideoBody, profile: Profile) -> None:
    if "frames" not in profile.defaults:
        route = "edits" if profile.min_input_images else "generations"
        raise InvalidRequestError(f"{profile.family} makes images: use POST /v1/images/{route}", "model")
    if profile.min_input_images and not body.files():
        raise InvalidRequestError(f"{profile.family} starts from an image: send input_reference", "input_reference")
    own = profile.constants.get("boundary_ratio")
    if body.boundary_ratio is not None and (own is None or not math.isclose(own, body.boundary_ratio)):
        reason = "has one denoiser, so no boundary_ratio" if own is None else f"has a fixed boundary_ratio of {own}"
        raise InvalidRequestError(f"this {profile.family} {reason}", "boundary_ratio")
