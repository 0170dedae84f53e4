"""Sampling ahead, on a thread."""

import threading

import torch

from rlserve.training.rollouts import Lookahead


def test_rewards_that_run_ahead_have_their_ranks_gpu_as_the_current_one(monkeypatch):
    current = threading.local()  # as in CUDA
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(current, "device", device))
    ahead = Lookahead(lambda *_: getattr(current, "device", None), 1, 2, torch.device("cuda", 3))
    assert [ahead.take(None, step) for step in (0, 1)] == [torch.device("cuda", 3)] * 2
