"""Reads a form into the object that JSON would give, so that one model validates either."""

import re
from typing import Any, ClassVar
from urllib.parse import parse_qsl

from fastapi import Request

from rlserve.config import MiB, ServeConfig
from rlserve.errors import InvalidRequestError, TooLargeError
from rlserve.serving.http.bounded_json import read_value

MULTIPART = "multipart/form-data"
_URL_ENCODED = "application/x-www-form-urlencoded"  # what `requests` and `httpx` send when there is no file
_MAX_PARTS = 64  # files, and other fields
_MAX_URL_ENCODED = MiB // 4  # bytes, which are decoded on the event loop
_NAME = re.compile(r"(\w+)\[(\w*)\]")  # OpenAI's client writes a list as image[], and an object as lora[name]
_MAY_BE_EMPTY = ("prompt", "negative_prompt")  # browsers send the other fields empty when they aren't filled in

Parts = list[tuple[str, str | bytes]]  # bytes for a file


class FormBody:
    """Marks a model whose body may come as a form."""

    list_fields: ClassVar[tuple[str, ...]] = ()  # these may be repeated
    object_fields: ClassVar[tuple[str, ...]] = ()  # these may hold JSON: an object, a list or null
    long_fields: ClassVar[tuple[str, ...]] = ()  # see `read_object`


def content_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


async def read_parts(request: Request, limits: ServeConfig) -> Parts:
    if content_type(request) == MULTIPART:
        files = max(_MAX_PARTS, limits.max_input_images)
        async with request.form(max_files=files, max_fields=_MAX_PARTS, max_part_size=limits.max_body_bytes) as form:
            return [(name, each if isinstance(each, str) else await each.read()) for name, each in form.multi_items()]
    if content_type(request) != _URL_ENCODED:
        raise InvalidRequestError(f"send the fields as {MULTIPART}")
    data = b"".join([chunk async for chunk in request.stream()])
    if len(data) > _MAX_URL_ENCODED:
        raise TooLargeError(f"a URL-encoded body may have {_MAX_URL_ENCODED:,} bytes; send {MULTIPART}")
    try:
        return list(parse_qsl(data.decode(), keep_blank_values=True, errors="strict", max_num_fields=_MAX_PARTS))
    except ValueError:
        raise InvalidRequestError(f"a form must be UTF-8, with at most {_MAX_PARTS} fields") from None


def as_object(parts: Parts, kind: type[FormBody], limits: ServeConfig) -> dict[str, Any]:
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
                raise InvalidRequestError(f"{name} is given twice, with different values", name)
            values[name].append(_object(given, name, kind, limits) if isinstance(given, str) else given)
        elif name in kind.list_fields and not key:
            values.setdefault(name, []).append(given)
        elif name in kind.object_fields and key:
            if not isinstance(values.setdefault(name, {}), dict):
                raise InvalidRequestError(f"{name} is given twice, with different values", name)
            _set_once(values[name], key, given, name)
        elif spelt in kind.object_fields and isinstance(given, str):
            _set_once(values, spelt, _object(given, spelt, kind, limits), spelt)
        else:
            _set_once(values, spelt, given, spelt[:100])
    return values


def _object(text: str, name: str, kind: type[FormBody], limits: ServeConfig) -> Any:
    """Other text stays as it is: it may be an adapter's name."""
    if not text.lstrip().startswith(("{", "[")):
        return None if text == "null" else text
    try:
        return read_value(text.encode(), limits, kind.long_fields)
    except (InvalidRequestError, TooLargeError) as error:
        raise type(error)(error.message.replace("the body", name), name) from None


def _set_once(values: dict[str, Any], key: str, value: Any, name: str) -> None:
    if values.setdefault(key, value) != value:
        raise InvalidRequestError(f"{name} is given twice, with different values", name)
