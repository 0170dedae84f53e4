"""How the trainer and its service take turns on the same GPUs. `memory.py` decides whether they have to."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, UntypedStorage

import rlserve
from rlserve import devices
from rlserve.algorithms.base import Algorithm
from rlserve.diffusion.loading.quantised import stored_tensors
from rlserve.training.config import TrainConfig
from rlserve.training.memory import Layout
from rlserve.training.ranks import Ranks
from rlserve.training.sharding import is_sharded, own_rows

_CHUNK_BYTES = 256 << 20  # torch rounds each pinned allocation up to a power of two, so tensors share chunks
_SECONDS_AFTER_FAILURE = 60


class Turns:
    """Every rank enters each of these blocks at the same point of the loop. Without `layout.sleeps` nothing moves.

    If only the service moves, it is awake except inside `updating`. If the trainer leaves too, the trainer has the
    GPUs except inside `sampling`.
    """

    _client: rlserve.Client

    def __init__(
        self, config: TrainConfig, layout: Layout, ranks: Ranks, algorithm: Algorithm, optimizer: torch.optim.Optimizer
    ) -> None:
        self._config = config
        self._layout = layout
        self.sleeps = layout.sleeps
        self._ranks = ranks
        self._algorithm = algorithm
        self._optimizer = optimizer
        self._host = HostCopy(ranks.device)

    @contextlib.contextmanager
    def serving(self, service: contextlib.AbstractContextManager[rlserve.Client]) -> Iterator[rlserve.Client]:
        """Opens the service, with room on the GPUs for its replicas to load. The other blocks go inside this one."""
        with contextlib.ExitStack() as stack:
            if self._layout.leaves:
                self._leave()
            self._client = stack.enter_context(service)
            if self._layout.leaves:
                self._come_back()
            elif self._layout.sleeps:
                self._ranks.on_first(self._client.wake)  # a killed attempt may have left a running service asleep
            yield self._client

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        """Inside it the service can sample. Nothing may read the trainer's weights there, so publish before it."""
        if not self._layout.leaves:
            yield
            return
        self._ranks.wait_for_all()  # so that after a failure, all ranks or none are in the block below
        try:
            self._leave()
            self._ranks.on_first(self._client.wake)
            yield
            self._come_back()
        except BaseException as error:
            if self._config.full:  # an adapter's last checkpoint is in host memory already
                self._ranks.regroup(error, None)  # a rank that still samples would fail with a misleading error
                with contextlib.suppress(rlserve.RLServeError):  # the first error is the one to raise
                    self._client.sleep(timeout=_SECONDS_AFTER_FAILURE)
                self._host.restore()
            raise

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Inside it the trainer has room for its gradients and activations. Every rank must have finished sampling."""
        wakes = self._layout.sleeps and not self._layout.leaves
        try:
            if wakes:
                self._ranks.on_first(self._client.sleep)
            yield
        except BaseException:
            if wakes and self._config.connect:  # a running service outlives the job
                devices.empty_cache(self._ranks.device)
                with contextlib.suppress(rlserve.RLServeError):
                    self._client.wake(timeout=_SECONDS_AFTER_FAILURE)
            raise
        devices.empty_cache(self._ranks.device)  # torch would otherwise keep the activations' memory from the replicas
        if wakes:
            self._ranks.wait_for_all()
            self._ranks.on_first(self._client.wake)

    def _leave(self) -> None:
        self._host.take(trainer_tensors(self._algorithm, self._optimizer))
        self._ranks.wait_for_all()

    def _come_back(self) -> None:
        self._ranks.wait_for_all()
        self._ranks.on_first(self._client.sleep)
        self._host.restore()


def trainer_tensors(algorithm: Algorithm, optimizer: torch.optim.Optimizer) -> Iterator[Tensor]:
    """All that the trainer holds between two updates. A tensor may come more than once."""
    yield from algorithm.model.parameters()
    yield from algorithm.model.buffers()
    for copy in algorithm.copies:
        yield from copy.values.values()
    for group in optimizer.param_groups:
        yield from group["params"]
    for state in optimizer.state.values():
        yield from (value for value in state.values() if isinstance(value, Tensor))


class HostCopy:
    """Keeps the contents of a device's tensors in pinned host memory, which it uses again each time.

    It empties and refills their storages, so every view and reference stays valid, FSDP's own included.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._chunks: list[Tensor] = []
        self._taken: list[tuple[UntypedStorage, list[Tensor]]] = []  # each with the pieces of chunks that hold it

    def take(self, tensors: Iterable[Tensor]) -> None:
        """Frees the tensors' memory on the device. They can't be read until `restore`."""
        assert not self._taken
        storages = self._storages(tensors)
        taken = list(zip(storages, self._places([each.nbytes() for each in storages]), strict=True))
        for storage, pieces in taken:
            for piece, part in zip(pieces, self._parts(storage, pieces), strict=True):
                piece.copy_(part, non_blocking=True)
        devices.wait_for_stream(self._device)
        self._taken = taken
        for storage in storages:
            storage.resize_(0)
        devices.release_memory(self._device)

    def restore(self) -> None:
        """If this is interrupted, calling it again finishes the work."""
        for storage, pieces in self._taken:
            if not storage.nbytes():
                storage.resize_(sum(map(len, pieces)))
            for piece, part in zip(pieces, self._parts(storage, pieces), strict=True):
                part.copy_(piece, non_blocking=True)
        devices.wait_for_stream(self._device)
        self._taken = []

    def _storages(self, tensors: Iterable[Tensor]) -> list[UntypedStorage]:
        shards = (own_rows(each) if is_sharded(each) else each for each in tensors)
        plain = (tensor for each in shards for tensor in stored_tensors(each))
        storages = dict.fromkeys(each.untyped_storage() for each in plain if each.device.type == self._device.type)
        return [each for each in storages if each.nbytes() and each.resizable()]

    def _places(self, sizes: list[int]) -> Iterator[list[Tensor]]:
        """Lays the sizes end to end over the chunks, and gives each one's pieces."""
        while (missing := sum(sizes) - sum(map(len, self._chunks))) > 0:
            size = min(_CHUNK_BYTES, 1 << (missing - 1).bit_length())
            self._chunks.append(torch.empty(size, dtype=torch.uint8, pin_memory=devices.has_streams(self._device)))
        free = self._chunks[::-1]
        for size in sizes:
            pieces = []
            while size:
                chunk = free.pop()
                pieces.append(chunk[:size])
                if len(chunk) > size:
                    free.append(chunk[size:])
                size -= len(pieces[-1])
            yield pieces

    def _parts(self, storage: UntypedStorage, pieces: list[Tensor]) -> tuple[Tensor, ...]:
        """The storage's bytes, cut to the pieces' lengths."""
        whole = torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)
        return whole.split([len(each) for each in pieces])
