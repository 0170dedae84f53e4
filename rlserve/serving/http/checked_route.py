"""A route that reads its own body within bounds, and refuses arguments that FastAPI would silently ignore."""

import asyncio
import re
from collections.abc import Callable, Collection, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, ClassVar, get_type_hints

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import Headers

from rlserve.config import Strict, parse
from rlserve.errors import InvalidRequestError, RLServeError, unknown_name
from rlserve.serving.http import forms
from rlserve.serving.http.bounded_json import read_object
from rlserve.serving.http.guard import BodyLimit, authorize, error_response

_JSON = re.compile(r"application/([^;]*\+)?json\s*(;|$)", re.IGNORECASE)
_SMALL = 16 << 10  # bytes of a body that are parsed on the event loop
MAX_FILES, MAX_FIELDS = 256, 16  # in a form with weights. Each may take 1 MiB of memory
# One thread, since a body takes about ten times its size while it is parsed.
_parsing = ThreadPoolExecutor(1, "rlserve-json")


class CheckedRoute(APIRoute):
    """An endpoint's body is its argument named `body`. It comes as JSON, or also as a form if its model is one."""

    body_limit: ClassVar[BodyLimit | None] = None  # in place of max_body_bytes, for a body that has no model

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        kind = get_type_hints(self.endpoint).get("body")
        in_query = [each.alias for each in self.dependant.query_params]
        in_form = [each.alias for each in self.dependant.body_params]

        async def checked(request: Request) -> Response:
            if kind is None and self.body_limit:
                request.scope["limited_body"].limit = self.body_limit
            await authorize(request)  # before anything else is checked or read
            if self.path.startswith("/v1/"):  # Azure's flavour of the OpenAI client always sends api-version
                _check_names(request.query_params.multi_items(), [*in_query, "api-version"], "query parameter")
            if kind is not None:
                body = await _read_body(request, kind)
                if isinstance(body, RLServeError):
                    return error_response(body, request.scope)
                return await handle(_Validated(request, body))
            if in_form:
                if forms.content_type(request) != forms.MULTIPART:
                    raise InvalidRequestError("send the files as multipart/form-data")
                async with request.form(max_files=MAX_FILES, max_fields=MAX_FIELDS) as form:
                    _check_names(form.multi_items(), in_form, "field", repeatable=("weights", "frozen"))
                    return await handle(request)
            return await handle(request)

        return checked


def limited_route(limit: BodyLimit) -> type[CheckedRoute]:
    class LimitedRoute(CheckedRoute):
        body_limit = limit

    return LimitedRoute


def _check_names(
    given: list[tuple[str, Any]], known: Collection[str], what: str, repeatable: Collection[str] = ()
) -> None:
    seen: dict[str, Any] = {}
    for name, value in given:
        if name not in known:
            raise InvalidRequestError(f"{name[:100]}: {unknown_name(name, known, what)}", name[:100])
        if seen.setdefault(name, value) != value and name not in repeatable:
            raise InvalidRequestError(f"{name} is given twice, with different values", name)


async def _read_body(request: Request, kind: type[Strict]) -> Strict | RLServeError:
    limits = request.app.state.config
    if _JSON.match(request.headers.get("content-type", "")):
        data = b"".join([chunk async for chunk in request.stream()])
        size = len(data)
        read = partial(read_object, data, limits, getattr(kind, "long_fields", ()))
    elif issubclass(kind, forms.FormBody):
        parts = await forms.read_parts(request, limits)
        size = sum(len(value) for _, value in parts)
        read = partial(forms.as_object, parts, kind, limits)
    else:
        raise InvalidRequestError("send a JSON object, with `Content-Type: application/json`")
    if size <= _SMALL:
        return _parse(kind, read)
    return await asyncio.get_running_loop().run_in_executor(_parsing, _parse, kind, read)


def _parse(kind: type[Strict], read: Callable[[], dict[str, Any]]) -> Strict | RLServeError:
    try:
        return parse(kind, read())
    except RLServeError as error:
        # A copy without the traceback, whose frames would keep all that was parsed until the next garbage collection.
        return type(error)(error.message, error.param)


class _Validated(Request):
    """Gives FastAPI the finished model as the body, which pydantic doesn't validate again."""

    def __init__(self, request: Request, body: Strict) -> None:
        super().__init__(request.scope, request.receive)
        self._model = body

    @property
    def headers(self) -> Headers:
        """FastAPI only asks for `json` if the body was JSON."""
        headers = super().headers.mutablecopy()
        headers["content-type"] = "application/json"
        return headers

    async def body(self) -> bytes:
        return b"{}"

    async def json(self) -> Strict:
        return self._model
