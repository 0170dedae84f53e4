"""One of verl's `generate` calls as the arguments of `rollout`. What can't be honoured is refused."""

import random
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from rlserve.config import Strict, parse
from rlserve.diffusion.settings import fingerprint
from rlserve.errors import InvalidRequestError
from rlserve.integrations.verl.job import SD3, VerlJob

# verl-omni sends these whatever the model. At their defaults they ask nothing of an image model's rollout.
_UNUSED = {"num_frames": 1, "frame_rate": 24.0, "video_flow_shift": 12.0, "reference_guidance_scale": 4.5}
_DEFAULT_RANGE_END = 5


class Params(Strict):
    """verl-omni's `sampling_params`, with its defaults."""

    height: int = 512
    width: int = 512
    num_inference_steps: int = Field(default=10, ge=1)
    max_sequence_length: int = 512
    guidance_scale: float | None = None
    true_cfg_scale: float | None = None
    output_type: Literal["image", "latent", "both"] = "image"
    noise_level: float = Field(default=1.0, ge=0)
    sde_type: str = "sde"
    sde_window_size: int | None = Field(default=None, ge=1)
    sde_window_range: tuple[int, int] | None = None
    sde_contiguous: bool = True
    sample_strategy: Literal["random", "progressive"] = "random"
    iters_per_group: int = Field(default=1, ge=1)
    sde_window_seed: int | None = 0
    logprobs: bool = False
    global_steps: int | None = None
    seed: int | None = None


def read_params(values: Mapping[str, Any]) -> Params:
    """A parameter that is unset counts as left out, so verl-omni can add optional ones for other models."""
    # The window's seed is the exception: None asks for unseeded windows, and its default is 0.
    given = {name: value for name, value in values.items() if _is_set(value) or name == "sde_window_seed"}
    for name, neutral in _UNUSED.items():
        if given.pop(name, neutral) != neutral:
            raise InvalidRequestError(f"{name} is {values[name]!r}; for images, leave it at {neutral!r}", name)
    if unknown := [name for name in given if name not in Params.model_fields]:
        name = unknown[0]
        raise InvalidRequestError(f"{name} is {given[name]!r}, which rlserve can't honour: leave it unset", name)
    params = parse(Params, given)
    if params.logprobs and not params.noise_level:
        raise InvalidRequestError(
            "at noise_level 0 there are no log-probs: raise it, or set rollout.calculate_log_probs=False", "logprobs"
        )
    return params


def _is_set(value: Any) -> bool:
    return value is not None and not (isinstance(value, list | tuple | Mapping) and not value)


def rollout_arguments(
    job: VerlJob,
    params: Params,
    prompt_ids: Any,
    negative_prompt_ids: Any = None,
    extra_prompt_ids: Any = None,
    negative_extra_prompt_ids: Any = None,
    **other: Any,
) -> dict[str, Any]:
    for name, value in other.items():  # images, videos, audio, masks
        if _is_set(value):
            raise InvalidRequestError(f"{name} was given; rlserve samples from text alone", name)
    if job.architecture == SD3:
        if not extra_prompt_ids or (negative_prompt_ids is not None and not negative_extra_prompt_ids):
            raise InvalidRequestError(
                "SD3 needs token ids for each text encoder: set actor_rollout_ref.model.extra_tokenizers="
                "{clip: {path: tokenizer, max_length: 77}, t5: {path: tokenizer_3, max_length: 256}}",
                "extra_prompt_ids",
            )
        prompt, negative, guidance = extra_prompt_ids, negative_extra_prompt_ids, "guidance_scale"
    else:
        prompt, negative, guidance = prompt_ids, negative_prompt_ids, "true_cfg_scale"
        if extra_prompt_ids:
            raise InvalidRequestError("Qwen-Image has one text encoder: unset extra_tokenizers", "extra_prompt_ids")
        if negative is None and (params.true_cfg_scale or 0) > 1:
            raise InvalidRequestError("true_cfg_scale above 1 needs a negative_prompt in the data set", guidance)

    # In verl an unset scale means no guidance, not the pipeline's default. The other family's scale is passed
    # on only if it is above 1, so that the service refuses it.
    scales = {name: getattr(params, name) or 1.0 for name in ("guidance_scale", "true_cfg_scale")}
    group = fingerprint(prompt, params.global_steps, params.sde_window_seed)
    arguments = {
        "prompts": [prompt],
        "negative_prompt": None if negative is None else [negative],
        "height": params.height,
        "width": params.width,
        "steps": params.num_inference_steps,
        "max_sequence_length": params.max_sequence_length,
        **{name: scale for name, scale in scales.items() if name == guidance or scale > 1},
        "sampler": params.sde_type,
        "noise_level": params.noise_level,
        "window": list(_window(job, params, group)),
        "seeds": None if params.seed is None else [params.seed],
        "images": params.output_type != "latent",
    }
    if job.options.same_noise and params.noise_level:  # at level 0, as in validation, a group would be one image
        arguments["noise_seeds"] = [int(group[:8], 16)]
    return arguments


def _window(job: VerlJob, params: Params, group: str) -> range:
    steps = params.num_inference_steps
    size = params.sde_window_size
    training_step = params.global_steps or 0
    if not params.noise_level:
        return range(0)
    if size is None:
        return range(steps - 1)
    if not params.sde_contiguous and size > 1:
        raise InvalidRequestError(
            "sde_contiguous must be True: the trainer for this model scores neighbouring latents", "sde_contiguous"
        )
    first, end = params.sde_window_range or (0, min(_DEFAULT_RANGE_END, steps))
    last = end - size
    if not 0 <= first <= last or end > steps:
        raise InvalidRequestError(
            f"a window of {size} must fit in sde_window_range [{first}, {end}], and that in {steps} steps",
            "sde_window_range",
        )
    if params.sample_strategy == "progressive":
        start = min(first + training_step // params.iters_per_group * size, last)
    elif job.algorithm == "mix_grpo" and params.sde_window_seed is not None:
        start = random.Random(params.sde_window_seed + training_step).randint(first, last)  # as verl-omni draws it
    else:
        start = random.Random(group if job.options.window_per == "group" else params.seed).randint(first, last)
    return range(start, start + size)
