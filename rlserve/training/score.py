"""A rollout's log-probs, recomputed on the trainer's own model with gradients."""

import contextlib
import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter, functional
from torch.overrides import TorchFunctionMode

from rlserve.config import parse
from rlserve.devices import avoid_cudnn_attention
from rlserve.diffusion.batch import Batch
from rlserve.diffusion.families import Conditioning, Family, family_class
from rlserve.diffusion.families.base import FROM_IMAGES, ONLY_DENOISER, autocast, conditioning_shapes, unguided
from rlserve.diffusion.samplers import SAMPLERS
from rlserve.diffusion.settings import ImageOptions
from rlserve.errors import InvalidRequestError

_ALIGNMENT = 64  # of torch's own CPU allocations
_PRODUCTS = (functional.linear, functional.conv1d, functional.conv2d, functional.conv3d)
_Pass = tuple[str, list[int]]  # a denoiser's name, and the rows that it takes at once


class Scored(NamedTuple):
    log_prob: Tensor  # [N]: the log-prob of the recorded next latent
    mean: Tensor  # [N, ...]: the mean of the step's Gaussian
    std: Tensor  # [N, 1, ...]: its standard deviation, which broadcasts against `mean`
    dt: Tensor  # [N, 1, ...]: the step's length in time, which is negative
    prediction: Tensor  # [N, ...]: the model's guided prediction


class PassRules(NamedTuple):
    """What `predict` must know about the model of `rlserve train`, which has this as its attribute `pass_rules`."""

    left_out: tuple[str, ...] = ()  # denoisers that aren't trained, and so aren't loaded. Their predictions are zeros
    ranks: Any = None  # the `Ranks` that the model is sharded over


def pass_rules(model: Any) -> PassRules:
    return getattr(model, "pass_rules", PassRules())


def score(model: Any, batch: Batch, j: int, *, guidance_scale: float | None = None) -> Scored:
    """Scores the j-th recorded step of every sample. For the reference policy, call it with the adapter disabled."""
    settings, width = batch.settings, batch.step_indices.shape[1]
    if settings.sampler is None or not -width <= j < width or not len(batch):
        raise InvalidRequestError(f"j is {j}, but the batch has {len(batch)} samples with {width} recorded steps", "j")
    if not settings.noise_level:
        raise InvalidRequestError("a batch of noise_level 0 has no log-probs: raise that, or call `predict`", "batch")
    sampler, device = SAMPLERS[settings.sampler], _device(model, batch)
    latents, following = (each.to(device) for each in batch.transition(j))
    chosen, parent_of = _parents(model, batch, latents, j % width)
    parents = batch if len(chosen) == len(batch) else batch[chosen]
    prediction = predict(model, parents, latents[chosen], parents.timesteps[:, j], guidance_scale=guidance_scale)
    # Indexing with a list would sum the siblings' gradients in no fixed order, so that a run wouldn't repeat.
    rows = prediction.unbind()
    prediction = torch.stack([rows[parent] for parent in parent_of])
    with _threads(batch):
        gaussians = [
            sampler.step(latents[i : i + 1], prediction[i : i + 1], batch.schedule, step, settings.noise_level)
            for i, step in enumerate(batch.step_indices[:, j].tolist())
        ]
        log_prob = torch.stack([sampler.log_prob(following[i : i + 1], each) for i, each in enumerate(gaussians)])
    means, stds, dts = zip(*gaussians, strict=True)
    shape = (-1,) + (1,) * (latents.ndim - 1)
    std, dt = latents.new_tensor(stds).view(shape), latents.new_tensor(dts).view(shape)
    return Scored(log_prob, torch.cat(means), std, dt, prediction)


def predict(
    model: Any, batch: Batch, latents: Tensor, t: Tensor | float, *, guidance_scale: float | None = None
) -> Tensor:
    """The model's guided prediction in fp32, for one latent [N, ...] for each sample of the batch.

    `t` is one timestep or N of them, on the scale of `batch.timesteps`. This only calls `model(...)`.
    `guidance_scale` takes the place of the batch's, for example to train without guidance on guided samples.
    Where a pipeline has two denoisers, `model` is {"transformer": ..., "transformer_2": ...}.
    """
    if guidance_scale is not None:
        batch = _with_guidance(batch, guidance_scale)
    times = torch.as_tensor(t, device=latents.device).reshape(-1)
    if len(latents) != len(batch) or len(times) not in (1, len(batch)):
        raise InvalidRequestError(f"{len(latents)} latents and {len(times)} timesteps for {len(batch)} samples")
    times, settings = times.expand(len(batch)), batch.settings
    per_prompt = batch.map_conditioning(lambda tensor: tensor.to(latents.device)).conditioning
    prompt_of = batch.prompt_index.tolist()
    family = family_class(settings.family)
    avoid_cudnn_attention()

    # The rows of one forward pass have one denoiser, input images of the same sizes, and prompts of the same lengths.
    # If every rank must call the model equally often, prompts of different lengths share a pass and are padded.
    compared = FROM_IMAGES if _calls_involve_other_ranks(model) else ""
    rules = pass_rules(model)
    # A family with a prefill calls the model for each prompt. Ranks can count those calls if each has its own pass.
    per_pass = rules.ranks is not None and family.prefill is not Family.prefill
    alike: dict[tuple[str, Hashable], list[int]] = defaultdict(list)
    for row, timestep in enumerate(times.tolist()):
        shapes = prompt_of[row] if per_pass else conditioning_shapes(per_prompt[prompt_of[row]], compared)
        alike[family.denoiser_at(timestep, settings), row if settings.deterministic else shapes].append(row)
    skipped = [row for (name, _), rows in alike.items() if name in rules.left_out for row in rows]
    passes = [(name, rows) for (name, _), rows in alike.items() if name not in rules.left_out]
    if rules.ranks is not None:
        passes = _in_step(passes, rules.ranks)

    denoisers = {name: _denoiser(model, name) for name, _ in passes}
    prefilled: dict[tuple[str, int], Conditioning] = {}
    parts = [torch.zeros_like(latents[skipped])] if skipped else []
    modules = [each for each in denoisers.values() if isinstance(each, torch.nn.Module)]
    aligns = settings.deterministic and any(_misaligned(weight) for each in modules for weight in each.parameters())
    with _threads(batch), autocast(latents.device, settings), _Aligning() if aligns else contextlib.nullcontext():
        for name, wanted in passes:
            rows = wanted or [0]  # a pass without rows computes one, and keeps nothing of it
            if per_pass:
                prefilled.clear()
            for p in dict.fromkeys(prompt_of[row] for row in rows):
                if (name, p) not in prefilled:
                    prefilled[name, p] = family.prefill(denoisers[name], per_prompt[p], settings)
            conditioning = [prefilled[name, prompt_of[row]] for row in rows]
            # Indexing copies, which aligns the latents in memory as the replica's were. That affects CPU rounding.
            prediction = family.predict(denoisers[name], latents[rows], times[rows], conditioning, settings)
            parts.append(prediction if wanted else prediction[:0])
    order = torch.tensor([*skipped, *(row for _, rows in passes for row in rows)]).argsort()
    return torch.cat(parts)[order].float()


def _in_step(passes: list[_Pass], ranks: Any) -> list[_Pass]:
    """Every call of a sharded model needs all ranks. So a rank with fewer passes than others adds empty ones."""
    own = Counter(name for name, _ in passes)
    most = functools.reduce(operator.or_, ranks.exchange(own))
    return sorted([*passes, *((name, []) for name in (most - own).elements())], key=operator.itemgetter(0))


def _parents(model: Any, batch: Batch, latents: Tensor, j: int) -> tuple[list[int], list[int]]:
    """One sample for each distinct input of the j-th recorded step, and each sample's place among those.

    Siblings that start from one latent share their forward pass, as they did in the rollout. The latents themselves
    are compared, because two replicas that each took a part of a group may have rounded differently.
    """
    # `deterministic` makes a call for each row, and the ranks of a user's own sharded model must make equally many.
    counted = batch.settings.deterministic and not pass_rules(model).ranks and _calls_involve_other_ranks(model)
    shares = batch.leaves is not None or (j == 0 and not counted and len(batch.noise_seeds.unique()) < len(batch))
    prompts, first = batch.prompt_index.tolist(), list[int]()
    for row, prompt in enumerate(prompts):  # on a GPU, `unique(dim=0)` would walk each latent in a single thread
        siblings = (other for other in dict.fromkeys(first) if shares and prompts[other] == prompt)
        first.append(next((other for other in siblings if torch.equal(latents[other], latents[row])), row))
    chosen = sorted(set(first))
    return chosen, [chosen.index(row) for row in first]


def _with_guidance(batch: Batch, scale: float) -> Batch:
    """The batch as if it had been sampled at another `guidance_scale`, on all its denoisers."""
    settings, conditioning = batch.settings, batch.conditioning
    parse(ImageOptions, {"guidance_scale": scale})
    if scale == settings.guidance_scale and settings.guidance_scale_2 is None:
        return batch
    if settings.guidance_scale is None or any("timestep_cond" in each for each in conditioning):
        raise InvalidRequestError(f"this {settings.family} has no guidance_scale to change", "guidance_scale")
    threshold = family_class(settings.family).guided_above
    if threshold is not None and scale <= threshold:
        conditioning = [unguided(each) for each in conditioning]
    elif threshold is not None and settings.guidance_scale <= threshold:
        raise InvalidRequestError(
            f"the batch was sampled without guidance, so it lacks the negative prompt for a scale of {scale:g}",
            "guidance_scale",
        )
    return replace(
        batch, settings=replace(settings, guidance_scale=scale, guidance_scale_2=None), conditioning=conditioning
    )


def _calls_involve_other_ranks(model: Any) -> bool:
    """FSDP and DeepSpeed gather weights in each call, and DDP broadcasts buffers. A plain function may wrap any."""
    if not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1:
        return False
    if isinstance(model, Mapping):
        return any(map(_calls_involve_other_ranks, model.values()))
    if not isinstance(model, torch.nn.Module):
        return True
    classes = {cls for module in model.modules() for cls in type(module).__mro__}
    sharded = any(cls.__module__.startswith(("torch.distributed.fsdp", "deepspeed")) for cls in classes)
    return sharded or (torch.nn.parallel.DistributedDataParallel in classes and bool(list(model.buffers())))


def _denoiser(model: Any, name: str) -> Any:
    named = isinstance(model, Mapping | torch.nn.ModuleDict)
    if name == ONLY_DENOISER:
        if named and len(model) != 1:
            raise InvalidRequestError(f"this batch's pipeline has one denoiser, and model holds {len(model)}", "model")
        return next(iter(model.values())) if named else model
    if named and name in model:
        return model[name]
    raise InvalidRequestError(
        f"this step was taken by the pipeline's {name}, one of two denoisers: pass {{{name!r}: model}}, or both",
        "model",
    )


def _device(model: Any, batch: Batch) -> torch.device:
    """The batch's device. A batch still on the CPU follows the model."""
    if isinstance(model, Mapping):
        model = next(iter(model.values()), None)
    if batch.states.device.type == "cpu" and isinstance(model, torch.nn.Module):
        return next(model.parameters(), batch.states).device
    return batch.states.device


@contextlib.contextmanager
def _threads(batch: Batch) -> Iterator[None]:
    """CPU kernels sum in an order that depends on the thread count, so a deterministic batch brings its own."""
    before = torch.get_num_threads()
    if not batch.settings.deterministic or before == batch.settings.threads:
        yield
        return
    torch.set_num_threads(batch.settings.threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _misaligned(value: Any) -> bool:
    # A subclass, such as a sharded tensor, has no address of its own.
    return type(value) in (Tensor, Parameter) and value.is_cpu and value.data_ptr() % _ALIGNMENT != 0


class _Aligning(TorchFunctionMode):
    """Inside this context, products read an aligned copy of each misaligned weight. The model isn't changed.

    diffusers leaves CPU weights mapped from their file, at any address. There the CPU's matrix-vector product sums in
    another order than on the aligned copy that a replica holds, and so rounds differently.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS:
            args = [args[0], *(value.clone() if _misaligned(value) else value for value in args[1:])]
        return func(*args, **(kwargs or {}))
