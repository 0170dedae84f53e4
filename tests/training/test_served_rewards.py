"""Jobs whose rewards run in the service."""

import pytest
import torch

from rlserve.errors import ConfigError
from rlserve.training.loop import train
from tests.training.jobs import job, metrics, weights

REWARD = """
def weighted_red(images, prompts, metadata):
    return [row["factor"] * float(image[0].float().mean()) / 255 for image, row in zip(images, metadata)]
"""


@pytest.mark.slow
@pytest.mark.not_in_ci
def test_served_rewards_teach_what_local_ones_do_on_a_service_that_sleeps(launch, sd3, tmp_path):
    (tmp_path / "mine.py").write_text(REWARD)
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a fox", "factor": 1}\n{"prompt": "an owl", "factor": -2}\n')
    spec, rows = f"{tmp_path}/mine.py:weighted_red", str(tmp_path / "rows.jsonl")
    rewards = {
        "local": {"red": {"spec": spec, "weight": 2}, "blue": "color:blue"},
        "mixed": {"red": {"weight": 2}, "blue": "color:blue"},
        "served": {"red": {"weight": 2}, "blue": {"weight": 1}},
    }
    with launch(sd3, rewards={"red": spec, "blue": "color:blue"}) as client:
        for name, reward in rewards.items():
            options = {"connect": client.url, "name": name, "sleep": name == "served", "evaluation": {"prompts": rows}}
            train(job(sd3, reward=reward, prompts=rows, **options), tmp_path / name)
    for name in ("mixed", "served"):
        for log in ("metrics.jsonl", "evaluation.jsonl"):
            for ours, local in zip(metrics(tmp_path / name, log), metrics(tmp_path / "local", log), strict=True):
                assert ours["rewards"] == pytest.approx(local["rewards"], abs=1e-3)
        torch.testing.assert_close(weights(tmp_path / name), weights(tmp_path / "local"), rtol=0, atol=1e-3)


def test_a_reward_that_the_service_lacks_stops_the_job(service, sd3, name, tmp_path):
    with pytest.raises(ConfigError, match=r"reward\.absent has no spec, and the service's rewards are"):
        train(job(sd3, connect=service.url, name=name, reward={"absent": {"weight": 1}}), tmp_path)
