"""The denoisers and text encoders in a trainer's model, with their tensors under the names of the plain model's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from rlserve.errors import AdapterError
from rlserve.lora.formats.live.sharded import Shard, flat_shards, is_fsdp2
from rlserve.lora.keys import WRAPPER, component
from rlserve.lora.table import DENOISERS, TEXT_ENCODERS, adaptable_roots
from rlserve.lora.tensors import listing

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
