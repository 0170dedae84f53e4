"""The base model's values of the tensors that a version has replaced."""

import contextlib
import sys
import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from rlserve.errors import AdapterError, TooLargeError
from rlserve.lora.formats.tensor_file import TensorFile
from rlserve.lora.keys import canonical_name
from rlserve.lora.tensors import DTYPES

WeightFiles = Mapping[str, Sequence[Path]]  # each denoiser's safetensors files, by the prefix of its tensors' names


class OriginalLostError(Exception):
    """The checkpoint was overwritten. Nothing wrong has been copied, so weights that don't need it still work."""


class _InFile(NamedTuple):
    path: Path
    file: TensorFile  # no memory map, which would kill the process if the file had been cut short
    key: str


class Originals:
    """Where the checkpoint's files hold a tensor, only its digest is kept, so replicas share the page cache's copy.

    The files stay open, so deleting one or renaming another over it does no harm. Any other tensor is copied.
    """

    def __init__(self, files: WeightFiles) -> None:
        self._files = files
        self._kept: dict[str, Tensor | bytes] = {}  # a copy, or a digest

    @property
    def copied_bytes(self) -> int:
        return sum(kept.nbytes for kept in self._kept.values() if isinstance(kept, Tensor))

    def keep(self, name: str, tensor: Tensor) -> None:
        """Call it before the tensor is replaced. Only the first call for a name counts."""
        if name not in self._kept:
            value = tensor.detach().to("cpu")
            digest = _digest(value) if name in self._places else None
            in_file = digest is not None and self._read(name, value, digest) is not None
            self._kept[name] = digest if digest and in_file else value.clone()

    def get(self, name: str, like: Tensor) -> Tensor:
        kept = self._kept[name]
        value = kept if isinstance(kept, Tensor) else self._read(name, like, kept)
        if value is None:
            raise OriginalLostError(
                f"this request needs the base model's {name}, and {self._places[name].path} was overwritten or can't "
                "be read any more. Put the file's contents back, or restart the service"
            )
        return value

    def restored(self, name: str) -> None:
        """A model that has no files is its owner's, who may change it between adapters."""
        if not self._files:
            del self._kept[name]

    def forget(self) -> None:
        """For when the base itself has changed."""
        self._kept.clear()

    def _read(self, name: str, like: Tensor, digest: bytes) -> Tensor | None:
        _, file, key = self._places[name]
        if file.tensors[key].shape != like.shape:
            return None
        try:
            value = file.tensor(key).to(like.dtype)
        except (OSError, AdapterError):
            return None
        return value if _digest(value) == digest else None

    @cached_property
    def _places(self) -> dict[str, _InFile]:
        places = {}
        for prefix, paths in self._files.items():
            for path in paths:
                # It may be anything by now. Then its tensors are copied.
                with contextlib.suppress(OSError, AdapterError, TooLargeError):
                    handle = path.open("rb", buffering=0)
                    weakref.finalize(self, handle.close)
                    file = TensorFile(handle, str(path), sys.maxsize)
                    for key, entry in file.tensors.items():
                        if entry.dtype in DTYPES:
                            places[canonical_name(prefix + key)] = _InFile(path, file, key)
        return places


def _digest(tensor: Tensor) -> bytes:
    return xxhash.xxh3_128_digest(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
