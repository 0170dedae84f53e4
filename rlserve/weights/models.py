"""The full weights of a trainer's model."""

import datetime
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from rlserve.errors import AdapterError, DeadlineError
from rlserve.lora.table import DENOISERS, TEXT_ENCODERS, adaptable_roots
from rlserve.weights.keys import DENOISER_PREFIXES, WRAPPER, component
from rlserve.weights.value import listing

# MERGED: Putting together tensors that FSDP or FSDP2 has spread over ranks. Only those that are asked for are gathered.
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


# MERGED: The denoisers and text encoders in a trainer's model, with their tensors under the names of the plain model's.
NO_ADAPTER = "."  # torch allows no dot in a module's name, so no adapter has this one


@dataclass
class ModelPart:
    """One denoiser or text encoder. Names are relative to `root`, which is the module inside all its wrappers."""

    root: nn.Module
    is_named: bool  # whether a pipeline or a container says which part it is
    configs: dict[str, Any]  # PEFT's, by the adapter's name
    tensors: dict[str, torch.Tensor | Shard] = field(default_factory=dict)  # parameters and saved buffers
    buffers: set[str] = field(default_factory=set)
    saved: set[str] = field(default_factory=set)  # tensors that are the adapter's `modules_to_save`
    layers: dict[str, Any] = field(default_factory=dict)  # PEFT's, by path with a final dot


def find_parts(
    model: Any, adapter_name: str | None, summoned: bool = False, reshard: bool = True
) -> dict[str, ModelPart]:
    """By the prefix of their canonical names. `modules_to_save` are this adapter's, or else the active one's.

    The tensors of a sharded model are its shards. `summoned` takes the gathered copies instead inside FSDP's
    `summon_full_params`, and `reshard=False` takes those that FSDP2 holds now.
    """
    walk = _PartsWalk(adapter_name, summoned, reshard)
    shared = {}
    if isinstance(model, nn.Module):
        inner = walk.unwrap(model)
        # A trainer's own module may hold the denoiser beside a VAE, a critic or a reward model.
        if inner._modules.keys().isdisjoint(DENOISERS):
            return {"": walk.part(inner, False, {})}
        shared = vars(inner).get("peft_config", {})
        roots: dict[str, nn.Module] = {}
        for name in DENOISERS + TEXT_ENCODERS:
            if (child := inner._modules.get(name)) is not None and child not in roots.values():
                roots.setdefault(component(f"{name}."), child)
    else:
        roots = adaptable_roots(model)
    return {prefix: walk.part(walk.unwrap(root), True, shared) for prefix, root in roots.items()}


def refuse_offloaded(model: Any, tensors: Mapping[str, Any]) -> None:
    """Refuses those of the model's tensors whose values an offload keeps elsewhere.

    accelerate leaves them on the meta device. diffusers' offload to disk leaves uninitialised memory in their place,
    which only its hooks can tell from weights.
    """
    on_disk: set[int] = set()
    modules: list[Any] = [model] if isinstance(model, nn.Module) else list(adaptable_roots(model).values())
    seen = {id(None)}
    while modules:  # `modules()` takes several times as long
        if id(module := modules.pop()) in seen:
            continue
        seen.add(id(module))
        modules += module._modules.values()
        if registry := vars(module).get("_diffusers_hook"):
            group = getattr(registry.get_hook("group_offloading"), "group", None)
            if group is not None and group.offload_to_disk_path:
                on_disk.update(map(id, group.tensor_to_key))
    if away := [name for name, each in tensors.items() if id(each) in on_disk or getattr(each, "is_meta", False)]:
        where = "offloaded to disk" if on_disk else "offloaded, or were never loaded: they are on the meta device"
        raise AdapterError(
            f"can't read {listing(away, 3)}: the values are {where}. Publish the files that they were loaded from; or "
            "use an offload that keeps them in the model, which enable_model_cpu_offload does, and group offload "
            "without offload_to_disk_path"
        )


class _PartsWalk:
    def __init__(self, adapter_name: str | None, summoned: bool, reshard: bool) -> None:
        self._adapter_name = adapter_name
        self._summoned = summoned
        self._reshard = reshard
        self._shards: dict[int, dict[str, Shard]] = {}  # by module id
        self._seen: set[int] = set()

    def unwrap(self, module: nn.Module) -> nn.Module:
        """Passes through DDP, FSDP, `torch.compile`, and PEFT's two models."""
        self._handle_fsdp(module)
        if len(module._modules) == 1:
            ((name, child),) = module._modules.items()
            is_peft = name in ("base_model", "model") and "active_adapter" in vars(module)
            if child is not None and (is_peft or name == "module" or WRAPPER.fullmatch(name)):
                return self.unwrap(child)
        return module

    def part(self, root: nn.Module, is_named: bool, shared_configs: dict[str, Any]) -> ModelPart:
        part = ModelPart(root, is_named, vars(root).get("peft_config", shared_configs))
        self._seen.clear()
        self._visit(root, "", part, saved=False)
        return part

    def _visit(self, module: nn.Module | None, path: str, part: ModelPart, saved: bool) -> None:
        if module is None or id(module) in self._seen:
            return
        self._seen.add(id(module))
        self._handle_fsdp(module)
        children = module._modules
        if "base_layer" in children:
            part.layers[path] = module
            self._visit(children["base_layer"], path, part, saved)
        elif "modules_to_save" in children:
            copy = self._saved_copy(module)
            self._visit(children["original_module"] if copy is None else copy, path, part, saved or copy is not None)
        else:
            if module._parameters or module._buffers or id(module) in self._shards:
                self._add(module, path, part, saved)
            for name, child in children.items():
                is_wrapper = name[0] == "_" and WRAPPER.fullmatch(name)
                self._visit(child, path if is_wrapper else f"{path}{name}.", part, saved)

    def _add(self, module: nn.Module, path: str, part: ModelPart, saved: bool) -> None:
        own: dict[str, Any] = {**module._parameters, **self._shards.get(id(module), {}), **module._buffers}
        for name, tensor in own.items():
            if tensor is None or name == "_flat_param" or name in module._non_persistent_buffers_set:
                continue
            part.tensors[path + name] = tensor
            if name in module._buffers:
                part.buffers.add(path + name)
            if saved:
                part.saved.add(path + name)

    def _saved_copy(self, wrapper: Any) -> nn.Module | None:
        copies = wrapper._modules["modules_to_save"]._modules
        names = wrapper.active_adapters if self._adapter_name is None else [self._adapter_name]
        return next((copies[name] for name in names if name in copies), None)

    def _handle_fsdp(self, module: Any) -> None:
        if "_fsdp_wrapped_module" in module._modules:
            if not (self._summoned and module.training_state.name == "SUMMON_FULL_PARAMS"):
                for (holder, name), shard in flat_shards(module).items():
                    self._shards.setdefault(holder, {})[name] = shard
        elif self._reshard and is_fsdp2(module):
            module.reshard()  # copies that a forward pass left may be stale, and are in the compute dtype


def model_tensors(model: Any, ignore_adapters: bool = False) -> dict[str, Any]:
    """Tensors or shards, under keys that begin with their denoiser's name if the model says which it is."""
    adapter_name = NO_ADAPTER if ignore_adapters else None
    # What was written to gathered copies, as by merging an adapter, isn't in the shards yet.
    parts = find_parts(model, adapter_name, summoned=True, reshard=False)
    if not ignore_adapters:
        _require_merged(parts)
    if not any(layer.merged_adapters for part in parts.values() for layer in part.layers.values()):
        parts = find_parts(model, adapter_name, summoned=True)
    tensors = {
        (prefix or ("transformer." if part.is_named else "")) + name: tensor
        for prefix, part in parts.items()
        if prefix in DENOISER_PREFIXES
        for name, tensor in part.tensors.items()
    }
    refuse_offloaded(model, tensors)
    return tensors


def _require_merged(parts: dict[str, ModelPart]) -> None:
    for prefix, part in parts.items():
        if part.layers and prefix not in DENOISER_PREFIXES:
            raise AdapterError(
                f"{prefix[:-1]} has an adapter, which full weights would leave out: they are only the denoiser's. "
                "Pass the denoiser alone, and publish that adapter under a name of its own"
            )
        merged = {name for layer in part.layers.values() for name in layer.merged_adapters}
        unmerged = {
            name
            for layer in part.layers.values()
            for name in _adapters_on(layer) - set(layer.merged_adapters)
            if name in layer.active_adapters or not merged
        }
        if unmerged:
            raise AdapterError(
                f"the model's adapter {listing(sorted(unmerged))} isn't merged, so full weights would leave it out. "
                "Merge it first, with merge_adapter() or fuse_lora(); or publish the adapter, without full=True",
                "full",
            )


def _adapters_on(layer: Any) -> set[str]:
    return {name for attribute in layer.adapter_layer_names for name in getattr(layer, attribute, ())}
