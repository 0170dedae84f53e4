"""Whatever steps, shift and noise level are allowed, the latents stay of order 1.

The model is the exact denoiser of N(0, 1) data, and the schedules are the families' own.
"""

import itertools
import re
from functools import cache

import diffusers
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rlserve.diffusion.families import family_class
from rlserve.diffusion.samplers import MAX_LATENT_STD, SAMPLERS, Schedule, check_windows
from rlserve.diffusion.settings import Settings
from rlserve.errors import InvalidRequestError
from tests import toys
from tests.diffusion.zoo import FLOW, options
from tests.local import Local

NOISE = torch.randn(1001, 1024, generator=torch.Generator().manual_seed(0))
BOUND = 1.15 * MAX_LATENT_STD  # with room for the error of a sample this small


@cache
def toy(kind):
    pipe = toys.pipeline(kind)
    return family_class(type(pipe).__name__)(pipe), pipe.scheduler.config


def flow_schedule(kind, steps, shift=None, side=512):
    """With no shift, the image's size sets it, at the real models' 16 pixels a token."""
    family, config = toy(kind)
    family.pipeline.scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_config(
        config, use_dynamic_shifting=shift is None
    )
    scheduler = family.scheduler(Settings(kind, side, side, steps, flow_shift=shift, constants={"patch": 16}))
    return Schedule.of(scheduler, "flow", steps)


def check(schedule, name, level, window):
    request = Settings("toy", 16, 16, len(schedule.timesteps), sampler=name, noise_level=level)
    check_windows(request, schedule, [tuple(window)])


def exact_prediction(x, schedule, i):
    if schedule.sigmas is not None:
        sigma = schedule.sigmas[i]
        noise, clean = (weight * x / ((1 - sigma) ** 2 + sigma**2) for weight in (sigma, 1 - sigma))
        return noise - clean
    alpha = schedule.alphas[i]
    return {"epsilon": (1 - alpha) ** 0.5, "v_prediction": 0, "sample": alpha**0.5}[schedule.prediction_type] * x


def assert_stable(schedule, name, level, window, bound=BOUND):
    x, sampler = NOISE[-1], SAMPLERS[name]
    for i in range(len(schedule.timesteps)):
        gaussian = sampler.step(x, exact_prediction(x, schedule, i), schedule, i, level if i in window else 0.0)
        x = gaussian.mean + gaussian.std * NOISE[i]
        assert x.std() < bound
        assert i not in window or sampler.log_prob(x, gaussian).isfinite()


@st.composite
def windows(draw):
    steps = draw(st.integers(1, 12) | st.integers(1, 100))
    return steps, draw(st.sampled_from([range(steps - 1), range(steps)]) | st.sets(st.integers(0, steps - 1)))


@pytest.mark.slow
@settings(max_examples=150)
@given(
    kind=st.sampled_from(FLOW),
    name=st.sampled_from(["sde", "cps", "dance_sde"]),
    steps_and_window=windows(),
    shift=st.none() | st.floats(0.01, 100) | st.floats(0.01, 8),
    side=st.integers(1, 256).map(lambda tokens: 16 * tokens),
    fraction=st.floats(1e-6, 1) | st.floats(0.01, 0.2),
)
@example("sd3", "sde", (10, range(9)), 1.67, 512, 0.07)
@example("flux", "sde", (1000, range(999)), 100, 512, 0.07)
def test_flow_latents_stay_of_order_1_or_the_request_is_refused(kind, name, steps_and_window, shift, side, fraction):
    (steps, window), level = steps_and_window, fraction * SAMPLERS[name].max_noise_level
    try:
        schedule = flow_schedule(kind, steps, shift, side)
        check(schedule, name, level, window)
    except InvalidRequestError as error:
        if not (advice := re.search(r"noise_level=(\S+) works", error.message)):
            assert re.search("no variance|don't fall", error.message)
            return
        with pytest.raises(AssertionError):  # the refusal had a reason
            assert_stable(schedule, name, level, window, bound=0.85 * MAX_LATENT_STD)
        level = float(advice[1])
        check(schedule, name, level, window)
    assert_stable(schedule, name, level, window)


@settings(max_examples=60)
@given(
    st.sampled_from(["DDIM", "DDPM", "PNDM", "EulerDiscrete", "HeunDiscrete", "DPMSolverMultistep"]),
    st.sampled_from(["leading", "trailing", "linspace"]),
    st.sampled_from(["epsilon", "v_prediction", "sample"]),
    windows(),
    st.floats(1e-6, 1),
)
def test_ddim_latents_stay_of_order_1(name, spacing, prediction_type, steps_and_window, eta):
    steps, window = steps_and_window
    config = {"timestep_spacing": spacing, "prediction_type": prediction_type, "skip_prk_steps": True}
    scheduler = getattr(diffusers, f"{name}Scheduler").from_config(config)
    scheduler.set_timesteps(steps)
    try:
        schedule = Schedule.of(scheduler, "ddim", steps)
        check(schedule, "ddim", eta, window)
    except InvalidRequestError as error:  # at some numbers of steps, `trailing` adds a timestep of -1
        assert "no variance" in error.message or scheduler.timesteps[-1] == -1
    else:
        assert_stable(schedule, "ddim", eta, window, bound=1.15)


@pytest.mark.parametrize("kind", ["sd3", "flux"])
def test_no_rounding_of_the_first_sigma_matters(kind):
    firsts = set()
    for shift in [*torch.linspace(0.01, 0.02, 20).tolist(), *(step / 100 for step in range(100, 200))]:
        schedule = flow_schedule(kind, 10, shift)
        firsts.add(schedule.sigmas[0])
        assert SAMPLERS["sde"].step(NOISE[0], NOISE[1], schedule, 0, 0.7).std == pytest.approx(0.7, rel=1e-3)
    assert min(firsts) < 1 < max(firsts)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FLOW)
def test_the_published_recipes_are_allowed(kind):
    shifts = [(1.0, 512), (3.0, 512), (5.0, 512), (None, 256), (None, 1024), (None, 1328)]
    for steps, (shift, side) in itertools.product((6, 10, 16, 50), shifts):
        schedule = flow_schedule(kind, steps, shift, side)
        for name, level in itertools.product(("sde", "dance_sde"), (0.7, 1.5)):
            for window in (range(steps), range(2), range(steps - 3, steps - 1)):
                check(schedule, name, level, window)
        assert_stable(schedule, "sde", 1.5, range(steps))


def test_through_the_engine(sd3):
    with Local(sd3) as local:
        case = options("sd3", False, steps=10, flow_shift=1.67, seed=0)
        batch = local.rollout("a", **case)
        assert 0.9999 < batch.schedule.sigmas[0] < 1
        assert 0.5 < batch.next_latents.std() < 1.5
        passes = local.engine.counts["forward_passes"]
        with pytest.raises(InvalidRequestError, match=r"unstable at noise_level=5 .* noise_level=1\.\d works"):
            local.rollout("a", noise_level=5, **case)
        assert local.engine.counts["forward_passes"] == passes
