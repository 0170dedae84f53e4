"""Whether a sampler can add a request's noise at the steps of its windows. Checked before any work."""

import math
from collections.abc import Collection
from typing import Any

from rlserve.diffusion.samplers import SAMPLERS, Sampler, Schedule
from rlserve.diffusion.settings import Settings
from rlserve.errors import InvalidRequestError

# The standard deviation that latents may reach, where a model was trained on at most 1. Flow-GRPO's own formula
# passes 2 at the noise level of 1.5 that published recipes use, and those must be followed as they are.
MAX_LATENT_STD = 3.0

Windows = Collection[tuple[int, ...]]


def check_windows(settings: Settings, schedule: Schedule, windows: Windows) -> None:
    if settings.sampler is None:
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
