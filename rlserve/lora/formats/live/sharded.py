"""Putting together tensors that FSDP or FSDP2 has spread over ranks. Only those that are asked for are gathered."""

import datetime
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from rlserve.errors import AdapterError, DeadlineError

RANKS_TIMEOUT = 300.0  # seconds to wait for the other ranks, where the caller gives none
_Key = TypeVar("_Key", str, int)


class Shard(NamedTuple):
    """This rank's part of a tensor: `local` is the flattened whole from element `start` on."""

    local: torch.Tensor
    start: int
    shape: tuple[int, ...]
    group: Any  # None where nothing is sharded
    device: torch.device
    parameter: torch.Tensor  # what an optimiser holds for it, which may be a whole flat parameter

    @property
    def dtype(self) -> torch.dtype:
        return self.local.dtype


def parameter_of(tensor: torch.Tensor | Shard) -> torch.Tensor:
    """What says whether the tensor is trained."""
    return tensor.parameter if isinstance(tensor, Shard) else tensor


def flat_shards(wrapper: Any, only: tuple[str, ...] = ()) -> dict[tuple[int, str], Shard]:
    """The parameters inside an FSDP wrapper's flat one, by their module's id and their name, which `only` selects.

    FSDP's public ways to them gather the whole flat parameter, however large it is.
    """
    handle = wrapper._handle
    if handle is None:
        return {}
    flat = handle.flat_param
    local = getattr(flat, "_local_shard", flat).detach()
    group = handle.process_group if handle.uses_sharded_strategy else None
    shards = {}
    for info, shape, part, parameter in zip(
        flat._param_infos, flat._shapes, flat._shard_param_infos, _parameters(flat), strict=True
    ):
        if not only or info.param_name in only:
            offset, count = part.offset_in_shard or 0, part.numel_in_shard or 0
            start = part.intra_param_start_idx or 0
            shards[id(info.module), info.param_name] = Shard(
                local[offset : offset + count], start, tuple(shape), group, handle.device, parameter
            )
    for tied in flat._shared_param_infos:
        if shard := shards.get((id(tied.prim_module), tied.prim_param_name)):
            shards[id(tied.module), tied.param_name] = shard
    return shards


def trainable_in_flat(wrapper: Any) -> list[str]:
    """The paths of the parameters that require grad in an FSDP wrapper's flat one."""
    if wrapper._handle is None:
        return []
    flat = wrapper._handle.flat_param
    return [path for path, parameter in zip(flat._fqns, _parameters(flat), strict=True) if parameter.requires_grad]


def _parameters(flat: Any) -> list[torch.Tensor]:
    return flat._params or [flat] * len(flat._fqns)  # without use_orig_params, it is trained as a whole


def is_fsdp2(module: torch.nn.Module) -> bool:
    return type(module).__name__.startswith("FSDP") and hasattr(module, "reshard")


def is_sharded(value: object) -> bool:
    return isinstance(value, Shard) or hasattr(value, "device_mesh")


def gather(tensors: Mapping[_Key, Any], timeout: float) -> dict[_Key, Any]:
    """The same mapping with whole tensors, after one collective per process group. Every rank must call it."""
    whole = dict(tensors)
    groups: dict[Any, dict[_Key, Shard]] = {}
    others = []
    sharded = [key for key, value in whole.items() if type(value) not in (torch.Tensor, torch.nn.Parameter)]
    for key in sorted(sharded):
        value = whole[key]
        if type(value).__name__ == "ShardedTensor":
            raise AdapterError("FSDP's sharded state dict can't be read: publish the model itself, on every rank")
        if hasattr(value, "device_mesh") and (value := _shard_of(value.detach())) is None:
            others.append(key)
        elif isinstance(value, Shard):
            groups.setdefault(value.group, {})[key] = value
    for group, shards in groups.items():
        if group is None:
            whole.update({key: shard.local.view(shard.shape) for key, shard in shards.items()})
        else:
            whole.update(_exchange(shards, group, timeout))
    if others:
        # Other layouts are left to torch, whose collectives take no deadline. So first see that every rank has come.
        on_any_rank([True], (whole[key] for key in others), timeout)
        whole.update({key: whole[key].detach().full_tensor() for key in others})
    return whole


def on_any_rank(flags: list[bool], tensors: Iterable[Any], timeout: float) -> list[bool]:
    """Which flags are set on any of the ranks that these tensors are spread over. Every rank must call it."""
    devices = {}
    for tensor in tensors:
        if isinstance(tensor, Shard):
            devices[tensor.group] = tensor.device
        elif mesh := getattr(tensor, "device_mesh", None):
            devices.update({mesh.get_group(axis): torch.device(mesh.device_type) for axis in _split_axes(tensor)})
    for group, device in devices.items():
        if group is not None:
            buffer = torch.tensor(flags, dtype=torch.uint8, device=device)
            _merge(buffer, group, timeout)
            flags = buffer.bool().tolist()
    return flags


def _split_axes(tensor: Any) -> list[int]:
    return [axis for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]


def _shard_of(tensor: Any) -> Shard | None:
    """Of a DTensor that is cut into rows, as FSDP2 does it."""
    from torch.distributed.tensor import Shard as Split

    mesh = tensor.device_mesh
    axes = _split_axes(tensor)
    if len(axes) != 1 or tensor.placements[axes[0]] != Split(0):
        return None
    shape = tuple(tensor.shape)
    axis = axes[0]
    first_row = min(math.ceil(shape[0] / mesh.size(axis)) * mesh.get_local_rank(axis), shape[0])
    start = first_row * math.prod(shape[1:])
    device = torch.device(mesh.device_type)
    return Shard(tensor.to_local().flatten(), start, shape, mesh.get_group(axis), device, tensor)


def _exchange(shards: Mapping[_Key, Shard], group: Any, timeout: float) -> dict[_Key, torch.Tensor]:
    """Each rank writes its parts among zeros. Merging them as bytes is exact, however uneven the parts are."""
    sizes = [math.prod(shard.shape) * shard.local.itemsize for shard in shards.values()]
    aligned = [size + -size % 8 for size in sizes]
    buffer = torch.zeros(sum(aligned), dtype=torch.uint8, device=next(iter(shards.values())).device)
    whole = {}
    for (key, shard), region, size in zip(shards.items(), buffer.split(aligned), sizes, strict=True):
        flat = region[:size].view(shard.local.dtype)
        flat[shard.start : shard.start + shard.local.numel()] = shard.local
        whole[key] = flat.view(shard.shape)
    _merge(buffer, group, timeout)
    return whole


def _merge(buffer: torch.Tensor, group: Any, timeout: float) -> None:
    try:
        work = dist.all_reduce(buffer, dist.ReduceOp.MAX, group=group, async_op=True)
        work.wait(datetime.timedelta(seconds=max(timeout, 0.001)))  # to torch, zero means for ever
    except RuntimeError as error:
        raise DeadlineError(
            f"waited up to {timeout:g} s for the other ranks' parts of the weights: "
            f"every rank of a sharded model must publish ({error})"
        ) from error
