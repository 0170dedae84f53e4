"""A request's sampling settings, with the model's defaults filled in and its limits checked."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from rlserve.config import ServeConfig
from rlserve.diffusion.families import family_class
from rlserve.diffusion.request import ImageRequest, RolloutRequest, starts_together
from rlserve.diffusion.samplers import SAMPLERS
from rlserve.diffusion.settings import ImageOptions, Inputs, Profile, RolloutOptions, Sampling
from rlserve.errors import InvalidRequestError, TooLargeError


def fill_sampling(request: ImageRequest, inputs: Sequence[Inputs], profile: Profile, limits: ServeConfig) -> Sampling:
    given = request.model_dump(include=set(ImageOptions.model_fields), exclude_none=True)
    for name, value in given.items():
        if name not in profile.defaults and value is not False:  # a flag that is off asks nothing of a model
            raise InvalidRequestError(f"{profile.family} has no {name}; it takes {', '.join(profile.defaults)}", name)
    sampling = Sampling(profile.family, **{**profile.defaults, **given})
    chosen = {*given, *(name for name, value in limits.defaults.items() if value is not None)}
    sampling = _with_guidance(sampling, chosen, inputs, profile)
    if not profile.mixes_inputs and not all(each.images for each in inputs):
        sampling = _from_text_alone(sampling, given, inputs)
    if any(each.images for each in inputs):
        _check_input_pixels(sampling, inputs, limits)
        fixed = {side: getattr(sampling, side) for side in ("height", "width") if side in chosen}
        sampling = _sized_by_images(sampling, fixed, inputs, profile)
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
    # A pipeline's own default applies only beside a negative prompt. All prompts have one, or none has.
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


def _check_input_pixels(sampling: Sampling, inputs: Sequence[Inputs], limits: ServeConfig) -> None:
    """A photo may be larger than any image that the model works on, unless it keeps its size."""
    pixels = max(math.prod(image.size) for each in inputs for image in each.images)
    for name in ("max_input_pixels", "max_pixels") if sampling.input_size == "keep" else ("max_input_pixels",):
        if pixels > (limit := getattr(limits, name)):
            raise TooLargeError(f"{pixels} pixels in an input image; {name} is {limit}", "input_images")


def _sized_by_images(sampling: Sampling, fixed: dict[str, int], inputs: Sequence[Inputs], profile: Profile) -> Sampling:
    """A side that neither the request nor the service has `fixed` may follow the input images."""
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
    if (pixels := sampling.height * sampling.width) > limits.max_pixels:
        raise TooLargeError(f"{pixels} pixels in one image; max_pixels is {limits.max_pixels}", "height")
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
    if frames * pixels > limits.max_video_pixels:
        raise TooLargeError(
            f"{frames * pixels} pixels in one video; max_video_pixels is {limits.max_video_pixels}", "frames"
        )
    if (frames - 1) % (multiple := profile.frame_multiple):
        nearest = _nearest(frames, 1, multiple)
        raise InvalidRequestError(
            f"frames is {frames}; this model takes one more than a multiple of {multiple}, {nearest}", "frames"
        )


def _nearest(value: int, least: int, stride: int, most: int | None = None) -> str:
    below = value - (value - least) % stride
    valid = {min(max(each, least), most or max(each, least)) for each in (below, below + stride)}
    return f"such as {' or '.join(map(str, sorted(valid)))}"


def with_sigmas(sampling: Sampling, request: RolloutRequest, profile: Profile, limits: ServeConfig) -> Sampling:
    """`sigmas` set the number of steps. They may end with 0, as `batch.sigmas` does."""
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


def with_sampler(sampling: Sampling, request: RolloutRequest, profile: Profile) -> Sampling:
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
    given |= {"sampler": name, "noise_level": level, "same_noise": starts_together(request)}
    return replace(sampling, **given)
