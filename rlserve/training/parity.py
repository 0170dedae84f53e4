"""Whether a trainer's model gives a rollout's log-probs, and if it doesn't, why.

`check_parity` measures the gap. Below it are the tests for each cause: precision, base weights, dropout, batch shape,
kernels, the trainer's own log-prob function, adapters and full weights.
"""

import contextlib
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from rlserve.diffusion.batch import AdapterStamp, Batch
from rlserve.diffusion.families import family_class
from rlserve.diffusion.families.base import ONLY_DENOISER
from rlserve.diffusion.loading.identity import base_checksum, describe_kernels
from rlserve.errors import AdapterError, InvalidRequestError
from rlserve.lora import Adapter
from rlserve.lora.formats import read_adapter
from rlserve.lora.formats.read import read_model
from rlserve.training.score import score
from rlserve.weights.keys import DENOISER_PREFIXES, canonical_name, component
from rlserve.weights.models import NO_ADAPTER, ModelWalk, denoiser_roots
from rlserve.weights.packing import pack_full
from rlserve.weights.sharding import RANKS_TIMEOUT, on_any_rank
from rlserve.weights.sources import named_tensors
from rlserve.weights.tensor_table import TensorTable
from rlserve.weights.value import Weights, dtype_name

_UNEXPLAINED = (
    "adapter, dtype and autocast match, and the batch size doesn't explain it. Check that both load the same base "
    "weights, and use the same attention kernel and compilation."
)
_OTHER_GUIDANCE = (
    "log_prob has the rollout's embeddings and schedule, and still differs from rlserve.score. Compare its guidance "
    "with batch.settings, then the model's other inputs, and how many rows share a pass."
)
# What diffusers' denoisers call their inputs, and the cause to report if a trainer's differ from the rollout's.
_INPUTS = dict.fromkeys(("encoder_hidden_states", "pooled_projections", "cap_feats", "text_embeds"), "embeddings")
_INPUTS |= {"timestep": "schedule", "t": "schedule"}
_SOURCES = {"embeddings": "batch.conditioning[p], for each p in batch.prompt_index", "schedule": "batch.timesteps"}
LogProb = Callable[[Batch, int], Tensor]


@dataclass(frozen=True)
class Parity:
    """The report of `check_parity`. It is true if trainer and rollout agree, and prints readably."""

    gaps: dict[int, float]  # the largest difference at each denoising step; infinite if the model couldn't run
    tolerance: float  # the largest gap that passes
    causes: dict[str, str]  # advice for each cause that was found; docs/reference/client.md lists their names

    @property
    def gap(self) -> float:
        """The largest of `gaps`."""
        return max(self.gaps.values())

    @property
    def cause(self) -> str | None:
        """The likeliest cause."""
        return next(iter(self.causes), None)

    @property
    def ok(self) -> bool:
        """Whether trainer and rollout agree."""
        return not self.causes

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = "agree" if self.ok else "differ"
        lines = [f"Trainer and rollout {verdict}: log-prob gap {self.gap:.1e}, tolerance {self.tolerance:.1e}"]
        lines += [f"  step {step}: {gap:.1e}" for step, gap in self.gaps.items()]
        return "\n".join(lines + [f"Likely cause ({cause}): {advice}" for cause, advice in self.causes.items()])


def check_parity(
    model: nn.Module | Mapping[str, nn.Module],
    batch: Batch,
    *,
    tolerance: float = 1e-5,
    batch_size: int | None = None,
    log_prob: LogProb | None = None,
) -> Parity:
    """Scores every recorded step, `batch_size` samples at a time, and changes nothing.

    Call it before the optimiser steps, inside whatever context the trainer computes in, on every rank of a sharded
    model. Other adapters or full weights than the batch's always fail: one stale step can hide inside any tolerance.
    Where a pipeline has two denoisers, `model` is the dict that `score` and `publish` take.

    `log_prob(batch, j)` is the trainer's own code, to check in place of `score`. It runs `model`, and gives the [N]
    log-probs of the j-th recorded step.
    """
    if isinstance(model, Mapping):
        model = nn.ModuleDict(model)
    if not len(batch) or not batch.log_probs.shape[1]:
        raise InvalidRequestError(
            "the batch has no recorded step, and so no log-probs: sample it with a window and noise", "batch"
        )
    size = len(batch) if batch_size is None else batch_size
    with _watching(model) as seen:
        try:
            log_probs = _log_probs(model, batch, size, log_prob)
        except RuntimeError:
            if not _precision(model, batch, seen):  # torch refuses to mix dtypes; anything else is the caller's
                raise
            log_probs = torch.full(batch.log_probs.shape, math.inf)
    distance = (log_probs - batch.log_probs.cpu()).abs().nan_to_num(math.inf, math.inf)
    steps = batch.step_indices.cpu()
    gaps = {step: float(distance[steps == step].max()) for step in steps.unique().tolist()}

    # Looking for causes gathers weights and runs the model. So ranks do it together, whatever their own gaps.
    gap, adapters = max(gaps.values()), _AdapterMatch(model, batch)
    too_wide = _on_any_rank(model, gap > tolerance)
    full = next((each for each in batch.adapters if each.full), None)
    other_base: dict[str, str] = {}
    if not adapters.changes_base_weights():  # training in place has overwritten what would be compared
        if not full:
            other_base = _other_base(model, batch)
        elif _comparable_dtype(model, batch) == batch.settings.dtype:  # another dtype always has another digest
            other_base = _other_full_weights(model, batch, full, not too_wide)
    causes = (other_base if full else {}) | _adapter_cause(adapters.other_weights())
    if too_wide:
        found = {} if adapters.is_merged() else other_base  # merging changes the base weights too
        precision = _precision(model, batch, seen)
        found |= precision | _adapter_cause(adapters.other_use() + adapters.other_weights()) | _dropout(model)
        if log_prob and not _on_any_rank(model, bool(precision)):  # `score` may not run at another precision
            own, log_probs = log_probs, _log_probs(model, batch, size)
            found |= _own_code(model, batch, size, log_prob)
            if not found and not own.allclose(log_probs, rtol=0, atol=tolerance):
                found = {"log_prob": _OTHER_GUIDANCE}
        rounding = _rounding(model, batch, size, log_probs, gap) if _on_any_rank(model, not found) else {}
        if gap > tolerance:
            causes = found or (rounding | _other_kernels(model, batch)) or {"model": _UNEXPLAINED}
    return Parity(gaps, tolerance, causes)


@torch.no_grad()
def _log_probs(model: nn.Module, batch: Batch, size: int, log_prob: LogProb | None = None) -> Tensor:
    steps = range(batch.step_indices.shape[1])
    return torch.cat([torch.stack([_step(model, part, j, log_prob) for j in steps], 1) for part in batch.split(size)])


def _step(model: nn.Module, part: Batch, j: int, log_prob: LogProb | None) -> Tensor:
    values = log_prob(part, j) if log_prob else score(model, part, j).log_prob
    if not isinstance(values, Tensor) or values.shape != (len(part),):  # another shape would be broadcast
        given = list(values.shape) if isinstance(values, Tensor) else f"a {type(values).__name__}"
        raise InvalidRequestError(f"log_prob must give a tensor [{len(part)}] for this batch, not {given}", "log_prob")
    return values.float().cpu()


def _on_any_rank(model: nn.Module, flag: bool) -> bool:
    """Whether `flag` is true on any of the ranks that the model is sharded over."""
    tensors = (tensor for part in ModelWalk(model).parts.values() for tensor in part.tensors.values())
    return on_any_rank([flag], tensors, RANKS_TIMEOUT)[0]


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
    """The dtypes of the base weights that `from_pretrained` casts, or of those that it keeps in float32."""
    kept = _kept_in_float32(model)
    return {
        dtype_name(each.dtype)
        for name, each in model.named_parameters()
        if ".lora_" not in name and kept.isdisjoint(name.split(".")) != float32_layers
    }


def _comparable_dtype(model: nn.Module, batch: Batch) -> str | None:
    """The dtype in which to compare the two sides' weights: the service's, unless the model's were rounded to another.

    None if all of the model was cast, since no replica rounds the layers that diffusers keeps in float32.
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


def _other_base(model: nn.Module, batch: Batch) -> dict[str, str]:
    dtype = _comparable_dtype(model, batch)
    checksums = {**batch.rounded_checksums, batch.settings.dtype: batch.base_checksum}
    if dtype is None or not (theirs := checksums.get(dtype)):  # bfloat16 and float16 can't be compared
        return {}
    our_count, our_sum = base_checksum(model, dtype).split(":")
    their_count, their_sum = theirs.split(":")
    if our_count != their_count or our_sum == their_sum:  # sharding or quantising alone changes the count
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
        if min(size, len(batch)) > 1 and batch.leaves is None and len(batch.noise_seeds.unique()) == len(batch):
            reshaped = _log_probs(model, batch, 1)
        else:  # without `leaves` and with distinct noise seeds, `score` gives each sample a row of its own
            twice = replace(batch, leaves=None)[torch.arange(len(batch)).repeat_interleave(2)]
            twice = replace(twice, noise_seeds=torch.arange(len(twice)))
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


@torch.no_grad()
def _own_code(model: nn.Module, batch: Batch, size: int, log_prob: LogProb) -> dict[str, str]:
    """Compares the trainer's function with `score` on both sides of the model, so that the weights play no part."""
    causes: dict[str, str] = {}
    for part, j in itertools.product(batch.split(size), range(batch.step_indices.shape[1])):
        (own, own_rows), (ours, our_rows) = (_with_constant_model(model, part, j, each) for each in (log_prob, None))
        # Guidance may put the rows in any order, or in two calls. So rows are paired by their latents.
        pairs = [(row, [each for each in our_rows if _alike(row, each, "latents")]) for row in own_rows]
        if not pairs or not all(others for _, others in pairs):
            causes["log_prob"] = "log_prob doesn't call this model on batch.latents[:, j] and the batch's input images."
            continue
        if not own.allclose(ours, rtol=1e-4, atol=1e-5):
            causes["schedule"] = (
                f"from the same prediction, log_prob takes another step than the rollout's {batch.settings.sampler} at "
                f"noise_level={batch.settings.noise_level:g}. Take the noise levels from batch.schedule, at "
                "batch.step_indices[:, j], and check the formula and that it computes in float32."
            )
        for name, cause in _INPUTS.items():
            if not all(any(_alike(row, each, name) for each in others) for row, others in pairs):
                causes[cause] = f"log_prob gives the model another {name} than the rollout did. Use {_SOURCES[cause]}."
    return causes


def _with_constant_model(
    model: nn.Module, part: Batch, j: int, log_prob: LogProb | None
) -> tuple[Tensor, list[dict[str, Tensor]]]:
    """A step's log-probs if the model predicted all ones, which no guidance changes, and each row of its inputs."""
    rows: list[dict[str, Tensor]] = []

    def note(denoiser: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        given = inspect.signature(_diffusers_class(denoiser).forward).bind(denoiser, *args, **kwargs).arguments
        _, latents, *_ = given.values()
        given |= given.get("added_cond_kwargs") or {}
        inputs = {name: given[name] for name in _INPUTS if given.get(name) is not None} | {"latents": latents}
        # Z-Image takes lists, and a UNet may get one number as the timestep of all rows.
        lists = {name: x if isinstance(x, list) else torch.atleast_1d(torch.as_tensor(x)) for name, x in inputs.items()}
        rows.extend({name: x[i % len(x)] for name, x in lists.items()} for i in range(len(latents)))
        return tree_map_only(Tensor, torch.ones_like, output)

    with contextlib.ExitStack() as hooks:
        for denoiser in filter(_diffusers_class, model.modules()):
            hooks.enter_context(denoiser.register_forward_hook(note, with_kwargs=True))
        return _step(model, part, j, log_prob), rows


def _alike(own: Mapping[str, Tensor], ours: Mapping[str, Tensor], name: str) -> bool:
    """Whether two rows have the same input, up to float32's rounding. An input that either lacks doesn't count."""
    if name not in own or name not in ours:
        return True
    first, second = own[name].to(ours[name]), ours[name]
    return first.shape == second.shape and bool((first - second).abs().max() <= 1e-5 * second.abs().max())


def _adapter_cause(problems: list[str]) -> dict[str, str]:
    return {"adapter": " Also, ".join(problems)} if problems else {}


def _label(member: AdapterStamp) -> str:
    unnamed = "full weights" if member.full else "the adapter"
    return f"{member.name or unnamed}{f' v{member.version}' if member.version else ''}"


class _AdapterMatch:
    """Matches a model's PEFT adapters with the members of a batch's stack, by their digests and not their names.

    It gathers sharded weights, so every rank must make one.
    """

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        self._model = model
        self._stack = batch.adapters
        self._members = [each for each in batch.adapters if not each.full]
        self._layers: list[Any] = [layer for layer in model.modules() if hasattr(layer, "lora_B")]
        self._adapters: dict[str, Adapter] = {}  # by PEFT's names, the active ones first
        self._unreadable: str | None = None
        self._other_names: set[str] = set()  # if each denoiser has its own name for one adapter, all but the first
        # By a member's index: its adapter's name, and that adapter's scale in the model over its published scale.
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
        """Describes each member that the model lacks, or holds another version of."""
        lacking = [each for place, each in enumerate(self._members) if place not in self._found]
        spare = [name for name in self._adapters if name not in self._matched()]
        if len(self._adapters) > 1:  # ignore an adapter that is neither active nor named like a member
            spare = [name for name in spare if name in {*self._active(), *(each.name for each in lacking)}]
        problems = []
        for member in reversed(lacking):  # the policy comes last, and is the likeliest to have changed
            source = f"the batch is from {_label(member)}"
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
        """Describes how the model applies its adapters differently from the service. Every rank must call it."""
        active = self._active()
        if not self._members:
            source = _label(self._stack[0]) if self._stack else "the base model"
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
                problems.append(f"{_label(member)} is the model's adapter {name!r}, which isn't active.")
            elif name in active and not math.isclose(scale, member.scale, rel_tol=1e-6):
                problems.append(
                    f"{_label(member)} was sampled with scale={member.scale:g}, "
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
                # If all base weights are trained, they are the stack's full weights and not part of the adapter.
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
        """Looks at a gathered copy, since a sharded layer's own weight is only a shard, or has no memory at all."""
        try:
            adapter = self._adapters.get(name) or read_model(self._model, name, only_branches=True)
        except AdapterError:
            return True
        return any(layer.scale and adapter.branches.tensor(layer.b).any() for layer in adapter.layers)

    def _scale(self, name: str) -> float:
        """The factor by which `set_adapters` or `set_scale` has multiplied the adapter."""
        if (layer := next((each for each in self._layers if name in each.lora_B), None)) is None:
            return 1.0
        rank = layer.r[name] ** (0.5 if getattr(layer, "use_rslora", {}).get(name) else 1)
        return layer.scaling[name] * rank / (layer.lora_alpha[name] or 1)


def _other_full_weights(model: nn.Module, batch: Batch, member: AdapterStamp, within_tolerance: bool) -> dict[str, str]:
    """The cause `full_weights`, if the model's tensors aren't the batch's. Every rank of a sharded model must call it.

    A version's digest covers only the tensors that were sent, and a batch doesn't say which those were. So a different
    digest proves a mismatch only if the model trains all tensors. Otherwise it counts only if the log-probs differ too.
    """
    unwrapped = {prefix: filter(_diffusers_class, root.modules()) for prefix, root in denoiser_roots(model).items()}
    denoisers: dict[str, Any] = {prefix: found for prefix, each in unwrapped.items() if (found := next(each, None))}
    if not denoisers:
        return {}
    with torch.device("meta"):
        plain = {prefix: _diffusers_class(each).from_config(each.config) for prefix, each in denoisers.items()}
    table = TensorTable.of(plain).cast(batch.settings.dtype)
    trained = {
        canonical_name(prefix + name)
        for prefix, part in ModelWalk(model, NO_ADAPTER).parts.items()
        for name, tensor in part.tensors.items()
        if tensor.requires_grad
    } & table.tensors.keys()
    source = f"the batch is from {_label(member)} (digest {member.digest[:8]})"
    # A publish may have sent all tensors, one denoiser's, or the trained ones.
    by_denoiser = [[name for name in table.tensors if component(name) == prefix] for prefix in DENOISER_PREFIXES]
    candidates = dict.fromkeys(map(frozenset, [table.tensors, *by_denoiser, trained]))
    try:
        if any(sent and _digest(model, table, sent) == member.digest for sent in candidates):
            return {}
    except AdapterError as error:
        return {"full_weights": f"{source}, but {error}."}
    has_two = family_class(batch.settings.family).denoiser_at(0.0, batch.settings) != ONLY_DENOISER
    parameters = {prefix + name for prefix, each in plain.items() for name, _ in each.named_parameters()}
    certain = parameters <= trained and len(denoisers) >= (2 if has_two else 1)
    if within_tolerance and not certain:
        return {}
    unless = "" if certain else ", unless other tensors were frozen in that publish"
    return {
        "full_weights": f"{source}, and the model holds other full weights{unless}. "
        "Did the optimiser step after the publish, or was an older copy published?"
    }


def _digest(model: nn.Module, table: TensorTable, sent: frozenset[str]) -> str:
    """The digest that publishing the tensors in `sent` would give."""
    with contextlib.closing(named_tensors(model, table, RANKS_TIMEOUT, ignore_adapters=True)) as pairs:
        buckets = pack_full((pair for pair in pairs if canonical_name(pair[0]) in sent), table, frozen=True)
        return Weights.of_full(bucket.spec for bucket in buckets).digest


def _diffusers_class(module: nn.Module) -> Any:
    """The module's diffusers class, if it has one. The subclass that FSDP2 gives a sharded model is skipped."""
    classes = (cls for cls in type(module).__mro__ if not cls.__name__.startswith("FSDP"))
    return next((cls for cls in classes if hasattr(cls, "from_config")), None)
