"""The shapes model learns to follow prompts that it wasn't trained on, through a real service."""

import pytest

from benchmarks.shapes import run_job
from rlserve.training.config import load_config
from tests.training.jobs import SHAPES


@pytest.fixture(scope="module")
def client(launch):
    config = load_config(SHAPES / "grpo.yaml")
    with launch(config.model, dtype=config.dtype, max_batch_size=config.service["max_batch_size"]) as client:
        yield client


@pytest.mark.slow
@pytest.mark.not_in_ci  # there, the tutorial's job shows learning through a real service
@pytest.mark.parametrize("algorithm", ["grpo", "nft", "full", "art", "dppo"])
def test_the_held_out_reward_rises(client, algorithm, tmp_path):
    rewards = run_job(client, algorithm, 0, False, tmp_path).rewards
    assert rewards[-1] - rewards[0] >= 0.25, rewards
