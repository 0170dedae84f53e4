"""The objective and the checkpoints, on a rollout from the engine."""

import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal, kl_divergence

import rlserve
from rlserve.algorithms.grpo import Grpo
from rlserve.diffusion.models import inspect_model
from rlserve.errors import ConfigError, StorageError
from rlserve.rewards import load_reward
from rlserve.training import checkpoints
from rlserve.training.advantages import compute_advantages
from rlserve.training.model import build_model
from rlserve.training.ranks import Ranks
from rlserve.training.sections import UpdateSettings
from rlserve.training.update import update
from tests import toys
from tests.local import Local
from tests.training.jobs import job

ADVANTAGES = torch.tensor([1.0, -1.0, 0.5, -0.5])


def fresh(sd3):
    return build_model(job(sd3), torch.device("cpu"))


def step(model, optimizer, batch, **settings):
    return update(Grpo(job("model", update=settings), model), optimizer, batch, ADVANTAGES[None], Ranks())


def objective(model, batch, j, advantages, **settings):
    return Grpo(job("model", update=settings), model).loss(batch, j, advantages)


def group_advantages(rewards, everyone, settings):
    """Of a single reward."""
    return compute_advantages(rewards[..., None], everyone[..., None], torch.ones(1).double(), settings).flatten()


def files(sd3, model, optimizer):
    return checkpoints.AdapterFiles(model, optimizer, {}, inspect_model(str(sd3))[1], Ranks())


@pytest.fixture(scope="module")
def batch(sd3):
    with Local(sd3) as engine:
        return engine.rollout("a fox", n=4, seed=0, steps=3, max_sequence_length=8, guidance_scale=1)


def test_advantages_are_relative_to_the_group():
    rewards = torch.tensor([[1.0, 2, 3], [10, 20, 30], [5, 5, 5]])
    by_group = group_advantages(rewards, rewards, UpdateSettings())
    assert by_group.tolist() == pytest.approx([-1, 0, 1, -1, 0, 1, 0, 0, 0], abs=1e-3)
    overall = group_advantages(rewards, torch.tensor([-2.0, 0, 2]), UpdateSettings(advantage_std="batch"))
    assert overall.tolist() == pytest.approx([-0.5, 0, 0.5, -5, 0, 5, 0, 0, 0], abs=1e-3)


@pytest.mark.parametrize("std", ["group", "batch"])
def test_equal_rewards_have_no_advantage(std):
    rewards = torch.full((1, 24), -118.731)
    assert group_advantages(rewards, rewards, UpdateSettings(advantage_std=std)).tolist() == [0] * 24


@given(
    st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=3),
    st.integers(2, 64),
    st.sampled_from([torch.float32, torch.float64]),
    st.sampled_from(["group", "batch"]),
)
def test_no_group_of_equal_rewards_has_an_advantage(values, n, dtype, std):
    rewards = torch.tensor(values, dtype=dtype)[:, None].repeat(1, n)
    assert not group_advantages(rewards, rewards, UpdateSettings(advantage_std=std)).any()


def echo(images, prompts):
    return prompts


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1e8, 1e8 + 1, 1e8 + 2], [-1, 0, 1]),  # all one number in fp32
        ([128 + 2**-17 - 1e-12, 128 + 2**-17 + 1e-12], [0, 0]),  # two numbers in fp32
    ],
)
def test_a_reward_in_double_precision_is_not_rounded(values, expected):
    rewards = load_reward(f"{__name__}:echo")(torch.zeros(len(values), 3, 1, 1), values)[None]
    assert group_advantages(rewards, rewards, UpdateSettings()).tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_micro_batches_give_the_same_gradient(sd3, batch):
    whole, pieces = (step(*fresh(sd3), batch, micro_batch_size=size)["grad_norm"] for size in (4, 3))
    assert whole > 0 and pieces == pytest.approx(whole, rel=1e-4)


def test_the_gap_is_taken_before_the_first_optimiser_step(sd3, batch):
    statistics = step(*fresh(sd3), batch, minibatches=2)
    assert statistics["log_prob_gap"] <= 1e-5 and statistics["clip_fraction"] > 0


def test_a_ratio_past_the_clip_range_earns_no_gradient(sd3, batch):
    model, optimizer = fresh(sd3)
    step(model, optimizer, batch)
    log_ratio = rlserve.score(model, batch, 0).log_prob - batch.log_probs[:, 0]
    for sign, moves in ((1, False), (-1, True)):
        optimizer.zero_grad()
        loss, _ = objective(model, batch, 0, sign * log_ratio.detach().sign(), clip_range=1e-6)
        loss.sum().backward()
        assert any(each.grad.any() for each in model.parameters() if each.requires_grad) == moves


def test_the_kl_under_sde_is_that_of_the_two_gaussians_times_the_step(sd3, batch):
    model, optimizer = fresh(sd3)
    base = rlserve.score(model, batch, 1)
    assert step(model, optimizer, batch, kl=1)["kl"] == 0
    now = rlserve.score(model, batch, 1)
    exact = kl_divergence(Normal(now.mean.double(), now.std.double()), Normal(base.mean.double(), base.std.double()))
    loss, statistics = objective(model, batch, 1, torch.zeros(4), kl=2)
    kl = statistics["kl"]
    torch.testing.assert_close(kl, (exact * -now.dt).flatten(1).mean(dim=1).float(), rtol=1e-4, atol=0)
    assert kl.min() > 0 and torch.equal(loss, 2 * kl) and loss.requires_grad


def kl_per_squared_prediction(sampler, schedule, i, a):
    """Each step's mean is linear in the prediction, so the KL is a closed form times the squared change of that."""
    if sampler == "ddim":
        alpha, after = schedule.alphas[i], schedule.next_alphas[i]
        variance = a**2 * (1 - after) / (1 - alpha) * (1 - alpha / after)
        slope = math.sqrt(1 - after - variance) - math.sqrt(after * (1 - alpha) / alpha)
        return slope**2 / (2 * variance)
    sigma, after = schedule.sigmas[i : i + 2]
    if sampler == "sde":  # the Flow-GRPO paper's diffusion coefficient, without the step's length
        slope, variance = (sigma - after) * (1 + a**2 / 2), a**2 * sigma / (1 - sigma)
    elif sampler == "cps":
        slope = (1 - sigma) * after * math.cos(a * math.pi / 2) - sigma * (1 - after)
        variance = (after * math.sin(a * math.pi / 2)) ** 2
    else:
        slope, variance = (sigma - after) * (1 + a**2 * (1 - sigma) / (2 * sigma)), a**2 * (sigma - after)
    return slope**2 / (2 * variance)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["sde", "cps", "dance_sde", "ddim"])
def test_the_kl_has_its_closed_form(sd3, sampler, tmp_path):
    folder = toys.save("sd15", tmp_path) if sampler == "ddim" else sd3
    with Local(folder) as engine:
        batch = engine.rollout("a fox", n=2, seed=0, steps=4, guidance_scale=1, sampler=sampler, noise_level=0.6)
    model, _ = build_model(job(folder, lora={"targets": ["to_v"]}), torch.device("cpu"))
    base = rlserve.score(model, batch, 1).prediction
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(generator=generator)
    change = (rlserve.score(model, batch, 1).prediction - base).square().flatten(1).mean(dim=1)
    kl = objective(model, batch, 1, torch.zeros(2), kl=1).statistics["kl"]
    assert kl.min() > 0
    torch.testing.assert_close(
        kl, change * kl_per_squared_prediction(sampler, batch.schedule, 1, 0.6), rtol=1e-3, atol=0
    )


@pytest.mark.slow
def test_a_checkpoint_brings_back_the_weights_and_the_optimiser(sd3, batch, tmp_path):
    first, second = fresh(sd3), fresh(sd3)
    for number in (1, 2, 3):
        step(*first, batch, clip_range=1)
        files(sd3, *first).snapshot(number).save(tmp_path, keep=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-000002", "step-000003"]
    files(sd3, *second).load(checkpoints.saved(tmp_path)[3])
    for pair in (first, second):
        step(*pair, batch, clip_range=1)
    assert all(map(torch.equal, first[0].parameters(), second[0].parameters()))


def test_a_checkpoint_of_another_format_or_with_damage_is_refused(sd3, tmp_path):
    run = files(sd3, *fresh(sd3))
    run.snapshot(1).save(tmp_path, keep=1)
    path = checkpoints.saved(tmp_path)[1]
    weights = path / "adapter_model.safetensors"
    for damaged in (weights.read_bytes()[:-4] + b"\1\1\1\1", b"cut"):
        weights.write_bytes(damaged)
        with pytest.raises(StorageError, match="damaged"):
            run.load(path)
    (path / "checkpoint.json").write_text(json.dumps({"format": 5}))
    with pytest.raises(ConfigError, match="format 5"):
        run.load(path)
