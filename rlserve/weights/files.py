"""Tensors in safetensors files, which are read one at a time."""

import contextlib
import functools
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import torch

from rlserve.errors import AdapterError
from rlserve.lora.formats.locations import PICKLES, stat_signature
from rlserve.lora.formats.peft_folder import CONFIG_NAME
from rlserve.lora.formats.tensor_file import MAX_HEADER_BYTES, TensorFile
from rlserve.lora.table import DENOISERS
from rlserve.weights.value import listing

# MERGED: Which files hold a denoiser's weights, in a folder as diffusers saves it.
_SHARD = re.compile(r"-(\d{5})-of-(\d{5})")
_INDEX = re.compile(r"\.safetensors(\.\w+)?\.index(\.\w+)?\.json$")
_USUAL = ("diffusion_pytorch_model", "model")


class DenoiserLocation(NamedTuple):
    denoiser: str | None  # the attribute that its folder is named after
    files: list[Path]
    index_file: Path | None = None
    listed: frozenset[str] = frozenset()  # the keys that the index promises


@contextlib.contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except AdapterError:
        raise
    except (OSError, ValueError) as error:
        name = getattr(error, "filename", None) or os.fspath(path)
        raise AdapterError(f"can't read {str(name)!r:.300}: {getattr(error, 'strerror', error)}") from None


def locate_weights(path: str | os.PathLike[str]) -> list[DenoiserLocation]:
    """In a pipeline's folder, a denoiser's folder, a safetensors file or the index of several."""
    if not os.fspath(path):
        raise AdapterError("the path of the weights is empty")
    with reading(path):
        given = Path(os.path.abspath(os.path.expanduser(path)))
        if given.is_file():
            return [_of_files([given])]
        if not given.is_dir():
            raise AdapterError(f"there is no file or folder at {given}; weights are never downloaded")
        folders = [given / name for name in DENOISERS if (given / name).is_dir()]
        if folders and (given / "model_index.json").exists():
            return [_in_folder(folder) for folder in folders]
        if folders and any(_label(file.name) in _USUAL for file in _weights_in(given)):
            raise AdapterError(f"both {given} and its folder {folders[0].name} hold weights: give the path of one file")
        return [_in_folder(folder) for folder in folders or [given]]


def require_all_shards(names: Iterable[str]) -> None:
    """Otherwise the tensors of a lost shard could pass for frozen ones."""
    found = set(names)
    for name in sorted(found):
        if match := _SHARD.search(name):
            before, after = name[: match.start(1)], name[match.end(1) :]
            for number in range(1, int(match[2]) + 1):
                if (shard := f"{before}{number:05}{after}") not in found:
                    raise AdapterError(f"{name:.300} is one of {int(match[2])} shards, and {shard:.300} is missing")


def _weights_in(folder: Path) -> list[Path]:
    files = (file for file in folder.iterdir() if file.suffix == ".safetensors" or _INDEX.search(file.name))
    return sorted(file for file in files if not file.name.startswith("."))


def _label(name: str) -> str:
    """What the files of one copy of the weights have in common: a stem, and perhaps a variant."""
    return _INDEX.sub(r"\1\2", _SHARD.sub("", name)).removesuffix(".safetensors")


def _in_folder(folder: Path) -> DenoiserLocation:
    if (folder / CONFIG_NAME).exists():
        raise AdapterError(f"{folder} holds an adapter, which full weights would leave out: publish it without full")
    copies: dict[str, list[Path]] = {}
    for file in _weights_in(folder):
        copies.setdefault(_label(file.name), []).append(file)
    if not copies:
        if pickles := sorted(file for file in folder.iterdir() if file.suffix.lower() in PICKLES):
            return _of_files(pickles)  # to be refused by name
        raise AdapterError(f"{folder} holds no safetensors file, nor a folder named {' or '.join(DENOISERS)}")
    label = next((name for name in _USUAL if name in copies), None)
    if label is None and len(copies) > 1:
        raise AdapterError(f"{folder} holds {listing(copies)}: give the path of one file, or of its shards' index")
    return _of_files(copies[label or next(iter(copies))])


def _of_files(files: list[Path]) -> DenoiserLocation:
    folder = files[0].parent
    denoiser = folder.name if folder.name in DENOISERS else None
    if files[0].suffix.lower() in PICKLES:
        raise AdapterError(f"{files[0]} is a pickle, which is never loaded: save it as safetensors")
    # As in diffusers, an index wins over other files, which an earlier save may have left.
    if index := next((file for file in files if _INDEX.search(file.name)), None):
        shards = _read_index(index)
        files = [folder / name for name in sorted(set(shards.values()))]
        return DenoiserLocation(denoiser, files, index, frozenset(shards))
    require_all_shards(file.name for file in files)
    return DenoiserLocation(denoiser, files)


def _read_index(index: Path) -> dict[str, str]:
    if not index.is_file():
        raise AdapterError(f"{index} is not a file")
    with index.open("rb") as file:
        try:
            shards = dict(json.loads(file.read(MAX_HEADER_BYTES))["weight_map"])
        except (ValueError, TypeError, KeyError, RecursionError):
            raise AdapterError(f"{index} is damaged: it is not JSON with a weight_map") from None
    for name in shards.values():
        if not isinstance(name, str) or Path(name).name != name or not name.endswith(".safetensors"):
            raise AdapterError(f"{index} lists {name!r:.200}, which is no safetensors file in its own folder")
    return shards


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
