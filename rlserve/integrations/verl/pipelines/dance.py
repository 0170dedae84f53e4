"""The schedule of verl-omni's DanceGRPO pipelines, which isn't the scheduler's own."""

import functools
import json

import numpy as np
import torch


@functools.lru_cache(maxsize=16)
def schedule(config: str, steps: int, shift: float, shifts_again: bool = True) -> tuple[list[float], torch.Tensor]:
    """The sigmas and timesteps of an even grid from 1 to 0, shifted, and then set on a scheduler with this config.

    With `shifts_again`, that scheduler applies its own `shift` on top. A UniPC config has none.
    The trainer finds a step by comparing timesteps for equality, so this must round as it does, in fp32.
    """
    from diffusers import FlowMatchEulerDiscreteScheduler  # here, since it takes seconds

    even = torch.tensor(np.linspace(1, 0, steps + 1)[:-1], dtype=torch.float32)
    changes = {} if shifts_again else {"shift": 1.0, "use_dynamic_shifting": False}
    scheduler = FlowMatchEulerDiscreteScheduler.from_config(json.loads(config), **changes)
    scheduler.set_timesteps(sigmas=(shift * even / (1 + (shift - 1) * even)).numpy())
    return scheduler.sigmas[:-1].tolist(), scheduler.timesteps
