"""Reads a request's body within bounds, as JSON or as a form, and validates it.

`CheckedRoute` does this in FastAPI's place. A form is read into the object that JSON would give, so that one model
validates either.
"""

import asyncio
import itertools
import json
import json.decoder
import json.scanner
import re
from collections.abc import Callable, Collection, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, ClassVar, get_type_hints
from urllib.parse import parse_qsl

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import MutableHeaders

from rlserve.config import MiB, ServeConfig, Strict, parse
from rlserve.diffusion.request import MAX_TEXT
from rlserve.errors import InvalidRequestError, RLServeError, TooLargeError, unknown_name
from rlserve.serving.http.guard import authorize, error_response

_JSON = re.compile(r"application/([^;]*\+)?json\s*(;|$)", re.IGNORECASE)
_SMALL = 16 << 10  # a body of up to this many bytes is parsed on the event loop
MAX_FILES, MAX_FIELDS = 256, 16  # in a form with weights. Each may take 1 MiB of memory
# One thread, since a body takes about ten times its size while it is parsed.
_parsing = ThreadPoolExecutor(1, "rlserve-json")

MULTIPART = "multipart/form-data"
_URL_ENCODED = "application/x-www-form-urlencoded"  # what `requests` and `httpx` send when there is no file
_MAX_PARTS = 64  # a form may have this many files, and as many other fields
_MAX_URL_ENCODED = MiB // 4  # bytes, which are decoded on the event loop
_NAME = re.compile(r"(\w+)\[(\w*)\]")  # OpenAI's client writes a list as image[], and an object as lora[name]
_MAY_BE_EMPTY = ("prompt", "negative_prompt")  # browsers send the other fields empty when they aren't filled in

_MAX_DEPTH = 8  # prompts need four levels, and metadata such as GenEval's six
_MAX_KEYS = 256
_MAX_DIGITS = 4000  # converting an integer takes time in the square of its length
_VALUES_PER_SAMPLE = 48  # 16 for a prompt and a negative one as ids by encoder and a window, and 32 for metadata
_MAX_FILES_IN_JSON = 1 << 18  # entries in `long_fields`, such as the frames of videos
_CHARACTERS_PER_NUMBER = 64  # on average, with any indentation
_NUMBERS = re.compile(r'[^\[\]{}"]*')
_KEY_BEFORE = re.compile(r'"(\w+)"\s*:\s*$')

_Parts = list[tuple[str, str | bytes]]  # bytes for a file
_Scanned = tuple[Any, int]  # a value, and where it ends
_Scan = Callable[[str, int], _Scanned]


class FormBody:
    """Marks a model whose body may come as a form."""

    list_fields: ClassVar[tuple[str, ...]] = ()  # these may be repeated
    object_fields: ClassVar[tuple[str, ...]] = ()  # these may hold JSON: an object, a list or null
    long_fields: ClassVar[tuple[str, ...]] = ()  # see `read_object`


class CheckedRoute(APIRoute):
    """A route that reads its own body within bounds, and refuses arguments that FastAPI would silently ignore.

    The body goes to the endpoint's argument named `body`. It comes as JSON, or as a form if its model is a `FormBody`.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        kind = get_type_hints(self.endpoint).get("body")
        in_query = [each.alias for each in self.dependant.query_params]
        in_form = [each.alias for each in self.dependant.body_params]

        async def checked(request: Request) -> Response:
            await authorize(request)  # before anything else is checked or read
            if self.path.startswith("/v1/"):  # Azure's flavour of the OpenAI client always sends api-version
                _check_names(request.query_params.multi_items(), [*in_query, "api-version"], "query parameter")
            if kind is not None:
                body = await _read_body(request, kind)
                if isinstance(body, RLServeError):
                    return error_response(body, request.scope)
                return await handle(_Validated(request, body))
            if in_form:
                if _content_type(request) != MULTIPART:
                    raise InvalidRequestError("send the files as multipart/form-data")
                async with request.form(max_files=MAX_FILES, max_fields=MAX_FIELDS) as form:
                    _check_names(form.multi_items(), in_form, "field", repeatable=("weights", "frozen"))
                    return await handle(request)
            return await handle(request)

        return checked


def read_object(body: bytes, limits: ServeConfig, long_fields: Collection[str] = ()) -> dict[str, Any]:
    """Parses a JSON object. `long_fields` are the keys that hold files, whose strings and lists may be far longer."""
    if not isinstance(value := _read_value(body, limits, long_fields), dict):
        raise InvalidRequestError("the body must be a JSON object")
    return value


def _check_names(
    given: list[tuple[str, Any]], known: Collection[str], what: str, repeatable: Collection[str] = ()
) -> None:
    seen: dict[str, Any] = {}
    for name, value in given:
        if name not in known:
            raise InvalidRequestError(f"{name[:100]}: {unknown_name(name, known, what)}", name[:100])
        if name not in repeatable:
            _set_once(seen, name, value, name)


async def _read_body(request: Request, kind: type[Strict]) -> Strict | RLServeError:
    limits = request.app.state.config
    if _JSON.match(request.headers.get("content-type", "")):
        data = b"".join([chunk async for chunk in request.stream()])
        size = len(data)
        read = partial(read_object, data, limits, getattr(kind, "long_fields", ()))
    elif issubclass(kind, FormBody):
        parts = await _read_parts(request, limits)
        size = sum(len(value) for _, value in parts)
        read = partial(_as_object, parts, kind, limits)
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
        # FastAPI calls `json` only if the content type is JSON, so a form must claim that too.
        MutableHeaders(scope=self.scope)["content-type"] = "application/json"

    async def body(self) -> bytes:
        return b"{}"

    async def json(self) -> Strict:
        return self._model


def _content_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


async def _read_parts(request: Request, limits: ServeConfig) -> _Parts:
    if _content_type(request) == MULTIPART:
        files = max(_MAX_PARTS, limits.max_input_images)
        async with request.form(max_files=files, max_fields=_MAX_PARTS, max_part_size=limits.max_body_bytes) as form:
            return [(name, each if isinstance(each, str) else await each.read()) for name, each in form.multi_items()]
    if _content_type(request) != _URL_ENCODED:
        raise InvalidRequestError(f"send the fields as {MULTIPART}")
    data = b"".join([chunk async for chunk in request.stream()])
    if len(data) > _MAX_URL_ENCODED:
        raise TooLargeError(f"a URL-encoded body may have {_MAX_URL_ENCODED:,} bytes; send {MULTIPART}")
    try:
        return list(parse_qsl(data.decode(), keep_blank_values=True, errors="strict", max_num_fields=_MAX_PARTS))
    except ValueError:
        raise InvalidRequestError(f"a form must be UTF-8, with at most {_MAX_PARTS} fields") from None


def _as_object(parts: _Parts, kind: type[FormBody], limits: ServeConfig) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for spelt, given in parts:
        if not given and isinstance(given, str) and spelt not in _MAY_BE_EMPTY:
            continue
        name, key = match.groups() if (match := _NAME.fullmatch(spelt)) else (spelt, "")
        if spelt.startswith("lora[") and "][" in spelt:
            # OpenAI's client groups such fields by key, so nobody can tell which member has which scale.
            raise InvalidRequestError('in a form, send a list of objects as JSON: lora=[{"name": ...}, ...]', "lora")
        if spelt == "lora[]" and name in kind.object_fields:
            if not isinstance(values.setdefault(name, []), list):
                raise _given_twice(name)
            values[name].append(_object(given, name, kind, limits) if isinstance(given, str) else given)
        elif name in kind.list_fields and not key:
            values.setdefault(name, []).append(given)
        elif name in kind.object_fields and key:
            if not isinstance(values.setdefault(name, {}), dict):
                raise _given_twice(name)
            _set_once(values[name], key, given, name)
        elif spelt in kind.object_fields and isinstance(given, str):
            _set_once(values, spelt, _object(given, spelt, kind, limits), spelt)
        else:
            _set_once(values, spelt, given, spelt[:100])
    return values


def _object(text: str, name: str, kind: type[FormBody], limits: ServeConfig) -> Any:
    """Parses a form field that holds JSON. Any other text is returned as it is, since it may be an adapter's name."""
    if not text.lstrip().startswith(("{", "[")):
        return None if text == "null" else text
    try:
        return _read_value(text.encode(), limits, kind.long_fields)
    except (InvalidRequestError, TooLargeError) as error:
        raise type(error)(error.message.replace("the body", name), name) from None


def _set_once(values: dict[str, Any], key: str, value: Any, name: str) -> None:
    if values.setdefault(key, value) != value:
        raise _given_twice(name)


def _given_twice(name: str) -> InvalidRequestError:
    return InvalidRequestError(f"{name} is given twice, with different values", name)


def _read_value(body: bytes, limits: ServeConfig, long_fields: Collection[str] = ()) -> Any:
    try:
        return json.loads(body, cls=_BoundedDecoder, limits=limits, long_fields=long_fields)
    except json.JSONDecodeError as error:
        raise InvalidRequestError(f"the body isn't JSON: {error.msg}, at character {error.pos}") from None
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"the body isn't JSON: byte {error.start} isn't UTF-8") from None


class _BoundedDecoder(json.JSONDecoder):
    """Gives up as soon as the JSON has more structure than any request within the limits.

    `json.loads` would turn 64 MiB of `[],` into gigabytes, in one call that holds the GIL and so stops the ingress.
    The standard library's pure-Python decoder can count as it goes, and lets other threads run. Only lists of numbers,
    which are the bulk of a large request, go to the C decoder, one at a time.
    """

    def __init__(self, limits: ServeConfig, long_fields: Collection[str]) -> None:
        super().__init__(parse_int=_integer, object_pairs_hook=_without_repeats)
        self._limits = limits
        self._values_left = _VALUES_PER_SAMPLE * limits.max_samples + 4 * _MAX_KEYS
        self._longest_list = max(limits.max_samples, limits.max_prompt_length, limits.max_steps)
        self._long_fields = long_fields
        self._in_long_field = False
        self._files_left = max(_MAX_FILES_IN_JSON, limits.max_samples * (1 + limits.max_input_images))
        self._depth = 0
        self.parse_array = self._array
        self.parse_object = self._object
        self.parse_string = self._string
        self.scan_once = json.scanner.py_make_scanner(self)  # type: ignore[attr-defined]

    def _array(self, position: tuple[str, int], scan: _Scan) -> _Scanned:
        text, start = position
        end = _NUMBERS.match(text, start).end()  # type: ignore[union-attr]
        length = text.count(",", start, end) + 1
        self._check_length(length, self._longest_list)
        only_numbers = text[end : end + 1] == "]"
        if only_numbers and end - start <= _CHARACTERS_PER_NUMBER * length:
            try:
                return json.loads(text[start - 1 : end + 1]), end + 1
            except json.JSONDecodeError as error:
                raise json.JSONDecodeError(error.msg, "", start - 1 + error.pos) from None
            except ValueError:
                raise InvalidRequestError(f"a number has over {_MAX_DIGITS} digits") from None
        most = self._longest_list if only_numbers else max(self._limits.max_samples, self._limits.max_steps)
        entry = self._counted(scan, lambda count: None if self._in_long_field else self._check_length(count, most))
        return json.decoder.JSONArray(position, entry)  # type: ignore[attr-defined]

    def _object(self, position: tuple[str, int], strict: bool, scan: _Scan, *hooks: Any) -> _Scanned:
        entry = self._counted(scan, _check_key_count)
        return json.decoder.JSONObject(position, strict, entry, *hooks)  # type: ignore[attr-defined]

    def _string(self, text: str, start: int, strict: bool) -> _Scanned:
        value, end = json.decoder.scanstring(text, start, strict)  # type: ignore[attr-defined]
        if not self._in_long_field and len(value) > max(self._limits.max_prompt_length, MAX_TEXT):
            raise TooLargeError(
                f"a string is {len(value):,} long; max_prompt_length is {self._limits.max_prompt_length:,}"
            )
        return value, end

    def _check_length(self, length: int, most: int) -> None:
        if length > most:
            raise TooLargeError(
                f"a list has over {most:,} entries; max_samples is {self._limits.max_samples:,}, "
                f"max_prompt_length {self._limits.max_prompt_length:,} and max_steps {self._limits.max_steps:,}"
            )

    def _counted(self, scan: _Scan, check_count: Callable[[int], None]) -> _Scan:
        """Wraps `scan` so that it counts the entries of one list or object against the limits."""
        counts = itertools.count(1)

        def entry(text: str, start: int) -> _Scanned:
            check_count(next(counts))
            if self._depth == 0:  # `json` doesn't say whose value it is about to read
                key = _KEY_BEFORE.search(text[max(start - 64, 0) : start])
                self._in_long_field = key is not None and key[1] in self._long_fields
            if self._in_long_field:
                self._files_left -= 1
            else:
                self._values_left -= 1
            if min(self._values_left, self._files_left) < 0:
                raise TooLargeError(
                    f"the body has more entries than any request needs; max_samples is {self._limits.max_samples:,}"
                )
            if self._depth == _MAX_DEPTH:
                raise InvalidRequestError("the body is nested too deeply")
            self._depth += 1
            scanned = scan(text, start)
            self._depth -= 1
            return scanned

        return entry


def _integer(digits: str) -> int:
    if len(digits) > _MAX_DIGITS:
        raise InvalidRequestError(f"a number has over {_MAX_DIGITS} digits")
    return int(digits)


def _check_key_count(count: int) -> None:
    if count > _MAX_KEYS:
        raise InvalidRequestError(f"an object has over {_MAX_KEYS} keys")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if len(key) > MAX_TEXT:
            raise InvalidRequestError(f"a key is {len(key):,} long: {key[:50]!r}…")
        _set_once(found, key, value, key[:100])  # `json` would let the last one win
    return found
