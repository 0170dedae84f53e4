"""Reading safetensors straight into an adapter's buffer.

The safetensors library maps the file: its tensors change when the file is overwritten, and kill the process when it is
truncated. Plain reads have neither fault, and need no memory beyond the buffer.
"""

import copy
import io
import json
import math
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from rlserve.errors import AdapterError, TooLargeError
from rlserve.lora.formats.grouping import merge_ranges
from rlserve.lora.formats.manifest import BufferPlan

MAX_HEADER_BYTES = 32 << 20
DTYPE_CODES = {
    **{"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16"},
    **{"int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8", "uint8": "U8", "bool": "BOOL"},
    **{"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"},
}
_DTYPE_NAMES = {code: name for name, code in DTYPE_CODES.items()}
_CHUNK_BYTES = 16 << 20


class HeaderEntry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int


class TensorFile:
    """An open safetensors file whose header has been checked against its size."""

    def __init__(self, file: IO[bytes], label: str, max_bytes: int) -> None:
        self._file = file
        self._label = label
        size = file.seek(0, io.SEEK_END)
        if size > max_bytes:
            raise TooLargeError(f"{label} has {size} bytes, more than the limit of {max_bytes}")
        file.seek(0)
        self._data_start = 8 + self._header_length(file.read(64), size)
        file.seek(8)
        try:
            header = json.loads(file.read(self._data_start - 8).decode(), object_pairs_hook=_unique)
            self.metadata: dict[str, str] = dict(header.pop("__metadata__", None) or {})
            self.tensors = {key: _header_entry(key, fields) for key, fields in header.items()}
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise AdapterError(f"{label} has a damaged safetensors header: {error!s:.300}") from None
        end = 0
        for key, stored in sorted(self.tensors.items(), key=lambda item: (item[1].start, item[1].stop)):
            if stored.start != end:
                raise AdapterError(f"{label} is damaged: {key:.300} doesn't start where the tensor before it ends")
            end = stored.stop
        if self._data_start + end != size:
            fault = "truncated" if self._data_start + end > size else "damaged"
            raise AdapterError(f"{label} is {fault}: it has {size} bytes, and its header says {self._data_start + end}")

    def reopened(self, file: IO[bytes]) -> "TensorFile":
        """Reads through another handle of the same, unchanged file."""
        same = copy.copy(self)
        same._file = file
        return same

    def tensor(self, key: str) -> torch.Tensor:
        stored = self.tensors[key]
        dtype = getattr(torch, stored.dtype)
        if stored.start == stored.stop:
            return torch.empty(0, dtype=dtype, device="cpu")
        raw = np.empty(stored.stop - stored.start, np.uint8)
        self._read_into(raw.data, stored.start)
        return torch.from_numpy(raw).view(dtype).view(stored.shape)

    def read(self, plan: BufferPlan, buffer: torch.Tensor) -> None:
        """Fill the planned buffer. A file that rlserve wrote is one read."""
        spans: list[tuple[int, int]] = []
        for entry in plan.entries:
            stored = self.tensors[entry.key]
            row = (stored.stop - stored.start) // stored.shape[0]
            for first, last in entry.rows or ((0, stored.shape[0]),):
                spans.append((stored.start + first * row, stored.start + last * row))
        unfilled = buffer.numpy().data
        for start, stop in merge_ranges(spans):
            self._read_into(unfilled[: stop - start], start)
            unfilled = unfilled[stop - start :]

    def _header_length(self, head: bytes, size: int) -> int:
        if head.startswith(b"version https://git-lfs"):
            raise AdapterError(f"{self._label} is a Git LFS pointer, not the weights: run `git lfs pull`")
        if head[8:9] != b"{":
            pickled = head.startswith((b"PK\x03\x04", b"\x80"))
            raise AdapterError(f"{self._label} is not safetensors" + (": pickles are never loaded" if pickled else ""))
        length = int.from_bytes(head[:8], "little")
        if length > size - 8:
            raise AdapterError(f"{self._label} is truncated, or not safetensors: it ends inside its header")
        if length > MAX_HEADER_BYTES:
            raise TooLargeError(f"{self._label} has a header of {length} bytes; the limit is {MAX_HEADER_BYTES}")
        return length

    def _read_into(self, target: memoryview, start: int) -> None:
        self._file.seek(self._data_start + start)
        readinto = getattr(self._file, "readinto", self._read_a_chunk)  # Python 3.10's spooled files lack it
        while len(target):
            count = readinto(target)
            if not count:
                raise AdapterError(f"{self._label} was truncated while it was being read")
            target = target[count:]

    def _read_a_chunk(self, target: memoryview) -> int:
        chunk = self._file.read(min(len(target), _CHUNK_BYTES))
        target[: len(chunk)] = chunk
        return len(chunk)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key} appears twice")
        found[key] = value
    return found


def _header_entry(key: str, fields: Any) -> HeaderEntry:
    if not key.isprintable():
        raise ValueError(f"{key!a} is no tensor name")
    shape = tuple(fields["shape"])
    start, stop = fields["data_offsets"]
    if fields["dtype"] not in _DTYPE_NAMES:
        raise ValueError(f"{key} has the unsupported dtype {fields['dtype']!a}")
    dtype = _DTYPE_NAMES[fields["dtype"]]
    if len(shape) > 8 or not all(type(number) is int and 0 <= number < 1 << 63 for number in (*shape, start, stop)):
        raise ValueError(f"{key} has an impossible shape or place")
    if stop - start != math.prod(shape) * getattr(torch, dtype).itemsize:
        raise ValueError(f"{key} has {stop - start} bytes, which is not a {dtype} tensor of shape {list(shape)}")
    return HeaderEntry(dtype, shape, start, stop)
