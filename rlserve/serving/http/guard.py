"""What every HTTP request passes through: the key, the limits on its size and time, and one shape for every error."""

import asyncio
import json
import re
import time
from typing import Any, NamedTuple

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rlserve.config import ServeConfig
from rlserve.errors import (
    AuthenticationError,
    BusyError,
    DeadlineError,
    ForbiddenError,
    InvalidRequestError,
    NotFoundError,
    RLServeError,
    TooLargeError,
    explain,
)
from rlserve.protocol.credentials import CALLER_HEADER, CALLER_NAME
from rlserve.protocol.messages import LoraStack
from rlserve.serving.access import Keys, check_site
from rlserve.serving.rpc import log

_MAX_HEAD = 64 << 10  # bytes of URL and headers
_MAX_MESSAGE = 4000  # characters of an error, which may quote the request
_MAX_PAUSE = 60  # seconds in which no part of an unfinished body arrives
_SLOWEST_UPLOAD = 100_000  # bytes a second at which a body may take longer than request_timeout


def error_response(error: RLServeError, scope: Scope, status: int | None = None) -> Response:
    status = status or error.status
    headers = {}
    if isinstance(error, BusyError):
        headers["Retry-After"] = f"{error.retry_after:g}"
    if isinstance(error, AuthenticationError):
        headers["WWW-Authenticate"] = "Bearer"
    if isinstance(error, _UnfinishedBodyError):
        headers["Connection"] = "close"
    reply = error.to_json()
    if len(message := error.message) > _MAX_MESSAGE:  # the end often says what would be right
        message = reply["error"]["message"] = f"{message[: _MAX_MESSAGE // 2]} … {message[-_MAX_MESSAGE // 2 :]}"
    request_id = Headers(scope=scope).get("x-request-id", "")[:200] or None
    line = {"event": "error", "request_id": request_id, "status": status, "path": scope["path"][:500], "error": message}
    (log.error if status >= 500 else log.info)(json.dumps(line))
    return Response(json.dumps(reply), status, headers, "application/json")


class _UnfinishedBodyError(DeadlineError):
    """The rest may never come, so the connection can't carry another request."""


class BodyLimit(NamedTuple):
    nbytes: int
    reason: str


class _LimitedBody:
    """An ASGI `receive` that raises once the body is too large or too slow."""

    def __init__(self, scope: Scope, receive: Receive, config: ServeConfig) -> None:
        self._scope = scope
        self._receive = receive
        self._config = config
        self._began = time.monotonic()
        self._received = 0
        advice = "Send fewer or smaller prompts, images or latents at once, or raise it"
        # A route that takes weights sets its own.
        self.limit = BodyLimit(config.max_body_bytes, f"max_body_bytes is {config.max_body_bytes:,}. {advice}")
        self.needed = True  # until it has ended, or the reply has begun

    def check_size(self, size: int) -> None:
        if size > self.limit.nbytes:
            raise TooLargeError(f"the body is too large; {self.limit.reason}")

    async def __call__(self) -> Message:
        if not self.needed:
            return await self._receive()
        if not self._received:  # FastAPI reads a body before it runs any dependency
            await authorize(Request(self._scope))
        deadline = self._began + self._config.request_timeout + self._received / _SLOWEST_UPLOAD
        try:
            message = await asyncio.wait_for(self._receive(), min(deadline - time.monotonic(), _MAX_PAUSE))
        except asyncio.TimeoutError:
            waited = time.monotonic() - self._began
            raise _UnfinishedBodyError(
                f"waited {waited:.0f} s for the request's body, which is unfinished after {self._received:,} bytes"
            ) from None
        self.needed = message.get("more_body", False)
        self._received += len(message.get("body", b""))
        self.check_size(self._received)
        return message


class _Limits:
    """The middleware that bounds a request's head and body."""

    def __init__(self, app: ASGIApp, config: ServeConfig) -> None:
        self._app = app
        self._config = config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        head = len(scope["path"]) + len(scope["query_string"]) + sum(len(b"".join(each)) for each in scope["headers"])
        if head > _MAX_HEAD:
            error = TooLargeError(f"the URL and headers have {head:,} bytes; the limit is {_MAX_HEAD:,}")
            return await error_response(error, scope)(scope, receive, send)
        body = scope["limited_body"] = _LimitedBody(scope, receive, self._config)

        async def reply(message: Message) -> None:
            body.needed = False
            await send(message)

        await self._app(scope, body, reply)


async def no_key(request: Request) -> None:
    """A route's dependency: anybody may call it."""


async def any_key(request: Request) -> None:
    """A route's dependency: the key that may only generate will do."""
    authorization = request.headers.get("authorization", "").encode("latin-1")
    request.scope["may_manage"] = request.app.state.keys.may_manage(authorization)


async def authorize(request: Request) -> None:
    """Every route's dependency. A route needs the full key, unless it depends on `any_key` or `no_key`."""
    route, state = request.scope.get("route"), request.app.state
    # A browser never adds a key by itself. A load balancer may ask for /health under any name.
    if (state.keys.full is None or state.config.allowed_hosts) and getattr(route, "path", None) != "/health":
        check_site(request.headers, state.config)
    declared = [each.dependency for each in getattr(route, "dependencies", ())]
    if no_key not in declared:
        await any_key(request)
        if not (request.scope["may_manage"] or any_key in declared):
            raise ForbiddenError("this key may only generate")
    request.scope["limited_body"].check_size(int(request.headers.get("content-length", 0)))


NO_KEY = [Depends(no_key)]
ANY_KEY = [Depends(any_key)]


def caller_of(http: Request) -> str:
    """Whose fair part a request takes: the one that its header names, or else that of its address."""
    given = http.headers.get(CALLER_HEADER)
    if given is not None and not re.fullmatch(CALLER_NAME, given):
        raise InvalidRequestError(f"{CALLER_HEADER} takes up to 128 letters, digits, '.', '_' and '-'")
    return given or (http.client.host if http.client else "")


def permitted(stack: LoraStack, http: Request) -> LoraStack:
    if any(member.local_path is not None for member in stack) and not http.scope["may_manage"]:
        raise ForbiddenError("this key may only generate, and a local_path publishes", "lora")
    return stack


def install(app: FastAPI, keys: Keys, config: ServeConfig) -> None:
    """Call it before adding routes."""
    app.state.config = config
    app.state.keys = keys
    app.add_middleware(_Limits, config=config)
    app.router.dependencies.append(Depends(authorize))
    # FastAPI adds its own pages as plain routes, which take no dependency.
    pages = [page for page in app.routes if isinstance(page, Route)]
    app.routes.clear()
    for page in pages:
        app.add_api_route(page.path, page.endpoint, methods=["GET", "HEAD"], include_in_schema=False)

    async def handle(request: Request, error: Any) -> Response:
        if isinstance(error, RequestValidationError):
            error = InvalidRequestError(*explain(each | {"loc": each["loc"][1:]} for each in error.errors()))
        elif isinstance(error, ClientDisconnect):
            error = InvalidRequestError("the connection closed before the body ended")
        elif isinstance(error, HTTPException):
            try:
                await authorize(request)  # a stranger isn't told which routes exist
            except RLServeError as refusal:
                return error_response(refusal, request.scope)
            kind = NotFoundError if error.status_code == 404 else InvalidRequestError
            response = error_response(kind(str(error.detail)), request.scope, error.status_code)
            response.headers.update(error.headers or {})
            return response
        elif not isinstance(error, RLServeError):
            error = RLServeError(f"unexpected {type(error).__name__}: {error}")
        return error_response(error, request.scope)

    for kind in (RLServeError, RequestValidationError, ClientDisconnect, HTTPException, Exception):
        app.add_exception_handler(kind, handle)
