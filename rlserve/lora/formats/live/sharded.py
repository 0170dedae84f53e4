"""Putting together an adapter that FSDP or FSDP2 has spread over ranks. No base weight is ever gathered."""

import datetime
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rlserve.errors import DeadlineError


class Shard(NamedTuple):
    """This rank's part of a tensor: `local` is the flattened whole from element `start` on."""

    local: torch.Tensor
    start: int
    shape: tuple[int, ...]
    group: Any  # None where nothing is sharded
    device: torch.device


def flat_shards(wrapper: Any) -> dict[int, Shard]:
    """The weights inside an FSDP wrapper's flat parameter, by the id of the module that each belongs to.

    FSDP's public ways to them gather the whole flat parameter, base weights included.
    """
    handle = wrapper._handle
    if handle is None:
        return {}
    flat = handle.flat_param
    local = getattr(flat, "_local_shard", flat).detach()
    group = handle.process_group if handle.uses_sharded_strategy else None
    shards = {}
    for info, shape, part in zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True):
        if info.param_name == "weight":
            offset, count = part.offset_in_shard or 0, part.numel_in_shard or 0
            start = part.intra_param_start_idx or 0
            shards[id(info.module)] = Shard(local[offset : offset + count], start, tuple(shape), group, handle.device)
    return shards


def gather(tensors: Mapping[str, Any], timeout: float) -> dict[str, Any]:
    """The same mapping with whole tensors, after one collective per process group. Every rank must call it."""
    whole = dict(tensors)
    groups: dict[Any, dict[str, Shard]] = {}
    sharded = [key for key, value in whole.items() if type(value) not in (torch.Tensor, torch.nn.Parameter)]
    for key in sorted(sharded):
        value = whole[key]
        if hasattr(value, "device_mesh"):
            value = whole[key] = _shard_of(value.detach())
        if isinstance(value, Shard):
            groups.setdefault(value.group, {})[key] = value
    for group, shards in groups.items():
        if group is None:
            whole.update({key: shard.local.view(shard.shape) for key, shard in shards.items()})
        else:
            whole.update(_exchange(shards, group, timeout))
    return whole


def _shard_of(tensor: Any) -> Shard | torch.Tensor:
    from torch.distributed.tensor import Shard as Split

    mesh = tensor.device_mesh
    axes = [axis for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    if len(axes) != 1 or tensor.placements[axes[0]] != Split(0):
        return tensor.full_tensor()
    shape = tuple(tensor.shape)
    axis = axes[0]
    first_row = min(math.ceil(shape[0] / mesh.size(axis)) * mesh.get_local_rank(axis), shape[0])
    start = first_row * math.prod(shape[1:])
    return Shard(tensor.to_local().flatten(), start, shape, mesh.get_group(axis), torch.device(mesh.device_type))


def _exchange(shards: Mapping[str, Shard], group: Any, timeout: float) -> dict[str, torch.Tensor]:
    """Each rank writes its parts among zeros. Summing them as bytes is exact, however uneven the parts are."""
    sizes = [math.prod(shard.shape) * shard.local.itemsize for shard in shards.values()]
    aligned = [size + -size % 8 for size in sizes]
    buffer = torch.zeros(sum(aligned), dtype=torch.uint8, device=next(iter(shards.values())).device)
    whole = {}
    for (key, shard), region, size in zip(shards.items(), buffer.split(aligned), sizes, strict=True):
        flat = region[:size].view(shard.local.dtype)
        flat[shard.start : shard.start + shard.local.numel()] = shard.local
        whole[key] = flat.view(shard.shape)
    try:
        dist.all_reduce(buffer, group=group, async_op=True).wait(datetime.timedelta(seconds=timeout))
    except RuntimeError as error:
        raise DeadlineError(
            f"waited up to {timeout:g} s for the other ranks' parts of the adapter: "
            f"every rank of a sharded model must publish ({error})"
        ) from error
    return whole
