"""The simulated GPU finds each kind of fault, in torch's own terms and when it is planted in the engine."""

import contextlib
import threading

import pytest
import torch
from accelerate import PartialState

from rlserve.engine import executor, jobs, loop
from rlserve.errors import SampleError
from tests.diffusion.zoo import options
from tests.gpu.driving import settle, trainer
from tests.gpu.simulator import simulated
from tests.local import Local


def ones(*shape):
    return torch.ones(shape or (4,), device="cuda")


def test_values_and_gradients_are_the_cpus_and_stay_on_their_device(gpu):
    layer, x = torch.nn.Linear(4, 3), torch.rand(2, 4)
    layer(x).square().sum().backward()
    expected, layer.weight.grad = layer.weight.grad, None
    y = layer.cuda()(x.cuda())
    y.cpu().square().sum().backward()
    assert y.is_cuda and layer.weight.grad.device == torch.device("cuda", 0)
    assert torch.equal(layer.weight.grad.cpu(), expected)
    assert torch.zeros_like(y).is_cuda and y.new_tensor([1]).is_cuda and torch.zeros_like(y, device="cpu").is_cpu
    assert (y * torch.tensor(2.0))[torch.tensor([1])].is_cuda  # a single number and an index may be on the host
    with pytest.raises(TypeError, match="to numpy"):
        y.detach().numpy()


@pytest.mark.parametrize(
    "mix",
    [
        lambda: ones() + torch.ones(4),
        lambda: torch.stack([ones().sum(), torch.tensor(1.0)]),
        lambda: torch.ones(4)[ones().long()],
        lambda: torch.tensor(1.0).add_(ones().sum()),
        lambda: torch.randn(4, device="cuda", generator=torch.Generator()),
    ],
)
def test_it_finds_mixed_devices(gpu, mix):
    with pytest.raises(RuntimeError, match="same device"):
        mix()
    assert gpu.take_faults() == {"mixed devices"}


@pytest.mark.parametrize(
    ("waits", "records", "faults"),
    [(1, 1, set()), (0, 1, {"a race between streams"}), (1, 0, {"memory freed while another stream uses it"})],
)
def test_it_finds_races_between_streams(gpu, waits, records, faults):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        x = ones()
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    if records:
        x.record_stream(torch.cuda.current_stream())
    x.sum()
    del x
    assert gpu.take_faults() == faults


@pytest.mark.parametrize("read", [torch.Tensor.tolist, torch.Tensor.numpy, torch.sum])
def test_it_finds_a_copy_that_is_read_too_early(gpu, read):
    copy = ones().to("cpu", non_blocking=True)
    read(copy)
    assert gpu.take_faults() == {"a copy read too early"}
    torch.cuda.synchronize()
    read(copy)


def test_it_finds_a_copy_whose_source_is_overwritten(gpu):
    source = torch.ones(4, pin_memory=True)
    source.to("cuda", non_blocking=True)
    source.zero_()
    assert gpu.take_faults() == {"a copy's source overwritten too early"}


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x[0]),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x.nonzero(),
        lambda x: x.copy_(torch.ones(4)),
        lambda x: torch.tensor([1.0], device="cuda"),
    ],
)
def test_it_knows_what_makes_the_host_wait(gpu, wait):
    x = ones()
    torch.cuda.set_sync_debug_mode("error")
    (x[1:] * 2).sum() + torch.ones(1).pin_memory().to("cuda", non_blocking=True)
    with pytest.raises(RuntimeError, match="synchronizing"):
        wait(x)


def test_a_graph_repeats_kernels_on_memory_that_it_does_not_own(gpu):
    x, factor, graph = ones(), [2], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x * factor[0]
    factor[0] = 5
    x.fill_(3)
    graph.replay()
    assert y.tolist() == [6] * 4 and not gpu.faults
    del x
    graph.replay()
    assert gpu.take_faults() == {"a replay on freed memory"}


def _keeps_noise_on_the_host(patch):
    patch.setattr(jobs, "upload", lambda tensor, device: tensor)


def _decodes_without_waiting(patch):
    run = loop.Decoder._run
    patch.setattr(loop.Decoder, "_run", lambda self, batch, ready: run(self, batch, torch.cuda.Event()))


def _uploads_timesteps_from_pageable_memory(patch):
    patch.setattr(executor, "upload", torch.Tensor.to)


def _keeps_prompts_during_sleep(patch):
    patch.setattr(executor.FamilyExecutor, "_clear_caches", lambda self: None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "fault"),
    [
        (_keeps_noise_on_the_host, "mixed devices"),
        (_decodes_without_waiting, "a race between streams"),
        (_uploads_timesteps_from_pageable_memory, "a host sync in the denoising loop"),
        (_keeps_prompts_during_sleep, "memory held during sleep"),
    ],
)
def test_it_finds_a_fault_in_the_engine(gpu, sd3, monkeypatch, plant, fault):
    plant(monkeypatch)
    with Local(sd3, "cuda") as local:
        with contextlib.suppress(SampleError):
            local.rollout("a", lora=trainer(sd3), **options("sd3", guided=False, steps=2))
        settle(local)
        local.engine.sleep()
    assert fault in gpu.take_faults()


@pytest.mark.xfail(strict=True, raises=pytest.fail.Exception, reason="it shows that a fault fails a test")
def test_a_fault_fails_the_test_though_nothing_is_raised(gpu):
    ones().to("cpu", non_blocking=True).tolist()


def test_it_leaves_the_process_as_it_was():
    def state():
        owners = torch, torch._C, torch.cuda, torch.autograd, torch.Tensor, torch.autocast, threading.Thread
        attributes = [dict(vars(each)) for each in (*owners, PartialState)]
        modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
        return attributes, dict(PartialState._shared_state), modes

    before = state()
    with pytest.raises(ZeroDivisionError), simulated():
        assert PartialState().device.type == "cuda" and ones().is_cuda
        raise ZeroDivisionError
    assert state() == before
