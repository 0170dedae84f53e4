"""Short endings, and schedules given outright, in a training job."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlserve.diffusion.samplers import short_ending
from rlserve.training.loop import train
from tests import toys
from tests.training.jobs import job, metrics

SMALL = {"groups": 1, "n": 2, "height": 16, "width": 16}


@pytest.fixture
def evaluation(tmp_path):
    (tmp_path / "held_out.txt").write_text("a fox\n")
    return {"prompts": str(tmp_path / "held_out.txt")}


@given(st.integers(1, 12), st.integers(0, 40), st.integers(1, 12))
def test_an_ending_keeps_the_window_and_spreads_its_steps_evenly(kept, remaining, ending_steps):
    levels = range(kept + remaining, 0, -1)
    short = [levels[i] for i in short_ending(len(levels), kept, ending_steps)]
    assert len(short) == kept + min(ending_steps, remaining)
    assert [*short, 0][: kept + 1] == [*levels, 0][: kept + 1]
    lengths = [before - after for before, after in itertools.pairwise([*short[kept:], 0])] or [1]
    assert 1 <= min(lengths) <= max(lengths) <= min(lengths) + 1


@pytest.mark.slow
def test_the_ending_follows_a_sliding_window_and_changes_no_recorded_step(sd3, clients, tmp_path, evaluation):
    sliding = {"kind": "sliding", "size": 2, "every": 1, "stride": 2}
    rollout = SMALL | {"steps": 7, "flow_shift": 2.5, "window_schedule": sliding, "ending_steps": 2}
    train(job(sd3, steps=3, rollout=rollout, evaluation=evaluation, grid={"images": 1}), tmp_path / "out")
    scheduler = type(toys.pipeline("sd3").scheduler)(shift=2.5)
    scheduler.set_timesteps(7)
    client, taken = clients[-1], []
    for policy, options in list(client.requests):
        if not options["window"]:
            assert options["steps"] == 7 and "sigmas" not in options
            continue
        short = client.rollout(lora=policy, **options)
        full = client.rollout(lora=policy, **options | {"sigmas": None, "steps": 7, "flow_shift": 2.5})
        for name in ("timesteps", "latents", "next_latents", "log_probs"):
            assert torch.equal(getattr(short, name), getattr(full, name)), name
        taken.append([scheduler.sigmas.tolist().index(sigma) for sigma in short.sigmas.tolist()])
    assert taken == [[0, 1, 2, 4, 7], [0, 1, 2, 3, 4, 5, 7], list(range(8))]
    assert all(each["log_prob_gap"] <= 1e-5 for each in metrics(tmp_path / "out"))


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["grpo", "nft"])
def test_sigmas_serve_for_all_that_names_no_steps_of_its_own(sd3, clients, tmp_path, evaluation, algorithm):
    rollout = SMALL | {"sigmas": [1, 0.75, 0.25, 0], "same_noise": False}
    config = job(sd3, algorithm=algorithm, steps=1, rollout=rollout, evaluation=evaluation, grid={"steps": 2})
    train(config, tmp_path / "out")
    *others, before, after = (options.get("sigmas") for _, options in clients[-1].requests)
    assert set(others) == {(1, 0.75, 0.25, 0)} and before is after is None
    assert metrics(tmp_path / "out")[0]["grad_norm"] > 0
