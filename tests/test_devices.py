"""A device that isn't CUDA is used as it is, or the user hears that it isn't."""

import types

import pytest
import torch

from rlserve import devices
from rlserve.config import ServeConfig
from rlserve.engine.scheduler import Scheduler
from tests.diffusion.plans import plan


@pytest.mark.parametrize("kind", ["xpu", "mps"])
def test_another_accelerator_gets_a_gpus_batches(kind):
    def batch_size(kind):
        return Scheduler(ServeConfig(model="org/model"), torch.device(kind)).batch_size(plan())

    assert batch_size(kind) == batch_size("cuda") > batch_size("cpu")


def test_each_kind_is_asked_through_its_own_module(monkeypatch):
    properties = types.SimpleNamespace(name="Another GPU", total_memory=7)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda device: properties)
    xpu, mps, cpu = map(torch.device, ("xpu", "mps", "cpu"))
    assert [devices.model_name(each) for each in (xpu, mps, cpu)] == ["Another GPU", "mps", "cpu"]
    assert [devices.total_bytes(each) for each in (xpu, mps, cpu)] == [7, None, None]
    assert [devices.has_streams(each) for each in (xpu, mps, cpu)] == [True, False, False]


@pytest.mark.parametrize(("found", "warns"), [("mps", True), ("cuda", False), (None, False)])
def test_falling_back_to_the_cpu_beside_another_accelerator_is_logged(found, warns, monkeypatch, caplog):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: found and torch.device(found))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    devices.report_unused_accelerator.__wrapped__()
    assert (f"has a device of type {found}" in caplog.text) == warns
