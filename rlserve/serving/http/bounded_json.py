"""Reads a JSON body, and gives up as soon as it has more structure than any request within the limits.

`json.loads` would turn 64 MiB of `[],` into gigabytes, in one call that holds the GIL and so stops the whole ingress.
This is the standard library's pure-Python decoder, which can count as it goes and lets other threads run. Only lists
of numbers, which are the bulk of a large request, go to the C decoder, one at a time.
"""

import itertools
import json
import json.decoder
import json.scanner
import re
from collections.abc import Callable, Collection
from typing import Any

from rlserve.config import ServeConfig
from rlserve.diffusion.request import MAX_TEXT
from rlserve.errors import InvalidRequestError, TooLargeError

_MAX_DEPTH = 8  # prompts need four levels, and metadata such as GenEval's six
_MAX_KEYS = 256
_MAX_DIGITS = 4000  # converting an integer takes time in the square of its length
_VALUES_PER_SAMPLE = 48  # 16 for a prompt and a negative one as ids by encoder and a window, and 32 for metadata
_MAX_FILES = 1 << 18  # so many frames can only be tiny ones
_CHARACTERS_PER_NUMBER = 64  # on average, with any indentation
_NUMBERS = re.compile(r'[^\[\]{}"]*')
_KEY_BEFORE = re.compile(r'"(\w+)"\s*:\s*$')

_Scanned = tuple[Any, int]  # a value, and where it ends
_Scan = Callable[[str, int], _Scanned]


def read_object(body: bytes, limits: ServeConfig, long_fields: Collection[str] = ()) -> dict[str, Any]:
    """`long_fields` are the keys that hold files. There a string may be as long as the body, and lists are long."""
    if not isinstance(value := read_value(body, limits, long_fields), dict):
        raise InvalidRequestError("the body must be a JSON object")
    return value


def read_value(body: bytes, limits: ServeConfig, long_fields: Collection[str] = ()) -> Any:
    try:
        return json.loads(body, cls=_BoundedDecoder, limits=limits, long_fields=long_fields)
    except json.JSONDecodeError as error:
        raise InvalidRequestError(f"the body isn't JSON: {error.msg}, at character {error.pos}") from None
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"the body isn't JSON: byte {error.start} isn't UTF-8") from None


class _BoundedDecoder(json.JSONDecoder):
    def __init__(self, limits: ServeConfig, long_fields: Collection[str]) -> None:
        super().__init__(parse_int=_integer, object_pairs_hook=_without_repeats)
        self._limits = limits
        self._values_left = _VALUES_PER_SAMPLE * limits.max_samples + 4 * _MAX_KEYS
        self._longest_list = max(limits.max_samples, limits.max_prompt_length, limits.max_steps)
        self._long_fields = long_fields
        self._in_long_field = False
        self._files_left = max(_MAX_FILES, limits.max_samples * (1 + limits.max_input_images))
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
        """`scan` for the entries of one list or object."""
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
        if found.setdefault(key, value) != value:  # `json` would let the last one win
            raise InvalidRequestError(f"{key[:100]} is given twice, with different values", key[:100])
    return found
