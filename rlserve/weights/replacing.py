"""Copies whole tensors over a denoiser's own, and back. Addresses stay, so compiled code and CUDA graphs stay valid."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import torch
import xxhash
from torch import Tensor, nn

from rlserve.errors import AdapterError, TooLargeError
from rlserve.weights.deltas import Run, apply_and_prove
from rlserve.weights.keys import FUSED, canonical_name
from rlserve.weights.tensor_file import TensorFile
from rlserve.weights.tensor_table import denoiser_tensors
from rlserve.weights.value import DTYPES, Bucket, TensorSpec, WholeTensors

WeightFiles = Mapping[str, Sequence[Path]]  # each denoiser's safetensors files, by the prefix of its tensors' names
WeightsKey = tuple[str, ...]  # the digests of the whole tensors that a denoiser holds; () for the base model


class TensorReplacer:
    """Knows which bucket each replaced tensor came from, so a change is right even after one that failed midway.

    It holds digests and no buffers, so a version that is dropped is freed though its values stay in the model.
    """

    def __init__(self, denoisers: Mapping[str, nn.Module]) -> None:
        self.originals = Originals({})
        self.on_progress: Callable[[], None] = lambda: None  # called for each tensor
        self.loaded: WeightsKey | None = ()  # None while the model holds a mixture
        self._denoisers = denoisers
        self._sources: dict[str, str | None] = {}  # each replaced tensor's bucket; None if it is half written

    def keep_originals(self, parts: Sequence[WholeTensors]) -> dict[str, Tensor]:
        """Saves the base values that these parts will replace, which is slow only once. Returns the model's tensors."""
        tensors = denoiser_tensors(self._denoisers)  # anew each time, since moving a module replaces its buffers
        for part in parts:
            for name in part.shapes:
                if name not in self.originals.kept:
                    self.originals.keep(name, self._read(name, tensors))
                self.on_progress()
        return tensors

    @torch.inference_mode()
    def load(self, parts: Sequence[WholeTensors]) -> None:
        """Gives the denoiser these tensors, later parts over earlier ones, and the base's values everywhere else."""
        tensors = self.keep_originals(parts)
        wanted = {
            name: (bucket, spec) for part in parts for bucket in part.buckets() for name, spec in bucket.spec.layout
        }
        self.loaded = None
        for name in [name for name in self._sources if name not in wanted]:
            self._write(name, self.originals.get(name, tensors[name]), tensors)
            del self._sources[name]
            if not self.originals.files:  # a model without files is the user's, who may change it between loads
                del self.originals.kept[name]
        for name, (bucket, spec) in wanted.items():
            if self._sources.get(name) != bucket.spec.digest:
                self._build(name, bucket.chain, spec, tensors)
                self._sources[name] = bucket.spec.digest
        self.loaded = tuple(part.digest for part in parts)

    def write_for_good(self, parts: Sequence[WholeTensors]) -> None:
        """Makes the base, with these tensors, the new base. The caller may then change it further."""
        self.load(parts)
        self._sources.clear()
        self.originals.kept.clear()
        self.loaded = ()

    def _build(self, name: str, chain: list[Bucket], spec: TensorSpec, tensors: Mapping[str, Tensor]) -> None:
        """Applies the deltas after the bucket that the tensor came from, or else starts from the whole bucket."""

        def follow(start: int) -> bool:
            self._sources[name] = None
            proved = self._patch(name, [each.runs_of(name) for each in chain[start + 1 :]], tensors)
            self.on_progress()
            return proved

        digests = [each.spec.digest for each in chain]
        if (source := self._sources.get(name)) in digests and follow(digests.index(source)):
            return
        self._write(name, spec.view(chain[0].data), tensors)
        if len(chain) > 1 and not follow(0):
            raise UnusableWeightsError(
                f"the deltas of this version don't give the trainer's {name}, so one of them is damaged. "
                "Remove the name, and publish it again"
            )

    def _write(self, name: str, value: Tensor, tensors: Mapping[str, Tensor]) -> None:
        self._sources[name] = None
        self._copy(name, value, tensors)
        self.on_progress()

    # A replica of several ranks overrides these three, since another rank may hold the tensor.

    def _read(self, name: str, tensors: Mapping[str, Tensor]) -> Tensor:
        return tensors[name]

    def _copy(self, name: str, value: Tensor, tensors: Mapping[str, Tensor]) -> None:
        tensors[name].copy_(value)
        for copy in _fused_copies(name, tensors):
            copy.copy_(value)

    def _patch(self, name: str, deltas: list[list[Run]], tensors: Mapping[str, Tensor]) -> bool:
        proved = patch(tensors[name], deltas)
        for copy in _fused_copies(name, tensors):
            copy.copy_(tensors[name])
        return proved


def patch(weight: Tensor, deltas: list[list[Run]]) -> bool:
    """Applies deltas to a model's tensor in place, and gives whether the result is proved."""
    values = weight.detach().contiguous()
    proved = apply_and_prove(deltas, values)
    if not weight.is_contiguous():
        weight.detach().copy_(values)
    return proved


def _fused_copies(name: str, tensors: Mapping[str, Tensor]) -> Iterable[Tensor]:
    """The slices of fused projections that repeat this tensor."""
    layer, _, kind = name.rpartition(".")
    parent, dot, leaf = layer.rpartition(".")
    for fused, members in FUSED.items():
        if leaf in members and (joined := tensors.get(f"{parent}{dot}{fused}.{kind}")) is not None:
            start = sum(len(tensors[f"{parent}{dot}{each}.{kind}"]) for each in members[: members.index(leaf)])
            yield joined[start : start + len(tensors[name])]


class UnusableWeightsError(Exception):
    """The checkpoint was overwritten, or a delta is damaged. The replacer knows its state, so other weights work."""


class Originals:
    """The base model's values of the tensors that have been replaced.

    If the checkpoint's files hold a tensor, only its digest is kept, so that replicas share the page cache's copy. The
    files stay open, so deleting one or renaming another over it does no harm. Any other tensor is copied.
    """

    def __init__(self, files: WeightFiles) -> None:
        self.files = files
        self.kept: dict[str, Tensor | bytes] = {}  # a copy, or a digest

    def keep(self, name: str, tensor: Tensor) -> None:
        """Call it before the tensor is first replaced."""
        value = tensor.detach().to("cpu")
        digest = _digest(value) if name in self._places else None
        in_file = digest is not None and self._read(name, value, digest) is not None
        self.kept[name] = digest if digest and in_file else value.clone()

    def get(self, name: str, like: Tensor) -> Tensor:
        kept = self.kept[name]
        value = kept if isinstance(kept, Tensor) else self._read(name, like, kept)
        if value is None:
            file, _ = self._places[name]
            raise UnusableWeightsError(
                f"this request needs the base model's {name}, and {file.label} was overwritten or can't "
                "be read any more. Put the file's contents back, or restart the service"
            )
        return value

    def _read(self, name: str, like: Tensor, digest: bytes) -> Tensor | None:
        file, key = self._places[name]
        if file.specs[key].shape != like.shape:
            return None
        try:
            value = file.tensor(key).to(like.dtype)
        except (OSError, AdapterError):
            return None
        return value if _digest(value) == digest else None

    @cached_property
    def _places(self) -> dict[str, tuple[TensorFile, str]]:
        """Each tensor's file, and its key there."""
        places = {}
        for prefix, paths in self.files.items():
            for path in paths:
                # If the file is gone or damaged, its tensors are copied instead.
                with contextlib.suppress(OSError, AdapterError, TooLargeError):
                    handle = path.open("rb", buffering=0)
                    weakref.finalize(self, handle.close)
                    file = TensorFile(handle, str(path))
                    for key, spec in file.specs.items():
                        if spec.dtype in DTYPES:
                            places[canonical_name(prefix + key)] = file, key
        return places


def _digest(tensor: Tensor) -> bytes:
    return xxhash.xxh3_128_digest(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
