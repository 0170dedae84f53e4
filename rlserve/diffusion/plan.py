"""A request becomes a plan: every default is filled in, every sample has its seeds, and what can't work is refused.

A group may be a *tree*, whose samples start from one latent and part at each recorded step. With `branches=[2, 3]`,
the first recorded step has 2 outcomes and the second has 6. Each outcome is an *edge*. The samples are the *leaves*,
numbered from the left, so the leaves below an edge are consecutive.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rlserve.config import Draft, ServeConfig, parse
from rlserve.diffusion.attachments import Attachment, InputImage
from rlserve.diffusion.families import family_class
from rlserve.diffusion.request import (
    ImageRequest,
    RolloutRequest,
    group_images,
    group_latents,
    group_metadata,
    group_seeds,
    group_size,
    group_windows,
    per_prompt,
    starts_together,
)
from rlserve.diffusion.samplers import SAMPLERS, short_ending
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
from rlserve.errors import ConfigError, InvalidRequestError, NotFoundError, TooLargeError

_OF_ROLLOUTS = ("sampler", "noise_level")


class Group(NamedTuple):
    """What the samples of one prompt have in common."""

    id: str  # the same in every piece of a batch, so that pieces join again
    inputs: Inputs
    window: tuple[int, ...]
    metadata: dict[str, Any]

    @property
    def window_end(self) -> int:
        """The first step after the window."""
        return max(self.window, default=-1) + 1

    @property
    def kept_steps(self) -> list[int]:
        """The steps whose latents are stored: each recorded one and its successor, once."""
        return sorted({*self.window, *(step + 1 for step in self.window)})


class Sample(NamedTuple):
    group: Group
    seed: int
    noise_seed: int
    latent: Attachment | None = None  # its initial latent, if the request gave one
    leaf: int = 0  # its place in its group
    edge_seeds: tuple[int, ...] = ()  # in a tree: for each recorded step, the seed that gives its noise

    @property
    def start(self) -> int | str:
        """Equal for samples that start from the same latent."""
        return self.noise_seed if self.latent is None else self.latent.key


@dataclass(frozen=True)
class Plan:
    """All that a replica needs to make a request's samples. A slice of a plan is a plan too."""

    sampling: Sampling
    sizes: Sizes
    samples: list[Sample]  # grouped by prompt
    images: bool
    sample_bytes: int  # one sample's part of the reply, and of the arrays in the request
    positions: list[int]  # for each sample, its prompt's place in the request
    means: bool = False
    rewards: tuple[str, ...] = ()
    caller: str = ""  # who sent the request; callers share the service equally
    allow_unscored: bool = False
    scored_together: int = 0  # the size of its groups, if a reward needs each of them whole
    draft: Draft | None = None  # the service's setting, if the request asked for draft steps

    @property
    def decodes(self) -> bool:
        return self.images or bool(self.rewards)

    @property
    def passes(self) -> int:
        """An estimate of a step's forward passes. It is too high for a model that takes its guidance as an input."""
        return 2 if max(self.sampling.guidance_scale or 0, self.sampling.true_cfg_scale or 0) > 1 else 1

    def steps_taken(self, group: Group) -> Sequence[int]:
        """The schedule's steps that a group takes. A draft keeps those up to its window's end, and so their results."""
        if self.draft is None:
            return range(self.sampling.steps)
        steps, kept = self.sampling.steps, group.window_end
        return short_ending(steps, kept, math.ceil((steps - kept) / self.draft.stride))

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, part: slice) -> Plan:
        return replace(self, samples=self.samples[part], positions=self.positions[part])

    @property
    def nbytes(self) -> int:
        return len(self) * self.sample_bytes


def make_plan(request: ImageRequest, profile: Profile, limits: ServeConfig) -> Plan:
    inputs = _inputs(request, profile, limits)
    prompts = [each.prompt for each in inputs]
    sampling = _fill_sampling(request, inputs, profile, limits)
    count = count_samples(request, limits)
    windows: list[tuple[int, ...]] = [()] * len(prompts)
    metadata: list[dict[str, Any]] = [{} for _ in prompts]
    images, means, rewards, allow_unscored = True, False, tuple[str, ...](), False
    if isinstance(request, RolloutRequest):
        images, means, allow_unscored = request.images, request.means, request.allow_unscored
        rewards = check_rewards(request.rewards or (), limits)
        metadata = group_metadata(request, prompts)
        sampling = _with_sampler(_with_sigmas(sampling, request, profile, limits), request, profile)
        windows = group_windows(request, sampling, prompts)
        if request.draft:
            _check_draft_request(request, sampling.steps, len(windows[0]))

    samples: list[Sample] = []
    repeats: Counter[str] = Counter()
    seeds, latents = group_seeds(request), group_latents(request)
    for given, window, row, pairs, starts in zip(inputs, windows, metadata, seeds, latents, strict=True):
        content = fingerprint(given.key, window, row, pairs, *(each.key for each in starts))
        repeats[content] += 1
        group = Group(f"{content}-{repeats[content]}", given, window, row)
        for leaf, (seed, noise_seed) in enumerate(pairs):
            edge_seeds = tuple(pairs[first][0] for first in _first_leaves(sampling.branches or (), leaf))
            samples.append(Sample(group, seed, noise_seed, starts[leaf] if starts else None, leaf, edge_seeds))

    positions = [position for position in range(len(prompts)) for _ in range(count // len(prompts))]
    sizes = profile.sizes(sampling)
    plan = Plan(sampling, sizes, samples, images, 0, positions, means, rewards, allow_unscored=allow_unscored)
    together = max((check_group(name, count // len(prompts), limits) for name in rewards), default=0)
    draft = limits.draft if sampling.draft else None
    plan = replace(plan, sample_bytes=_sample_bytes(plan, profile), scored_together=together, draft=draft)
    if plan.nbytes > limits.max_trajectory_bytes:
        raise TooLargeError(
            f"the reply would hold {plan.nbytes:,} bytes; max_trajectory_bytes is {limits.max_trajectory_bytes:,}. "
            "Record fewer steps, ask for fewer samples, or use `stream`"
        )
    return plan


def with_defaults(profile: Profile, config: ServeConfig) -> Profile:
    """The profile with the service's `defaults`. Those that would fail every request are refused here, at start-up."""
    _check_draft_setting(config.draft, profile)
    if not config.defaults:
        return profile
    request = parse(RolloutRequest, config.defaults, "defaults")
    allowed = [*profile.defaults, *_OF_ROLLOUTS]
    if others := [name for name in config.defaults if name not in allowed]:
        raise ConfigError(f"defaults: {profile.family} takes {', '.join(allowed)}, but not {others[0]}", "defaults")
    values = request.model_dump(include=set(config.defaults), exclude_none=True)
    if values.keys() & _OF_ROLLOUTS:
        trial: ImageRequest = RolloutRequest(prompts=[""], window=[], **values)
    else:
        trial = ImageRequest(prompts=[""], **values)
    try:
        make_plan(trial, replace(profile, min_input_images=0, mixes_inputs=True), config)
    except (InvalidRequestError, TooLargeError) as error:
        raise ConfigError(f"defaults: {error}", "defaults") from None
    sampling = {name: values.pop(name) for name in _OF_ROLLOUTS if name in values}
    return replace(profile, defaults=profile.defaults | values, rollout_defaults=sampling)


def _check_draft_setting(draft: Draft, profile: Profile) -> None:
    if draft != Draft() and profile.schedule is None:
        raise ConfigError(f"draft is for rollouts, and this {profile.family} serves plain images only", "draft")
    if draft.guided_steps is None:
        return
    # FLUX.2's base models take no negative prompt, and guide away from an empty one.
    guides = profile.negatives or profile.constants.get("embedded_guidance") is False
    if not (guides and profile.prompted) or profile.ignores_guidance:
        raise ConfigError(f"draft.guided_steps: this {profile.family} has no unconditional pass to drop", "draft")


def _check_draft_request(request: RolloutRequest, steps: int, recorded: int) -> None:
    if request.held_out:
        raise InvalidRequestError("held_out samples evaluate the policy, so they can't be drafts", "draft")
    if recorded >= steps - 1:
        raise InvalidRequestError(
            f"draft shortens the steps after the window, but the window has {recorded} of the {steps} steps: "
            "give a window of a few early steps, or leave draft out",
            "draft",
        )


def count_samples(request: ImageRequest, limits: ServeConfig) -> int:
    count = len(request.prompts or [""]) * group_size(request)
    _check_limit(count, limits, "max_samples", "{} samples in one request", "n")
    return count


def check_prompt_lengths(prompts: Sequence[Prompt], limits: ServeConfig) -> None:
    for prompt in prompts:
        length = max(map(len, prompt.values()), default=0) if isinstance(prompt, dict) else len(prompt)
        _check_limit(length, limits, "max_prompt_length", "a prompt is {} long", "prompts")


def _check_limit(value: int, limits: ServeConfig, setting: str, description: str, param: str) -> None:
    """Refuses a value above the service's `setting`. `description` has a {} for the value."""
    if value > (limit := getattr(limits, setting)):
        raise TooLargeError(f"{description.format(value)}; {setting} is {limit}", param)


def check_rewards(names: Sequence[str], config: ServeConfig) -> tuple[str, ...]:
    """A request only chooses among the service's rewards: it can never give a spec."""
    for name in names:
        if name not in config.rewards:
            known = ", ".join(config.rewards) or "none; start it with --reward NAME=SPEC"
            raise NotFoundError(f"this service has no reward named {name!r:.100}. It has {known}", "rewards")
    return tuple(dict.fromkeys(names))


def check_group(name: str, size: int, config: ServeConfig) -> int:
    """Gives `size` if the reward needs whole groups, or else 0. A single sample is most likely a part of one."""
    if config.rewards[name].per_group and size < 2:
        raise InvalidRequestError(f"the reward {name} has per_group, so a request needs groups of 2 or more", "n")
    return size if config.rewards[name].per_group else 0


def leaves_per_edge(branches: Sequence[int]) -> list[int]:
    """For each recorded step, how many samples lie below one of its edges."""
    return [math.prod(branches[depth + 1 :]) for depth in range(len(branches))]


def state_keys(branches: Sequence[int], window: Sequence[int], leaf: int) -> list[tuple[int, int]]:
    """(step, first leaf) for each latent that this leaf stores. Leaves whose keys are equal have the same latent."""
    owners = [0, *_first_leaves(branches, leaf)]
    keys = []
    for depth, step in enumerate(window):
        keys += [(step, owners[depth]), (step + 1, owners[depth + 1])]
    return list(dict.fromkeys(keys))


def _first_leaves(branches: Sequence[int], leaf: int) -> list[int]:
    """For each edge on the way to this leaf, the first leaf below it. That leaf's seed gives the edge its noise."""
    return [leaf - leaf % count for count in leaves_per_edge(branches)]


def _sample_bytes(plan: Plan, profile: Profile) -> int:
    """The bytes that each sample counts for in the limits on a reply and on the queue."""
    distinct = list({sample.group.id: sample.group for sample in plan.samples}.values())
    longest = max(distinct, key=lambda group: len(group.kept_steps))
    latents: float = len(longest.kept_steps)
    if branches := plan.sampling.branches:
        leaves = range(math.prod(branches))
        latents = len({key for leaf in leaves for key in state_keys(branches, longest.window, leaf)}) / len(leaves)
    latents += plan.means * len(longest.window)
    input_images = [image for group in distinct for image in group.inputs.images]
    attached = {each for each in (*input_images, *(sample.latent for sample in plan.samples)) if each is not None}
    shared = sum(each.array.nbytes for each in attached)
    if plan.sampling.sampler is not None:
        latents += 1  # the final one
        shared += profile.prompt_bytes * len(distinct) + 4 * plan.sizes.latent_values * len(input_images)
    pixels = math.prod(plan.sizes.output) if plan.decodes else 0  # images for a reward take memory too
    return pixels + math.ceil(4 * latents * plan.sizes.latent_values) + shared // len(plan)


def _inputs(request: ImageRequest, profile: Profile, limits: ServeConfig) -> list[Inputs]:
    if request.prompts is None and profile.prompted:
        raise InvalidRequestError("this model needs a prompt", "prompts")
    prompts = request.prompts or [""]
    if request.negative_prompt is not None and not (profile.prompted and profile.negatives):
        raise InvalidRequestError(f"{profile.family} takes no negative prompt", "negative_prompt")
    negatives = per_prompt(
        [Inputs(each) for each in request.negative_prompt or ()] or [None], prompts, "negative_prompt"
    )
    check_prompt_lengths([*prompts, *(request.negative_prompt or ())], limits)
    for images in request.input_images or [[]]:
        _check_input_images(images, profile, limits)
    rows = zip(prompts, negatives, group_images(request), strict=True)
    return [Inputs(prompt, negative, tuple(images)) for prompt, negative, images in rows]


def _check_input_images(images: Sequence[InputImage], profile: Profile, limits: ServeConfig) -> None:
    count, problem = len(images), None
    if count < profile.min_input_images:
        problem = f"needs {profile.min_input_images} in input_images for each prompt, and one has {count}"
    elif count > profile.max_input_images:
        problem = f"takes {profile.max_input_images or 'no'} input_images for a prompt, and one has {count}"
    if problem:
        raise InvalidRequestError(f"{profile.family} {problem}", "input_images")
    _check_limit(count, limits, "max_input_images", "a prompt has {} images", "input_images")


def _fill_sampling(request: ImageRequest, inputs: Sequence[Inputs], profile: Profile, limits: ServeConfig) -> Sampling:
    given = request.model_dump(include=set(ImageOptions.model_fields), exclude_none=True)
    for name, value in given.items():
        if name not in profile.defaults and value is not False:  # any model accepts a flag that is off
            raise InvalidRequestError(f"{profile.family} has no {name}; it takes {', '.join(profile.defaults)}", name)
    sampling = Sampling(profile.family, **{**profile.defaults, **given})
    chosen = {*given, *(name for name, value in limits.defaults.items() if value is not None)}
    sampling = _with_guidance(sampling, chosen, inputs, profile)
    if not profile.mixes_inputs and not all(each.images for each in inputs):
        sampling = _from_text_alone(sampling, given, inputs)
    if any(each.images for each in inputs):
        sampling = _sized_by_images(sampling, chosen, inputs, profile, limits)
    _check_size(sampling, profile, limits)
    longest = profile.max_sequence_length or limits.max_prompt_length
    for name, limit in (("steps", _most_steps(profile, limits)), ("max_sequence_length", longest)):
        if given.get(name, 0) > limit:
            raise InvalidRequestError(f"{name} is {given[name]}; it must be between 1 and {limit}", name)
    return sampling


def _with_guidance(sampling: Sampling, chosen: Collection[str], inputs: Sequence[Inputs], profile: Profile) -> Sampling:
    """Refuses guidance that the model would drop. `chosen` names the settings that the request or the service gave."""
    scale = sampling.guidance_scale or 0
    if profile.ignores_guidance and scale > 1:
        raise InvalidRequestError(
            f"guidance_scale is {scale:g}, but this checkpoint is distilled and takes no guidance; leave it out",
            "guidance_scale",
        )
    if scale <= 1 < (sampling.guidance_scale_2 or 0):
        raise InvalidRequestError(
            f"guidance_scale_2 would do nothing, since guidance_scale is {scale:g}, which turns guidance off for both "
            "denoisers; raise guidance_scale above 1",
            "guidance_scale_2",
        )
    if sampling.true_cfg_scale is None or "true_cfg_scale" in chosen:
        return sampling
    if sampling.true_cfg_scale <= 1 and any(each.negative_prompt for each in inputs):
        raise InvalidRequestError(
            f"negative_prompt would do nothing, since {profile.family} guides only with a true_cfg_scale above 1; "
            "give one, or true_cfg_scale=1 to leave the negative prompt unused",
            "negative_prompt",
        )
    # A pipeline applies its default scale only if there is a negative prompt. All prompts have one, or none has.
    return sampling if inputs[0].negative else replace(sampling, true_cfg_scale=1.0)


def _from_text_alone(sampling: Sampling, given: Collection[str], inputs: Sequence[Inputs]) -> Sampling:
    if any(each.images for each in inputs):
        raise InvalidRequestError(
            "some prompts have input_images and others don't, which gives this model latents of two shapes; "
            "send them in separate requests",
            "input_images",
        )
    if "input_size" in given:
        raise InvalidRequestError("input_size is for input_images, and none were given", "input_size")
    return replace(sampling, input_size=None)


def _most_steps(profile: Profile, limits: ServeConfig) -> int:
    return min(limits.max_steps, profile.max_steps or limits.max_steps)


def _sized_by_images(
    sampling: Sampling, chosen: Collection[str], inputs: Sequence[Inputs], profile: Profile, limits: ServeConfig
) -> Sampling:
    """Takes the output's size from the input images, except for a side that the request or the service has `chosen`."""
    pixels = max(math.prod(image.size) for each in inputs for image in each.images)
    _check_limit(pixels, limits, "max_input_pixels", "{} pixels in an input image", "input_images")
    if sampling.input_size == "keep":  # otherwise it is resized, and so may exceed max_pixels
        _check_limit(pixels, limits, "max_pixels", "{} pixels in an input image", "input_images")
    fixed = {side: getattr(sampling, side) for side in ("height", "width") if side in chosen}
    family = family_class(profile.family)
    sizes = set()
    for shapes in {tuple(image.size for image in each.images) for each in inputs}:
        height, width = family.size_for(shapes, sampling, profile) if shapes else (sampling.height, sampling.width)
        sizes.add((fixed.get("height", height), fixed.get("width", width)))
    if len(sizes) > 1:
        found = ", ".join(f"{width}x{height}" for height, width in sorted(sizes)[:4])
        raise InvalidRequestError(
            f"these input images would give outputs of different sizes ({found}), and a request has one size: "
            "give height and width, or send them in separate requests",
            "height",
        )
    [(height, width)] = sizes
    return replace(sampling, height=height, width=width)


def _check_size(sampling: Sampling, profile: Profile, limits: ServeConfig) -> None:
    """Refuses a size that the pipeline would round."""
    pixels = sampling.height * sampling.width
    _check_limit(pixels, limits, "max_pixels", "{} pixels in one image", "height")
    for name in ("height", "width"):
        side, multiple = getattr(sampling, name), profile.size_multiple
        if not side or side % multiple or side > (profile.max_side or side):
            most = f" up to {profile.max_side}" if profile.max_side else ""
            nearest = _nearest(side, multiple, multiple, profile.max_side)
            raise InvalidRequestError(
                f"{name} is {side}; this model takes multiples of {multiple}{most}, {nearest}", name
            )
    if (frames := sampling.frames) is None:
        return
    _check_limit(frames * pixels, limits, "max_video_pixels", "{} pixels in one video", "frames")
    if (frames - 1) % (multiple := profile.frame_multiple):
        nearest = _nearest(frames, 1, multiple)
        raise InvalidRequestError(
            f"frames is {frames}; this model takes one more than a multiple of {multiple}, {nearest}", "frames"
        )


def _nearest(value: int, least: int, stride: int, most: int | None = None) -> str:
    below = value - (value - least) % stride
    valid = {min(max(each, least), most or max(each, least)) for each in (below, below + stride)}
    return f"such as {' or '.join(map(str, sorted(valid)))}"


def _with_sigmas(sampling: Sampling, request: RolloutRequest, profile: Profile, limits: ServeConfig) -> Sampling:
    """A request's `sigmas` set the number of steps. They may end with 0, as `batch.sigmas` does."""
    if request.sigmas is None:
        if request.integer_timesteps:
            raise InvalidRequestError("integer_timesteps goes with sigmas, and none were given", "integer_timesteps")
        return sampling
    if profile.schedule != "flow":
        raise InvalidRequestError(f"sigmas are for rollouts of flow models, and this is {profile.family}", "sigmas")
    if request.flow_shift is not None:
        raise InvalidRequestError("sigmas are the schedule outright, so flow_shift would do nothing", "flow_shift")
    sigmas = request.sigmas[:-1] if request.sigmas[-1] == 0 else request.sigmas
    most = _most_steps(profile, limits)
    if not 1 <= len(sigmas) <= most:
        raise InvalidRequestError(f"sigmas make {len(sigmas)} steps; there must be between 1 and {most}", "sigmas")
    if request.steps not in (None, len(sigmas)):
        raise InvalidRequestError(f"steps is {request.steps}, but sigmas make {len(sigmas)} steps", "sigmas")
    rounded = np.clip([*sigmas, 0], -1, 2).astype(np.float32)  # as the sampler gets them
    if rounded[0] > 1 or any(before <= after for before, after in itertools.pairwise(rounded)):
        raise InvalidRequestError("sigmas must fall at every step, from at most 1 towards 0", "sigmas")
    return replace(sampling, steps=len(sigmas), flow_shift=None)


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
    # Samplers scale noise differently, so the service's level is only for its default sampler.
    defaults = profile.rollout_defaults if name == usual else {}
    level = defaults.get("noise_level", sampler.noise_level) if request.noise_level is None else request.noise_level
    if level > sampler.max_noise_level:
        raise InvalidRequestError(f"{name} takes a noise_level from 0 to {sampler.max_noise_level:g}", "noise_level")
    given = request.model_dump(include=set(RolloutOptions.model_fields), exclude_none=True)
    given |= {"sampler": name, "noise_level": level, "same_noise": starts_together(request)}
    return replace(sampling, **given)
