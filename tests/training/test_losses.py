"""Each algorithm's loss and gradient, in cases that can be worked out on paper."""

import math

import pytest
import torch

import rlserve
from rlserve.algorithms import ALGORITHMS
from rlserve.algorithms.awm import awm_loss
from rlserve.algorithms.dpo import dpo_loss
from rlserve.algorithms.forward import Noised
from rlserve.algorithms.guard import guard_loss
from rlserve.algorithms.nft import nft_loss
from rlserve.training.advantages import compute_advantages
from rlserve.training.model import build_model
from rlserve.training.score import Scored
from rlserve.training.sections import UpdateSettings
from tests.local import Local
from tests.training.jobs import job

T = 0.5
VELOCITY = 2.0  # noise − clean
NOISED = Noised(clean=torch.full((2, 4), 1.0), noise=torch.full((2, 4), 3.0), sigma=torch.full((2, 1), T))


def off_by(*errors):
    """Predictions that miss the true velocity by these amounts, in all four elements."""
    return (VELOCITY + torch.tensor(errors)[:, None].repeat(1, 4)).requires_grad_()


def slopes(values, prediction):
    """The derivative of each sample's loss by its error."""
    return torch.autograd.grad(values.sum(), prediction)[0].sum(dim=1).tolist()


@pytest.mark.parametrize("beta", [1, 0.1])
def test_nft_at_the_old_adapter_follows_the_advantage(beta):
    prediction = off_by(1.0, 1.0)
    values = nft_loss(prediction, prediction.detach(), NOISED, torch.tensor([2.0, 0]), beta, 5)
    assert values.tolist() == pytest.approx([5 * T / beta] * 2)
    assert slopes(values, prediction) == pytest.approx([2 * T * 2, 0], abs=1e-5)


def test_nft_fits_the_best_sample_and_mirrors_the_worst():
    prediction = off_by(1.0, 1.0)
    values = nft_loss(prediction, off_by(3.0, 3.0).detach(), NOISED, torch.tensor([5.0, -5]), 0.5, 5)
    assert values.tolist() == pytest.approx([10 * T * 2, 10 * T * 4])  # v⁺ is off by 2, and v⁻ by 4
    assert slopes(values, prediction) == pytest.approx([10 * T, -10 * T])


@pytest.mark.parametrize(
    ("weighting", "log_ratio", "slope"),
    [
        ("uniform", 3, -2),
        ("t", 3 * T, -2 * T),
        ("t2", 3 * T**2, -2 * T**2),
        ("huber", T, -T),
        ("ghuber", 4 * T * (math.sqrt(2) - 1), -2 * T),
    ],
)
def test_awm_when_the_error_falls_from_2_to_1(weighting, log_ratio, slope):
    prediction, ratio = off_by(1.0, 1.0), math.exp(log_ratio)
    values, statistics = awm_loss(
        prediction, off_by(2.0, 2.0).detach(), NOISED, torch.tensor([1.0, -1]), weighting, 0.2
    )
    assert values.tolist() == pytest.approx([-1.2, ratio], rel=1e-5)
    assert slopes(values, prediction) == pytest.approx([0, ratio * slope], rel=1e-5)
    assert statistics["clip_fraction"].tolist() == [1, 1]


def test_dpo_prefers_the_first_of_a_pair():
    prediction = off_by(1.0, 3.0)
    values, statistics = dpo_loss(prediction, off_by(2.0, 2.0).detach(), NOISED, torch.tensor([1.0, -1]), 0.5)
    margin = -0.25 * ((1 - 4) - (9 - 4))
    assert statistics["margin"].tolist() == [margin]
    assert values.tolist() == pytest.approx([math.log1p(math.exp(-margin))])
    weight = 0.25 / (1 + math.exp(margin))
    assert slopes(values, prediction) == pytest.approx([2 * weight, -6 * weight])


def test_dpo_learns_nothing_from_a_tie():
    prediction = off_by(1.0, 3.0)
    values, _ = dpo_loss(prediction, off_by(2.0, 2.0).detach(), NOISED, torch.zeros(2), 0.5)
    assert values.tolist() == [0] and slopes(values, prediction) == [0, 0]


@pytest.mark.parametrize("std", [0.1, 2.0])
def test_guards_ratio_has_no_bias_and_does_not_depend_on_the_steps_noise(std):
    """With x = old mean + std × ε, and the mean moved by d, the log of the ratio is the mean of d × ε."""
    epsilon, shift = torch.tensor([[1.0, 2], [-1, 1]]), torch.full((2, 2), 0.1, requires_grad=True)
    old_mean, advantages = torch.ones(2, 2), torch.tensor([1.0, -2])
    latent, mean = old_mean + std * epsilon, old_mean + shift
    new, old = (torch.distributions.Normal(each, std).log_prob(latent).mean(dim=1) for each in (mean, old_mean))
    scored = Scored(new, mean, torch.full((2, 1), std), torch.full((2, 1), -0.25), None)
    values, _ = guard_loss(scored, old, old_mean, advantages, 1)
    assert values.tolist() == pytest.approx([-4 * math.exp(0.15), 8], rel=1e-5)
    assert slopes(values, shift) == pytest.approx([-4 * math.exp(0.15) * 1.5, 0], abs=1e-4)


def test_rewards_are_normalised_together_or_one_by_one():
    scores = torch.tensor([[[0.0, 200], [1, 100], [2, 0]]], dtype=torch.float64)
    weights = torch.tensor([3.0, 1], dtype=torch.float64)
    together, separately = (
        compute_advantages(scores, scores, weights, UpdateSettings(normalize_rewards=mode))[0].tolist()
        for mode in ("together", "separately")
    )
    assert together == pytest.approx([1, 0, -1], abs=1e-3)
    assert separately == pytest.approx([-2, 0, 2], abs=1e-3)


@pytest.fixture(scope="module")
def batch(sd3):
    with Local(sd3) as engine:
        return engine.rollout("a fox", n=4, seed=0, steps=3, max_sequence_length=8, guidance_scale=3, window=[])


def algorithm_for(sd3, name, **changes):
    config = job(sd3, algorithm=name, rollout={"same_noise": False}, **changes)
    return ALGORITHMS[name](config, build_model(config, torch.device("cpu"))[0])


@pytest.mark.parametrize("guidance", [None, 1])
def test_a_noised_latent_is_predicted_at_its_steps_timestep(sd3, batch, guidance):
    nft = algorithm_for(sd3, "nft", update={"guidance_scale": guidance})
    noised = nft.noised(batch, 1)
    assert noised.sigma.flatten().tolist() == [batch.sigmas[1]] * 4
    expected = rlserve.predict(nft.model, batch, noised.latents, batch.schedule.timesteps[1], guidance_scale=guidance)
    torch.testing.assert_close(nft.predict(batch, noised), expected, rtol=0, atol=1e-4)
    assert torch.equal(nft.noised(batch[2:], 1).noise, noised.noise[2:])
    assert not torch.equal(nft.noised(batch, 2).noise, noised.noise)


def test_dpo_pairs_each_groups_best_with_its_worst_under_one_noise(sd3, batch):
    dpo = algorithm_for(sd3, "dpo")
    assert sorted(dpo.examples(torch.tensor([[0.0, 1, -1], [-2, 0, 2]]), torch.Generator()).tolist()) == [
        [1, 2],
        [5, 3],
    ]
    seen = []
    predict = dpo.predict
    dpo.predict = lambda batch, noised: seen.append(noised) or predict(batch, noised)
    values, _ = dpo.loss(batch, 0, torch.tensor([1.0, -1, 1, -1]))
    assert values.tolist() == pytest.approx([math.log(2)] * 2)  # a new adapter equals the reference
    for draws in (seen[0].noise, seen[0].sigma):
        assert torch.equal(draws[::2], draws[1::2]) and not torch.equal(draws[0], draws[2])


@pytest.mark.slow
@pytest.mark.parametrize(("step", "decay"), [(1, 0), (2, 0.1), (3, 0.3), (9, 0.5)])
def test_nfts_old_adapter_follows_its_schedule_in_optimiser_steps(sd3, step, decay):
    nft = algorithm_for(sd3, "nft", nft={"decay_rate": 0.1, "decay_delay": 3}, update={"minibatches": 2})
    weight = next(each for name, each in nft.model.named_parameters() if "lora_B" in name)
    weight.data.fill_(1)
    nft.after_update(step, {})
    with nft.sampling_weights():
        assert weight.unique().tolist() == pytest.approx([1 - decay])
    assert weight.unique().tolist() == [1]
