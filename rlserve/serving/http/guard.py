"""What every HTTP request passes through: the key, the body limit, and one shape for every error."""

from __future__ import annotations

import json
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rlserve.config import MiB, ServeConfig
from rlserve.errors import (
    AuthenticationError,
    BusyError,
    ForbiddenError,
    InvalidRequestError,
    NotFoundError,
    RLServeError,
    TooLargeError,
    explain,
)
from rlserve.serving.access import Keys
from rlserve.serving.messages import Lora
from rlserve.serving.rpc import log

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
    request_id = Headers(scope=scope).get("x-request-id")
    line = {"event": "error", "request_id": request_id, "status": status, "path": scope["path"], "error": error.message}
    (log.error if status >= 500 else log.info)(json.dumps(line))
    return Response(json.dumps(error.to_json()), status, headers, "application/json")


class Guard:
    def __init__(self, app: ASGIApp, keys: Keys, config: ServeConfig) -> None:
        self._app, self._keys, self._config = app, keys, config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        upload = scope["method"] == "POST" and path.startswith("/v1/adapters/")
        setting = "max_adapter_bytes" if upload else "max_body_bytes"
        limit = getattr(self._config, setting)
        room = limit + (MiB + limit // 16 if upload else 0)  # an upload's header and config count for little
        too_large = TooLargeError(f"the body is too large; {setting} is {limit:,}")
        headers = Headers(scope=scope)
        try:
            if path != "/health":
                scope["may_manage"] = self._keys.may_manage(headers.get("authorization", "").encode("latin-1"))
                if not (scope["may_manage"] or _generates(scope["method"], path)):
                    raise ForbiddenError("this key may only generate")
            if int(headers.get("content-length", 0)) > room:
                raise too_large
        except RLServeError as error:
            return await error_response(error, scope)(scope, receive, send)

        async def counted() -> Message:
            nonlocal room
            message = await receive()
            if (room := room - len(message.get("body", b""))) < 0:
                raise HTTPException(413, too_large.message)  # FastAPI lets only this kind out of its body parser
            return message

        await self._app(scope, counted, send)


def _generates(method: str, path: str) -> bool:
    """An evaluation also looks a version up, and holds it."""
    parts = path.split("/")
    about_one = parts[:3] == ["", "v1", "adapters"] and (parts[4:5] == ["holds"] or (method, len(parts)) == ("GET", 4))
    return about_one or (method, path) in _GENERATING or (method == "GET" and path.startswith("/v1/models/"))


def permitted(lora: Lora | None, http: Request) -> Lora | None:
    if lora and lora.local_path is not None and not http.scope["may_manage"]:
        raise ForbiddenError("this key may only generate, and a local_path publishes", "lora")
    return lora


def _invalid(error: RequestValidationError) -> InvalidRequestError:
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return InvalidRequestError(f"the body isn't JSON: {first['ctx']['error']}, at character {first['loc'][-1]}")
    if first["loc"] == ("body",) and isinstance(error.body, bytes | None):
        return InvalidRequestError("send a JSON object, with `Content-Type: application/json`")
    return InvalidRequestError(*explain(each | {"loc": each["loc"][1:]} for each in error.errors()))


def install(app: FastAPI, keys: Keys, config: ServeConfig) -> None:
    app.add_middleware(Guard, keys=keys, config=config)

    async def handle(request: Request, error: Any) -> Response:
        if isinstance(error, RequestValidationError):
            error = _invalid(error)
        elif isinstance(error, RecursionError):
            error = InvalidRequestError("the body is nested too deeply")
        elif isinstance(error, HTTPException):
            kind = {404: NotFoundError, 413: TooLargeError}.get(error.status_code, InvalidRequestError)
            response = error_response(kind(str(error.detail)), request.scope, error.status_code)
            response.headers.update(error.headers or {})
            return response
        elif not isinstance(error, RLServeError):
            error = RLServeError(f"unexpected {type(error).__name__}: {error}")
        return error_response(error, request.scope)

    for kind in (RLServeError, RequestValidationError, RecursionError, HTTPException, Exception):
        app.add_exception_handler(kind, handle)
