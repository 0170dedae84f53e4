"""Each way in which a trainer can differ from the service gets its own name."""

import math

import pytest
import torch

import rlserve
from rlserve.diffusion.models import load_denoiser
from rlserve.errors import InvalidRequestError
from tests import toys
from tests.local import Local

OPTIONS = {"n": 4, "seed": 0, "steps": 4, "max_sequence_length": 8, "window": [0, 2]}


def trainer(sd3, dtype=torch.float32, **lora):
    return toys.add_lora(load_denoiser(str(sd3), dtype), **lora)


@pytest.fixture(scope="module")
def engine(sd3):
    with Local(sd3) as engine:
        yield engine


@pytest.fixture(scope="module")
def batch(engine, sd3):
    return engine.rollout("a fox", lora=trainer(sd3), **OPTIONS)


def test_the_same_model_agrees_at_every_step(sd3, batch):
    model = trainer(sd3)
    report = rlserve.check_parity(model, batch, batch_size=3)
    assert report and report.cause is None and list(report.gaps) == [0, 2] and report.gap <= 1e-5
    assert "step 2" in str(report)
    assert not any(layer._forward_pre_hooks for layer in model.modules())


def test_another_adapter(sd3, batch):
    report = rlserve.check_parity(trainer(sd3, seed=1), batch)
    assert not report and list(report.causes) == ["adapter"] and report.gap > 1e-5


def test_a_stale_adapter_fails_even_inside_the_tolerance(sd3, batch):
    model = trainer(sd3)
    next(each for each in model.parameters() if each.requires_grad).data += 1e-6
    report = rlserve.check_parity(model, batch)
    assert report.gap <= 1e-5 and report.cause == "adapter"


def test_an_adapter_on_one_side_only(sd3, engine, batch):
    model, base = trainer(sd3), engine.rollout("a fox", **OPTIONS)
    assert "base model" in rlserve.check_parity(model, base).causes["adapter"]
    assert "no LoRA" in rlserve.check_parity(load_denoiser(str(sd3), torch.float32), batch).causes["adapter"]
    with model.disable_adapter():
        assert "disabled" in rlserve.check_parity(model, batch).causes["adapter"]
        assert rlserve.check_parity(model, base)


def test_another_dtype(sd3, batch):
    report = rlserve.check_parity(trainer(sd3, torch.bfloat16), batch)
    assert report.cause == "dtype" and report.gap == math.inf and "bfloat16" in str(report)


def test_autocast_around_the_call_or_inside_the_model(sd3, batch):
    model = trainer(sd3)
    with torch.autocast("cpu", torch.bfloat16):
        assert list(rlserve.check_parity(model, batch).causes) == ["autocast"]
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)  # as accelerate prepares a model
    assert list(rlserve.check_parity(model, batch).causes) == ["autocast"]


def test_dropout(sd3, batch):
    assert list(rlserve.check_parity(trainer(sd3, lora_dropout=0.5).train(), batch).causes) == ["dropout"]


@pytest.mark.parametrize("branches", [None, [2, 2]])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_the_batch_shape(sd3, engine, batch_size, branches):
    model = trainer(sd3)
    batch = engine.rollout("a fox", lora=model, branches=branches, **OPTIONS)
    # A GPU picks kernels by shape. This stands in for that, since whether a CPU's rounding changes depends on the CPU.
    model.base_model.model.proj_out.register_forward_hook(lambda _, __, out: out * (1 + 0.01 * (len(out) - 8)))
    assert rlserve.check_parity(model, batch, batch_size=batch_size).cause == "batch_shape"


def test_other_base_weights(sd3, batch):
    model = trainer(sd3)
    model.base_model.model.proj_out.weight.data *= 1.1
    assert list(rlserve.check_parity(model, batch).causes) == ["base_weights"]


def test_the_same_weights_under_other_code(sd3, batch):
    model = trainer(sd3)
    model.base_model.model.proj_out.register_forward_hook(lambda _, __, out: out * 1.1)
    assert list(rlserve.check_parity(model, batch).causes) == ["model"]


def test_a_batch_without_recorded_steps_is_refused(sd3, engine):
    with pytest.raises(InvalidRequestError, match="no recorded step"):
        rlserve.check_parity(trainer(sd3), engine.rollout("a fox", **OPTIONS | {"window": []}))
