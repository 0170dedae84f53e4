"""A request becomes a plan: every default filled in, every sample given its seeds, and all that can't work refused."""

from __future__ import annotations

import json
import math
import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rlserve.config import ServeConfig
from rlserve.diffusion.request import MAX_SEED, ImageRequest, RolloutRequest
from rlserve.diffusion.samplers import SAMPLERS
from rlserve.diffusion.settings import (
    ImageOptions,
    Inputs,
    Profile,
    Prompt,
    RolloutOptions,
    Sampling,
    Sizes,
    fingerprint,
)
from rlserve.errors import InvalidRequestError, NotFoundError, TooLargeError


class Group(NamedTuple):
    """What the samples of one prompt have in common."""

    id: str  # the same in every piece of a batch, so that pieces join again
    inputs: Inputs
    window: tuple[int, ...]
    metadata: dict[str, Any]

    @property
    def kept_steps(self) -> list[int]:
        """The steps whose latents are stored: each recorded one and its successor, once."""
        return sorted({*self.window, *(step + 1 for step in self.window)})


class Sample(NamedTuple):
    group: Group
    seed: int
    noise_seed: int


@dataclass(frozen=True)
class Plan:
    sampling: Sampling
    sizes: Sizes
    samples: list[Sample]  # grouped by prompt
    images: bool
    sample_bytes: int  # of the reply
    positions: list[int]  # for each sample, its prompt's place in the request
    means: bool = False
    rewards: tuple[str, ...] = ()

    @property
    def decodes(self) -> bool:
        return self.images or bool(self.rewards)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, part: slice) -> Plan:
        return replace(self, samples=self.samples[part], positions=self.positions[part])

    @property
    def nbytes(self) -> int:
        return len(self) * self.sample_bytes


def make_plan(request: ImageRequest, profile: Profile, limits: ServeConfig) -> Plan:
    sampling = _sampling(request, profile, limits)
    if request.prompts is None and profile.prompted:
        raise InvalidRequestError("this model needs a prompt", "prompts")
    prompts = request.prompts or [""]
    if request.negative_prompt is not None and not (profile.prompted and profile.negatives):
        raise InvalidRequestError(f"{profile.family} takes no negative prompt", "negative_prompt")
    negatives = _per_prompt(
        [Inputs(each) for each in request.negative_prompt or ()] or [None], prompts, "negative_prompt"
    )
    check_prompt_lengths([*prompts, *(request.negative_prompt or ())], limits)

    if (count := len(prompts) * _group_size(request)) > limits.max_samples:
        raise TooLargeError(f"{count} samples in one request; max_samples is {limits.max_samples}", "n")
    windows: list[tuple[int, ...]] = [()] * len(prompts)
    metadata: list[dict[str, Any]] = [{} for _ in prompts]
    images, means, rewards = True, False, tuple[str, ...]()
    if isinstance(request, RolloutRequest):
        images, means, rewards = request.images, request.means, check_rewards(request.rewards or (), limits)
        metadata = _metadata(request, prompts)
        sampling = _with_sampler(sampling, request, profile)
        windows = _windows(request, sampling, prompts)

    samples: list[Sample] = []
    repeats: Counter[str] = Counter()
    groups = zip(prompts, negatives, windows, metadata, _group_seeds(request), strict=True)
    for prompt, negative, window, row, seeds in groups:
        inputs = Inputs(prompt, negative)
        content = fingerprint(inputs.key, window, row, seeds)
        repeats[content] += 1
        group = Group(f"{content}-{repeats[content]}", inputs, window, row)
        samples += [Sample(group, *pair) for pair in seeds]

    latents = (sampling.sampler is not None) + max(len(sample.group.kept_steps) for sample in samples)
    latents += means * len(windows[0])
    sizes = profile.sizes(sampling)
    conditioning = profile.prompt_bytes * len(prompts) / count if sampling.sampler else 0
    pixel_bytes = math.prod(sizes.output) if images or rewards else 0  # those for a reward wait in the object store
    sample_bytes = pixel_bytes + 4 * latents * sizes.latent_values + int(conditioning)
    positions = [position for position in range(len(prompts)) for _ in range(count // len(prompts))]
    plan = Plan(sampling, sizes, samples, images, sample_bytes, positions, means, rewards)
    if plan.nbytes > limits.max_trajectory_bytes:
        raise TooLargeError(
            f"the reply would hold {plan.nbytes:,} bytes; max_trajectory_bytes is {limits.max_trajectory_bytes:,}. "
            "Record fewer steps, ask for fewer samples, or use `stream`"
        )
    return plan


def by_group(request: RolloutRequest) -> list[RolloutRequest]:
    """One request for each prompt, which together give the very same samples."""
    prompts = request.prompts or [""]
    negatives = _per_prompt(request.negative_prompt or [None], prompts, "negative_prompt")
    windows = _per_prompt(_given_windows(request), prompts, "window")
    groups = zip(prompts, negatives, windows, _metadata(request, prompts), _group_seeds(request), strict=True)
    return [
        request.model_copy(
            update={
                "prompts": request.prompts and [prompt],
                "negative_prompt": request.negative_prompt and [negative],
                "window": window,
                "metadata": request.metadata and [row],
                "seed": None,
                "seeds": [seed for seed, _ in pairs],
                "noise_seeds": [noise_seed for _, noise_seed in pairs],
            }
        )
        for prompt, negative, window, row, pairs in groups
    ]


def repeat_numbers(requests: Sequence[RolloutRequest]) -> list[int]:
    """For each of `by_group`'s requests, how many so far ask for the same samples. A group's id ends with this."""
    repeats: Counter[str] = Counter()
    numbers = []
    for each in requests:
        content = fingerprint(
            each.prompts, each.negative_prompt, sorted(each.window or []), each.metadata, each.seeds, each.noise_seeds
        )
        repeats[content] += 1
        numbers.append(repeats[content])
    return numbers


def _sampling(request: ImageRequest, profile: Profile, limits: ServeConfig) -> Sampling:
    given = request.model_dump(include=set(ImageOptions.model_fields), exclude_none=True)
    for name in given:
        if name not in profile.defaults:
            raise InvalidRequestError(f"{profile.family} has no {name}; it takes {', '.join(profile.defaults)}", name)
    sampling = Sampling(profile.family, **{**profile.defaults, **given})
    if (pixels := profile.sizes(sampling).pixels) > limits.max_pixels:
        raise TooLargeError(f"{pixels} pixels in one image; max_pixels is {limits.max_pixels}", "height")
    for name in ("height", "width"):
        side, multiple = getattr(sampling, name), profile.size_multiple
        if side % multiple or side > (profile.max_side or side):
            most = f" up to {profile.max_side}" if profile.max_side else ""
            raise InvalidRequestError(f"{name} is {side}; this model takes multiples of {multiple}{most}", name)
    most_steps = min(limits.max_steps, profile.max_steps or limits.max_steps)
    longest = profile.max_sequence_length or limits.max_prompt_length
    for name, limit in (("steps", most_steps), ("max_sequence_length", longest)):
        if given.get(name, 0) > limit:
            raise InvalidRequestError(f"{name} is {given[name]}; it must be between 1 and {limit}", name)
    return sampling


def _with_sampler(sampling: Sampling, request: RolloutRequest, profile: Profile) -> Sampling:
    if profile.schedule is None:
        raise InvalidRequestError(
            f"this {profile.family} serves plain images only: a rollout needs a family for it, and a scheduler that "
            "its samplers can follow (FlowMatchEulerDiscreteScheduler for a flow model, DDIMScheduler for the others)"
        )
    suitable = [name for name, sampler in SAMPLERS.items() if sampler.suits == profile.schedule]
    usual = profile.rollout_defaults.get("sampler", suitable[0])
    name = usual if request.sampler is None else request.sampler
    if name not in suitable:
        raise InvalidRequestError(f"sampler {name!r} doesn't suit this model; use {', '.join(suitable)}", "sampler")
    sampler = SAMPLERS[name]
    level = request.noise_level
    if level is None:  # the service's default goes with its default sampler: each has a scale of its own
        level = (
            profile.rollout_defaults.get("noise_level", sampler.noise_level) if name == usual else sampler.noise_level
        )
    if level > sampler.max_noise_level:
        raise InvalidRequestError(f"{name} takes a noise_level from 0 to {sampler.max_noise_level:g}", "noise_level")
    given = request.model_dump(include=set(RolloutOptions.model_fields), exclude_none=True)
    return replace(sampling, **given | {"sampler": name, "noise_level": level})


def check_prompt_lengths(prompts: Sequence[Prompt], limits: ServeConfig) -> None:
    for prompt in prompts:
        length = max(map(len, prompt.values()), default=0) if isinstance(prompt, dict) else len(prompt)
        if length > limits.max_prompt_length:
            raise TooLargeError(
                f"a prompt is {length} long; max_prompt_length is {limits.max_prompt_length}", "prompts"
            )


def check_rewards(names: Sequence[str], config: ServeConfig) -> tuple[str, ...]:
    """A request only chooses among the service's rewards: it can never give a spec."""
    for name in names:
        if name not in config.rewards:
            known = ", ".join(config.rewards) or "none; start it with --reward NAME=SPEC"
            raise NotFoundError(f"this service has no reward named {name!r:.100}. It has {known}", "rewards")
    return tuple(dict.fromkeys(names))


def _metadata(request: RolloutRequest, prompts: Sequence[Prompt]) -> list[dict[str, Any]]:
    if request.metadata is None:
        return [{} for _ in prompts]
    if len(request.metadata) != len(prompts):
        raise InvalidRequestError(
            f"metadata has {len(request.metadata)} entries for {len(prompts)} prompts", "metadata"
        )
    return request.metadata


def _per_prompt(values: Sequence[Any], prompts: Sequence[Any], name: str) -> list[Any]:
    if len(values) not in (1, len(prompts)):
        raise InvalidRequestError(f"{name} has {len(values)} entries; give 1, or {len(prompts)}: one a prompt", name)
    return list(values) * (len(prompts) // len(values))


def _given_windows(request: RolloutRequest) -> list[Any]:
    """The request's window as a list of one, or of one for each prompt."""
    return request.window if request.window and isinstance(request.window[0], list) else [request.window]


def _windows(request: RolloutRequest, sampling: Sampling, prompts: Sequence[Prompt]) -> list[tuple[int, ...]]:
    given = _given_windows(request)
    _per_prompt(given, prompts, "window")  # the count and the lengths come first, since sorting is what takes time
    if any(len(each or ()) > sampling.steps for each in given):
        raise InvalidRequestError(f"a window must name distinct steps from 0 to {sampling.steps - 1}", "window")
    windows = [tuple(range(sampling.steps - 1) if each is None else sorted(each)) for each in given]
    for window in windows:
        if len(set(window)) < len(window) or any(not 0 <= step < sampling.steps for step in window):
            raise InvalidRequestError(
                f"window {list(window)} must name distinct steps from 0 to {sampling.steps - 1}", "window"
            )
        if len(window) != len(windows[0]):
            raise InvalidRequestError("every prompt's window must have the same number of steps", "window")
    if windows[0] and sampling.noise_level == 0:
        raise InvalidRequestError("noise_level 0 leaves no variance to record: raise it, or pass window=[]", "window")
    return _per_prompt(windows, prompts, "window")


def _group_size(request: ImageRequest) -> int:
    count = len(request.prompts or [""])
    if request.seeds is None:
        return request.n or 1
    if request.seed is not None:
        raise InvalidRequestError("give seed or seeds, not both", "seeds")
    n = request.n or max(len(request.seeds) // count, 1)
    if len(request.seeds) != count * n:
        raise InvalidRequestError(f"{len(request.seeds)} seeds for {count} prompts × n={n} samples", "seeds")
    return n


def _group_seeds(request: ImageRequest) -> list[list[tuple[int, int]]]:
    """For each prompt, its samples' (seed, noise seed)."""
    prompts, n = request.prompts or [""], _group_size(request)
    count = len(prompts) * n
    seed = secrets.randbits(31) if request.seed is None else request.seed
    rollout = request if isinstance(request, RolloutRequest) else None
    if request.seeds is not None:
        seeds = request.seeds
    elif rollout:
        # 32 bits, because a CPU generator ignores the rest.
        encoded = (json.dumps(prompt, sort_keys=True).encode() for prompt in prompts)
        seeds = [int(fingerprint(seed, p, at, i)[:8], 16) for at, p in enumerate(encoded) for i in range(n)]
    elif seed + count - 1 > MAX_SEED:
        raise InvalidRequestError(f"seed + {count - 1} overflows; seeds end at {MAX_SEED}", "seed")
    else:
        seeds = list(range(seed, seed + count))

    noise = seeds
    if rollout and rollout.noise_seeds is not None:
        noise = rollout.noise_seeds
        if len(noise) != count:
            noise = [each for each in _per_prompt(noise, prompts, "noise_seeds") for _ in range(n)]
        if rollout.same_noise and any(noise[i] != noise[i - i % n] for i in range(count)):
            raise InvalidRequestError("same_noise conflicts with noise_seeds that differ in a group", "noise_seeds")
    elif rollout and rollout.same_noise:
        noise = [seeds[i - i % n] for i in range(count)]
    for name, values in (("seeds", seeds), ("noise_seeds", noise)):
        if len({value % 2**32 for value in values}) < len(set(values)):
            raise InvalidRequestError(f"two {name} differ only above bit 32, which torch's generator ignores", name)
    pairs = list(zip(seeds, noise, strict=True))
    return [pairs[start : start + n] for start in range(0, count, n)]
