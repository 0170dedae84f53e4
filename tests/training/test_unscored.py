"""A sample that a reward can't score is left out of its group, and a row that none can is refused at the start."""

import contextlib
import itertools
import json
import math
import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlserve.algorithms import ALGORITHMS
from rlserve.errors import ConfigError, RewardError
from rlserve.training.advantages import compute_advantages
from rlserve.training.loop import train
from rlserve.training.model import build_model
from rlserve.training.ranks import Ranks
from rlserve.training.sections import UpdateSettings
from rlserve.training.update import update
from tests.local import Local
from tests.training.jobs import job, metrics, write_rows
from tests.training.local_service import LocalClient

SMALL = {"height": 16, "width": 16, "max_sequence_length": 8, "guidance_scale": 1}
ONE = torch.ones(1, dtype=torch.float64)


@pytest.fixture(scope="module")
def engine(sd3):
    with Local(sd3) as engine:
        yield engine


def as_tensor(groups):
    return torch.tensor([[math.nan if each is None else each for each in group] for group in groups]).double()


@given(
    st.lists(st.lists(st.none() | st.integers(-9, 9), min_size=4, max_size=4), min_size=1, max_size=3),
    st.sampled_from(["group", "batch"]),
    st.sampled_from(["together", "separately"]),
)
def test_advantages_are_those_of_the_group_without_its_unscored_samples(groups, std, normalize):
    """Beside the reward there is one that scores everything alike, and one of weight 0 that scores nothing."""
    rewards = as_tensor(groups)
    scores = torch.stack([rewards, torch.ones_like(rewards), torch.full_like(rewards, math.nan)], dim=-1)
    settings = UpdateSettings(advantage_std=std, normalize_rewards=normalize, max_advantage=99)
    found = compute_advantages(scores, scores.flatten(0, 1), torch.tensor([1.0, 2, 0]).double(), settings)
    for group, advantages in zip(groups, found.tolist(), strict=True):
        own, everyone = ([each for each in some if each is not None] for some in (group, itertools.chain(*groups)))
        spread = statistics.stdev(own if std == "group" else everyone) if len(own) > 1 else 0
        expected = [0 if each is None else (each - statistics.mean(own)) / (spread + 1e-4) for each in group]
        assert advantages == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*ALGORITHMS, "tree"])
def test_the_gradient_is_that_of_the_scored_samples_alone(sd3, engine, name):
    rollout = {"steps": 3, "n": 4, "same_noise": False, **SMALL} | ({"branches": [2, 2]} if name == "tree" else {})
    changes = {"dpo": {}, "art": {"minibatches": 1}}.get(name, {"kl": 0.5})
    changes |= {"clip_range": 1} if name in ("grpo", "guard", "tree") else {}
    algorithm_name = "grpo" if name == "tree" else name
    config = job(sd3, algorithm=algorithm_name, rollout=rollout, update=changes | {"max_grad_norm": 1e9})
    options = rollout | ALGORITHMS[algorithm_name].rollout_options(config, 0)
    batch = engine.rollout(["a fox", "an owl"], seed=0, images=False, **options)
    model, _ = build_model(config, torch.device("cpu"))
    algorithm = ALGORITHMS[algorithm_name](config, model)
    trained = [each for each in model.parameters() if each.requires_grad]
    for each in trained:
        each.data += 0.02 * torch.randn(each.shape, generator=torch.Generator().manual_seed(0))

    # The first sample, which stands for its sibling in a tree's shared step, is unscored, and so is a whole edge.
    rewards = as_tensor([[None, 4, 1, 2], [-3, -1, None, None]])[..., None]
    trees = batch if name == "tree" else None
    advantages = compute_advantages(rewards, rewards.flatten(0, 1), ONE, algorithm.settings, trees)
    each_sample, kept = advantages.flatten(0, 1), [1, 2, 3, 4, 5]
    if name == "tree":  # the first tree's mean is 7/3, and its two edges' are 4 and 3/2
        gains = torch.tensor([[5 / 3, 0], [-5 / 6, -0.5], [-5 / 6, 0.5]])
        torch.testing.assert_close(each_sample[1:4], gains / (gains.square().mean(dim=0).sqrt() + 1e-4))
    rows = [1, 2, 5, 4] if name == "dpo" else kept  # each group's best and worst
    part = algorithm.prepare(batch, advantages)[rows]
    losses = [
        algorithm.loss(part, j, each_sample[rows, j] if name == "tree" else each_sample[rows]).values
        for j in algorithm.steps(batch)
    ]
    plain = torch.cat(losses).mean()
    expected = torch.nn.utils.parameters_to_vector(torch.autograd.grad(plain, trained))

    before = torch.nn.utils.parameters_to_vector(trained).detach()
    found = update(algorithm, torch.optim.SGD(trained, lr=1), batch, advantages, Ranks(), ~rewards.flatten().isnan())
    gradient = before - torch.nn.utils.parameters_to_vector(trained).detach()
    assert (gradient - expected).norm() < 1e-2 * expected.norm()
    assert found["loss"] == pytest.approx(plain.item(), rel=1e-3, abs=1e-6)


def declining(images, prompts, metadata):
    """Gives no score to as many of a group's first samples as its row says."""
    return [None if i < row["declined"] else row["value"] for i, row in enumerate(metadata)]


def declined(tmp_path, file, *counts):
    rows = ({"prompt": f"fox {i}", "declined": count, "value": i + 1} for i, count in enumerate(counts))
    return write_rows(tmp_path / file, *rows)


@pytest.mark.slow
def test_a_job_counts_unscored_samples_and_stops_for_many(sd3, engine, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("rlserve.training.loop.open_service", lambda *_: contextlib.nullcontext(LocalClient(engine)))
    evaluation = {"prompts": declined(tmp_path, "held.jsonl", 0, 1), "n": 2}
    reward = {"judge": f"{__name__}:declining", "red": "color:red"}
    options = {"steps": 1, "reward": reward, "rollout": {"steps": 2, **SMALL}, "grid": {"images": 1}}
    train(job(sd3, prompts=declined(tmp_path, "few.jsonl", 1, 0), evaluation=evaluation, **options), tmp_path / "few")
    [record] = metrics(tmp_path / "few")
    assert record["unscored"] == 1 and record["rewards"]["judge"] == pytest.approx((3 * 1 + 4 * 2) / 7)
    assert record["grad_norm"] > 0 and "unscored 1" in capsys.readouterr().out
    for each in metrics(tmp_path / "few", "evaluation.jsonl"):
        assert each["unscored"] == 1 and each["rewards"]["judge"] == pytest.approx((2 * 1 + 2) / 3)

    many = declined(tmp_path, "many.jsonl", 4, 1)
    with pytest.raises(RewardError, match="5 of 8 samples got no score from 'judge', and max_unscored"):
        train(job(sd3, prompts=many, **options), tmp_path / "many")
    train(job(sd3, prompts=many, max_unscored=0.7, **options), tmp_path / "many")
    result = json.loads((tmp_path / "many" / "result.json").read_text())
    assert (result["reward_before"], result["reward_after"]) == (None, None)  # no image of the grid was scored


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["prompts", "evaluation"])
@pytest.mark.parametrize(
    ("reward", "bad", "message"),
    [
        (f"{__name__}:declining", {"prompt": "an owl", "declined": 0}, "'an owl' can't be scored.*'value'"),
        ({"text": {"spec": "ocr", "replicas": 1}}, {"prompt": "an owl"}, "'an owl' can't be scored.*double quotes"),
        ("color:red", {"prompt": "owl " * 9000}, "the row 'owl.*max_prompt_length"),
    ],
    ids=["column", "ocr", "length"],
)
def test_a_bad_row_is_refused_before_a_service_starts(sd3, tmp_path, monkeypatch, setting, reward, bad, message):
    monkeypatch.setattr("rlserve.training.loop.open_service", lambda *_: pytest.fail("a service was started"))
    good = [{"prompt": f'a sign "{i}"', "declined": 0, "value": i} for i in range(50)]
    files = {"prompts": write_rows(tmp_path / "good.jsonl", *good)}
    rows = write_rows(tmp_path / "rows.jsonl", *good, bad)
    files[setting] = rows if setting == "prompts" else {"prompts": rows}
    with pytest.raises(ConfigError, match=message):
        train(job(sd3, reward=reward, **files), tmp_path / "out")
