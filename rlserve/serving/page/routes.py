"""The page's routes: its files, which hold no data and need no key, and the rest, which need the full key.

The page reads the service's status and the gateway's record. Its form samples, and gets a picture as the reply.
"""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin
from urllib.parse import quote

from fastapi import APIRouter, FastAPI, Query, Request, Response

from rlserve.diffusion.batch import Batch
from rlserve.diffusion.settings import ImageOptions, Profile
from rlserve.errors import InvalidRequestError, RLServeError
from rlserve.serving import ray_internals
from rlserve.serving.gateway import Gateway
from rlserve.serving.http.bodies import CheckedRoute
from rlserve.serving.http.guard import NO_KEY
from rlserve.serving.http.openai import encode_image, stamp_headers
from rlserve.serving.http.sampling import ImageBatchBody, RolloutBody, sample_body
from rlserve.serving.notices import long_calls
from rlserve.videos import FPS, to_mp4

_FILES = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' data: blob:; "
    "media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_STATUS_TIMEOUT = 3.0


def add_page(app: FastAPI, gateway: Gateway) -> None:
    about = _about(gateway)
    routes = APIRouter(route_class=CheckedRoute, include_in_schema=False)
    for file in _FILES.iterdir():
        if file.suffix in _TYPES:
            path = "/" if file.name == "index.html" else f"/live/{file.name}"
            routes.add_api_route(path, _serving(file), methods=["GET", "HEAD"], dependencies=NO_KEY)

    @routes.get("/live/state")
    async def state(
        span: Literal["5m", "1h", "24h"] = "5m",
        known: Annotated[str, Query(max_length=32)] = "",
        after: int = 0,
    ) -> Response:
        """The page already has the samples up to number `after` of the record whose id is `known`."""
        reply: dict[str, Any] = {"about": about, "status": None, "status_error": None}
        try:
            reply["status"] = await gateway.status(timeout=_STATUS_TIMEOUT)
        except RLServeError as error:
            reply["status_error"] = error.message
        reply |= gateway.record.view(span, after if known == gateway.record.id else 0) | {"now": time.time()}
        return Response(json.dumps(reply), headers=_HEADERS, media_type="application/json")

    async def picture(body: ImageBatchBody | RolloutBody, http: Request, place: int) -> Response:
        reply = await sample_body(gateway, body, http)
        return await asyncio.to_thread(lambda: _as_file(reply.batch(), place, gateway.model_info.profile))

    @routes.post("/live/image")
    async def try_image(body: ImageBatchBody, http: Request) -> Response:
        return await picture(body, http, 0)

    @routes.post("/live/rollout")
    async def try_rollout(body: RolloutBody, http: Request, place: int = 0) -> Response:
        return await picture(body, http, place)

    app.include_router(routes)
    app.add_api_route("", _add_slash, methods=["GET", "HEAD"], dependencies=NO_KEY, include_in_schema=False)


async def _add_slash(request: Request) -> Response:
    """Redirects the bare `route_prefix`, since the page's links are relative. A relative Location suits any proxy."""
    return Response(status_code=307, headers={"Location": f"./{quote(request.scope['path'].rpartition('/')[2])}/"})


def _serving(file: Path) -> Callable[[], Awaitable[Response]]:
    content = file.read_bytes()

    async def page_file() -> Response:
        return Response(content, headers=_HEADERS, media_type=_TYPES[file.suffix])

    return page_file


def _about(gateway: Gateway) -> dict[str, Any]:
    """What doesn't change while the service runs."""
    config = gateway.config
    profile = gateway.model_info.profile
    return {
        "name": config.name,
        "long_calls": long_calls(config),
        "model": config.model,
        "dashboard": ray_internals.dashboard_url(),
        "page_samples": config.page_samples,
        "request_timeout": config.request_timeout,
        "rewards": list(config.rewards),
        "settings": _form_settings(profile),
        "video": "frames" in profile.defaults,
        "negatives": profile.prompted and profile.negatives,
        "min_input_images": profile.min_input_images,
        "max_input_images": profile.max_input_images,
    }


def _form_settings(profile: Profile) -> list[dict[str, Any]]:
    """Every setting of an image that the model takes, with its default, and its choices unless it is a number."""

    def choices(annotation: Any) -> list[Any]:
        kind = get_args(annotation)[0]
        return [True, False] if kind is bool else list(get_args(kind)) if get_origin(kind) is Literal else []

    return [
        {"name": name, "usual": profile.defaults[name], "choices": choices(field.annotation)}
        for name, field in ImageOptions.model_fields.items()
        if name in profile.defaults
    ]


def _as_file(batch: Batch, place: int, profile: Profile) -> Response:
    if not (0 <= place < len(batch) and batch.pixels is not None):
        raise InvalidRequestError(f"the reply has no picture at place {place}", "place")
    one = batch[place]
    if one.videos is not None:
        return Response(to_mp4(one.videos[0], profile.constants.get("fps", FPS)), 200, stamp_headers(one), "video/mp4")
    return Response(encode_image(one.pil()[0], "png"), 200, stamp_headers(one), "image/png")
