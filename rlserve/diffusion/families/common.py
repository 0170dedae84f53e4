"""The parts that several families share. Families in other packages use them too, so keep their signatures."""

import copy
import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Generator, Tensor

from rlserve.diffusion.families.base import Family, Forward, Rows
from rlserve.diffusion.settings import Profile, Settings
from rlserve.errors import InvalidRequestError, SampleError


def call_defaults(pipeline: Any, *names: str) -> dict[str, Any]:
    """The pipeline's default for `steps`, and for each of `names` that it has one for."""
    parameters = inspect.signature(pipeline.__call__).parameters
    defaults = {name: parameters[name].default for name in names if name in parameters}
    defaults["steps"] = parameters["num_inference_steps"].default
    return {name: value for name, value in defaults.items() if isinstance(value, int | float)}


def sides(sample_size: int | Sequence[int], scale: int = 1) -> dict[str, int]:
    height, width = (sample_size, sample_size) if isinstance(sample_size, int) else sample_size
    return {"height": height * scale, "width": width * scale}


def flow_schedule(scheduler: Any) -> Literal["flow"] | None:
    """The flow samplers need one falling sigma for each step, which only the Euler scheduler is sure to give."""
    euler = any(cls.__name__ == "FlowMatchEulerDiscreteScheduler" for cls in type(scheduler).__mro__)
    return "flow" if euler and not scheduler.config.invert_sigmas else None


def ddim_schedule(scheduler: Any) -> Literal["ddim"] | None:
    return "ddim" if hasattr(scheduler, "alphas_cumprod") else None


def max_steps(scheduler: Any) -> int:
    return scheduler.config.num_train_timesteps - scheduler.config.get("steps_offset", 0)


def shift_default(scheduler: Any) -> dict[str, float]:
    """The default `flow_shift`. There is none for a scheduler that shifts by resolution, which ignores its `shift`."""
    has_shift = "shift" in inspect.signature(type(scheduler)).parameters
    fixed = has_shift and not scheduler.config.get("use_dynamic_shifting")
    return {"flow_shift": float(scheduler.config.shift)} if fixed else {}


def flow_profile(pipe: Any, defaults: dict[str, Any], patch: int, **fields: Any) -> Profile:
    """The profile of a flow model whose tokens are `patch` pixels wide. `fields` go to `Profile`."""
    fields.setdefault("size_multiple", patch)
    fields["constants"] = {"patch": patch} | fields.get("constants", {})
    defaults = defaults | shift_default(pipe.scheduler)
    return Profile(type(pipe).__name__, flow_schedule(pipe.scheduler), defaults, **fields)


def flow_scheduler(scheduler: Any, settings: Settings) -> Any:
    """A copy with the request's shift. Its timesteps are not set yet."""
    changes: dict[str, Any] = {}
    if settings.flow_shift is not None and settings.flow_shift != scheduler.config.shift:
        changes["shift"] = settings.flow_shift
    if settings.steps == 1 and scheduler.config.get("shift_terminal"):
        changes["shift_terminal"] = None  # stretching a single sigma divides zero by zero
    return type(scheduler).from_config(scheduler.config, **changes) if changes else copy.deepcopy(scheduler)


def from_first_step(scheduler: Any) -> Any:
    """Starts at step 0, as some pipelines do. Otherwise a scheduler whose first two timesteps are equal skips one."""
    if hasattr(scheduler, "set_begin_index"):
        scheduler.set_begin_index(0)
    return scheduler


def unscaled(scheduler: Any, settings: Settings) -> Any:
    """For a pipeline that never scales its latents: refuses a scheduler that needs that, which would give noise."""
    if settings.sampler is None and getattr(scheduler, "init_noise_sigma", 1) != 1:
        raise InvalidRequestError(
            f"{settings.family} doesn't scale latents as {type(scheduler).__name__} needs, so it makes no proper "
            "image with it; save the model with the scheduler that it was trained with"
        )
    return scheduler


def resolution_shift(scheduler: Any, tokens: int, max_shift: float = 1.15) -> float:
    """`mu`: a straight line through the scheduler's two points of (image tokens, shift)."""
    config = scheduler.config
    few, many = config.get("base_image_seq_len", 256), config.get("max_image_seq_len", 4096)
    low, high = config.get("base_shift", 0.5), config.get("max_shift", max_shift)
    slope = (high - low) / (many - few)
    return tokens * slope + (low - slope * few)


def even_sigmas(settings: Settings) -> np.ndarray:
    return np.linspace(1.0, 1 / settings.steps, settings.steps)


def shifted_by_size(scheduler: Any, settings: Settings, mu: float | None = None, **timesteps: Any) -> Any:
    """A copy with its timesteps set. By default the sigmas are evenly spaced, and `mu` follows the image's size."""
    scheduler = flow_scheduler(scheduler, settings)
    timesteps = timesteps or {"sigmas": even_sigmas(settings)}
    mu = resolution_shift(scheduler, math.prod(patch_grid(settings))) if mu is None else mu
    scheduler.set_timesteps(**timesteps, mu=mu)
    return from_first_step(scheduler)


def prepare_latents(pipe: Any, channels: int, settings: Settings, generator: Generator, dtype: torch.dtype) -> Any:
    return pipe.prepare_latents(1, channels, settings.height, settings.width, dtype, torch.device("cpu"), generator)


def patch_grid(settings: Settings) -> tuple[int, int]:
    """Rows and columns of image tokens. `patch` in the profile's constants is a token's side in pixels."""
    return settings.height // settings.constants["patch"], settings.width // settings.constants["patch"]


def as_input(tensor: Tensor, settings: Settings) -> Tensor:
    return tensor.to(getattr(torch, settings.dtype))


def stack(rows: Rows, key: str, like: Tensor) -> Tensor:
    return torch.stack([row[key] for row in rows]).to(like)


def guided(
    forward: Callable[[Tensor, Tensor, Rows], Tensor],
    latents: Tensor,
    timesteps: Tensor,
    rows: Rows,
    settings: Settings,
) -> Tensor:
    """The default guidance, for a family that overrides `predict`. `forward` takes latents, timesteps and rows."""
    return _CallsForward.predict(forward, latents, timesteps, rows, settings)


class _CallsForward(Family):
    @staticmethod
    def make_forward(model: Any, x: Tensor, timesteps: Tensor, conditioning: Rows, settings: Settings) -> Forward:
        return partial(model, x, timesteps)


def vae_decode(vae: Any, latents: Tensor) -> Tensor:
    """Pixels from -1 to 1, for a VAE whose latents are scaled and shifted."""
    latents = latents.to(vae.device, vae.dtype) / vae.config.scaling_factor + vae.config.shift_factor
    return vae.decode(latents, return_dict=False)[0]


def unnormalised(vae: Any, latents: Tensor) -> Tensor:
    """Undoes the normalisation of latents [B, C, F, H, W], for a VAE with a mean and a deviation for each channel."""
    latents = latents.to(vae.device, vae.dtype)
    mean = latents.new_tensor(vae.config.latents_mean).view(-1, 1, 1, 1)
    inverse_std = 1.0 / latents.new_tensor(vae.config.latents_std).view(-1, 1, 1, 1)  # rounds as in the pipelines
    return latents / inverse_std + mean


def finite(pixels: Tensor) -> Tensor:
    """Refuses NaN and infinity. Cast to uint8 they would be a black image, which a reward may even favour."""
    if not torch.stack(pixels.aminmax()).isfinite().all():
        raise SampleError(
            f"decoding in {pixels.dtype} gave NaN or infinite pixels; if the VAE overflows in float16, serve the "
            "model with dtype bfloat16 or float32"
        )
    return pixels


def to_uint8(pixels: Tensor) -> Tensor:
    """Converts pixels from -1 to 1, rounding where the pipelines round. Raises SampleError for NaN or infinity."""
    return ((finite(pixels) * 0.5 + 0.5).clamp(0, 1).float() * 255).round().to(torch.uint8)
