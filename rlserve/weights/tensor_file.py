"""The safetensors format: checking a file, reading any part of it into a given buffer, and writing a header.

The safetensors library can't do this job. It opens only paths, where an upload is a file object. It maps the file, so
that a truncation kills the process, or else reads each tensor into new memory, which costs a second copy. And it
accepts a key that appears twice.
"""

import contextlib
import io
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import numpy as np
import torch

from rlserve.errors import AdapterError, TooLargeError
from rlserve.weights.value import TensorSpec, tensor_bytes

MAX_HEADER_BYTES = 32 << 20
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")  # the suffixes of torch's own files, which are never loaded
_DTYPE_CODES = {
    **{"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16"},
    **{"int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8", "uint8": "U8", "bool": "BOOL"},
    **{"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"},
}
_DTYPE_NAMES = {code: name for name, code in _DTYPE_CODES.items()}


def file_header(layout: Iterable[tuple[str, TensorSpec]], metadata: Mapping[str, str]) -> bytes:
    """What makes a safetensors file of a buffer with this layout. Stored shards are compared with it byte for byte."""
    header: dict[str, object] = {"__metadata__": metadata}
    for key, spec in layout:
        header[key] = {"dtype": _DTYPE_CODES[spec.dtype], "shape": spec.shape, "data_offsets": (spec.offset, spec.end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


class TensorFile:
    """An open safetensors file whose header has been checked against its size."""

    def __init__(self, file: IO[bytes], label: str, max_bytes: int = sys.maxsize) -> None:
        # Python 3.10's spooled files lack `readinto`, which the file inside them has.
        self._file: Any = file._file if isinstance(file, SpooledTemporaryFile) else file
        self.label = label
        size = file.seek(0, io.SEEK_END)
        if size > max_bytes:
            raise TooLargeError(f"{label} has {size} bytes, more than the limit of {max_bytes}")
        file.seek(0)
        self._data_start = 8 + self._header_length(file.read(64), size)
        file.seek(8)
        try:
            header = json.loads(file.read(self._data_start - 8).decode(), object_pairs_hook=_unique)
            self.metadata: dict[str, str] = dict(header.pop("__metadata__", None) or {})
            self.specs = {key: _spec(key, fields) for key, fields in header.items()}
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise AdapterError(f"{label} has a damaged safetensors header: {error!s:.300}") from None
        end = 0
        for key, spec in sorted(self.specs.items(), key=lambda item: (item[1].offset, item[1].end)):
            if spec.offset != end:
                raise AdapterError(f"{label} is damaged: {key:.300} doesn't start where the tensor before it ends")
            end = spec.end
        if self._data_start + end != size:
            fault = "truncated" if self._data_start + end > size else "damaged"
            raise AdapterError(f"{label} is {fault}: it has {size} bytes, and its header says {self._data_start + end}")

    def tensor(self, key: str) -> torch.Tensor:
        spec = self.specs[key]
        if not spec.nbytes:
            return torch.empty(0, dtype=getattr(torch, spec.dtype), device="cpu")
        raw = np.empty(spec.nbytes, np.uint8)
        self.read_into(raw.data, spec.offset)
        return spec._replace(offset=0).view(torch.from_numpy(raw))

    def read_into(self, target: memoryview, offset: int) -> None:
        self._file.seek(self._data_start + offset)
        while len(target):
            count = self._file.readinto(target)
            if not count:
                raise AdapterError(f"{self.label} was truncated while it was being read")
            target = target[count:]

    def _header_length(self, head: bytes, size: int) -> int:
        if head.startswith(b"version https://git-lfs"):
            raise AdapterError(f"{self.label} is a Git LFS pointer, not the weights: run `git lfs pull`")
        if head[8:9] != b"{":
            pickled = head.startswith((b"PK\x03\x04", b"\x80"))
            raise AdapterError(f"{self.label} is not safetensors" + (": pickles are never loaded" if pickled else ""))
        length = int.from_bytes(head[:8], "little")
        if length > size - 8:
            raise AdapterError(f"{self.label} is truncated, or not safetensors: it ends inside its header")
        if length > MAX_HEADER_BYTES:
            raise TooLargeError(f"{self.label} has a header of {length} bytes; the limit is {MAX_HEADER_BYTES}")
        return length


class ReopenedFile(TensorFile):
    """A file that is open only during each read, since a large model has more shards than a process may open."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with reading(path):
            self._signature = stat_signature(path.stat())
        if not path.is_file():  # opening a pipe would block
            raise AdapterError(f"{path} is not a file")
        with open_unchanged(path, self._signature) as file:
            super().__init__(file, str(path))

    def read_into(self, target: memoryview, offset: int) -> None:
        with open_unchanged(self._path, self._signature) as self._file:
            super().read_into(target, offset)

    def check_unchanged(self) -> None:
        with open_unchanged(self._path, self._signature):
            pass


@contextlib.contextmanager
def open_unchanged(path: Path, signature: tuple[int, ...] | None = None) -> Iterator[IO[bytes]]:
    """Opens a file, and refuses it afterwards if it has changed since it was opened, or since `signature` was taken."""
    with reading(path), path.open("rb") as file:
        signature = signature or stat_signature(os.fstat(file.fileno()))
        try:
            yield file
        finally:  # a change also explains any other error
            if stat_signature(os.fstat(file.fileno())) != signature:
                raise AdapterError(f"{path} changed while it was being read")


@contextlib.contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turns the system's errors into a refusal that names the file."""
    try:
        yield
    except AdapterError:
        raise
    except (OSError, ValueError) as error:
        name = getattr(error, "filename", None) or os.fspath(path)
        raise AdapterError(f"can't read {str(name)!r:.300}: {getattr(error, 'strerror', error)}") from None


def stat_signature(stat: os.stat_result) -> tuple[int, ...]:
    """Without the ctime, which also changes when the state folder links a new version to the same file."""
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def refuse_pickle(path: Path) -> None:
    if path.suffix.lower() in PICKLES:
        raise AdapterError(f"{path} is a pickle, which is never loaded: save it as safetensors")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key} appears twice")
        found[key] = value
    return found


def _spec(key: str, fields: Any) -> TensorSpec:
    if not key.isprintable():
        raise ValueError(f"{key!a} is no tensor name")
    shape = tuple(fields["shape"])
    start, stop = fields["data_offsets"]
    if fields["dtype"] not in _DTYPE_NAMES:
        raise ValueError(f"{key} has the unsupported dtype {fields['dtype']!a}")
    dtype = _DTYPE_NAMES[fields["dtype"]]
    if len(shape) > 8 or not all(type(number) is int and 0 <= number < 1 << 63 for number in (*shape, start, stop)):
        raise ValueError(f"{key} has an impossible shape or place")
    if stop - start != tensor_bytes(dtype, shape):
        raise ValueError(f"{key} has {stop - start} bytes, which is not a {dtype} tensor of shape {list(shape)}")
    return TensorSpec(dtype, shape, start)
