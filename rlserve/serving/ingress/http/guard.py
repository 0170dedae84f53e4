"""What every HTTP request passes through: the key, the limits on its size and time, and one shape for every error."""

from __future__ import annotations

import asyncio
import json
import time
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rlserve.config import MiB, ServeConfig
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
from rlserve.protocol.messages import Lora
from rlserve.serving.ingress.access import Keys
from rlserve.serving.rpc import log

_MAX_HEAD = 64 << 10  # bytes of URL and headers
_MAX_MESSAGE = 4000  # characters of an error, which may quote the request
_MAX_PAUSE = 60  # seconds in which no part of an unfinished body arrives
_SLOWEST_UPLOAD = 100_000  # bytes a second at which a body may take longer than request_timeout

_GENERATING = {
    ("POST", "/v1/images/generations"),
    ("POST", "/v1/images/batches"),
    ("POST", "/v1/rollouts"),
    ("GET", "/v1/models"),
    ("GET", "/v1/service"),
}


def error_response(error: RLServeError, scope: Scope, status: int | None = None) -> Response:
    status, headers = status or error.status, {}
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


class _LimitedBody:
    """An ASGI `receive` that raises once the body is too large or too slow."""

    def __init__(self, receive: Receive, config: ServeConfig, upload: bool) -> None:
        self._receive = receive
        self._setting = "max_adapter_bytes" if upload else "max_body_bytes"
        self._limit = getattr(config, self._setting)
        self._extra = MiB + self._limit // 16 if upload else 0  # an upload's header and config count for little
        self._timeout = config.request_timeout
        self._began = time.monotonic()
        self._received = 0
        self.needed = True  # until it has ended, or the reply has begun

    def check_size(self, size: int) -> None:
        if size > self._limit + self._extra:
            raise TooLargeError(f"the body is too large; {self._setting} is {self._limit:,}")

    async def __call__(self) -> Message:
        if not self.needed:
            return await self._receive()
        deadline = self._began + self._timeout + self._received / _SLOWEST_UPLOAD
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


class Guard:
    def __init__(self, app: ASGIApp, keys: Keys, config: ServeConfig) -> None:
        self._app, self._keys, self._config = app, keys, config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        body = _LimitedBody(
            receive, self._config, upload=scope["method"] == "POST" and path.startswith("/v1/adapters/")
        )
        headers = Headers(scope=scope)
        try:
            head = len(path) + len(scope["query_string"]) + sum(len(key) + len(value) for key, value in headers.raw)
            if head > _MAX_HEAD:
                raise TooLargeError(f"the URL and headers have {head:,} bytes; the limit is {_MAX_HEAD:,}")
            if path != "/health":
                scope["may_manage"] = self._keys.may_manage(headers.get("authorization", "").encode("latin-1"))
                if not (scope["may_manage"] or _generates(scope["method"], path)):
                    raise ForbiddenError("this key may only generate")
            body.check_size(int(headers.get("content-length", 0)))
        except RLServeError as error:
            return await error_response(error, scope)(scope, receive, send)

        async def reply(message: Message) -> None:
            body.needed = False
            await send(message)

        await self._app(scope, body, reply)


def _generates(method: str, path: str) -> bool:
    """An evaluation also looks a version up, and holds it."""
    parts = path.split("/")
    about_one = parts[:3] == ["", "v1", "adapters"] and (parts[4:5] == ["holds"] or (method, len(parts)) == ("GET", 4))
    return about_one or (method, path) in _GENERATING or (method == "GET" and path.startswith("/v1/models/"))


def permitted(lora: Lora | None, http: Request) -> Lora | None:
    if lora and lora.local_path is not None and not http.scope["may_manage"]:
        raise ForbiddenError("this key may only generate, and a local_path publishes", "lora")
    return lora


def install(app: FastAPI, keys: Keys, config: ServeConfig) -> None:
    app.state.config = config
    app.add_middleware(Guard, keys=keys, config=config)

    async def handle(request: Request, error: Any) -> Response:
        if isinstance(error, RequestValidationError):
            error = InvalidRequestError(*explain(each | {"loc": each["loc"][1:]} for each in error.errors()))
        elif isinstance(error, ClientDisconnect):
            error = InvalidRequestError("the connection closed before the body ended")
        elif isinstance(error, HTTPException):
            kind = NotFoundError if error.status_code == 404 else InvalidRequestError
            response = error_response(kind(str(error.detail)), request.scope, error.status_code)
            response.headers.update(error.headers or {})
            return response
        elif not isinstance(error, RLServeError):
            error = RLServeError(f"unexpected {type(error).__name__}: {error}")
        return error_response(error, request.scope)

    for kind in (RLServeError, RequestValidationError, ClientDisconnect, HTTPException, Exception):
        app.add_exception_handler(kind, handle)
