import math

import pytest
import torch
from diffusers import DDIMScheduler, EulerDiscreteScheduler, FlowMatchEulerDiscreteScheduler, PNDMScheduler
from hypothesis import given
from hypothesis import strategies as st

from rlserve.diffusion.samplers import SAMPLERS, Schedule

FLOW = ["sde", "cps", "dance_sde"]


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction", "sample"])
@pytest.mark.parametrize("spacing", ["leading", "trailing", "linspace"])
@pytest.mark.parametrize(("clip", "eta", "to_one"), [(True, 1.0, True), (False, 0.4, False), (False, 0.0, True)])
def test_ddim_is_diffusers_step(prediction_type, spacing, clip, eta, to_one):
    scheduler = DDIMScheduler(
        prediction_type=prediction_type, timestep_spacing=spacing, clip_sample=clip, set_alpha_to_one=to_one
    )
    scheduler.set_timesteps(7)
    schedule = Schedule.of(scheduler, "ddim", 7)
    assert schedule.timesteps == scheduler.timesteps.tolist()
    x, v, noise = normal(3, 1, 3, 8, 8)
    for i, t in enumerate(scheduler.timesteps):
        gaussian = SAMPLERS["ddim"].step(x, v, schedule, i, eta)
        # diffusers steps back by num_train_timesteps // num_inference_steps. Make that reach the next timestep.
        scheduler.register_to_config(num_train_timesteps=schedule.timesteps[i] - [*schedule.timesteps, -1][i + 1])
        scheduler.num_inference_steps = 1
        expected = scheduler.step(v, t, x, eta=eta, variance_noise=noise).prev_sample
        torch.testing.assert_close(gaussian.mean + gaussian.std * noise, expected, rtol=1e-4, atol=1e-4)


def test_a_ddim_step_lands_where_the_next_one_starts():
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    scheduler = DDIMScheduler(timestep_spacing="linspace", **betas)
    scheduler.set_timesteps(4)
    assert Schedule.of(scheduler, "ddim", 4).next_alphas == pytest.approx([0.105, 0.535, 0.999, 1], abs=1e-3)


def test_ddim_clips_only_where_the_models_own_scheduler_does():
    assert Schedule.of(PNDMScheduler(), "ddim", 5).clip is None
    converted = EulerDiscreteScheduler.from_config(DDIMScheduler(clip_sample=True).config)
    assert converted.config.clip_sample and Schedule.of(converted, "ddim", 5).clip is None


@pytest.mark.parametrize("name", FLOW)
def test_without_noise_a_flow_sampler_is_diffusers_euler_step(name):
    scheduler = FlowMatchEulerDiscreteScheduler(shift=3.0)
    scheduler.set_timesteps(6)
    schedule, (x, v) = Schedule.of(scheduler, "flow", 6), normal(2, 1, 4, 8, 8)
    for i, t in enumerate(scheduler.timesteps):
        gaussian = SAMPLERS[name].step(x, v, schedule, i, 0.0)
        torch.testing.assert_close(gaussian.mean, scheduler.step(v, t, x).prev_sample)
        assert gaussian.std == 0


@pytest.mark.parametrize(
    ("name", "sigmas", "a", "mean", "std"),
    [
        # Worked by hand for x = 2 and v = -1.
        ("sde", [0.5, 0.25], 1.0, 1.875, 0.5),
        ("sde", [1.0, 0.75], 0.5, 2.0, 0.5),  # at σ = 1 the next sigma stands in the denominator
        ("cps", [0.5, 0.25], 1 / 3, 1.875 + 1.5 * math.sqrt(3) / 8, 0.125),
        ("cps", [0.5, 0.25], 1.0, 1.875, 0.25),
        ("dance_sde", [0.5, 0.25], 1.0, 1.875, 0.5),
    ],
)
def test_flow_samplers_in_closed_form(name, sigmas, a, mean, std):
    gaussian = SAMPLERS[name].step(torch.tensor(2.0), torch.tensor(-1.0), Schedule([0], sigmas), 0, a)
    assert (gaussian.mean.item(), gaussian.std, gaussian.dt) == pytest.approx((mean, std, -0.25))


@pytest.mark.parametrize("name", FLOW)
def test_flow_samplers_keep_the_marginals_of_a_point_mass(name):
    """For data at one point c the exact velocity is known, and x at σ must be N((1 - σ)·c, σ²)."""
    c, sigmas = 1.5, torch.linspace(0.9, 0.4, 201).tolist()
    schedule, x = Schedule(sigmas[:-1], sigmas), 0.1 * c + 0.9 * normal(20_000)
    for i, sigma in enumerate(sigmas[:-1]):
        gaussian = SAMPLERS[name].step(x, (x - c) / sigma, schedule, i, 0.7)
        x = gaussian.mean + gaussian.std * normal(20_000, seed=i + 1)
    assert (x.mean().item(), x.std().item()) == pytest.approx((0.6 * c, 0.4), abs=0.01)


@given(st.sampled_from(FLOW), st.floats(0.3, 0.99), st.floats(0.1, 0.9), st.floats(0.1, 1))
def test_log_probs_are_torchs_normal(name, sigma, fraction, a):
    x, v, noise = normal(3, 1, 4, 4, 4)
    gaussian = SAMPLERS[name].step(x, v, Schedule([0], [sigma, sigma * fraction]), 0, a)
    latent = gaussian.mean + gaussian.std * noise
    expected = torch.distributions.Normal(gaussian.mean, gaussian.std).log_prob(latent).mean()
    if name == "cps":
        expected = -torch.nn.functional.mse_loss(latent, gaussian.mean)
    torch.testing.assert_close(SAMPLERS[name].log_prob(latent, gaussian), expected)
