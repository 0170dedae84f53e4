"""The page's files, which hold no data and need no key, and the routes that it reads, which need the full key."""

import asyncio
import base64
import contextlib
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, FastAPI, Query, Request, Response

from rlserve.diffusion.pictures import encode
from rlserve.errors import GoneError, RLServeError
from rlserve.serving import ray_internals
from rlserve.serving.gateway import Gateway
from rlserve.serving.http.checked_route import CheckedRoute
from rlserve.serving.http.guard import NO_KEY
from rlserve.serving.notices import long_calls
from rlserve.serving.page.record import LiveRecord
from rlserve.serving.page.trying import form_settings, trying_routes
from rlserve.waiting import spawn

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
_QUEUE_PERIOD = 0.25  # seconds between readings of the queue
_STATUS_TIMEOUT = 3.0


def add_page(app: FastAPI, gateway: Gateway) -> None:
    """It records while the application runs, whether or not anybody looks."""
    record = LiveRecord(gateway.config.page_samples)
    about = _about(gateway)

    async def read_queue() -> None:
        while True:
            record.read_queue(gateway.admission.queued["samples"])
            await asyncio.sleep(_QUEUE_PERIOD)

    @contextlib.asynccontextmanager
    async def recording(app: FastAPI) -> AsyncIterator[None]:
        gateway.listeners.append(record.hear)
        reading = spawn(read_queue())
        try:
            yield
        finally:
            reading.cancel()
            gateway.listeners.remove(record.hear)

    routes = APIRouter(route_class=CheckedRoute, lifespan=recording, include_in_schema=False)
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
        """The page has the samples up to the number `after` of the record `known`."""
        reply: dict[str, Any] = {"about": about, "status": None, "status_error": None}
        try:
            reply["status"] = await gateway.status(timeout=_STATUS_TIMEOUT)
        except RLServeError as error:
            reply["status_error"] = error.message
        reply |= record.view(span, after if known == record.id else 0) | {"now": time.time()}
        return Response(json.dumps(reply), headers=_HEADERS, media_type="application/json")

    @routes.get("/live/input")
    async def input_image(key: Annotated[str, Query(max_length=32)]) -> Response:
        if (image := record.input_images.get(key)) is None:
            raise GoneError("the service no longer keeps this sample's input images; choose them yourself")
        return Response(base64.b64decode(await asyncio.to_thread(encode, image.array)), 200, _HEADERS, "image/png")

    app.include_router(routes)
    app.include_router(trying_routes(gateway))
    app.add_api_route("", _add_slash, methods=["GET", "HEAD"], dependencies=NO_KEY, include_in_schema=False)


async def _add_slash(request: Request) -> Response:
    """The bare `route_prefix`. The page's links are relative, and so is this, to work behind any reverse proxy."""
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
        "settings": form_settings(profile),
        "video": "frames" in profile.defaults,
        "negatives": profile.prompted and profile.negatives,
        "min_input_images": profile.min_input_images,
        "max_input_images": profile.max_input_images,
    }
