"""The Flow-DPPO example's loss and gradient, against verl-omni's on the same tensors."""

import importlib.util
from types import SimpleNamespace

import pytest
import torch

from rlserve.training.config import load_config
from rlserve.training.score import Scored
from tests.training.jobs import SHAPES, settings

if importlib.util.find_spec("verl_omni") is None:
    pytest.skip("verl-omni isn't installed", allow_module_level=True)

importlib.import_module("tests.verl.shims")
theirs = importlib.import_module("verl_omni.trainer.diffusion.diffusion_algos").FlowDPPOLoss


def test_flow_dppo_has_verl_omnis_loss_and_gradient():
    generator, limit = torch.Generator().manual_seed(0), 1.0
    log_prob, old_log_prob, advantages = torch.randn(3, 64, generator=generator)
    mean, old_mean = torch.randn(2, 64, 4, 3, generator=generator)
    std, root = torch.rand(2, 64, 1, 1, generator=generator) + 0.5
    log_prob.requires_grad_()

    config = load_config(settings("model", algorithm=f"{SHAPES.parent / 'dppo.py'}:FlowDppo", dppo={"max_kl": limit}))
    batch = SimpleNamespace(log_probs=old_log_prob[:, None], means=old_mean[:, None])
    scored = Scored(log_prob, mean, std * root, None, None)
    values, statistics = config.algorithm_class(config, None).policy_loss(batch, 0, scored, advantages)
    expected, _ = theirs.compute_loss(
        old_log_prob=old_log_prob,
        log_prob=log_prob,
        advantages=advantages,
        config=SimpleNamespace(diffusion_loss=SimpleNamespace(kl_mask_threshold=limit)),
        old_prev_sample_mean=old_mean,
        prev_sample_mean=mean,
        std_dev_t=std,
        sqrt_dt=root.flatten(),
    )
    assert 5 < statistics["masked_fraction"].sum() < 32
    torch.testing.assert_close(values.mean(), expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, log_prob) for each in (values.mean(), expected)))
