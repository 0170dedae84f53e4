"""One step function per sampler. The service draws the next latent with it, and the trainer scores that latent.

Both call `step` on one fp32 sample at a time, so equal predictions give equal log-probs bit for bit.
"""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlserve.diffusion.settings import Settings
from rlserve.errors import InvalidRequestError

# A scheduler's options that change what a prediction or a timestep means, and the values that `ddim` can follow.
_DDIM_FOLLOWS: dict[str, tuple[Any, ...]] = {
    "prediction_type": ("epsilon", "v_prediction", "sample"),
    "thresholding": (False, None),
    "use_flow_sigmas": (False, None),
    "timestep_type": ("discrete",),
}
# How far a first sigma of 1 may be off after a scheduler has shifted it in fp32: 3e-4, for a shift near 0.01.
_SIGMA_ROUNDING = 1e-3
# The standard deviation that latents may reach, where a model was trained on at most 1. Flow-GRPO's own formula
# passes 2 at the noise level of 1.5 that published recipes use, and those must be followed as they are.
MAX_LATENT_STD = 3.0

Windows = Collection[tuple[int, ...]]


@dataclass(frozen=True)
class Schedule:
    """All that a sampler needs of the model's scheduler, as plain numbers that travel with a batch."""

    timesteps: list[float]
    sigmas: list[float] | None = None  # flow models: [steps + 1]
    alphas: list[float] | None = None  # DDIM: the cumulative alpha at each step, and where that step leads
    next_alphas: list[float] | None = None
    prediction_type: str = "epsilon"
    clip: float | None = None

    @classmethod
    def of(cls, scheduler: Any, kind: str, steps: int) -> Schedule:
        """From the model's own scheduler, with its timesteps set."""
        if kind != "flow":
            return _ddim_schedule(scheduler, steps)
        sigmas = scheduler.sigmas.tolist()
        if not _falls(sigmas) or sigmas[1] >= 1:
            raise InvalidRequestError(
                "with these settings the scheduler's sigmas don't fall at every step; use fewer steps, a flow_shift "
                "nearer to the model's own, or a smaller image if its size sets the shift",
                "steps",
            )
        return cls(scheduler.timesteps.tolist(), sigmas)

    @classmethod
    def of_sigmas(cls, sigmas: Sequence[float], scale: int, integers: bool = False) -> Schedule:
        """From each step's noise level, in fp32 like a scheduler's. `scale` is the timestep of pure noise."""
        rounded = torch.tensor(sigmas, dtype=torch.float32)
        timesteps = rounded * scale
        return cls((timesteps.floor() if integers else timesteps).tolist(), [*rounded.tolist(), 0.0])

    def only(self, steps: Sequence[int]) -> Schedule:
        """The schedule with just these steps, each of which leads to where the next one starts."""
        timesteps = [self.timesteps[i] for i in steps]
        if self.sigmas is not None:
            return replace(self, timesteps=timesteps, sigmas=[self.sigmas[i] for i in (*steps, -1)])
        assert self.alphas is not None and self.next_alphas is not None
        alphas = [self.alphas[i] for i in steps]
        return replace(self, timesteps=timesteps, alphas=alphas, next_alphas=[*alphas[1:], self.next_alphas[-1]])


def short_ending(steps: int, kept: int, ending_steps: int) -> list[int]:
    """The first `kept` of a schedule's steps, and at most `ending_steps` of the others, evenly spread.

    Only the reward sees the steps after the window, so they can be few, as in MixGRPO-Flash.
    """
    remaining = steps - kept
    count = min(ending_steps, remaining)
    return [*range(kept), *(kept + i * remaining // count for i in range(count))]


def _ddim_schedule(scheduler: Any, steps: int) -> Schedule:
    """DDIM from each of the scheduler's own timesteps to the next."""
    if getattr(scheduler, "num_inference_steps", steps) is None:
        scheduler.set_timesteps(steps)
    name = type(scheduler).__name__
    trained = scheduler.alphas_cumprod.tolist()
    # A config also keeps the keys of the scheduler that it was converted from, which this one ignores.
    honoured = inspect.signature(type(scheduler)).parameters
    config = {key: value for key, value in scheduler.config.items() if key in honoured or "kwargs" in honoured}
    for key, allowed in _DDIM_FOLLOWS.items():
        if config.get(key, allowed[0]) not in allowed:
            raise InvalidRequestError(f"the ddim sampler can't honour {name}'s `{key}` of {config[key]!r}", "sampler")

    timesteps = _step_starts(scheduler)
    if len(timesteps) != steps or not _falls(timesteps) or timesteps[-1] < 0 or timesteps[0] > len(trained) - 1:
        raise InvalidRequestError(
            f"a rollout needs {steps} falling timesteps between {len(trained) - 1} and 0, which this model's {name} "
            "doesn't give; use fewer steps, or save the model with DDIMScheduler",
            "steps",
        )
    alphas = np.interp(timesteps, range(len(trained)), trained).tolist()  # Karras timesteps lie between the trained
    prediction_type = config.get("prediction_type", "epsilon")
    if alphas[0] == 0 and prediction_type == "epsilon":
        raise InvalidRequestError(
            f"this model's {name} starts from pure noise (`rescale_betas_zero_snr`), where predicting that noise says "
            "nothing of the image; it needs a model with v_prediction",
            "sampler",
        )
    last = 1.0 if scheduler.config.get("set_alpha_to_one", True) else trained[0]
    return Schedule(
        [int(t) for t in timesteps] if all(t == int(t) for t in timesteps) else timesteps,
        alphas=alphas,
        next_alphas=[*alphas[1:], last],
        prediction_type=prediction_type,
        clip=config.get("clip_sample_range", 1.0) if config.get("clip_sample") else None,
    )


def _step_starts(scheduler: Any) -> list[float]:
    """The timestep that each step starts from. Some schedulers call the model more than once in a step."""
    if hasattr(scheduler, "plms_timesteps"):  # PNDM warms up with four calls a step, or repeats its second timestep
        return list(dict.fromkeys(scheduler.prk_timesteps[::4].tolist() + scheduler.plms_timesteps.tolist()))
    return scheduler.timesteps[:: getattr(scheduler, "order", 1)].tolist()


def _falls(values: list[float]) -> bool:
    return all(before > after for before, after in itertools.pairwise(values))


class Gaussian(NamedTuple):
    mean: Tensor
    std: float
    dt: float  # the change in noise level, which is negative


def _flow(schedule: Schedule, i: int) -> tuple[float, float]:
    assert schedule.sigmas is not None
    return schedule.sigmas[i], schedule.sigmas[i + 1] - schedule.sigmas[i]


def sde(x: Tensor, v: Tensor, schedule: Schedule, i: int, a: float) -> Gaussian:
    """Flow-GRPO."""
    sigma, dt = _flow(schedule, i)
    # g² has a pole at σ = 1, where Flow-GRPO divides by the next sigma's distance from 1 instead.
    at_pole = i == 0 and sigma > 1 - _SIGMA_ROUNDING
    g2 = a * a * sigma / (1 - (sigma + dt if at_pole else sigma))
    mean = x * (1 + g2 * dt / (2 * sigma)) + v * ((1 + g2 * (1 - sigma) / (2 * sigma)) * dt)
    return Gaussian(mean, math.sqrt(g2 * -dt), dt)


def cps(x: Tensor, v: Tensor, schedule: Schedule, i: int, a: float) -> Gaussian:
    """Coefficient-preserving sampling."""
    sigma, dt = _flow(schedule, i)
    after = sigma + dt
    std = after * math.sin(a * math.pi / 2)
    clean, noise = x - sigma * v, x + (1 - sigma) * v
    return Gaussian(clean * (1 - after) + noise * math.sqrt(after**2 - std**2), std, dt)


def dance_sde(x: Tensor, v: Tensor, schedule: Schedule, i: int, a: float) -> Gaussian:
    """DanceGRPO."""
    sigma, dt = _flow(schedule, i)
    score = -(x + (1 - sigma) * v) / sigma  # -(x - (1 - σ)·x₀) / σ², without its cancellation at small σ
    return Gaussian(x + v * dt - score * (a * a * dt / 2), a * math.sqrt(-dt), dt)


def ddim(x: Tensor, v: Tensor, schedule: Schedule, i: int, a: float) -> Gaussian:
    """DDPO: DDIM with eta = a."""
    assert schedule.alphas is not None and schedule.next_alphas is not None
    alpha, after = schedule.alphas[i], schedule.next_alphas[i]
    signal, spread = math.sqrt(alpha), math.sqrt(1 - alpha)
    if schedule.prediction_type == "epsilon":
        clean, noise = (x - spread * v) / signal, v
    elif schedule.prediction_type == "v_prediction":
        clean, noise = signal * x - spread * v, signal * v + spread * x
    else:
        clean, noise = v, (x - signal * v) / spread
    if schedule.clip is not None:
        clean = clean.clamp(-schedule.clip, schedule.clip)
    std = a * math.sqrt((1 - after) / (1 - alpha) * (1 - alpha / after))
    mean = math.sqrt(after) * clean + math.sqrt(max(1 - after - std**2, 0)) * noise
    return Gaussian(mean, std, math.sqrt(1 - after) - spread)


class Sampler(NamedTuple):
    step: Callable[[Tensor, Tensor, Schedule, int, float], Gaussian]
    suits: str  # the `Profile.schedule` that it needs
    noise_level: float  # its default
    max_noise_level: float
    normalised: bool = True

    def log_prob(self, latent: Tensor, gaussian: Gaussian) -> Tensor:
        """The mean over the latent's dimensions."""
        distance = (latent - gaussian.mean).square().mean()
        if not self.normalised:
            return -distance
        return distance * (-0.5 / gaussian.std**2) - math.log(gaussian.std * math.sqrt(2 * math.pi))

    def has_variance(self, schedule: Schedule, i: int, noise_level: float) -> bool:
        return self.step(torch.zeros(()), torch.zeros(()), schedule, i, noise_level).std > 0


# The first that suits a model is its default.
SAMPLERS = {
    "sde": Sampler(sde, "flow", 0.7, 10.0),
    "cps": Sampler(cps, "flow", 0.7, 1.0, normalised=False),
    "dance_sde": Sampler(dance_sde, "flow", 0.3, 10.0),
    "ddim": Sampler(ddim, "ddim", 1.0, 1.0),
}


def check_windows(settings: Settings, schedule: Schedule, windows: Windows) -> None:
    """Refuses a request whose sampler has no variance at a recorded step, or would diverge at its noise level."""
    if settings.sampler is None or settings.noise_level == 0:  # without noise, only the states are recorded
        return
    name, level = settings.sampler, settings.noise_level
    sampler = SAMPLERS[name]
    recorded = sorted({step for window in windows for step in window})
    if flat := [i for i in recorded if not sampler.has_variance(schedule, i, level)]:
        valid = [i for i in range(settings.steps) if sampler.has_variance(schedule, i, level)]
        raise InvalidRequestError(f"{name} has no variance at step {flat[0]}; steps {valid} can be recorded", "window")

    if sampler.suits != "flow":  # DDIM removes as much noise as it adds, at any eta
        return
    std, step = _largest_std(sampler, schedule, windows, level)
    if std > MAX_LATENT_STD:
        lower = level
        while _largest_std(sampler, schedule, windows, lower)[0] > MAX_LATENT_STD:
            lower = float(f"{0.8 * lower:.2g}")
        raise InvalidRequestError(
            f"{name} is unstable at noise_level={level:g} on this schedule: by step {step} the latents' standard "
            f"deviation would be {std:.3g}, where the model expects about 1. noise_level={lower:g} works, and so "
            "does the cps sampler; more steps, a smaller flow_shift or another window may too",
            "noise_level",
        )


def _largest_std(sampler: Sampler, schedule: Schedule, windows: Windows, level: float) -> tuple[float, int]:
    """The latents' largest standard deviation under a perfect model of N(0, 1) data, and the step that leads to it.

    That model's velocity is a multiple of the latent. So a step multiplies the latent by a number and adds noise.
    """
    assert schedule.sigmas is not None
    one: Any = 1.0  # a step is plain arithmetic, which numbers do much faster than tensors
    plain, noisy = [], []
    for i, sigma in enumerate(schedule.sigmas[:-1]):
        velocity = one * (2 * sigma - 1) / ((1 - sigma) ** 2 + sigma**2)
        plain.append(sampler.step(one, velocity, schedule, i, 0.0))
        noisy.append(sampler.step(one, velocity, schedule, i, level))

    largest = (0.0, 0)
    for window in map(set, windows):
        std = 1.0
        for i in range(len(plain)):
            gaussian = noisy[i] if i in window else plain[i]
            std = math.hypot(float(gaussian.mean) * std, gaussian.std)
            largest = max(largest, (std, i))
    return largest
