"""verl-omni's sampling parameters, and the steps that they ask to record. What can't be honoured is refused."""

import random
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from rlserve.config import Strict, parse
from rlserve.errors import InvalidRequestError
from rlserve.integrations.verl.job import VerlJob

# verl-omni sends these whatever the model. At their defaults they ask nothing of a model that doesn't read them.
_UNUSED = {"num_frames": 1, "frame_rate": 24.0, "video_flow_shift": 12.0, "reference_guidance_scale": 4.5}
_DEFAULT_RANGE_END = 5


class Params(Strict):
    """verl-omni's `sampling_params`, with its defaults."""

    height: int = Field(default=512, ge=1)
    width: int = Field(default=512, ge=1)
    num_inference_steps: int = Field(default=10, ge=1)
    max_sequence_length: int = 512
    guidance_scale: float | None = None
    true_cfg_scale: float | None = None
    output_type: Literal["image", "latent", "both"] = "image"
    requested_outputs: list[str] | None = None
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


def read_params(values: Mapping[str, Any], kind: type[Params]) -> Params:
    """A parameter that is unset counts as left out, so verl-omni can add optional ones for other models."""
    # For two of them None means something: unseeded windows, and a verl-omni that knows named outputs.
    kept = "sde_window_seed", "requested_outputs"
    given = {name: value for name, value in values.items() if is_set(value) or name in kept}
    for name, neutral in _UNUSED.items():
        if name not in kind.model_fields and given.pop(name, neutral) != neutral:
            raise InvalidRequestError(f"{name} is {values[name]!r}; for this model, leave it at {neutral!r}", name)
    for name, value in given.items():
        if name not in kind.model_fields:
            raise InvalidRequestError(f"{name} is {value!r}, which rlserve can't honour: leave it unset", name)
    params = parse(kind, given)
    if params.logprobs and not params.noise_level:
        raise InvalidRequestError(
            "at noise_level 0 there are no log-probs: raise it, or set rollout.calculate_log_probs=False", "logprobs"
        )
    return params


def is_set(value: Any) -> bool:
    return value is not None and not (isinstance(value, list | tuple | Mapping) and not value)


def eligible_steps(params: Params) -> range:
    """The steps that a window is drawn from."""
    steps = params.num_inference_steps
    if params.sde_window_size is None:
        return range(steps - 1)
    first, end = params.sde_window_range or (0, min(_DEFAULT_RANGE_END, steps))
    if not 0 <= first <= end - params.sde_window_size or end > steps:
        raise InvalidRequestError(
            f"a window of {params.sde_window_size} must fit in sde_window_range [{first}, {end}], "
            f"and that in {steps} steps",
            "sde_window_range",
        )
    return range(first, end)


def draw_window(job: VerlJob, params: Params, group: str) -> range:
    """`group` is the same for the samples of one prompt in one training step."""
    if not params.noise_level:
        return range(0)
    eligible = eligible_steps(params)
    if (size := params.sde_window_size) is None:
        return eligible
    if not params.sde_contiguous and size > 1:
        raise InvalidRequestError(
            "sde_contiguous must be True: the trainer for this model scores neighbouring latents", "sde_contiguous"
        )
    training_step = params.global_steps or 0
    first, last = eligible.start, eligible.stop - size
    if params.sample_strategy == "progressive":
        start = min(first + training_step // params.iters_per_group * size, last)
    elif job.algorithm == "mix_grpo" and params.sde_window_seed is not None:
        start = random.Random(params.sde_window_seed + training_step).randint(first, last)  # as verl-omni draws it
    else:
        start = random.Random(group if job.options.window_per == "group" else params.seed).randint(first, last)
    return range(start, start + size)
