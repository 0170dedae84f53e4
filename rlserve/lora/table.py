"""The layers of a model that an adapter can sit on, as plain data: enough to validate one without the weights."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from pydantic import TypeAdapter
from torch import nn

from rlserve.errors import AdapterError, listing
from rlserve.weights.keys import SECOND_PREFIX, canonical_name, component
from rlserve.weights.models import adaptable_roots, denoiser_attribute, denoiser_roots
from rlserve.weights.tensor_table import TensorTable
from rlserve.weights.value import LayerSpec, Weights


@dataclass(frozen=True)
class LayerTable:
    """Weight shapes by canonical layer name, with the pipeline's class name and the attribute of its denoiser."""

    layers: Mapping[str, tuple[int, ...]]
    pipeline: str | None = None
    denoiser: str | None = None
    tensors: TensorTable = field(default=TensorTable({}), compare=False, repr=False)  # those that can be replaced whole

    @classmethod
    def of(cls, model: Any) -> LayerTable:
        """The layers of a pipeline or a denoiser that an adapter may target."""
        shapes = {name: weight_shape(layer) for name, layer in adaptable_layers(model).items()}
        return cls(shapes, type(model).__name__, denoiser_attribute(model), TensorTable.of(denoiser_roots(model)))

    def to_json(self) -> dict[str, Any]:
        return TypeAdapter(LayerTable).dump_python(self, mode="json")

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> LayerTable:
        return TypeAdapter(LayerTable).validate_python(data)

    @cached_property
    def has_second_denoiser(self) -> bool:
        """Whether an adapter's source must say which denoiser it is for."""
        return self.denoiser is not None and any(name.startswith(SECOND_PREFIX) for name in self.layers)

    def for_denoiser(self, name: str) -> LayerTable:
        """The table for a source that is known to be for this denoiser, whose names then need no prefix."""
        prefix = f"{name}."

        def with_short_names(named: Mapping[str, Any]) -> dict[str, Any]:
            own = {path.removeprefix(prefix): each for path, each in named.items() if component(path) == prefix}
            return {**named, **own}

        tensors = replace(self.tensors, tensors=with_short_names(self.tensors.tensors))
        return replace(self, layers=with_short_names(self.layers), denoiser=None, tensors=tensors)

    def __hash__(self) -> int:
        return len(self.layers)  # every publish hashes a table, and a process has too few for collisions to matter

    def check(self, weights: Weights) -> None:
        """Refuses weights unless each of their layers and whole tensors fits the model."""
        if bad := [layer for layer in weights.layers if self.layers.get(layer.name) != _update_shape(layer)]:
            more = f"; and {len(bad) - 5} more" if len(bad) > 5 else ""
            raise AdapterError(
                f"{len(bad)} of the adapter's {len(weights.layers)} layers don't fit the model: "
                + listing(map(self._explain, bad[:5]), separator="; ")
                + more
            )
        if weights.whole:
            self.tensors.check(weights.whole.shapes.items())

    def _explain(self, layer: LayerSpec) -> str:
        """Why a layer doesn't bind."""
        if layer.name in self.layers:
            update = list(_update_shape(layer))
            return f"{layer.name} has weight {list(self.layers[layer.name])}, but the adapter's update is {update}"
        # difflib is quadratic in a name's length, so it only ranks the few that share most words.
        words = set(re.split(r"[._]", layer.name))
        shortlist = sorted(self.layers, key=lambda known: len(words ^ set(re.split(r"[._]", known))))[:30]
        nearest = difflib.get_close_matches(layer.name[:200], shortlist, n=2, cutoff=0.5)
        hint = f" (nearest: {', '.join(nearest)})" if nearest else ""
        return f"{layer.name} is no linear or convolution layer of the model{hint}"


def _update_shape(layer: LayerSpec) -> tuple[int, ...]:
    return layer.b.shape[0], *layer.a.shape[1:]


def adaptable_layers(model: Any) -> dict[str, nn.Module]:
    """Every linear layer and ungrouped convolution of a pipeline or denoiser, by canonical name."""
    return {
        canonical_name(prefix + path): layer
        for prefix, root in adaptable_roots(model).items()
        for path, layer in _layers(root, "", set())
    }


def weight_shape(layer: nn.Module) -> tuple[int, ...]:
    """The shape that an adapter's update must have. A quantised layer's weight is packed into another one."""
    if isinstance(layer, nn.Linear):
        return layer.out_features, layer.in_features
    return tuple(layer.weight.shape)  # type: ignore[arg-type]


def _layers(module: nn.Module, path: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    seen.add(id(module))
    base = module._modules.get("base_layer")
    if base is not None:  # a wrapped layer, whose other children are the adapter's own
        yield from _layers(base, path, seen)
    elif isinstance(module, nn.Linear) or (
        isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d) and module.groups == 1
    ):
        yield path, module
    else:
        for name, child in module.named_children():
            if id(child) not in seen:
                yield from _layers(child, f"{path}.{name}" if path else name, seen)
