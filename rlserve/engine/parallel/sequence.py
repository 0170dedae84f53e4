"""`parallel: {sequence: N}`: diffusers' Ulysses attention, by the model's own plan, for one pass at a time.

A split reorders attention's keys, and gives kernels other shapes, so it changes bits. `enable_parallelism` would split
every pass, for good. So this calls its parts, and leaves the model whole for the passes that must be exact.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig, ParallelConfig
from diffusers.hooks.context_parallel import apply_context_parallel, remove_context_parallel
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.overrides import TorchFunctionMode

from rlserve.engine.parallel.link import DONE, Link


class RankLeftError(Exception):
    """Another rank's work failed during a split pass. That rank has the cause."""


class SequenceSplit:
    def __init__(self, link: Link) -> None:
        """All ranks make one at the same time."""
        self._link = link
        # With `ulysses_anything`, the ranks needn't have equal numbers of tokens.
        self._ulysses = ContextParallelConfig(ulysses_degree=link.size, ulysses_anything=True)
        self._config = ParallelConfig(context_parallel_config=self._ulysses)
        with link.guard("while they met"):
            shape, names = self._ulysses.mesh_shape, self._ulysses.mesh_dim_names
            mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)  # a GPU's would choose a device by LOCAL_RANK
            self._config.setup(link.rank, link.size, link.device, mesh=mesh)

    @contextlib.contextmanager
    def of(self, denoiser: Any) -> Iterator[None]:
        """Inside it, all ranks call the denoiser with the same arguments, and each gets the whole result."""
        attentions = (getattr(module, "processor", None) for module in denoiser.modules())
        processors: list[Any] = [each for each in attentions if hasattr(each, "_parallel_config")]
        try:
            apply_context_parallel(denoiser, self._ulysses, denoiser._cp_plan)
            for processor in processors:
                processor._parallel_config = self._config
            with _VotedCollectives(self._link):
                yield
        finally:
            for processor in processors:
                processor._parallel_config = None
            remove_context_parallel(denoiser, denoiser._cp_plan)


class _VotedCollectives(TorchFunctionMode):
    """Runs each of diffusers' collectives only after a vote has shown that every rank has reached it."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is dist.all_gather:
            return self._all_gather(*args[:2])
        if func is torch.ops._c10d_functional.all_to_all_single:
            return self._all_to_all(*args[:3])
        return func(*args, **(kwargs or {}))

    def _all_gather(self, gathered: list[Tensor], own: Tensor) -> None:
        gathered[self._link.rank].copy_(own)
        self._meet()
        for rank, tensor in enumerate(gathered):  # gloo's own all-gather refuses tensors of different sizes
            self._link.broadcast(tensor, rank)

    def _all_to_all(self, sent: Tensor, received_rows: list[int], sent_rows: list[int]) -> Tensor:
        received = sent.new_empty(sum(received_rows), *sent.shape[1:])
        self._meet()
        with self._link.guard("in exchanging tokens"):
            dist.all_to_all_single(received, sent, received_rows, sent_rows)
        return received

    def _meet(self) -> None:
        if DONE in self._link.vote(0):
            raise RankLeftError
