"""Tensors in safetensors files, which are read one at a time."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import torch

from rlserve.errors import AdapterError
from rlserve.lora.formats.full.folders import DenoiserLocation, reading
from rlserve.lora.formats.locations import stat_signature
from rlserve.lora.formats.tensor_file import TensorFile
from rlserve.lora.tensors import listing


class UnreadTensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]


class WeightsFile:
    """It is open only while a tensor is read, since a large model has more shards than a process may open."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with reading(path):
            self._signature = stat_signature(path.stat())
        if not path.is_file():
            raise AdapterError(f"{path} is not a file")
        with self._open() as file:
            self._header = TensorFile(file, str(path), sys.maxsize)

    def tensors(self) -> list[tuple[str, UnreadTensor]]:
        return _unread(self._header, self._read)

    def check_unchanged(self) -> None:
        with self._open():
            pass

    def _read(self, key: str) -> torch.Tensor:
        with self._open() as file:
            return self._header.reopened(file).tensor(key)

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with reading(self._path), self._path.open("rb") as file:
            try:
                yield file
            finally:  # a change also explains any other error
                if stat_signature(os.fstat(file.fileno())) != self._signature:
                    raise AdapterError(f"{self._path} changed while the weights were being read")


def tensors_at(location: DenoiserLocation, opened: list[WeightsFile]) -> list[tuple[str, UnreadTensor]]:
    """Adds its files to `opened`."""
    files = [WeightsFile(path) for path in location.files]
    opened += files
    pairs = [pair for file in files for pair in file.tensors()]
    if lost := location.listed.difference(key for key, _ in pairs):
        raise AdapterError(
            f"{location.index_file} lists tensors that its shards don't hold: {listing(sorted(map(str, lost)))}"
        )
    return pairs


def tensors_in_upload(name: str, file: IO[bytes]) -> list[tuple[str, UnreadTensor]]:
    header = TensorFile(file, f"the file {name!r:.200}", sys.maxsize)
    return _unread(header, header.tensor)


def _unread(header: TensorFile, read: Callable[[str], torch.Tensor]) -> list[tuple[str, UnreadTensor]]:
    return [(key, UnreadTensor(entry.shape, functools.partial(read, key))) for key, entry in header.tensors.items()]
