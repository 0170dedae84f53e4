"""The low-rank branch: where on a model it applies, and its arithmetic.

A layer of an adapter applies on the module of its name, or on a slice of a packed one. Its arithmetic rounds where
PEFT's does, so that a rollout's numbers are the trainer's.
"""

import importlib
import logging
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, conv2d, conv3d, linear

from rlserve.errors import AdapterError, InvalidRequestError
from rlserve.lora.table import LayerTable, adaptable_layers, weight_shape
from rlserve.weights.keys import FUSED
from rlserve.weights.models import adaptable_roots
from rlserve.weights.value import Weights

Update = Callable[[Tensor, Tensor], None]  # given a layer's input and output, changes the output in place
# Z-Image runs these on the tokens of all samples laid end to end.
_UNBATCHED = re.compile(r"(all_x_embedder|cap_embedder|siglip_embedder)\b")
_CONVOLUTIONS: dict[int, Callable[..., Tensor]] = {3: conv1d, 4: conv2d, 5: conv3d}
_MANY_ROWS = 4096  # from here on, GPU time outweighs the cost of launching kernels
_HALF = (torch.bfloat16, torch.float16)
ALL = slice(None)


class Site:
    """A module whose output can be updated. vLLM's layers have a subclass."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.is_conv = isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d)
        # On bitsandbytes' layers, PEFT rounds an update to the output's dtype before it adds it.
        self.rounds_update = type(module).__module__.startswith("bitsandbytes.")

    def attach(self, update: Update) -> Callable[[], None]:
        """Runs `update` on every call, until the returned function is called."""

        def hook(_: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
            update(args[0], output)

        return self.module.register_forward_hook(hook).remove

    def up(self, x: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        return _CONVOLUTIONS[b.dim()](x, b, bias) if self.is_conv else linear(x, b, bias)

    def per_channel(self, vector: Tensor) -> Tensor:
        """[out], shaped to broadcast over an output."""
        return vector.view(-1, *(1 for _ in self.module.kernel_size)) if self.is_conv else vector

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the part of the weight that this process holds."""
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

    def global_norm(self, norm: Tensor) -> Tensor:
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
    """A layer as an adapter knows it, neither packed nor sharded."""

    shape: tuple[int, ...]
    placements: tuple[Placement, ...]


class ModelSites:
    """Where each of a model's layers is computed, by canonical name."""

    def __init__(self, model: Any) -> None:
        self.roots = adaptable_roots(model)
        modules = [module for root in self.roots.values() for module in root.modules()]
        self.layers = _torch_layers(adaptable_layers(model))
        self.unbatched = set(filter(_UNBATCHED.match, self.layers))  # dim 0 of their inputs doesn't count samples
        packages = {base.__module__.partition(".")[0] for kind in set(map(type, modules)) for base in kind.__mro__}
        if "vllm" in packages:  # imported only now, since vLLM is optional
            parallel = importlib.import_module("rlserve.integrations.vllm").find_layers(self.roots)
            self.layers.update(parallel)
            self.unbatched.update(parallel)  # vLLM flattens the input before the product

        self.table = replace(LayerTable.of(model), layers={name: layer.shape for name, layer in self.layers.items()})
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


def _torch_layers(modules: dict[str, nn.Module]) -> dict[str, LogicalLayer]:
    sites = {name: Site(module) for name, module in modules.items()}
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
    return {name: LogicalLayer(site.shape, tuple(placements[name])) for name, site in sites.items()}


class LayerWeights(NamedTuple):
    """One layer of an adapter on the device."""

    a: Tensor
    b: Tensor
    magnitude: Tensor | None
    scale: float
    bias: Tensor | None = None  # B's


class Branch:
    """One layer's update at one request scale, for the part of it that `placement` holds."""

    def __init__(self, placement: Placement, weights: LayerWeights, request_scale: float) -> None:
        self.site = placement.site
        self.columns = placement.columns
        self.a = weights.a if placement.inputs is None else weights.a[:, placement.inputs]
        self.b = weights.b if placement.rows is None else weights.b[placement.rows]
        self.magnitude = None if weights.magnitude is None else weights.magnitude.flatten()[placement.rows or ALL]
        # Where ranks hold parts of the input and sum their outputs, only the first adds the bias.
        adds_bias = placement.inputs is None or not placement.inputs.start
        self.bias = weights.bias[placement.rows or ALL] if weights.bias is not None and adds_bias else None
        self.scale = weights.scale * request_scale
        self._may_addmm = self.a.dtype == torch.float32 and not self.site.is_conv
        on_gpu = self.a.is_cuda and self.a.dtype != torch.float64 and not self.site.is_conv
        # At ranks that don't fill its tiles, cuBLAS sums in another order. The kernel rounds once, after the sum.
        self._tiled = on_gpu and len(self.a) % 16 == 0 and not self.site.rounds_update
        self._scales_exactly = abs(math.frexp(self.scale)[0]) == 0.5
        self.gains: dict[torch.dtype | None, Tensor] = {}  # DoRA's, by the dtype of autocast

    def add(self, x: Tensor, y: Tensor, rows: slice, exact: bool) -> None:
        """Updates `y[rows]`, the site's output for `x[rows]`, in place. With `exact`, it uses PEFT's own products."""
        # Another order of summation is harmless in fp32, but would now and then flip a rounding to bf16.
        addmm = not exact and self._may_addmm and y.dtype == torch.float32
        large = not exact and self._tiled and x[rows].numel() >= _MANY_ROWS * x.shape[-1] and not y.requires_grad
        # With that many rows, cuBLAS has summed half-precision products in one order at every shape tried.
        down = self._down(x, rows, addmm or (large and (autocast_dtype(x) or self.a.dtype) in _HALF))
        if rows is not ALL:
            y = y[rows]
        if self.columns is not None:
            y = y[..., self.columns]

        if self.magnitude is None and self.bias is None and (y.is_contiguous() or self.columns is not None):
            if addmm:
                y.view(-1, y.shape[-1]).addmm_(down, self.b.t(), alpha=self.scale)
                return
            if large and y.get_device() == torch.cuda.current_device() and (add_up := _kernel()):
                add_up(y.view(-1, y.shape[-1]), down, self.b, self.scale)
                return
        delta = self.site.up(down, self.b, self.bias).view(y.shape)
        if self.magnitude is not None:
            y.add_(self._dora_term(y, delta))
        elif self.site.rounds_update:
            y.add_(delta.mul_(self.scale).to(y.dtype))
        elif self._scales_exactly and delta.dtype != torch.float16:  # fp16 can overflow or underflow even so
            y.add_(delta, alpha=self.scale)
        else:
            y.add_(delta.mul_(self.scale))

    def term(self, x: Tensor, y: Tensor, rows: slice) -> Tensor:
        """What PEFT adds to `y`, which is the output so far for `x[rows]` and this branch's columns."""
        delta = self.site.up(self._down(x, rows, False), self.b, self.bias).view(y.shape)
        return delta.mul_(self.scale) if self.magnitude is None else self._dora_term(y, delta)

    def _dora_term(self, y: Tensor, delta: Tensor) -> Tensor:
        gain = self.site.per_channel(self.gain())
        bias = self.site.bias
        base = y if bias is None else y - self.site.per_channel(bias[self.columns or ALL])
        return (gain - 1) * base + gain * delta * self.scale

    def gain(self) -> Tensor:
        """DoRA's magnitude over the norm of the updated weight, per output channel."""
        # PEFT computes it on every call, so its value depends on autocast.
        mode = autocast_dtype(self.a)
        if mode not in self.gains:
            self.gains[mode] = self._compute_gain()
        return self.gains[mode]

    def refresh_gains(self) -> None:
        """Computes the gains again in place, after the adapter's or the model's weights were overwritten."""
        for mode, gain in self.gains.items():
            with torch.inference_mode(), torch.autocast(gain.device.type, mode, mode is not None, cache_enabled=False):
                gain.copy_(self._compute_gain())

    def _compute_gain(self) -> Tensor:
        assert self.magnitude is not None
        weight = self.site.dequantised_weight()[self.columns or ALL].to(self.a.device)  # it may be offloaded
        if self.site.is_conv:
            update = torch.mm(self.b.flatten(1), self.a.flatten(1)).view(weight.shape)
            norm = (weight + self.scale * update).norm(p=2, dim=tuple(range(1, weight.dim())))
        else:
            update = linear(self.a.t().contiguous(), self.b).t().to(self.a.dtype)
            norm = torch.linalg.norm(weight.to(self.a.dtype) + self.scale * update, dim=1).to(self.a.dtype)
        return self.magnitude / self.site.global_norm(norm)

    def _down(self, x: Tensor, rows: slice, may_reshape: bool) -> Tensor:
        """The down-projection. `may_reshape` allows a product of another shape than PEFT's."""
        a = self.a
        if self.site.is_conv:  # the module's own method applies its stride, dilation and padding mode
            return self.site.module._conv_forward(x[rows].to(a.dtype), a, None)
        # Autocast would only undo a cast to fp32.
        dtype = x.dtype if a.dtype == torch.float32 and x.dtype == autocast_dtype(x) else a.dtype
        if may_reshape and x.dtype == dtype:
            return linear(x[rows], a).view(-1, a.shape[0])  # saves the copy that flattens a strided input
        # torch multiplies a strided input as one matrix only if the weight requires grad, as a trainer's does.
        return linear((x if rows is ALL else x[rows]).reshape(-1, x.shape[-1]).to(dtype), a)


BySite = dict[Site, list[Branch]]


class Segment(NamedTuple):
    """Samples `start` to `stop` of a batch of `samples`, and the branches that they run, in the stack's order."""

    digests: tuple[str, ...]
    branches: BySite
    start: int
    stop: int
    samples: int

    def update(self, site: Site, x: Tensor, y: Tensor, exact: bool) -> None:
        branches = self.branches.get(site)
        if branches is None:
            return
        if self.samples == 1:
            tiles = [ALL]
        elif len(x) % self.samples:
            raise InvalidRequestError(f"adapters are set for {self.samples} samples, but a layer got {len(x)} rows")
        else:  # under guidance: the negative rows, then the positive ones
            tiles = [slice(tile + self.start, tile + self.stop) for tile in range(0, len(x), self.samples)]
        for rows in tiles:
            if len(self.digests) > 1 and len(branches) > 1 and y.dtype in _HALF and not site.rounds_update:
                _add_rounding_once(branches, x, y, rows)
            else:
                for branch in branches:
                    branch.add(x, y, rows, exact)


def joined(members: Sequence[BySite]) -> BySite:
    if len(members) == 1:
        return members[0]
    together: BySite = {}
    for member in members:
        for site, branches in member.items():
            together.setdefault(site, []).extend(branches)
    return together


def _add_rounding_once(branches: list[Branch], x: Tensor, y: Tensor, rows: slice) -> None:
    """PEFT sums several adapters in their own dtype, and only then rounds to the layer's."""
    left = branches
    while left:
        columns = left[0].columns
        total = output = y[rows][..., columns or ALL]
        for branch in left:
            if branch.columns == columns:
                total = total + branch.term(x, total, rows)
        output.copy_(total)
        left = [branch for branch in left if branch.columns != columns]


@torch.inference_mode()
def fuse(weights: Weights, sites: ModelSites, scale: float) -> None:
    """Merges the branches into the base weights, in fp32 and rounding once.

    This suits a distillation adapter's large update. bf16 weights would round most of an RL update away.
    """
    places = [(*each, place) for each in weights.branch_tensors() for place in sites.layers[each[0].name].placements]
    # Either check may raise, so both come before any weight is changed.
    bases = [place.site.weight()[place.columns or ALL] for _, _, place in places]
    if lacking := [layer.name for layer, _, place in places if layer.bias and place.site.module.bias is None]:
        raise AdapterError(f"{lacking[0]} has no bias to fuse the adapter's into: apply it with lora_backend peft")
    for (layer, tensors, place), base in zip(places, bases, strict=True):
        a, b, *extra = (tensor.to(base.device, torch.float32) for tensor in tensors)
        branch = Branch(place, LayerWeights(a, b, extra[0] if layer.magnitude else None, layer.scale), scale)
        merged = torch.addmm(base.flatten(1).float(), branch.b.flatten(1), branch.a.flatten(1), alpha=branch.scale)
        if layer.magnitude:
            merged *= branch.gain()[:, None]
        base.copy_(merged.view(base.shape))
        if layer.bias:
            bias = place.site.module.bias.detach()[place.columns or ALL]
            bias.copy_(bias.float() + branch.scale * extra[0][place.rows or ALL])


@cache
def _kernel() -> Callable[[Tensor, Tensor, Tensor, float], None] | None:
    """The Triton kernel, or None if Triton is missing or lacks the C compiler that it needs."""
    try:
        from rlserve.lora.kernel import add_up

        y, down, b = torch.zeros(3, 32, 32, dtype=torch.bfloat16, device="cuda")
        add_up(y, down, b, 1.0)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        logging.getLogger("rlserve").warning("adapters run a little slower, since Triton doesn't work: %r", error)
        return None
    return add_up


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
