"""Whether a trainer's model gives a rollout's log-probs, and if it doesn't, why."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from rlserve.diffusion.batch import Batch
from rlserve.diffusion.loading.identity import base_checksum, describe_kernels
from rlserve.errors import InvalidRequestError
from rlserve.training.parity.adapters import AdapterMatch
from rlserve.training.parity.full_weights import other_full_weights
from rlserve.training.score import score
from rlserve.weights.models import ModelWalk
from rlserve.weights.sharding import RANKS_TIMEOUT, on_any_rank
from rlserve.weights.value import dtype_name

_UNEXPLAINED = (
    "adapter, dtype and autocast match, and the batch size doesn't explain it. Check that both load the same base "
    "weights, and use the same attention kernel and compilation."
)


@dataclass(frozen=True)
class Parity:
    """True if all is well. Print it for the whole report."""

    gaps: dict[int, float]  # the largest difference at each denoising step; infinite if the model couldn't run
    tolerance: float
    # base_weights, full_weights, dtype, autocast, adapter, dropout, batch_shape, kernels or model, with advice
    causes: dict[str, str]

    @property
    def gap(self) -> float:
        return max(self.gaps.values())

    @property
    def cause(self) -> str | None:
        """The likeliest one."""
        return next(iter(self.causes), None)

    @property
    def ok(self) -> bool:
        return not self.causes

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = "agree" if self.ok else "differ"
        lines = [f"Trainer and rollout {verdict}: log-prob gap {self.gap:.1e}, tolerance {self.tolerance:.1e}"]
        lines += [f"  step {step}: {gap:.1e}" for step, gap in self.gaps.items()]
        return "\n".join(lines + [f"Likely cause ({cause}): {advice}" for cause, advice in self.causes.items()])


def check_parity(
    model: nn.Module | Mapping[str, nn.Module], batch: Batch, *, tolerance: float = 1e-5, batch_size: int | None = None
) -> Parity:
    """Scores every recorded step, `batch_size` samples at a time, and changes nothing.

    Call it before the optimiser steps, inside whatever context the trainer computes in, on every rank of a sharded
    model. Other adapters or full weights than the batch's always fail: one stale step can hide inside any tolerance.
    Where a pipeline has two denoisers, `model` is the dict that `score` and `publish` take.
    """
    if isinstance(model, Mapping):
        model = nn.ModuleDict(model)
    if not len(batch) or not batch.step_indices.shape[1]:
        raise InvalidRequestError("the batch has no recorded step to check: sample it with a window", "batch")
    size = len(batch) if batch_size is None else batch_size
    with _watching(model) as seen:
        try:
            log_probs = _log_probs(model, batch, size)
        except RuntimeError:
            if not _precision(model, batch, seen):  # torch refuses to mix dtypes; anything else is the caller's
                raise
            log_probs = torch.full(batch.log_probs.shape, math.inf)
    distance = (log_probs - batch.log_probs.cpu()).abs().nan_to_num(math.inf, math.inf)
    steps = batch.step_indices.cpu()
    gaps = {step: float(distance[steps == step].max()) for step in steps.unique().tolist()}

    # Looking for causes gathers weights and runs the model. So ranks do it together, whatever their own gaps.
    gap, adapters = max(gaps.values()), AdapterMatch(model, batch)
    too_wide = _on_any_rank(model, gap > tolerance)
    full = next((each for each in batch.adapters if each.full), None)
    other_base: dict[str, str] = {}
    if not adapters.changes_base_weights():  # if it does, the model no longer has the weights beneath it
        if not full:
            other_base = _other_base(model, batch)
        elif _comparable_dtype(model, batch) == batch.settings.dtype:  # in any other, the digest is bound to differ
            other_base = other_full_weights(model, batch, full, not too_wide)
    causes = (other_base if full else {}) | _adapter_cause(adapters.other_weights())
    if too_wide:
        found = {} if adapters.is_merged() else other_base  # merging changes the base weights too
        found |= _precision(model, batch, seen) | _adapter_cause(adapters.other_use() + adapters.other_weights())
        found |= _dropout(model)
        rounding = _rounding(model, batch, size, log_probs, gap) if _on_any_rank(model, not found) else {}
        if gap > tolerance:
            causes = found or (rounding | _other_kernels(model, batch)) or {"model": _UNEXPLAINED}
    return Parity(gaps, tolerance, causes)


def _on_any_rank(model: nn.Module, flag: bool) -> bool:
    """Whether it holds on any of the ranks that the model is sharded over."""
    tensors = (tensor for part in ModelWalk(model).parts.values() for tensor in part.tensors.values())
    return on_any_rank([flag], tensors, RANKS_TIMEOUT)[0]


@torch.no_grad()
def _log_probs(model: nn.Module, batch: Batch, size: int) -> Tensor:
    steps = range(batch.step_indices.shape[1])
    rows = [torch.stack([score(model, part, j).log_prob for j in steps], dim=1) for part in batch.split(size)]
    return torch.cat(rows).cpu()


@dataclass
class _Seen:
    """What the layers computed with. Wrappers cast weights and turn autocast on only inside the forward pass."""

    dtypes: set[str] = field(default_factory=set)
    lora_dtypes: set[str] = field(default_factory=set)
    float32_layer_dtypes: set[str] = field(default_factory=set)  # of layers that diffusers keeps in float32
    autocasts: set[str | None] = field(default_factory=set)


@contextlib.contextmanager
def _watching(model: nn.Module) -> Iterator[_Seen]:
    seen = _Seen()
    layers = {layer: name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)}
    kept = _kept_in_float32(model)

    def note(layer: Any, _: Any) -> None:
        device = layer.weight.device.type
        base_dtypes = seen.dtypes if kept.isdisjoint(layers[layer].split(".")) else seen.float32_layer_dtypes
        (seen.lora_dtypes if ".lora_" in layers[layer] else base_dtypes).add(dtype_name(layer.weight.dtype))
        seen.autocasts.add(dtype_name(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None)

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(note))
        yield seen


def _kept_in_float32(model: nn.Module) -> set[str]:
    """The names of the layers that `from_pretrained` doesn't cast."""
    return {name for module in model.modules() for name in getattr(type(module), "_keep_in_fp32_modules", None) or ()}


def _stored_dtypes(model: nn.Module, float32_layers: bool = False) -> set[str]:
    """Of the base weights that `from_pretrained` casts, or of those that it keeps in float32."""
    kept = _kept_in_float32(model)
    return {
        dtype_name(each.dtype)
        for name, each in model.named_parameters()
        if ".lora_" not in name and kept.isdisjoint(name.split(".")) != float32_layers
    }


def _comparable_dtype(model: nn.Module, batch: Batch) -> str | None:
    """The dtype in which to compare the two sides' weights: the service's, unless the model's were rounded to another.

    None if the model was cast whole, since no replica rounds the layers that diffusers keeps in float32.
    """
    halves = {"bfloat16", "float16"}
    if _stored_dtypes(model, float32_layers=True) & halves:
        return None
    rounded = _stored_dtypes(model) & halves
    return min(rounded) if rounded and batch.settings.dtype not in rounded else batch.settings.dtype


def _precision(model: nn.Module, batch: Batch, seen: _Seen) -> dict[str, str]:
    settings, causes = batch.settings, {}
    kept = _kept_in_float32(model)
    dtypes = seen.dtypes or _stored_dtypes(model)
    if dtypes and settings.dtype not in dtypes:
        causes["dtype"] = f"the model is {min(dtypes)} and the service's dtype is {settings.dtype}. Make them equal."
    elif cast := seen.float32_layer_dtypes - {"float32"}:
        causes["dtype"] = (
            f"the whole model is {min(cast)}, and the service keeps {', '.join(sorted(kept))} in float32. "
            "Load it with from_pretrained(dtype=...), and don't cast it afterwards."
        )
    elif settings.lora_dtype and (others := seen.lora_dtypes - {settings.lora_dtype}):
        causes["dtype"] = (
            f"the adapter is {min(others)} and the service's lora_dtype is {settings.lora_dtype}. Leave that unset."
        )
    if seen.autocasts and settings.autocast not in seen.autocasts:
        ours = min(str(each or "off") for each in seen.autocasts)
        causes["autocast"] = (
            f"autocast is {ours} in the trainer and {settings.autocast or 'off'} in the service. "
            "Make the service's `autocast` setting match."
        )
    return causes


def _adapter_cause(problems: list[str]) -> dict[str, str]:
    return {"adapter": " Also, ".join(problems)} if problems else {}


def _other_base(model: nn.Module, batch: Batch) -> dict[str, str]:
    dtype = _comparable_dtype(model, batch)
    checksums = {**batch.rounded_checksums, batch.settings.dtype: batch.base_checksum}
    if dtype is None or not (theirs := checksums.get(dtype)):  # as between bfloat16 and float16
        return {}
    our_count, our_sum = base_checksum(model, dtype).split(":")
    their_count, their_sum = theirs.split(":")
    if our_count != their_count or our_sum == their_sum:  # another count can be mere sharding or quantising
        return {}
    return {
        "base_weights": "the model's base weights differ from the replica's. Load the service's model, revision and "
        "variant, which its status shows, and leave the base weights frozen."
    }


def _dropout(model: nn.Module) -> dict[str, str]:
    if any(isinstance(layer, nn.Dropout) and layer.training and layer.p > 0 for layer in model.modules()):
        return {"dropout": "dropout is active. Call model.eval(); gradients still flow."}
    return {}


def _rounding(model: nn.Module, batch: Batch, size: int, log_probs: Tensor, gap: float) -> dict[str, str]:
    """The batch shape is to blame if another one moves the model's own log-probs about as far."""
    if not batch.settings.deterministic:
        if min(size, len(batch)) > 1 and batch.leaves is None:
            reshaped = _log_probs(model, batch, 1)
        else:  # without `leaves`, `score` gives each of a tree's samples a row of its own
            twice = replace(batch, leaves=None)[torch.arange(len(batch)).repeat_interleave(2)]
            reshaped = _log_probs(model, twice, 2 * min(size, len(batch)))[::2]
        if (moved := float((reshaped - log_probs).abs().max())) >= gap / 10:
            return {
                "batch_shape": f"another batch size alone moves these log-probs by {moved:.1e}. "
                "Start the service with `deterministic`, or keep the clip range well above the gap."
            }
    return {}


def _other_kernels(model: nn.Module, batch: Batch) -> dict[str, str]:
    ours = describe_kernels(next(model.parameters(), batch.states).device)
    differences = [
        f"{name} is {ours[name]} in the trainer and {theirs} in the service"
        for name, theirs in batch.kernels.items()
        if ours.get(name, theirs) != theirs
    ]
    if not differences:
        return {}
    return {"kernels": f"{', and '.join(differences)}. Other kernels round differently: make the two sides equal."}
