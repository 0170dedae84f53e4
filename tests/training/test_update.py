"""The objective and the checkpoints, on a rollout from the engine."""

import json

import pytest
import torch
from torch.distributions import Normal, kl_divergence

import rlserve
from rlserve.errors import ConfigError, StorageError
from rlserve.training import checkpoints
from rlserve.training.config import UpdateSettings
from rlserve.training.grpo import group_advantages, objective, update
from rlserve.training.ranks import Ranks
from rlserve.training.setup import build_model
from tests.local import Local
from tests.training.jobs import job

ADVANTAGES = torch.tensor([1.0, -1.0, 0.5, -0.5])


def fresh(sd3):
    return build_model(job(sd3), torch.device("cpu"))


def step(model, optimizer, batch, **settings):
    generator = torch.Generator().manual_seed(0)
    return update(model, optimizer, batch, ADVANTAGES, UpdateSettings(**settings), Ranks(), generator)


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


def test_micro_batches_give_the_same_gradient(sd3, batch):
    whole, pieces = (step(*fresh(sd3), batch, micro_batch_size=size)["grad_norm"] for size in (4, 3))
    assert whole > 0 and pieces == pytest.approx(whole, rel=1e-4)


def test_the_gap_is_taken_before_the_first_optimiser_step(sd3, batch):
    statistics = step(*fresh(sd3), batch, minibatches=2)
    assert statistics["log_prob_gap"] <= 1e-5 and statistics["clip_fraction"] > 0


def test_a_ratio_past_the_clip_range_earns_no_gradient(sd3, batch):
    model, optimizer = fresh(sd3)
    step(model, optimizer, batch)
    _, log_ratio, _ = objective(model, batch, 0, ADVANTAGES, UpdateSettings())
    for sign, moves in ((1, False), (-1, True)):
        optimizer.zero_grad()
        loss, _, _ = objective(model, batch, 0, sign * log_ratio.detach().sign(), UpdateSettings(clip_range=1e-6))
        loss.sum().backward()
        assert any(each.grad.any() for each in model.parameters() if each.requires_grad) == moves


def test_the_kl_is_that_of_the_two_gaussians_times_the_step(sd3, batch):
    model, optimizer = fresh(sd3)
    base = rlserve.score(model, batch, 1)
    assert step(model, optimizer, batch, kl=1)["kl"] == 0
    now = rlserve.score(model, batch, 1)
    exact = kl_divergence(Normal(now.mean.double(), now.std.double()), Normal(base.mean.double(), base.std.double()))
    loss, _, kl = objective(model, batch, 1, torch.zeros(4), UpdateSettings(kl=2))
    torch.testing.assert_close(kl, (exact * -now.dt).flatten(1).mean(dim=1).float(), rtol=1e-4, atol=0)
    assert kl.min() > 0 and torch.equal(loss, 2 * kl) and loss.requires_grad


def test_a_checkpoint_brings_back_the_weights_and_the_optimiser(sd3, batch, tmp_path):
    first, second = fresh(sd3), fresh(sd3)
    for number in (1, 2, 3):
        step(*first, batch, clip_range=1)
        checkpoints.save(tmp_path, number, *first, keep=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-000002", "step-000003"]
    checkpoints.load(checkpoints.saved(tmp_path)[3], *second)
    for pair in (first, second):
        step(*pair, batch, clip_range=1)
    assert all(map(torch.equal, first[0].parameters(), second[0].parameters()))


def test_a_checkpoint_of_another_format_or_with_damage_is_refused(sd3, tmp_path):
    pair = fresh(sd3)
    checkpoints.save(tmp_path, 1, *pair, keep=1)
    path = checkpoints.saved(tmp_path)[1]
    weights = path / "adapter_model.safetensors"
    for damaged in (weights.read_bytes()[:-4] + b"\1\1\1\1", b"cut"):
        weights.write_bytes(damaged)
        with pytest.raises(StorageError, match="damaged"):
            checkpoints.load(path, *pair)
    (path / "checkpoint.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ConfigError, match="format 2"):
        checkpoints.load(path, *pair)
