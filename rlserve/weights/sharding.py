"""Tensors that FSDP or FSDP2 has spread over ranks: finding each rank's own parts, or gathering those asked for.

Every rank must make the same calls. `timeout` bounds each wait for the others, in seconds.
"""

import contextlib
import datetime
import itertools
import json
import math
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from rlserve.errors import AdapterError, DeadlineError

RANKS_TIMEOUT = 300.0  # where the caller gives none
_NOTE_BYTES = 4096  # the most that one rank tells the others at a time
_Key = TypeVar("_Key", str, int)
T = TypeVar("T")


class Shard(NamedTuple):
    """This rank's part of a tensor: `local` holds the flattened tensor's elements from `start` on."""

    local: torch.Tensor
    start: int
    shape: tuple[int, ...]
    group: Any  # None where nothing is sharded
    device: torch.device
    parameter: torch.Tensor  # what an optimiser holds for it, which may be FSDP's flat parameter

    @property
    def dtype(self) -> torch.dtype:
        return self.local.dtype

    @property
    def requires_grad(self) -> bool:
        return self.parameter.requires_grad


class OwnShards(NamedTuple):
    """This rank's parts of a model's tensors, by name, and the ranks that have the other parts."""

    shards: list[tuple[str, Shard]] | Generator[tuple[str, Shard], None, None]
    group: Any
    device: torch.device

    @property
    def ranks(self) -> int:
        return dist.get_world_size(self.group)

    def exchange(self, note: Any, timeout: float) -> list[Any]:
        """Every rank's note, which is a little JSON. Unlike torch's call for objects, this has a deadline."""
        rows = torch.zeros(self.ranks, _NOTE_BYTES, dtype=torch.uint8, device="cpu")
        text = bytearray(json.dumps(note).encode())
        rows[dist.get_rank(self.group), : len(text)] = torch.frombuffer(text, dtype=torch.uint8)
        _merge(rows := rows.to(self.device), self.group, timeout)
        return [json.loads(row.tobytes().rstrip(b"\0")) for row in rows.cpu().numpy()]


def own_shards(tensors: Mapping[str, Any]) -> OwnShards | None:
    """None unless one group of ranks has split the tensors by rows. Its first rank gets those that aren't split."""
    found = {name: _shard_of(each.detach()) if hasattr(each, "device_mesh") else each for name, each in tensors.items()}
    groups = {each.group: each.device for each in found.values() if isinstance(each, Shard) and each.group is not None}
    if len(groups) != 1 or not all(isinstance(each, Shard | torch.Tensor) for each in found.values()):
        return None
    [(group, device)] = groups.items()
    if dist.get_world_size(group) == 1:
        return None

    def part_of(tensor: Any) -> Shard:
        if isinstance(tensor, Shard) and tensor.group is not None:
            return tensor
        flat = (tensor.local if isinstance(tensor, Shard) else tensor.detach()).reshape(-1)
        return Shard(flat if dist.get_rank(group) == 0 else flat[:0], 0, tuple(tensor.shape), group, device, flat)

    return OwnShards([(name, part_of(each)) for name, each in found.items()], group, device)


def divided(pairs: Generator[tuple[str, torch.Tensor], None, None], group: Any, device: torch.device) -> OwnShards:
    """For a stream that gives every rank the same whole tensors. Each rank takes an equal part of every tensor."""

    def parts() -> Generator[tuple[str, Shard], None, None]:
        with contextlib.closing(pairs):
            for name, tensor in pairs:
                flat = tensor.detach().reshape(-1)
                length = math.ceil(len(flat) / dist.get_world_size(group))
                start = min(length * dist.get_rank(group), len(flat))
                yield name, Shard(flat[start : start + length], start, tuple(tensor.shape), group, device, tensor)

    return OwnShards(parts(), group, device)


def is_sharded(value: object) -> bool:
    return isinstance(value, Shard) or hasattr(value, "device_mesh")


def flat_shards(wrapper: Any) -> dict[tuple[int, str], Shard]:
    """The parameters inside an FSDP wrapper's flat one, by their module's id and their name.

    It reads FSDP's private fields, because its public calls gather all of the flat parameter, however large that is.
    """
    handle = wrapper._handle
    if handle is None:
        return {}
    flat = handle.flat_param
    local = getattr(flat, "_local_shard", flat).detach()
    group = handle.process_group if handle.uses_sharded_strategy else None
    parameters = flat._params or [flat] * len(flat._fqns)  # without use_orig_params, the flat one itself is trained
    shards = {}
    for info, shape, part, parameter in zip(
        flat._param_infos, flat._shapes, flat._shard_param_infos, parameters, strict=True
    ):
        offset, count = part.offset_in_shard or 0, part.numel_in_shard or 0
        shards[id(info.module), info.param_name] = Shard(
            local[offset : offset + count],
            part.intra_param_start_idx or 0,
            tuple(shape),
            group,
            handle.device,
            parameter,
        )
    for tied in flat._shared_param_infos:
        if shard := shards.get((id(tied.prim_module), tied.prim_param_name)):
            shards[id(tied.module), tied.param_name] = shard
    return shards


def gather(tensors: Mapping[_Key, Any], timeout: float) -> dict[_Key, Any]:
    """The same mapping with each shard replaced by its tensor, after one collective for each process group."""
    gathered = dict(tensors)
    groups: dict[Any, dict[_Key, Shard]] = {}
    others = []
    sharded = [key for key, value in gathered.items() if type(value) not in (torch.Tensor, torch.nn.Parameter)]
    for key in sorted(sharded):
        value = gathered[key]
        if type(value).__name__ == "ShardedTensor":
            raise AdapterError("FSDP's sharded state dict can't be read: publish the model itself, on every rank")
        if hasattr(value, "device_mesh") and (value := _shard_of(value.detach())) is None:
            others.append(key)
        elif isinstance(value, Shard):
            groups.setdefault(value.group, {})[key] = value
    for group, shards in groups.items():
        if group is None:
            gathered.update({key: shard.local.view(shard.shape) for key, shard in shards.items()})
        else:
            gathered.update(_exchange(shards, group, timeout))
    if others:
        # Other placements are left to torch, whose collectives take no deadline. So first check that all ranks came.
        on_any_rank([True], (gathered[key] for key in others), timeout)
        gathered.update({key: gathered[key].detach().full_tensor() for key in others})
    return gathered


def gather_stream(
    pairs: Iterable[tuple[T, Any]], batch_bytes: int, timeout: float, drain: int
) -> Generator[tuple[T, Any], None, None]:
    """`gather` for a stream of (name, tensor), in collectives of about `batch_bytes`.

    A rank that stops early would leave the others waiting in a collective, ours or the stream's own. So closing this
    generator in a distributed job still takes part in them, for up to `drain` more pairs, and keeps nothing.
    """
    stream = iter(pairs)
    try:
        while batch := _gather_next(stream, batch_bytes, timeout):
            yield from batch
            batch.clear()  # before the next one takes its memory
    except GeneratorExit:
        if dist.is_available() and dist.is_initialized():
            rest = itertools.islice(stream, drain)
            with contextlib.suppress(Exception):  # the caller is already raising the error that matters
                while _gather_next(rest, batch_bytes, timeout):
                    pass
        raise


def on_any_rank(flags: list[bool], tensors: Iterable[Any], timeout: float) -> list[bool]:
    """Which flags are set on any of the ranks that these tensors are spread over."""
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


def _gather_next(stream: Iterator[tuple[T, Any]], batch_bytes: int, timeout: float) -> list[tuple[T, Any]]:
    """A tensor that isn't sharded ends the batch, because the stream may reuse its memory for the next one."""
    batch = []
    size = 0
    for name, tensor in stream:
        batch.append((name, tensor))
        if not is_sharded(tensor):
            break
        size += math.prod(tensor.shape) * tensor.dtype.itemsize
        if size >= batch_bytes:
            break
    gathered = gather({index: tensor for index, (_, tensor) in enumerate(batch)}, timeout)
    return [(name, gathered[index]) for index, (name, _) in enumerate(batch)]


def _split_axes(tensor: Any) -> list[int]:
    return [axis for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]


def _shard_of(tensor: Any) -> Shard | None:
    """This rank's part of a DTensor that is split by rows, as FSDP2's are. None for any other placement."""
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
    gathered = {}
    for (key, shard), region, size in zip(shards.items(), buffer.split(aligned), sizes, strict=True):
        flat = region[:size].view(shard.local.dtype)
        flat[shard.start : shard.start + shard.local.numel()] = shard.local
        gathered[key] = flat.view(shard.shape)
    _merge(buffer, group, timeout)
    return gathered


def _merge(buffer: torch.Tensor, group: Any, timeout: float) -> None:
    try:
        work = dist.all_reduce(buffer, dist.ReduceOp.MAX, group=group, async_op=True)
        work.wait(datetime.timedelta(seconds=max(timeout, 0.001)))  # to torch, zero means for ever
    except RuntimeError as error:
        raise DeadlineError(
            f"waited up to {timeout:g} s for the other ranks' parts of the weights: "
            f"every rank of a sharded model must publish ({error})"
        ) from error
