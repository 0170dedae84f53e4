"""Finding the base tensors that are trained beside an adapter: without them it would give another policy.

The service's weights aren't at hand to compare with, so the evidence is the trainer's own:

- PEFT's config names them, or `load_lora_weights` has replaced them.
- A few weights require grad in a base that is otherwise frozen. Somebody unfroze them to train them.
- In a base that was never frozen, an optimiser has been updating a weight, or its values differ from the first read's.
- An earlier read found them trained.

`Tensor._version` is no evidence: loading a checkpoint raises it, and a write through `.data` doesn't.
"""

import gc
import math
import weakref
from collections.abc import Collection, Mapping
from itertools import compress
from typing import Any

import torch
from torch import nn

from rlserve.errors import AdapterError
from rlserve.lora.formats.live.parts import ModelPart, find_parts, refuse_offloaded
from rlserve.lora.formats.live.sharded import Shard, on_any_rank, parameter_of
from rlserve.lora.keys import canonical_name
from rlserve.lora.tensors import listing
from rlserve.lora.whole.source_keys import exact_names, refuse_text_encoders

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
