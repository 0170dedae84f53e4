"""The shapes model learns to follow prompts that it wasn't trained on, through a real service."""

import pytest

from benchmarks.shapes import run_job
from rlserve.training.config import load_config
from tests.training.jobs import SHAPES


@pytest.mark.slow
def test_grpo_and_nft_raise_the_held_out_reward_and_shuffled_advantages_do_not(launch, tmp_path):
    config = load_config(SHAPES / "grpo.yaml")
    gains = {}
    with launch(config.model, dtype=config.dtype, max_batch_size=config.service["max_batch_size"]) as client:
        for algorithm, shuffled in [("grpo", False), ("nft", False), ("grpo", True)]:
            rewards = run_job(client, algorithm, 0, shuffled, tmp_path).rewards
            gains["shuffled" if shuffled else algorithm] = rewards[-1] - rewards[0]
    assert gains["grpo"] >= 0.25 and gains["nft"] >= 0.25 and gains["shuffled"] < 0.1, gains
