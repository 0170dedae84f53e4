"""What every HTTP request passes through: who may call, the limits on its size and time, and one shape for errors.

A caller needs an API key, of which the deployments only ever see hashes. A service that has no key refuses what a
foreign web page could make a browser send.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import hmac
import ipaddress
import json
import os
import re
import socket
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rlserve import errors
from rlserve.config import KEY_VARIABLES, MiB, ServeConfig
from rlserve.protocol.credentials import CALLER_HEADER, CALLER_NAME, is_loopback
from rlserve.serving.admission import Admission
from rlserve.serving.rpc import log

_MAX_HEAD = 64 << 10  # bytes of URL and headers
_MAX_MESSAGE = 4000  # characters of an error, which may quote the request
_MAX_PAUSE = 60  # seconds that an unfinished body may go without a new part
_SLOWEST_UPLOAD = 100_000  # bytes a second: a body that arrives this fast may take longer than request_timeout
_LARGE_REPLY = MiB  # a smaller reply fits in the socket's own buffers
_SECONDS_TO_READ = 30  # what a caller gets to read a large reply, plus one second for each MiB
# No public DNS server answers for these names, so no foreign page can be served under them.
_OWN_NAMES = ("localhost", "*.localhost", "*.internal")
_NETWORK_NAMES = ("*.local", "*.svc")  # these, and names without a dot, are only as safe as the local network
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+?)\.?)(?::[0-9]{1,5})?")


@dataclass(frozen=True, repr=False)
class Keys:
    """The SHA-256 of the full key, and of the key that may only generate."""

    full: bytes | None
    generate: bytes | None

    @classmethod
    def of(cls, config: ServeConfig) -> Keys:
        keys = {
            name: given.get_secret_value() if (given := getattr(config, name)) else os.environ.get(variable) or None
            for name, variable in KEY_VARIABLES.items()
        }
        for name, key in keys.items():
            if key and not (key.isascii() and key.isprintable() and key == key.strip()):
                raise errors.ConfigError(f"{name} must be printable ASCII, with no space at either end", name)
        if keys["generate_key"] and keys["api_key"] in (None, keys["generate_key"]):
            raise errors.ConfigError(
                "generate_key needs an api_key, and a different one, to guard the rest", "generate_key"
            )
        return cls(*(hashlib.sha256(key.encode()).digest() if key else None for key in keys.values()))

    def may_manage(self, authorization: bytes) -> bool:
        """True for the full key, False for the one that may only generate. Anything else is refused."""
        if self.full is None:
            return True
        scheme, _, token = authorization.partition(b" ")
        given = hashlib.sha256(token.strip()).digest()
        full = hmac.compare_digest(given, self.full)
        generate = hmac.compare_digest(given, self.generate or b"")
        if scheme.lower() != b"bearer" or not (full or generate):
            raise errors.AuthenticationError("the API key is missing or wrong: send `Authorization: Bearer KEY`")
        return full


def check_exposure(host: str, config: ServeConfig, keys: Keys) -> None:
    if not (is_loopback(host) or keys.full or config.allow_unauthenticated):
        raise errors.ConfigError(
            f"listening on {host} would let anyone who reaches it replace adapters: "
            "set RLSERVE_API_KEY, or allow_unauthenticated if that is meant",
            "host",
        )


def install(app: FastAPI, keys: Keys, config: ServeConfig, admission: Admission) -> None:
    """Guards every route of the application. Call it before adding any."""
    app.state.config = config
    app.state.keys = keys
    app.add_middleware(_Limits, config=config, admission=admission)
    app.router.dependencies.append(Depends(authorize))
    # FastAPI adds its own pages as plain routes, which take no dependency.
    pages = [page for page in app.routes if isinstance(page, Route)]
    app.routes.clear()
    for page in pages:
        app.add_api_route(page.path, page.endpoint, methods=["GET", "HEAD"], include_in_schema=False)

    async def handle(request: Request, error: Any) -> Response:
        if isinstance(error, RequestValidationError):
            error = errors.InvalidRequestError(
                *errors.explain(each | {"loc": each["loc"][1:]} for each in error.errors())
            )
        elif isinstance(error, ClientDisconnect):
            error = errors.InvalidRequestError("the connection closed before the body ended")
        elif isinstance(error, HTTPException):
            try:
                await authorize(request)  # a stranger isn't told which routes exist
            except errors.RLServeError as refusal:
                return error_response(refusal, request.scope)
            kind = errors.NotFoundError if error.status_code == 404 else errors.InvalidRequestError
            response = error_response(kind(str(error.detail)), request.scope, error.status_code)
            response.headers.update(error.headers or {})
            return response
        elif not isinstance(error, errors.RLServeError):
            error = errors.RLServeError(f"unexpected {type(error).__name__}: {error}")
        return error_response(error, request.scope)

    for kind in (errors.RLServeError, RequestValidationError, ClientDisconnect, HTTPException, Exception):
        app.add_exception_handler(kind, handle)


@dataclass(frozen=True)
class Rules:
    """What `authorize` asks of a route's requests. A route overrides these defaults with `Depends(Rules(...))`."""

    key: Literal["full", "any", "none"] = "full"  # "any" also takes the key that may only generate
    body_limit: tuple[int, str] | None = None  # bytes in place of max_body_bytes, and the reason to give

    async def __call__(self) -> None:
        """Does nothing, but a dependency must be callable."""


NO_KEY = [Depends(Rules(key="none"))]
ANY_KEY = [Depends(Rules(key="any"))]


def _rules_of(request: Request) -> Rules:
    declared = (each.dependency for each in getattr(request.scope.get("route"), "dependencies", ()))
    return next((each for each in declared if isinstance(each, Rules)), Rules())


async def authorize(request: Request) -> None:
    """Every route's dependency. It checks the request's site, its key and the size that it announces."""
    route, state = request.scope.get("route"), request.app.state
    # A key keeps foreign pages out, since no browser adds one. A load balancer may ask for /health under any name.
    if (state.keys.full is None or state.config.allowed_hosts) and getattr(route, "path", None) != "/health":
        _check_site(request.headers, state.config)
    if (key := _rules_of(request).key) != "none":
        authorization = request.headers.get("authorization", "").encode("latin-1")
        request.scope["may_manage"] = state.keys.may_manage(authorization)
        if key == "full" and not request.scope["may_manage"]:
            raise errors.ForbiddenError("this key may only generate")
    _check_size(request, int(request.headers.get("content-length", 0)))


def _check_size(request: Request, size: int) -> None:
    usual = request.app.state.config.max_body_bytes
    advice = "Send fewer or smaller prompts, images or latents at once, or raise it"
    most, reason = _rules_of(request).body_limit or (usual, f"max_body_bytes is {usual:,}. {advice}")
    if size > most:
        raise errors.TooLargeError(f"the body is too large; {reason}")


def caller_of(http: Request) -> str:
    """The caller that a request counts for: the one that its header names, or else its address."""
    given = http.headers.get(CALLER_HEADER)
    if given is not None and not re.fullmatch(CALLER_NAME, given):
        raise errors.InvalidRequestError(f"{CALLER_HEADER} takes up to 128 letters, digits, '.', '_' and '-'")
    return given or (http.client.host if http.client else "")


def error_response(error: errors.RLServeError, scope: Scope, status: int | None = None) -> Response:
    status = status or error.status
    headers = {}
    if isinstance(error, errors.BusyError):
        headers["Retry-After"] = f"{error.retry_after:g}"
    if isinstance(error, errors.AuthenticationError):
        headers["WWW-Authenticate"] = "Bearer"
    if isinstance(error, _UnfinishedBodyError):
        headers["Connection"] = "close"
    reply = error.to_json()
    if len(message := error.message) > _MAX_MESSAGE:  # keep the end too, which often says what would be right
        message = reply["error"]["message"] = f"{message[: _MAX_MESSAGE // 2]} … {message[-_MAX_MESSAGE // 2 :]}"
    request_id = Headers(scope=scope).get("x-request-id", "")[:200] or None
    line = {"event": "error", "request_id": request_id, "status": status, "path": scope["path"][:500], "error": message}
    (log.error if status >= 500 else log.info)(json.dumps(line))
    return Response(json.dumps(reply), status, headers, "application/json")


def _check_site(headers: Mapping[str, str], config: ServeConfig) -> None:
    """Refuses what a foreign web page can make a browser send to a service that has no key.

    Such a page can post a form, which then has its `Origin`. It can also point its own DNS name at this machine and
    read the replies, and that name is then in `Host`. Any port will do there, since ports get forwarded.
    """
    host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
    if not _is_own(_host_name(host), config):
        raise errors.ForbiddenError(f"this service doesn't answer to the name {host!r:.150}: add it to allowed_hosts")
    # Only a browser can set Sec-Fetch-Site, and it stays true behind a proxy that replaces Host.
    if origin is None or headers.get("sec-fetch-site") == "same-origin":
        return
    site = origin.lower().partition("://")[2]
    if site != host and not _matches(_host_name(site), config.allowed_hosts):
        raise errors.ForbiddenError(
            f"a page from {origin!r:.150} may not call this service. If it is a proxy, add its name to allowed_hosts"
        )


def _host_name(authority: str) -> str:
    """The host without its port, or "" if it is malformed."""
    found = _AUTHORITY.fullmatch(authority)
    return found[1] or found[2] if found else ""


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return bool(name) and any(fnmatchcase(name, pattern.lower()) for pattern in patterns)


def _is_own(name: str, config: ServeConfig) -> bool:
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(name)
        return True
    if config.allow_unauthenticated and ((name and "." not in name) or _matches(name, _NETWORK_NAMES)):
        return True
    return _matches(name, (*_OWN_NAMES, socket.gethostname(), config.host, *config.allowed_hosts))


class _UnfinishedBodyError(errors.DeadlineError):
    """The rest of the body may never come, so the connection can't carry another request."""


@dataclass
class _LimitedBody:
    """An ASGI `receive` that raises once the body is too large or too slow."""

    request: Request
    timeout: float
    began: float = field(default_factory=time.monotonic)
    received: int = 0
    needed: bool = True  # False once the body has ended, or the reply has begun

    async def __call__(self) -> Message:
        if not self.needed:
            return await self.request.receive()
        if not self.received:  # FastAPI reads a body before it runs any dependency
            await authorize(self.request)
        deadline = self.began + self.timeout + self.received / _SLOWEST_UPLOAD
        try:
            message = await asyncio.wait_for(self.request.receive(), min(deadline - time.monotonic(), _MAX_PAUSE))
        except asyncio.TimeoutError:
            waited = time.monotonic() - self.began
            raise _UnfinishedBodyError(
                f"waited {waited:.0f} s for the request's body, which is unfinished after {self.received:,} bytes"
            ) from None
        self.needed = message.get("more_body", False)
        self.received += len(message.get("body", b""))
        _check_size(self.request, self.received)
        return message


@dataclass(eq=False)
class _Limits:
    """The middleware that bounds a request's head and body.

    It also counts a large reply as queued until the caller has read it, since Serve buffers every reply.
    """

    app: ASGIApp
    config: ServeConfig
    admission: Admission

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        head = len(scope["path"]) + len(scope["query_string"]) + sum(len(b"".join(each)) for each in scope["headers"])
        if head > _MAX_HEAD:
            error = errors.TooLargeError(f"the URL and headers have {head:,} bytes; the limit is {_MAX_HEAD:,}")
            return await error_response(error, scope)(scope, receive, send)
        body = _LimitedBody(Request(scope, receive), self.config.request_timeout)
        size = 0

        async def counted(message: Message) -> None:
            nonlocal size
            body.needed = False
            if message["type"] == "http.response.start":
                if (length := int(Headers(raw=message["headers"]).get("content-length", 0))) >= _LARGE_REPLY:
                    size = length
                    unread.enter_context(self.admission.counting(bytes=size))
            elif size and message.get("body") and not message.get("more_body"):
                await send({**message, "more_body": True})
                message = {"type": "http.response.body"}  # the proxy passes this on once the body has left it
            await send(message)

        with contextlib.ExitStack() as unread:
            await self.app(scope, body, counted)
            if size:
                # After the deadline the reply stops counting, so that it can't keep other requests out. Serve keeps
                # its own copy while the connection is open, and a replica has no way to close that.
                seconds = min(_SECONDS_TO_READ + size / MiB, self.config.request_timeout)
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(_read_or_closed(receive), seconds)


async def _read_or_closed(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":  # ASGI says this after a complete reply too
        pass
