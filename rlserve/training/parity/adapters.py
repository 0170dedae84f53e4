"""Matching a model's PEFT adapters with those that made a batch. They are known by their digests, not their names."""

import contextlib
import math
from dataclasses import replace
from typing import Any

from torch import nn

from rlserve.diffusion.batch import AdapterStamp, Batch
from rlserve.errors import AdapterError
from rlserve.lora import Adapter
from rlserve.lora.formats import read_adapter
from rlserve.lora.formats.read import read_model
from rlserve.weights.keys import canonical_name
from rlserve.weights.value import Weights


def label(member: AdapterStamp) -> str:
    unnamed = "full weights" if member.full else "the adapter"
    return f"{member.name or unnamed}{f' v{member.version}' if member.version else ''}"


class AdapterMatch:
    """Every rank of a sharded model must make one."""

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        self._model = model
        self._stack = batch.adapters
        self._members = [each for each in batch.adapters if not each.full]
        self._layers: list[Any] = [layer for layer in model.modules() if hasattr(layer, "lora_B")]
        self._adapters: dict[str, Adapter] = {}  # by PEFT's names, the active ones first
        self._unreadable: str | None = None
        self._other_names: set[str] = set()  # of the one adapter, where each denoiser has its own name for it
        # By a member's place: its adapter's name, and how many times its published strength that has in the model.
        self._found: dict[int, tuple[str, float]] = {}
        try:
            if self._members and not self._read_as_one():
                self._read()
        except AdapterError as error:
            self._unreadable = str(error)
        for place, member in enumerate(self._members):
            if found := self._find(member):
                self._found[place] = found

    def other_weights(self) -> list[str]:
        """The members that the model lacks, or holds another version of."""
        lacking = [each for place, each in enumerate(self._members) if place not in self._found]
        spare = [name for name in self._adapters if name not in self._matched()]
        if len(self._adapters) > 1:  # one that is neither active nor named like a member is no member's
            spare = [name for name in spare if name in {*self._active(), *(each.name for each in lacking)}]
        problems = []
        for member in reversed(lacking):  # the policy comes last, and is the likeliest to have changed
            source = f"the batch is from {label(member)}"
            others = [name for name in spare if name == member.name or all(name != each.name for each in lacking)]
            if self._unreadable:
                problems.append(f"{source}, but {self._unreadable}.")
            elif others:
                spare.remove(name := member.name if member.name in others else others[-1])
                holder = f"the model's adapter {name!r}" if len(self._adapters) > 1 else "the model"
                problems.append(
                    f"{source} (digest {member.digest[:8]}), and {holder} holds other weights "
                    f"({self._adapters[name].digest[:8]}). "
                    "Did the optimiser step after the publish, or was a cast or partial copy published?"
                )
            elif member.scale:
                problems.append(f"{source}, which is missing from the model: load it, and make it active too.")
        return problems[::-1]

    def other_use(self) -> list[str]:
        """How the model applies its adapters otherwise than the service did. Every rank must call it."""
        active = self._active()
        if not self._members:
            source = label(self._stack[0]) if self._stack else "the base model"
            enabled = any(map(self._has_effect, active))
            return [f"the batch is from {source}, and the model has an adapter enabled."] * enabled
        if any(layer.disable_adapters for layer in self._layers):
            return ["the model's adapter is disabled."]
        if self.is_merged():
            return ["the model's adapter is merged into its weights, which rounds it. Unmerge it."]
        problems = []
        for place, (name, scale) in self._found.items():
            member = self._members[place]
            if name not in active and member.scale:
                problems.append(f"{label(member)} is the model's adapter {name!r}, which isn't active.")
            elif name in active and not math.isclose(scale, member.scale, rel_tol=1e-6):
                problems.append(
                    f"{label(member)} was sampled with scale={member.scale:g}, "
                    f"and the model's adapter {name!r} has scale {scale:g}."
                )
        if len(self._found) == len(self._members):
            extra = [name for name in active if name not in self._matched() and self._has_effect(name)]
            problems += [f"the model's adapter {name!r} is active, and the batch is without it." for name in extra]
        return problems

    def is_merged(self) -> bool:
        return any(layer.merged for layer in self._layers)

    def changes_base_weights(self) -> bool:
        """Whether the model's adapters train biases or base tensors in place. `modules_to_save` trains copies."""
        wrappers = (path for path, module in self._model.named_modules() if "original_module" in module._modules)
        copies = tuple(f"{canonical_name(path)}." for path in wrappers)
        used = self._matched() if len(self._found) == len(self._members) else self._adapters
        return any(not tensor.startswith(copies) for name in used for tensor in self._adapters[name].whole_shapes)

    def _read_as_one(self) -> bool:
        """Whether the active adapters, such as `high` and `low` on Wan's denoisers, were published as one."""
        active = self._active()
        if len(self._members) == 1 and len(active) > 1:
            with contextlib.suppress(AdapterError):
                self._adapters[active[0]] = read_adapter(self._model)
                if self._find(self._members[0]):
                    self._other_names = set(active[1:])
                    return True
            self._adapters.clear()
        return False

    def _read(self) -> None:
        known = sorted({name for layer in self._layers for name in layer.scaling})
        names: list[str | None] = list(dict.fromkeys([*self._active(), *known]))
        for name in names or [None]:  # without any, the reader says what is lacking
            try:
                self._adapters[str(name)] = read_adapter(self._model, adapter_name=name)
            except AdapterError:
                if not any(each.full for each in self._stack):
                    raise
                # A base that is trained throughout is the full member, and no part of the adapter.
                self._adapters[str(name)] = read_model(self._model, name, only_branches=True)

    def _find(self, member: AdapterStamp) -> tuple[str, float] | None:
        """A digest covers the scales, so the model's own scale is taken out before they are compared."""
        for name in sorted(self._adapters, key=self._matched().__contains__):
            adapter = self._adapters[name]
            # In a stack, trained base tensors may be another member's.
            for whole in dict.fromkeys([adapter.whole, None] if len(self._stack) > 1 else [adapter.whole]):
                for scale in filter(None, dict.fromkeys([member.scale, 1.0, self._scale(name)])):
                    layers = tuple(layer._replace(scale=layer.scale / scale) for layer in adapter.layers)
                    if Weights(replace(adapter.branches, layers=layers), whole).digest == member.digest:
                        self._adapters[name] = replace(adapter, whole=whole)
                        return name, scale
        return None

    def _matched(self) -> list[str]:
        return [name for name, _ in self._found.values()]

    def _active(self) -> list[str]:
        enabled = (layer for layer in self._layers if not layer.disable_adapters)
        names = dict.fromkeys(name for each in enabled for name in each.active_adapters if name in each.scaling)
        return [name for name in names if name not in self._other_names]

    def _has_effect(self, name: str) -> bool:
        """Looks at a gathered copy: a sharded layer's own weight is a part of the whole, or has no memory at all."""
        try:
            adapter = self._adapters.get(name) or read_model(self._model, name, only_branches=True)
        except AdapterError:
            return True
        return any(layer.scale and adapter.branches.tensor(layer.b).any() for layer in adapter.layers)

    def _scale(self, name: str) -> float:
        """What `set_adapters` or `set_scale` has multiplied it by."""
        for layer in self._layers_of(name):
            rank = layer.r[name] ** (0.5 if getattr(layer, "use_rslora", {}).get(name) else 1)
            return layer.scaling[name] * rank / (layer.lora_alpha[name] or 1)
        return 1.0

    def _layers_of(self, name: str) -> list[Any]:
        return [layer for layer in self._layers if name in layer.lora_B]
