"""Reading a trainer's model, whatever wraps it and without importing PEFT: its adapter, or its full weights.

`ModelWalk` finds the tensors and PEFT's layers. `LiveAdapter` and `full_tensors` each choose among those.
"""

import gc
import math
import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any

import torch
from torch import nn

from rlserve.errors import AdapterError, ConfigError, listing
from rlserve.weights import keys
from rlserve.weights.sharding import Shard, flat_shards, gather, on_any_rank

NO_ADAPTER = "."  # torch allows no dot in a module's name, so no adapter has this one
# The attribute of a denoiser with the names that were found trained. It is kept there so that copies inherit it.
_TRAINED = "_rlserve_trained"
_REPLACED_NORMS = "_transformer_norm_layers"  # where `load_lora_weights` keeps the norms that it has replaced
_SAMPLED = 64  # roughly how many values of a weight are compared; an optimiser's step moves nearly all of them
# A cast or another sharding changes the values that we see, so each dtype and shape has samples of its own.
_Samples = dict[tuple[str, torch.dtype, tuple[int, ...]], bytes]
_first_samples: weakref.WeakKeyDictionary[nn.Module, _Samples] = weakref.WeakKeyDictionary()

Tensors = dict[str, Any]  # each is a tensor, or this rank's `Shard` of one


def adaptable_roots(model: Any) -> dict[str, nn.Module]:
    """The denoisers and text encoders, by the prefix of their layers' names: "" for the denoiser, or the first of two.

    A layer's name is `canonical_name(prefix + path)`, which is not always `prefix + path`.
    """
    attribute = denoiser_attribute(model)
    roots = {keys.component(f"{attribute}."): getattr(model, attribute)} if attribute else {}
    for name in (keys.SECOND_DENOISER, *keys.TEXT_ENCODERS):
        part = getattr(model, name, None)
        if isinstance(part, nn.Module) and not any(part is root for root in roots.values()):
            roots[f"{name}."] = part
    if roots:
        return roots
    if isinstance(model, nn.Module):
        return {"": model}
    raise ConfigError(f"{type(model).__name__} is no torch module, and has no transformer, unet or text encoder")


def denoiser_roots(model: Any) -> dict[str, nn.Module]:
    """`adaptable_roots` without the text encoders."""
    return {prefix: root for prefix, root in adaptable_roots(model).items() if prefix in keys.DENOISER_PREFIXES}


def denoiser_attribute(model: Any) -> str | None:
    return next((name for name in keys.DENOISERS if isinstance(getattr(model, name, None), nn.Module)), None)


@dataclass
class ModelPart:
    """One denoiser or text encoder. Names are those of the plain model, relative to `root`."""

    root: nn.Module  # the module inside all of its wrappers
    configs: dict[str, Any] = field(default_factory=dict)  # PEFT's, by the adapter's name
    tensors: Tensors = field(default_factory=dict)  # parameters and saved buffers, without the adapters' own
    buffers: set[str] = field(default_factory=set)
    saved: set[str] = field(default_factory=set)  # tensors that are the adapter's `modules_to_save`
    layers: list[tuple[str, Any]] = field(default_factory=list)  # PEFT's, each with its path and a final dot
    visited: set[int] = field(default_factory=set)


class ModelWalk:
    """One pass over a model or pipeline. It reads `_modules`, since `named_modules` is too slow for every publish.

    The `modules_to_save` that it finds are those of `adapter_name`, or else of the active adapter. The tensors of a
    sharded model are its shards, with two exceptions: `summoned` takes FSDP's gathered copies inside
    `summon_full_params`, and `reshard=False` takes the copies that FSDP2 has gathered.
    """

    def __init__(
        self, model: Any, adapter_name: str | None = None, summoned: bool = False, reshard: bool = True
    ) -> None:
        self.distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self.has_saved_modules = False
        self._adapter_name = adapter_name
        self._summoned = summoned
        self._reshard = reshard
        self.flat_shards: dict[int, dict[str, Shard]] = {}  # the tensors in FSDP's flat parameters, by module id
        self._on_disk: set[int] = set()  # the ids of tensors that diffusers has offloaded there

        is_module = isinstance(model, nn.Module)
        self._model: Any
        self._model, shared_configs = self._unwrap(model) if is_module else (model, {})
        # A pipeline says which part is which. So does a trainer's own module that holds the denoiser beside others.
        self.is_named = not is_module or not self._model._modules.keys().isdisjoint(keys.DENOISERS)
        roots = adaptable_roots(self._model) if self.is_named else {"": self._model}
        self.parts: dict[str, ModelPart] = {}  # by the prefix of their canonical names
        for prefix, root in roots.items():
            part = self.parts[prefix] = ModelPart(*self._unwrap(root))
            self._visit(part.root, "", part)
            part.configs = part.configs or shared_configs  # PEFT may have wrapped all parts together

    @cached_property
    def layers(self) -> list[tuple[str, Any]]:
        """All of PEFT's layers, by path. Those of a VAE or a critic in a trainer's own module are among them."""
        rest = ModelPart(self._model, visited=set().union(*(part.visited for part in self.parts.values())))
        if isinstance(self._model, nn.Module):
            self._visit(self._model, "", rest)
        return [
            (prefix + path, each) for prefix, part in self.parts.items() for path, each in part.layers
        ] + rest.layers

    def adapter_tensor(self, holder: nn.Module, name: str = "weight") -> torch.Tensor | Shard:
        """A tensor of one of the modules inside PEFT's layer, which FSDP may have wrapped by itself."""
        self._enter(holder)
        for inner in holder._modules.values():
            if inner is not None:
                return self.adapter_tensor(inner, name)
        if shard := self.flat_shards.get(id(holder), {}).get(name):
            return shard
        tensor = holder._parameters.get(name)
        return getattr(holder, name) if tensor is None else tensor

    def refuse_offloaded(self, tensors: Tensors) -> None:
        """Refuses those of the model's tensors whose values an offload keeps elsewhere.

        accelerate leaves them on the meta device. diffusers' offload to disk leaves uninitialised memory in their
        place, which only its hooks can tell from weights.
        """
        on_disk = self._on_disk
        if away := [name for name, each in tensors.items() if id(each) in on_disk or getattr(each, "is_meta", False)]:
            where = "offloaded to disk" if on_disk else "offloaded, or were never loaded: they are on the meta device"
            raise AdapterError(
                f"can't read {listing(away, 3)}: the values are {where}. Publish the files that they were loaded from; "
                "or use an offload that keeps them in the model, which enable_model_cpu_offload does, and group "
                "offload without offload_to_disk_path"
            )

    def _unwrap(self, module: nn.Module) -> tuple[nn.Module, dict[str, Any]]:
        """The module inside DDP, FSDP, `torch.compile` and PEFT's two models, and PEFT's configs on any of them."""
        self._enter(module)
        configs = vars(module).get("peft_config") or {}
        if len(module._modules) == 1:
            ((name, child),) = module._modules.items()
            is_peft = name in ("base_model", "model") and "active_adapter" in vars(module)
            if child is not None and (is_peft or name == "module" or keys.WRAPPER.fullmatch(name)):
                inner, inner_configs = self._unwrap(child)
                return inner, configs or inner_configs
        return module, configs

    def _visit(self, module: Any, path: str, part: ModelPart, saved: bool = False) -> None:
        if module is None or id(module) in part.visited:
            return
        part.visited.add(id(module))
        self._enter(module)
        children = module._modules
        if "base_layer" in children:
            part.layers.append((path, module))
            self._visit(children["base_layer"], path, part, saved)
        elif "modules_to_save" in children:
            self.has_saved_modules = True
            copies = children["modules_to_save"]._modules
            names = module.active_adapters if self._adapter_name is None else [self._adapter_name]
            copy = next((copies[name] for name in names if name in copies), None)
            self._visit(children["original_module"] if copy is None else copy, path, part, saved or copy is not None)
        else:
            if not part.configs:
                part.configs = vars(module).get("peft_config") or {}
            if module._parameters or module._buffers or id(module) in self.flat_shards:
                self._add_tensors(module, path, part, saved)
            for name, child in children.items():
                is_wrapper = name[0] == "_" and keys.WRAPPER.fullmatch(name)
                self._visit(child, path if is_wrapper else f"{path}{name}.", part, saved)

    def _add_tensors(self, module: nn.Module, path: str, part: ModelPart, saved: bool) -> None:
        own: dict[str, Any] = {**module._parameters, **self.flat_shards.get(id(module), {}), **module._buffers}
        for name, tensor in own.items():
            if tensor is None or name == "_flat_param" or name in module._non_persistent_buffers_set:
                continue
            part.tensors[path + name] = tensor
            if name in module._buffers:
                part.buffers.add(path + name)
            if saved:
                part.saved.add(path + name)

    def _enter(self, module: Any) -> None:
        """Notes what an offload or FSDP has done to the module's tensors. Call it before reading them."""
        if registry := vars(module).get("_diffusers_hook"):
            group = getattr(registry.get_hook("group_offloading"), "group", None)
            if group is not None and group.offload_to_disk_path:
                self._on_disk.update(map(id, group.tensor_to_key))
        if not self.distributed:
            return
        if "_fsdp_wrapped_module" in module._modules:
            if not (self._summoned and module.training_state.name == "SUMMON_FULL_PARAMS"):
                for (holder, name), shard in flat_shards(module).items():
                    self.flat_shards.setdefault(holder, {})[name] = shard
        elif self._reshard and type(module).__name__.startswith("FSDP") and hasattr(module, "reshard"):
            # After a forward pass, FSDP2 may leave gathered copies in place of the parameters. They are in the compute
            # dtype, and stale once the optimiser has stepped. Dropping them takes no communication.
            module.reshard()


def full_tensors(model: Any, ignore_adapters: bool = False) -> Tensors:
    """The denoisers' tensors or shards. A key begins with its denoiser's name if the model says which that is."""
    adapter_name = NO_ADAPTER if ignore_adapters else None
    # An adapter that was merged into gathered copies isn't in the shards yet, so those copies must not be dropped.
    walk = ModelWalk(model, adapter_name, summoned=True, reshard=False)
    if not ignore_adapters:
        _require_merged(walk.parts)
    if walk.distributed and not any(map(_merged_weights, walk.parts.values())):
        walk = ModelWalk(model, adapter_name, summoned=True)
    tensors = {
        (prefix or ("transformer." if walk.is_named else "")) + name: tensor
        for prefix, part in walk.parts.items()
        if prefix in keys.DENOISER_PREFIXES
        for name, tensor in part.tensors.items()
    }
    walk.refuse_offloaded(tensors)
    return tensors


def _require_merged(parts: dict[str, ModelPart]) -> None:
    for prefix, part in parts.items():
        if part.layers and prefix not in keys.DENOISER_PREFIXES:
            raise AdapterError(
                f"{prefix[:-1]} has an adapter, which full weights would leave out: they are only the denoiser's. "
                "Pass the denoiser alone, and publish that adapter under a name of its own"
            )
        merged = {name for _, layer in part.layers for name in layer.merged_adapters}
        unmerged = {
            name
            for _, layer in part.layers
            for attribute in layer.adapter_layer_names
            for name in getattr(layer, attribute, ())
            if name not in layer.merged_adapters and (name in layer.active_adapters or not merged)
        }
        if unmerged:
            raise AdapterError(
                f"the model's adapter {listing(sorted(unmerged))} isn't merged, so full weights would leave it out. "
                "Merge it first, with merge_adapter() or fuse_lora(); or publish the adapter, without full=True",
                "full",
            )


class LiveAdapter:
    """The model's adapter of that name, or else its active one. Each part may have its own name for the active one.

    Every rank of a sharded model must make the same calls, and each gets the same answers or errors.
    """

    def __init__(self, model: Any, adapter_name: str | None) -> None:
        walk = ModelWalk(model, adapter_name)
        self._names = _choose_adapters(walk, adapter_name, type(model).__name__)
        if walk.has_saved_modules and self._names.get(None) != adapter_name:  # walk again, now that we know the name
            walk = ModelWalk(model, self._names[None])
        self._walk = walk
        self.is_named = walk.is_named
        self.configs = {
            prefix: part.configs[name]
            for prefix, part in walk.parts.items()
            if (name := self._names.get(None) or self._names.get(prefix)) in part.configs
        }

    def branches(self, timeout: float) -> tuple[Tensors, dict[str, float]]:
        """The gathered tensors by PEFT's keys, and by path the scales that the model's own forward pass uses."""
        walk = self._walk
        tensors: Tensors = {}
        scales = {}
        for path, layer in walk.layers:
            name = self._names.get(None) or self._names.get(keys.component(keys.canonical_name(path)))
            if name is None or name not in vars(layer).get("scaling", ()):
                continue
            children = layer._modules
            scales[path] = float(layer.scaling[name])
            if "lokr_w1" in children and not walk.flat_shards:
                factors = (key for key in children if key.startswith("lokr_") and name in children[key])
                tensors |= {path + key: walk.adapter_tensor(children[key], name) for key in factors}
                continue
            if "lora_A" not in children or name not in children["lora_A"]._modules:
                raise AdapterError(
                    f"{keys.canonical_name(path)}: only linear and convolution layers can carry an adapter"
                )
            tensors[path + "lora_A.weight"] = walk.adapter_tensor(children["lora_A"]._modules[name])
            tensors[path + "lora_B.weight"] = walk.adapter_tensor(up := children["lora_B"]._modules[name])
            if vars(layer).get("lora_bias", {}).get(name):
                tensors[path + "lora_B.bias"] = walk.adapter_tensor(up, "bias")
            if name in (magnitudes := children.get("lora_magnitude_vector", ())):
                tensors[path + "lora_magnitude_vector"] = walk.adapter_tensor(magnitudes[name])
        walk.refuse_offloaded(tensors)
        return gather(tensors, timeout) if walk.distributed else tensors, scales

    def trained_tensors(self, timeout: float) -> Tensors:
        """The base tensors that are trained beside the branches, by canonical name, and not yet gathered.

        The service's weights aren't here to compare with. So a tensor counts as trained if:
        - PEFT's config names it, or `load_lora_weights` has replaced it;
        - it is one of a few that require grad, in a base that is otherwise frozen;
        - in a base that was never frozen, an optimiser has updated it, or its values differ from the first read's;
        - or an earlier read found it trained.
        `Tensor._version` is no evidence: loading a checkpoint raises it, and a write through `.data` doesn't.
        """
        found: Tensors = {}
        for prefix, part in self._walk.parts.items():
            declared = _declared(part)
            trained = _trained(part, declared, timeout)
            if not (names := [name for name in part.tensors if name in declared or name in trained]):
                continue
            tensors = {keys.canonical_name(prefix + name): part.tensors[name] for name in names}
            self._walk.refuse_offloaded(tensors)
            keys.refuse_text_encoders(tensors)
            _refuse_most(part, prefix, [name for name in names if name not in declared])
            if merged := sorted(_merged_weights(part).intersection(names)):
                raise AdapterError(f"{listing(merged)} is trained and has an adapter merged into it: unmerge it first")
            _remember(part, trained | (declared - part.saved))
            found |= {name: tensor for name, tensor in tensors.items() if tensor.dtype.is_floating_point}
        return found


def _choose_adapters(walk: ModelWalk, wanted: str | None, model: str) -> dict[str | None, str]:
    """The adapter's name by the prefix of each part, or under None if it is the same for all."""
    known = {name for part in walk.parts.values() for name in part.configs}
    known = known or {name for _, layer in walk.layers for name in vars(layer).get("scaling", ())}
    if not known:
        raise AdapterError(
            f"the {model} has no LoRA adapter: add one with get_peft_model or add_adapter. "
            "To publish all of its weights, pass full=True"
        )
    if wanted is not None:
        if wanted not in known:
            raise AdapterError(f"the model has no adapter {wanted!r}, only {listing(sorted(known))}", "adapter_name")
        return {None: wanted}
    if len(known) == 1:
        return {None: known.pop()}
    pairs: set[tuple[str | None, str]] = {
        (keys.component(keys.canonical_name(path)), name)
        for path, layer in walk.layers
        for name in layer.active_adapters
        if name in vars(layer).get("scaling", ())
    }
    active = {name for _, name in pairs}
    if not pairs or len(dict(pairs)) < len(pairs):
        raise AdapterError(
            f"{len(active)} of the adapters {listing(sorted(known))} are active: choose one with adapter_name",
            "adapter_name",
        )
    return {None: active.pop()} if len(active) == 1 else dict(pairs)


def _declared(part: ModelPart) -> set[str]:
    """What PEFT or diffusers says is trained. Biases and replaced tensors count whichever adapter brought them."""
    names = part.saved | set(vars(part.root).get(_REPLACED_NORMS) or ())
    for adapter, config in part.configs.items():
        names |= keys.exact_names(getattr(config, "modules_to_save", None) or ())
        bias = getattr(config, "bias", None)
        if bias == "all":
            names.update(name for name in part.tensors if name.rpartition(".")[2] == "bias")
        elif bias == "lora_only":
            names.update(f"{path}bias" for path, layer in part.layers if adapter in getattr(layer, "r", ()))
    return names


def _trained(part: ModelPart, declared: set[str], timeout: float) -> set[str]:
    """The weights that are trained, apart from the `declared` ones."""
    known = set(vars(part.root).get(_TRAINED, ()))
    weights = {name: each for name, each in part.tensors.items() if name not in declared and name not in part.buffers}
    unfrozen = {name for name, each in weights.items() if each.requires_grad}
    # A weight that was watched once stays watched: it may have been trained since the last read, and then frozen.
    watched = {name for name, _, _ in _first_samples.get(part.root, ())}
    if 2 * len(unfrozen) <= len(weights):
        trained = known | unfrozen
    else:
        trained = known
        watched |= unfrozen
    if candidates := {name: each for name, each in weights.items() if name in watched and name not in trained}:
        stepped, changed = _evidence(part, candidates, timeout)
        _remember(part, stepped)  # even if this read is refused, since the optimiser may be gone by the next
        trained |= stepped | changed
    return trained


def _evidence(part: ModelPart, weights: Mapping[str, Any], timeout: float) -> tuple[set[str], set[str]]:
    """The weights that an optimiser has updated, and those whose values have changed."""
    is_first = part.root not in _first_samples
    first = _first_samples.setdefault(part.root, {})
    merged = _merged_weights(part)
    samples = _sample({name: weight for name, weight in weights.items() if name not in merged})
    changed = {key[0] for key, values in samples.items() if first.setdefault(key, values) != values}
    # A sample can miss a sparse update, so a change anywhere is a reason to look at the optimisers again.
    stepped = _in_optimizers(weights) if is_first or changed else set()
    # A rank sees nothing of a weight whose shards are all elsewhere.
    flags = on_any_rank([name in each for name in weights for each in (stepped, changed)], weights.values(), timeout)
    return set(compress(weights, flags[::2])), set(compress(weights, flags[1::2]))


def _remember(part: ModelPart, names: set[str]) -> None:
    if names:
        vars(part.root)[_TRAINED] = frozenset(names).union(vars(part.root).get(_TRAINED, ()))


def _refuse_most(part: ModelPart, prefix: str, names: Collection[str]) -> None:
    if not names:
        return
    sizes = {name: math.prod(tensor.shape) for name, tensor in part.tensors.items() if name not in part.buffers}
    if 2 * sum(sizes.get(name, 0) for name in names) > sum(sizes.values()):
        raise AdapterError(
            f"most of the base weights are trained or have changed: {listing(prefix + name for name in names)}. "
            "To publish them all, merge the adapter and pass full=True. To publish only the adapter, keep them as the "
            "checkpoint has them, with requires_grad_(False)"
        )


def _merged_weights(part: ModelPart) -> set[str]:
    return {f"{path}weight" for path, layer in part.layers if layer.merged_adapters}


def _in_optimizers(weights: Mapping[str, Any]) -> set[str]:
    """The weights that an optimiser has stepped. No tensor refers to its optimiser, so this searches the process."""
    stepped = {
        id(weight)
        for optimizer in gc.get_objects()
        if issubclass(type(optimizer), torch.optim.Optimizer)
        for group in getattr(optimizer, "param_groups", ())
        if group.get("lr") != 0
        for weight in group["params"]
        if weight.grad is not None or optimizer.state.get(weight)
    }
    return {
        name for name, each in weights.items() if id(each.parameter if isinstance(each, Shard) else each) in stepped
    }


def _sample(weights: Mapping[str, Any]) -> _Samples:
    """Evenly spaced values of this rank's part of each weight, with one transfer for each device and dtype."""
    groups: dict[Any, dict[Any, torch.Tensor]] = {}
    samples: _Samples = {}
    for name, weight in weights.items():
        local = weight.local if isinstance(weight, Shard) else getattr(weight, "_local_tensor", weight)
        local = local.data.contiguous()
        key = (name, local.dtype, tuple(local.shape))
        samples[key] = b""  # also for an empty shard, so that every rank watches the same names
        if (size := local.numel()) and not local.is_meta:
            step = size // _SAMPLED | 1  # odd, so that it doesn't stay in one column
            groups.setdefault((local.device, local.dtype), {})[key] = local.as_strided((size // step,), (step,))
    for group in groups.values():
        data = torch.cat(list(group.values())).cpu().view(torch.uint8).numpy().tobytes()
        start = 0
        for key, spaced in group.items():
            samples[key] = data[start : start + spaced.nbytes]
            start += spaced.nbytes
    return samples
