"""Finding the adapter inside a trainer's model, whatever wraps it, without importing PEFT."""

from typing import Any, NamedTuple

import torch
from torch import nn

from rlserve.errors import AdapterError
from rlserve.lora.formats.foreign.lokr import PARTS
from rlserve.lora.formats.live.base_weights import REPLACED_NORMS, TRAINED
from rlserve.lora.formats.live.parts import refuse_offloaded
from rlserve.lora.formats.live.sharded import Shard, flat_shards, is_fsdp2, trainable_in_flat
from rlserve.lora.formats.options import Config, read_options
from rlserve.lora.keys import canonical_name, component
from rlserve.lora.table import DENOISERS, TEXT_ENCODERS, adaptable_roots
from rlserve.lora.tensors import listing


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
