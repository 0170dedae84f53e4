"""Reading the adapter out of a trainer's model."""

import gc
import math
import weakref
from collections.abc import Collection, Mapping
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import nn

from rlserve.errors import AdapterError
from rlserve.lora.formats.foreign.lokr import PARTS
from rlserve.lora.formats.options import Config, read_options
from rlserve.lora.formats.whole_keys import exact_names, refuse_text_encoders
from rlserve.lora.table import DENOISERS, TEXT_ENCODERS, adaptable_roots
from rlserve.weights.keys import canonical_name, component
from rlserve.weights.models import (
    ModelPart,
    Shard,
    find_parts,
    flat_shards,
    is_fsdp2,
    on_any_rank,
    parameter_of,
    refuse_offloaded,
    trainable_in_flat,
)
from rlserve.weights.value import listing

# MERGED: Finding the base tensors that are trained beside an adapter: without them it would give another policy.
# MERGED: The service's weights aren't at hand to compare with, so the evidence is the trainer's own:
# MERGED: - PEFT's config names them, or `load_lora_weights` has replaced them.
# MERGED: - A few weights require grad in a base that is otherwise frozen. Somebody unfroze them to train them.
# MERGED: - In a base that was never frozen, an optimiser has been updating a weight, or its values differ from the first read's.
# MERGED: - An earlier read found them trained.
# MERGED: `Tensor._version` is no evidence: loading a checkpoint raises it, and a write through `.data` doesn't.
# The attribute of a denoiser with the names that were found trained. There, copies of the model have it too.
TRAINED = "_rlserve_trained"
REPLACED_NORMS = "_transformer_norm_layers"  # where diffusers keeps the originals
_SAMPLED = 64  # about as many values of each weight; an optimiser's step moves nearly all of them
# A cast or another sharding changes the values that we see, so each dtype and shape has samples of its own.
_Samples = dict[tuple[str, torch.dtype, tuple[int, ...]], bytes]
_first_samples: weakref.WeakKeyDictionary[nn.Module, _Samples] = weakref.WeakKeyDictionary()


def trained_tensors(model: Any, adapter_name: str | None, timeout: float) -> dict[str, torch.Tensor | Shard]:
    """By canonical name. Every rank of a sharded model must call this, and each gets the same answer or error."""
    found: dict[str, torch.Tensor | Shard] = {}
    for prefix, part in find_parts(model, adapter_name).items():
        declared = _declared(part)
        trained = _trained(part, declared, timeout)
        names = [name for name in part.tensors if name in declared or name in trained]
        if names:
            refuse_offloaded(part.root, {prefix + name: part.tensors[name] for name in names})
        refuse_text_encoders(prefix + name for name in names)
        _refuse_most(part, prefix, [name for name in names if name not in declared])
        if merged := sorted(_merged_weights(part).intersection(names)):
            raise AdapterError(f"{listing(merged)} is trained and has an adapter merged into it: unmerge it first")
        _remember(part, trained | (declared - part.saved))
        tensors = {canonical_name(prefix + name): part.tensors[name] for name in names}
        found |= {name: tensor for name, tensor in tensors.items() if tensor.dtype.is_floating_point}
    return found


def _declared(part: ModelPart) -> set[str]:
    """Biases and replaced tensors belong to the base, so they count whichever adapter brought them."""
    names = part.saved | set(vars(part.root).get(REPLACED_NORMS) or ())
    for adapter, config in part.configs.items():
        names |= exact_names(getattr(config, "modules_to_save", None) or ())
        bias = getattr(config, "bias", None)
        if bias == "all":
            names.update(name for name in part.tensors if name.rpartition(".")[2] == "bias")
        elif bias == "lora_only":
            names.update(f"{path}bias" for path, layer in part.layers.items() if adapter in getattr(layer, "r", ()))
    return names


def _trained(part: ModelPart, declared: set[str], timeout: float) -> set[str]:
    known = set(vars(part.root).get(TRAINED, ()))
    weights = {name: each for name, each in part.tensors.items() if name not in declared and name not in part.buffers}
    unfrozen = {name for name, each in weights.items() if parameter_of(each).requires_grad}
    # What was watched stays so: it may have been trained since the last read, and frozen just now.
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
    if names or part.root in _first_samples:
        vars(part.root)[TRAINED] = frozenset(names).union(vars(part.root).get(TRAINED, ()))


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
    return {f"{path}weight" for path, layer in part.layers.items() if layer.merged_adapters}


def _in_optimizers(weights: Mapping[str, Any]) -> set[str]:
    """No tensor refers to its optimiser, so this searches the process."""
    stepped = {
        id(weight)
        for optimizer in gc.get_objects()
        if issubclass(type(optimizer), torch.optim.Optimizer)
        for group in getattr(optimizer, "param_groups", ())
        if group.get("lr") != 0
        for weight in group["params"]
        if weight.grad is not None or optimizer.state.get(weight)
    }
    return {name for name, weight in weights.items() if id(parameter_of(weight)) in stepped}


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


# MERGED: Finding the adapter inside a trainer's model, whatever wraps it, without importing PEFT.
class LiveAdapter(NamedTuple):
    tensors: dict[str, torch.Tensor | Shard]
    scales: tuple[tuple[str, float], ...]
    config: Config
    name: str | None  # None where the components' active adapters have different names
    may_train_base: bool  # if not, nothing more needs looking for


def find_adapter(model: Any, adapter_name: str | None) -> LiveAdapter:
    """The named adapter, or else the active one, with the scales that the model's own forward pass uses.

    Each denoiser and text encoder may have its own name for the active one.
    """
    scan = _ModelScan()
    for prefix, root in ({"": model} if isinstance(model, nn.Module) else adaptable_roots(model)).items():
        scan.visit(root, prefix, served=True)
    names = _choose_adapters(scan, adapter_name, type(model).__name__)
    config = tuple(
        (prefix, read_options(configs[name]))
        for prefix, configs in scan.configs.items()
        if (name := names.get(prefix, names.get(None))) in configs
    )
    tensors: dict[str, torch.Tensor | Shard] = {}
    scales = []
    for path, layer in scan.layers:
        scaling = vars(layer).get("scaling", {})
        name = names[None] if None in names else names.get(component(canonical_name(path)))
        if name is None or name not in scaling:
            continue
        children: Any = layer._modules
        scales.append((path, float(scaling[name])))
        if "lokr_w1" in children and not scan.shards:
            tensors.update({path + part: children[part][name] for part in PARTS if name in children.get(part, ())})
            continue
        if "lora_A" not in children or name not in children["lora_A"]._modules:
            raise AdapterError(f"{canonical_name(path)}: only linear and convolution layers can carry an adapter")
        tensors[path + "lora_A.weight"] = scan.weight(children["lora_A"]._modules[name])
        tensors[path + "lora_B.weight"] = scan.weight(up := children["lora_B"]._modules[name])
        if vars(layer).get("lora_bias", {}).get(name):
            tensors[path + "lora_B.bias"] = scan.weight(up, "bias")
        if name in (magnitudes := children.get("lora_magnitude_vector", ())):
            tensors[path + "lora_magnitude_vector"] = scan.weight(magnitudes[name])
    refuse_offloaded(model, tensors)
    return LiveAdapter(tensors, tuple(scales), config, names.get(None), scan.may_train_base)


class _ModelScan:
    """One pass over a model. It reads `_modules` and stops at adapted layers, as `named_modules` is too slow here."""

    def __init__(self) -> None:
        self.layers: list[tuple[str, nn.Module]] = []
        self.configs: dict[str, dict[str, Any]] = {}
        self.may_train_base = False
        self.shards: dict[tuple[int, str], Shard] = {}  # the weights in FSDP's flat parameters
        self._seen: set[int] = set()
        self._distributed = torch.distributed.is_available() and torch.distributed.is_initialized()

    def visit(self, module: nn.Module, path: str, served: bool) -> None:
        """`served` is false for modules that the service doesn't run."""
        self._seen.add(id(module))
        children = module._modules
        if self._distributed:
            self._handle_fsdp(module)
        if "base_layer" in children:
            self.layers.append((path, module))
            base: Any = children["base_layer"]
            if served:
                self._look_at_weights(base)
                self.may_train_base |= bool(base._modules)  # wrapped by itself, and left to the thorough search
            return
        attributes = vars(module)
        if configs := attributes.get("peft_config"):
            self.configs.setdefault(component(canonical_name(path) + "."), configs)
            self.may_train_base |= any(map(trains_base, configs.values()))
        if TRAINED in attributes or REPLACED_NORMS in attributes or "modules_to_save" in children:
            self.may_train_base = True
        # A trainer's own module may hold the denoiser beside a VAE, a critic or a reward model.
        is_container = not children.keys().isdisjoint(DENOISERS) and not canonical_name(path)
        if served and module._parameters and not is_container:
            self._look_at_weights(module)
        # A denoiser that is reachable under two names goes by its usual one.
        for name in children if path else sorted(children, key=lambda name: name not in DENOISERS):
            child = children[name]
            if child is None or name == "modules_to_save" or id(child) in self._seen:
                continue
            own = name in DENOISERS + TEXT_ENCODERS if is_container else served
            if child._modules:
                self.visit(child, f"{path}{name}.", own)
            elif own and child._parameters:
                self._look_at_weights(child)

    def _look_at_weights(self, module: nn.Module) -> None:
        for name, weight in module._parameters.items():
            if weight is not None and weight.requires_grad and name != "_flat_param":
                self.may_train_base = True

    def weight(self, holder: nn.Module, name: str = "weight") -> torch.Tensor | Shard:
        """The weight or bias of a factor, which FSDP may have wrapped by itself."""
        if self._distributed:
            self._handle_fsdp(holder)
        for inner in holder._modules.values():
            if inner is not None:
                return self.weight(inner, name)
        if shard := self.shards.get((id(holder), name)):
            return shard
        weight = holder._parameters.get(name)
        return getattr(holder, name) if weight is None else weight

    def _handle_fsdp(self, module: Any) -> None:
        if "_fsdp_wrapped_module" in module._modules:
            self.shards.update(flat_shards(module, only=("weight", "bias")))
            self.may_train_base |= any("lora_" not in path for path in trainable_in_flat(module))
        elif is_fsdp2(module):
            # After a forward pass, FSDP2 may leave gathered copies in place of the parameters: in the compute dtype,
            # and stale once the optimiser has stepped. Dropping them takes no communication.
            module.reshard()


def trains_base(config: Any) -> bool:
    """Whether a LoraConfig, or its fields as a dict, trains whole tensors beside the branches."""
    fields = config if isinstance(config, dict) else vars(config)
    return bool(fields.get("modules_to_save")) or fields.get("bias", "none") != "none"


def _choose_adapters(scan: _ModelScan, wanted: str | None, model: str) -> dict[str | None, str]:
    """The adapter's name by the prefix of each component, or under None if it is the same for all."""
    known = {name for configs in scan.configs.values() for name in configs}
    known = known or {name for _, layer in scan.layers for name in vars(layer).get("scaling", ())}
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
        (component(canonical_name(path)), name)
        for path, layer in scan.layers
        for name in layer.active_adapters  # type: ignore[union-attr]
        if name in vars(layer).get("scaling", ())
    }
    active = {name for _, name in pairs}
    if not pairs or len(dict(pairs)) < len(pairs):
        raise AdapterError(
            f"{len(active)} of the adapters {listing(sorted(known))} are active: choose one with adapter_name",
            "adapter_name",
        )
    return {None: active.pop()} if len(active) == 1 else dict(pairs)
