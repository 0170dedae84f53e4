"""One step function per sampler. The service draws the next latent with it, and the trainer scores that latent.

Both call `step` on one fp32 sample at a time, so equal predictions give equal log-probs bit for bit.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlserve.errors import InvalidRequestError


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
        if kind == "flow":
            return cls(scheduler.timesteps.tolist(), scheduler.sigmas.tolist())
        from diffusers import DDIMScheduler

        # DDIM clips by default, which would ruin the latents of a model whose own scheduler doesn't.
        ddim = DDIMScheduler.from_config(scheduler.config, clip_sample=scheduler.config.get("clip_sample", False))
        if ddim.config.thresholding:
            raise InvalidRequestError("the ddim sampler can't honour this scheduler's `thresholding`", "sampler")
        ddim.set_timesteps(steps)
        stride, alphas = ddim.config.num_train_timesteps // steps, ddim.alphas_cumprod.tolist()
        timesteps = ddim.timesteps.tolist()
        if timesteps[0] >= len(alphas):
            raise InvalidRequestError(f"this model's scheduler takes fewer than {steps} steps", "steps")
        return cls(
            timesteps,
            alphas=[alphas[t] for t in timesteps],
            next_alphas=[alphas[t - stride] if t >= stride else float(ddim.final_alpha_cumprod) for t in timesteps],
            prediction_type=ddim.config.prediction_type,
            clip=ddim.config.clip_sample_range if ddim.config.clip_sample else None,
        )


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
    g2 = a * a * sigma / (1 - (sigma if sigma < 1 else sigma + dt))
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
