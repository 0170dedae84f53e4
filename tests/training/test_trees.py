"""Training on trees, against the plain loss of every sample at every step."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rlserve
from rlserve.algorithms import ALGORITHMS
from rlserve.training.advantages import compute_advantages
from rlserve.training.loop import train
from rlserve.training.model import build_model
from rlserve.training.ranks import Ranks
from rlserve.training.sections import RolloutSettings, UpdateSettings
from rlserve.training.update import minibatches, update
from tests.local import Local
from tests.training.jobs import job, metrics
from tests.training.local_service import serving_locally

BRANCHES = [2, 1, 3]
TREE = {"steps": 6, "window": [0, 2, 3], "branches": BRANCHES, "n": 6}
SMALL = {"height": 16, "width": 16, "max_sequence_length": 8, "guidance_scale": 1}
REWARDS = torch.randn(2, 6, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
WEIGHTS = torch.tensor([1.0, 0.5], dtype=torch.float64)


@pytest.fixture(scope="module")
def trees(sd3):
    with Local(sd3) as engine:
        return engine.rollout(["a fox", "a fox"], seed=0, means=True, images=False, **TREE, **SMALL)


def advantages_of(trees, scores=REWARDS, **settings):
    return compute_advantages(scores, scores.flatten(0, 1), WEIGHTS, UpdateSettings(**settings), trees)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size"), [("grpo", 3), ("guard", 8)])
def test_a_shared_step_is_scored_once_and_gives_the_gradient_of_all_its_samples(sd3, trees, name, size):
    settings = {"micro_batch_size": size, "kl": 0.5, "clip_range": 1, "max_grad_norm": 1e9}
    config = job(sd3, algorithm=name, rollout=TREE, update=settings)
    model, _ = build_model(config, torch.device("cpu"))
    trained = [each for each in model.parameters() if each.requires_grad]
    for each in trained:
        each.data += 0.02 * torch.randn(each.shape, generator=torch.Generator().manual_seed(0))
    algorithm, advantages = ALGORITHMS[name](config, model), advantages_of(trees)
    losses = [algorithm.loss(trees[i], j, advantages.flatten(0, 1)[[i], j]) for i in range(12) for j in range(3)]
    plain = torch.cat([each.values for each in losses]).mean()
    expected = torch.cat([each.flatten() for each in torch.autograd.grad(plain, trained)])

    rows = []

    def count(_, __, inputs):
        if torch.is_grad_enabled():  # the KL's reference pass has the same rows
            rows.append(len(inputs["hidden_states"]))

    model.get_base_model().register_forward_pre_hook(count, with_kwargs=True)
    before = torch.nn.utils.parameters_to_vector(trained).detach()
    found = update(algorithm, torch.optim.SGD(trained, lr=1), trees, advantages, Ranks())
    gradient = before - torch.nn.utils.parameters_to_vector(trained).detach()
    assert sum(rows) == 2 * (1 + 2 + 2) and max(rows) == min(size, 4)
    assert (gradient - expected).norm() < 1e-3 * expected.norm()
    assert found["loss"] == pytest.approx(plain.item(), rel=1e-3)
    assert found["kl"] == pytest.approx(torch.cat([each.statistics["kl"] for each in losses]).mean().item(), rel=1e-3)


@given(st.integers(1, 2), st.integers(1, 5), st.sampled_from([0.3, 0.7, 1.0]))
def test_micro_batches_hold_each_edge_once_and_whole_sets_of_siblings(trees, count, size, fraction):
    settings = {"minibatches": count, "micro_batch_size": size, "step_fraction": fraction}
    algorithm = ALGORITHMS["grpo"](job("model", rollout=TREE, update=settings), None)
    divided = list(minibatches(algorithm, trees, advantages_of(trees)))
    edges = [edge for each in divided for part in each for edge in trees.nodes[part.rows, part.j].tolist()]
    assert len(divided) == count and len(set(edges)) == len(edges)
    assert fraction < 1 or sorted(edges) == trees.nodes.unique().tolist()
    for minibatch in divided:
        # Ranks draw different steps, and must still gather equally many statistics.
        terms = sum(len(part.rows) * part.repeats for part in minibatch)
        assert {part.terms for part in minibatch} == {terms} == {12 // count * max(int(3 * fraction), 1)}
        for part in minibatch:
            j = part.j
            parents = trees.latents[part.rows, j].unique(dim=0)
            assert len(parents) <= size and len(part.rows) == len(parents) * BRANCHES[j]


def test_several_rewards_are_normalised_together_or_separately(trees):
    each = [rlserve.tree_advantages(trees, REWARDS[..., k].flatten()) for k in range(2)]
    together = rlserve.tree_advantages(trees, (REWARDS @ WEIGHTS).flatten())
    torch.testing.assert_close(advantages_of(trees).flatten(0, 1), together)
    separately = advantages_of(trees, normalize_rewards="separately", max_advantage=1.2)
    torch.testing.assert_close(separately.flatten(0, 1), (each[0] + 0.5 * each[1]).clamp(-1.2, 1.2))


def test_on_the_batchs_scale_a_paths_advantages_add_up_to_a_flat_groups(trees):
    advantages = advantages_of(trees, advantage_std="batch")
    torch.testing.assert_close(advantages[..., 0] + advantages[..., 2], advantages_of(None, advantage_std="batch"))
    assert torch.equal(advantages[..., 1], advantages[..., 0])


@given(st.floats(-1e9, 1e9), st.sampled_from(["group", "batch"]))
def test_a_tree_of_equal_rewards_has_no_advantage(trees, reward, std):
    assert not advantages_of(trees, torch.full_like(REWARDS, reward), advantage_std=std).any()


@pytest.mark.slow
def test_a_job_trains_on_trees_with_random_windows_and_a_short_ending(sd3, tmp_path, monkeypatch):
    rollout = {"steps": 7, "branches": [2, 2], "window_schedule": {"kind": "random", "size": 2, "stop": 4}}
    config = job(
        sd3, rollout=rollout | {"ending_steps": 1, "groups": 3, **SMALL}, reward={"a": "color:red", "b": "color:blue"}
    )
    with serving_locally(sd3, monkeypatch) as clients:
        train(config, tmp_path)
    asked = [options for _, options in clients[0].requests if options.get("branches")]
    assert len({tuple(window) for options in asked for window in options["window"]}) > 1
    assert [options["steps"] for options in asked] == [5, 5]
    assert all(each["log_prob_gap"] <= 1e-5 and 0 < each["grad_norm"] < math.inf for each in metrics(tmp_path))


def test_n_follows_from_the_branches():
    assert RolloutSettings(branches=[2, 3]).n == 6
