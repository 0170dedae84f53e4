"""Whole jobs with the trainer and the replica on one GPU, which they take in turns."""

import pytest
import torch

from rlserve.algorithms import ALGORITHMS
from rlserve.rewards import load_reward
from rlserve.training.config import load_config
from rlserve.training.loop import train
from tests.gpu.driving import settle
from tests.rewards.networks import IMAGES, PROMPTS
from tests.training.jobs import SHAPES, job, merged, metrics, weights
from tests.training.local_service import LocalClient, serving_locally

pytestmark = pytest.mark.cuda
SMALL = {"dtype": "bfloat16", "sleep": True, "rollout": {"groups": 1, "n": 2}, "grid": {"images": 1}}
# Without a window of noisy steps, samples that start alike would end alike.
JOBS = {name: {"algorithm": name, "rollout": {"same_noise": False}} for name in ALGORITHMS} | {
    "checkpointing": {"ema": {"decay": 0.9}, "update": {"kl": 0.1, "gradient_checkpointing": True}},
    "full": {"full": True, "ema": {"decay": 0.9}, "update": {"kl": 0.1}},
    "draft": {"rollout": {"steps": 4, "window": [0], "draft": True}},
    "tree": {"rollout": {"n": 4, "branches": [2, 2], "window": [0, 1]}},
}


@pytest.fixture
def sleeps(monkeypatch):
    """The job's service really leaves the device. Gives a list with an entry for each sleep."""
    sleeps = []

    def sleep(client):
        settle(client.engine)
        client.engine.engine.sleep()
        sleeps.append(True)

    monkeypatch.setattr(LocalClient, "sleep", sleep)
    monkeypatch.setattr(LocalClient, "wake", lambda client, timeout=None: client.engine.engine.wake())
    return sleeps


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_a_job_trains_and_resumes(small, name, sleeps, tmp_path, monkeypatch):
    trained = []
    with serving_locally(small, monkeypatch, device="cuda", dtype="bfloat16", deterministic=True):
        for steps in (1, 2):
            train(job(small, **merged(SMALL, JOBS[name]), steps=steps), tmp_path)
            trained.append(weights(tmp_path))
    assert [each["step"] for each in metrics(tmp_path)] == [1, 2] and len(sleeps) == 2
    assert all(each.get("log_prob_gap", 0) == 0 and each["grad_norm"] > 0 for each in metrics(tmp_path))
    assert trained[1].isfinite().all() and not torch.equal(*trained)


@pytest.mark.slow
def test_the_shapes_example_takes_steps_with_graphs(sleeps, tmp_path, monkeypatch):
    config = load_config(SHAPES / "grpo.yaml")
    changes = {
        "rollout": config.rollout.model_copy(update={"groups": 1, "n": 3}),
        "update": config.update.model_copy(update={"micro_batch_size": 1}),
        "grid": config.grid.model_copy(update={"images": 1}),
    }
    config = config.model_copy(update=changes | {"steps": 2, "evaluation": None, "sleep": True})
    with serving_locally(config.model, monkeypatch, device="cuda", dtype="float32", deterministic=True) as clients:
        train(config, tmp_path)
        engine = clients[0].engine.engine
        assert engine.counts["graph_replays"] > 10 and engine.fallbacks == () and len(sleeps) == 2
    assert [(each["log_prob_gap"], each["grad_norm"] > 0) for each in metrics(tmp_path)] == [(0, True)] * 2


@pytest.mark.slow
def test_rewards_score_on_the_device_and_leave_it(toy, classifier):
    networks = [f"clip:{toy[0]}", f"pickscore:{toy[0]}", f"classifier:{classifier[0] / 'whole'}:tabby"]
    for spec in ["color:red", "compressibility", *networks]:
        expected, reward = load_reward(spec)(IMAGES, PROMPTS), load_reward(spec, "cuda")
        for images in (IMAGES, IMAGES.cuda()):
            torch.testing.assert_close(reward(images, PROMPTS), expected, rtol=1e-3, atol=1e-3)
        awake = torch.cuda.memory_allocated()
        reward.to("cpu")
        assert (torch.cuda.memory_allocated() < awake) == (spec in networks)
        torch.testing.assert_close(reward.to("cuda")(IMAGES, PROMPTS), expected, rtol=1e-3, atol=1e-3)
