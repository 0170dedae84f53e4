"""A request becomes a plan: every default filled in, every sample given its seeds, and all that can't work refused."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rlserve.config import ServeConfig
from rlserve.diffusion import trees
from rlserve.diffusion.attachments import Attachment, InputImage
from rlserve.diffusion.plan.sampling import fill_sampling, with_sampler, with_sigmas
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
)
from rlserve.diffusion.settings import (
    Inputs,
    Profile,
    Prompt,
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
    latent: Attachment | None = None  # its initial latent, if the request gave one
    leaf: int = 0  # its place in its group
    edge_seeds: tuple[int, ...] = ()  # in a tree: for each recorded step, the seed that gives its noise

    @property
    def start(self) -> int | str:
        """Equal for samples that start from the same latent."""
        return self.noise_seed if self.latent is None else self.latent.key


@dataclass(frozen=True)
class Plan:
    sampling: Sampling
    sizes: Sizes
    samples: list[Sample]  # grouped by prompt
    images: bool
    sample_bytes: int  # of the reply, and of the arrays in the request
    positions: list[int]  # for each sample, its prompt's place in the request
    means: bool = False
    rewards: tuple[str, ...] = ()
    caller: str = ""  # who sent it; callers get equal parts of the service
    allow_unscored: bool = False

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
    inputs = _inputs(request, profile, limits)
    prompts = [each.prompt for each in inputs]
    sampling = fill_sampling(request, inputs, profile, limits)
    if (count := len(prompts) * group_size(request)) > limits.max_samples:
        raise TooLargeError(f"{count} samples in one request; max_samples is {limits.max_samples}", "n")
    windows: list[tuple[int, ...]] = [()] * len(prompts)
    metadata: list[dict[str, Any]] = [{} for _ in prompts]
    images, means, rewards = True, False, tuple[str, ...]()
    if isinstance(request, RolloutRequest):
        images, means, rewards = request.images, request.means, check_rewards(request.rewards or (), limits)
        metadata = group_metadata(request, prompts)
        sampling = with_sampler(with_sigmas(sampling, request, profile, limits), request, profile)
        windows = group_windows(request, sampling, prompts)

    samples: list[Sample] = []
    repeats: Counter[str] = Counter()
    seeds, latents = group_seeds(request), group_latents(request)
    for given, window, row, pairs, starts in zip(inputs, windows, metadata, seeds, latents, strict=True):
        content = fingerprint(given.key, window, row, pairs, *(each.key for each in starts))
        repeats[content] += 1
        group = Group(f"{content}-{repeats[content]}", given, window, row)
        for leaf, (seed, noise_seed) in enumerate(pairs):
            edge_seeds = tuple(pairs[first][0] for first in trees.first_leaves(sampling.branches or (), leaf))
            samples.append(Sample(group, seed, noise_seed, starts[leaf] if starts else None, leaf, edge_seeds))

    positions = [position for position in range(len(prompts)) for _ in range(count // len(prompts))]
    plan = Plan(sampling, profile.sizes(sampling), samples, images, 0, positions, means, rewards)
    allow_unscored = isinstance(request, RolloutRequest) and request.allow_unscored
    plan = replace(plan, sample_bytes=_sample_bytes(plan, profile), allow_unscored=allow_unscored)
    if plan.nbytes > limits.max_trajectory_bytes:
        raise TooLargeError(
            f"the reply would hold {plan.nbytes:,} bytes; max_trajectory_bytes is {limits.max_trajectory_bytes:,}. "
            "Record fewer steps, ask for fewer samples, or use `stream`"
        )
    return plan


def _sample_bytes(plan: Plan, profile: Profile) -> int:
    distinct = list({sample.group.id: sample.group for sample in plan.samples}.values())
    longest = max(distinct, key=lambda group: len(group.kept_steps))
    latents: float = len(longest.kept_steps)
    if branches := plan.sampling.branches:
        leaves = range(math.prod(branches))
        latents = len({key for leaf in leaves for key in trees.state_keys(branches, longest.window, leaf)}) / len(
            leaves
        )
    latents += plan.means * len(longest.window)
    input_images = [image for group in distinct for image in group.inputs.images]
    attached = {each for each in (*input_images, *(sample.latent for sample in plan.samples)) if each is not None}
    shared = sum(each.array.nbytes for each in attached)
    if plan.sampling.sampler is not None:
        latents += 1  # the final one
        shared += profile.prompt_bytes * len(distinct) + 4 * plan.sizes.latent_values * len(input_images)
    pixels = math.prod(plan.sizes.output) if plan.decodes else 0  # those for a reward wait in the object store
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
    if count > limits.max_input_images:
        raise TooLargeError(
            f"a prompt has {count} images; max_input_images is {limits.max_input_images}", "input_images"
        )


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
