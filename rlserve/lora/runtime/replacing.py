"""Copies whole tensors over a denoiser's own, and back. Addresses stay, so compiled code and CUDA graphs stay valid."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from rlserve.errors import InvalidRequestError
from rlserve.lora.adapter import Adapter
from rlserve.lora.runtime.originals import Originals
from rlserve.lora.runtime.sites import FUSED
from rlserve.lora.tensors import listing
from rlserve.lora.whole.buckets import WholeTensors
from rlserve.lora.whole.table import denoiser_tensors

WeightsKey = tuple[str, ...]  # equal for stacks that run on the same denoiser weights; () is the base model's


def whole_parts(adapters: Iterable[Adapter]) -> list[WholeTensors]:
    """What a stack replaces, with full weights first: an adapter's tensors go over those."""
    parts = [adapter.whole for adapter in adapters if adapter.whole is not None]
    return sorted(parts, key=lambda part: (not part.full, part.digest))


def weights_key(parts: Sequence[WholeTensors]) -> WeightsKey:
    return tuple(part.digest for part in parts)


def check_parts(parts: Sequence[WholeTensors]) -> None:
    """Refuses a stack in which one member would undo another."""
    if sum(part.full for part in parts) > 1:
        raise InvalidRequestError("a stack takes only one member that is full weights", "lora")
    seen: set[str] = set()
    for part in parts:
        if not part.full:
            if both := seen & part.shapes.keys():
                raise InvalidRequestError(
                    f"two adapters of the stack each replace {listing(sorted(both))}, so they can't run together",
                    "lora",
                )
            seen |= part.shapes.keys()


class TensorReplacer:
    """It notes where each tensor's value came from as it goes, so any change can follow one that failed midway.

    It holds digests and no buffer, so a version that is dropped is freed though its values stay in the model.
    """

    def __init__(self, denoisers: Mapping[str, nn.Module]) -> None:
        self.originals = Originals({})
        self.on_progress: Callable[[], None] = lambda: None  # called for each tensor
        self.loaded: WeightsKey | None = ()  # None while the model holds a mixture
        self._denoisers = denoisers
        self._sources: dict[str, str | None] = {}  # each replaced tensor's bucket; None if it is half written

    def keep_originals(self, parts: Sequence[WholeTensors]) -> None:
        """`load` does this too. It is slow only the first time."""
        self._keep((name for part in parts for name in part.shapes), denoiser_tensors(self._denoisers))

    @torch.inference_mode()
    def load(self, parts: Sequence[WholeTensors]) -> None:
        tensors = denoiser_tensors(self._denoisers)  # anew each time, since moving a module replaces its buffers
        wanted = {
            name: (bucket, spec) for part in parts for bucket in part.buckets() for name, spec in bucket.spec.layout
        }
        self._keep(wanted, tensors)
        self.loaded = None
        for name in [name for name in self._sources if name not in wanted]:
            self._write(name, self.originals.get(name, tensors[name]), tensors)
            del self._sources[name]
            self.originals.restored(name)
        for name, (bucket, spec) in wanted.items():
            if self._sources.get(name) != bucket.spec.digest:
                self._write(name, spec.view(bucket.buffer), tensors)
                self._sources[name] = bucket.spec.digest
        self.loaded = weights_key(parts)

    def write_for_good(self, parts: Sequence[WholeTensors]) -> None:
        """Makes the base, with these tensors, the new base. The caller may then change it further."""
        self.load(parts)
        self._sources.clear()
        self.originals.forget()
        self.loaded = ()

    def _keep(self, names: Iterable[str], tensors: Mapping[str, Tensor]) -> None:
        for name in names:
            self.originals.keep(name, tensors[name])
            self.on_progress()

    def _write(self, name: str, value: Tensor, tensors: Mapping[str, Tensor]) -> None:
        self._sources[name] = None
        tensors[name].copy_(value)
        for copy in _fused_copies(name, tensors):
            copy.copy_(value)
        self.on_progress()


def _fused_copies(name: str, tensors: Mapping[str, Tensor]) -> Iterable[Tensor]:
    """The slices of fused projections that repeat this tensor."""
    layer, _, kind = name.rpartition(".")
    parent, dot, leaf = layer.rpartition(".")
    for fused, members in FUSED.items():
        if leaf in members and (joined := tensors.get(f"{parent}{dot}{fused}.{kind}")) is not None:
            start = sum(len(tensors[f"{parent}{dot}{each}.{kind}"]) for each in members[: members.index(leaf)])
            yield joined[start : start + len(tensors[name])]
