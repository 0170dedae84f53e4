"""DiffusionART, and the noiseless windows that it trains on."""

import pytest
import torch
from torch.distributions import Normal, kl_divergence

import rlserve
from rlserve.algorithms import Art
from rlserve.algorithms.art import art_loss, group_directions
from rlserve.diffusion.samplers import Schedule, sde
from rlserve.errors import InvalidRequestError
from rlserve.training.model import build_model
from rlserve.training.update import minibatches
from tests.training.jobs import job

OPTIONS = {"n": 4, "seed": 0, "steps": 4, "max_sequence_length": 8, "guidance_scale": 2}


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def test_a_groups_direction_is_its_covariance_at_an_rms_of_1():
    latents, rewards = random(2, 5, 3), torch.stack([random(5), torch.zeros(5)])
    found = group_directions(latents, 7 * (rewards - rewards.mean(dim=1, keepdim=True)))
    covariance = torch.cov(torch.cat([rewards[:1], latents[0].T]))[0, 1:]
    torch.testing.assert_close(found[0], covariance / covariance.square().mean().sqrt())
    assert not found[1].any()


def test_the_drift_is_the_kl_between_two_of_flow_grpos_steps():
    x, old, prediction = random(3, 1, 6)
    steps = [sde(x, v, Schedule([600], [0.6, 0.4]), 0, 0.8) for v in (prediction, old)]
    expected = kl_divergence(*(Normal(each.mean, each.std) for each in steps)).mean()
    drift = art_loss(prediction, old, x, torch.tensor([0.6]), torch.tensor([0.2]), 1).statistics["drift"]
    torch.testing.assert_close(drift, expected[None])


def test_only_a_state_that_has_drifted_towards_its_target_is_dropped():
    # The target is -1. The rows: at the start, part of the way, the wrong way, past the target, and with no direction.
    prediction = torch.tensor([[0.0], [-0.5], [0.5], [-2], [0.5]], requires_grad=True)
    direction, t = torch.tensor([[1.0]] * 4 + [[0]]), torch.full((5,), 0.5)
    values, _ = art_loss(prediction, torch.zeros(5, 1), direction, t, t / 2, 1e-5)
    assert values.tolist() == [0.5, 0, 1.125, 0.5, 0]
    assert torch.autograd.grad(values.sum(), prediction)[0].flatten().tolist() == [1, 0, 1.5, -1, 0]


def check_noiseless(client, tmp_path):
    batch = client.rollout(["a fox", "an owl"], noise_level=0, window=[0, 2, 3], means=True, **OPTIONS)
    batch.save(tmp_path / "batch.safetensors")
    plain = client.rollout(["a fox", "an owl"], window=[], **OPTIONS)
    for each in (batch, rlserve.Batch.load(tmp_path / "batch.safetensors"), rlserve.Batch.concat(batch.split(3))):
        assert each.log_probs.shape == (8, 0) and each.latents.shape[:2] == (8, 3)
        assert torch.equal(each.means, each.next_latents) and torch.equal(each.means[:, 2], each.final_latents)
        torch.testing.assert_close(each.final_latents, plain.final_latents, rtol=0, atol=1e-4)
    return batch


@pytest.mark.slow
def test_a_noiseless_window_has_the_states_from_which_art_gets_the_rollouts_velocity(client, sd3, tmp_path):
    batch, config = check_noiseless(client, tmp_path), job(sd3, algorithm="art", rollout={"same_noise": False})
    art, advantages = Art(config, build_model(config, torch.device("cpu"))[0]), random(2, 4)
    for j in range(3):  # the model is the one that sampled, so it misses the target by the direction alone
        values, statistics = art.loss(art.prepare(batch, advantages), j, advantages.flatten())
        torch.testing.assert_close(values, batch.sigmas[batch.step_indices[:, j]], rtol=1e-4, atol=0)
        assert statistics["drift"].max() < 1e-9
    halves = [{each.j: each.rows.tolist() for each in half} for half in minibatches(art, batch, advantages)]
    assert halves == [dict.fromkeys(range(3), rows) for rows in ([0, 1, 4, 5], [2, 3, 6, 7])]
    for check in (lambda: rlserve.score(art.model, batch, 0), lambda: rlserve.check_parity(art.model, batch)):
        with pytest.raises(InvalidRequestError, match="no log-probs"):
            check()


@pytest.mark.slow
def test_a_noiseless_window_travels_over_ray_and_http(service, tmp_path):
    with rlserve.connect(service.url) as over_http:
        for client in (service, over_http):
            check_noiseless(client, tmp_path)
