"""Where each layer of an adapter applies: on the module of that name, or on a slice of a packed one."""

import importlib
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import conv1d, conv2d, conv3d, linear

from rlserve.errors import AdapterError
from rlserve.lora.table import LayerTable, adaptable_layers, adaptable_roots, weight_shape

Update = Callable[[Tensor, Tensor], None]  # given a layer's input and output, changes the output in place

# Libraries with layers of their own. A row is imported only for a model that holds classes of that package.
BACKENDS = {"vllm": "rlserve.integrations.vllm"}

# What diffusers' `fuse_projections` adds beside the separate layers.
FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}
# Siblings that are expected to read one input. It is checked on each call, so a wrong row only costs time.
_SIBLINGS = (
    ("to_q", "to_k", "to_v"),
    ("add_q_proj", "add_k_proj", "add_v_proj"),
    ("q_proj", "k_proj", "v_proj"),
    ("q", "k", "v"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
)
# Z-Image runs these on the tokens of all samples laid end to end.
_UNBATCHED = re.compile(r"(all_x_embedder|cap_embedder|siglip_embedder)\b")
_CONVOLUTIONS: dict[int, Callable[..., Tensor]] = {3: conv1d, 4: conv2d, 5: conv3d}
ALL = slice(None)


class Site:
    """A module whose output can be updated. Other libraries' layers subclass it."""

    def __init__(self, module: Any, batched: bool = True) -> None:
        self.module = module
        self.batched = batched  # whether dim 0 of its input counts samples
        self.is_conv = isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d)
        # On bitsandbytes' layers, PEFT rounds an update to the output's dtype before it adds it.
        self.rounds_update = type(module).__module__.startswith("bitsandbytes.")

    def attach(self, update: Update) -> Callable[[], None]:
        """Run `update` on every call, until the returned function is called."""

        def hook(_: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
            update(args[0], output)

        return self.module.register_forward_hook(hook).remove

    def down(self, x: Tensor, a: Tensor) -> Tensor:
        # A convolution's own method knows its stride, dilation and padding mode.
        return self.module._conv_forward(x, a, None) if self.is_conv else linear(x, a)

    def up(self, x: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        return _CONVOLUTIONS[b.dim()](x, b, bias) if self.is_conv else linear(x, b, bias)

    def per_channel(self, vector: Tensor) -> Tensor:
        """[out], shaped to broadcast over an output."""
        return vector.view(-1, *(1 for _ in self.module.kernel_size)) if self.is_conv else vector

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the weight that this process holds."""
        return weight_shape(self.module)

    @property
    def bias(self) -> Tensor | None:
        """The bias that is in the output when `update` sees it."""
        return self.module.bias

    def weight(self) -> Tensor:
        """The base weight itself, which may be changed in place."""
        weight = self.module.weight
        if quantiser := self._quantiser:
            raise AdapterError(
                f"an adapter can't be fused into weights that are quantised with {quantiser}: "
                "apply it unfused, with lora_backend peft"
            )
        if not weight.is_floating_point() or weight.itemsize < 2 or weight.is_meta or weight.shape != self.shape:
            raise AdapterError(
                f"DoRA and fusing need plain base weights, but this {type(self.module).__name__} holds "
                f"{weight.dtype} {list(weight.shape)} on {weight.device}"
            )
        return weight.detach()

    def dequantised_weight(self) -> Tensor:
        """The values that the layer multiplies by, for reading only."""
        if not self._quantiser:
            return self.weight()
        if self._quantiser == "torchao":
            return self.module.weight.dequantize().detach()
        from peft.utils.integrations import dequantize_bnb_weight  # here, since peft takes seconds to import

        return dequantize_bnb_weight(self.module.weight, getattr(self.module, "state", None)).detach()

    @property
    def _quantiser(self) -> str | None:
        package = type(self.module.weight).__module__.partition(".")[0]
        return package if package in ("bitsandbytes", "torchao") else None

    def whole_norm(self, norm: Tensor) -> Tensor:
        """The norms of the weight's rows, given those of the part that this process holds."""
        return norm


@dataclass(frozen=True)
class Placement:
    """`b[rows] @ a[:, inputs]` belongs to `columns` of the site's output."""

    site: Site
    columns: slice | None = None
    rows: slice | None = None
    inputs: slice | None = None


@dataclass(frozen=True)
class LogicalLayer:
    """A layer as an adapter knows it: whole and unpacked. Layers with one `source` read the same input."""

    shape: tuple[int, ...]
    placements: tuple[Placement, ...]
    source: Hashable | None = None


class ModelLayout:
    """A model's layers by canonical name."""

    def __init__(self, model: Any) -> None:
        self.roots = adaptable_roots(model)
        modules = [module for root in self.roots.values() for module in root.modules()]
        self.layers = _torch_layers(adaptable_layers(model), modules)
        packages = {base.__module__.partition(".")[0] for kind in set(map(type, modules)) for base in kind.__mro__}
        for package in packages & BACKENDS.keys():
            self.layers.update(importlib.import_module(BACKENDS[package]).find_layers(self.roots))

        plain = LayerTable.of(model)
        shapes = {name: layer.shape for name, layer in self.layers.items()}
        self.table = LayerTable(shapes, plain.pipeline, plain.denoiser, plain.tensors)
        self.unbatched = {
            name
            for name, layer in self.layers.items()
            if not all(placement.site.batched for placement in layer.placements)
        }
        self._attentions = [module._modules for module in modules if "to_k" in module._modules]
        self._fused = self._fused_now()

    @property
    def parameter(self) -> Tensor:
        """One of the model's parameters, which shows its current device and dtype."""
        return next(next(iter(self.roots.values())).parameters())

    def outdated(self) -> bool:
        """Whether projections were fused or unfused since, so that an adapter would miss the layers that now run."""
        return self._fused != self._fused_now()

    def _fused_now(self) -> list[nn.Module | None]:
        return [children.get("to_qkv", children.get("to_kv")) for children in self._attentions]


def _torch_layers(modules: dict[str, nn.Module], everything: list[nn.Module]) -> dict[str, LogicalLayer]:
    sites = {name: Site(module, batched=not _UNBATCHED.match(name)) for name, module in modules.items()}
    placements = {name: [Placement(site)] for name, site in sites.items()}
    for name, site in sites.items():
        parent, dot, leaf = name.rpartition(".")
        parts = [parent + dot + part for part in FUSED.get(leaf, ())]
        # The separate layers stay, and the attention processor decides which ones run: so both get the branch.
        if parts and all(part in sites for part in parts):
            start = 0
            for part in parts:
                stop = start + sites[part].shape[0]
                placements[part].append(Placement(site, slice(start, stop)))
                start = stop

    cross_queries = {getattr(one, "to_q", None) for one in everything if getattr(one, "is_cross_attention", False)}
    return {
        name: LogicalLayer(
            site.shape, tuple(placements[name]), None if site.module in cross_queries else _source(name, site)
        )
        for name, site in sites.items()
    }


def _source(name: str, site: Site) -> Hashable | None:
    parent, _, leaf = name.rpartition(".")
    return next(((parent, row, site.shape[1]) for row in _SIBLINGS if leaf in row and not site.is_conv), None)
