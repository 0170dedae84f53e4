"""Swapping adapters by digest: nothing drifts, nothing is half applied, and nothing is left behind."""

from __future__ import annotations

import copy
import gc
import threading
import weakref

import pytest
import torch
from torch import nn

from rlserve.errors import AdapterError, BusyError, InvalidRequestError, TooLargeError
from rlserve.lora import Adapter, DiffusionLoRAManager, staging
from rlserve.lora import branch as layers
from rlserve.lora.branch import Site
from rlserve.lora.formats import read_adapter
from rlserve.weights.value import Branches
from tests import toys
from tests.lora.applied import assert_close, denoiser, run, trained

OTHER = {"targets": ["to_q", "net.2", "proj_out"], "rank": 6, "seed": 1}


def size_of(model, adapter) -> int:
    manager = DiffusionLoRAManager(copy.deepcopy(model))
    manager.cache.put(adapter)
    manager.activate([(adapter, 1.0)])
    return manager.device_bytes


def test_a_thousand_swaps_in_bf16_leave_no_trace():
    model = denoiser(dtype=torch.bfloat16)
    (a, a_peft), (b, b_peft) = trained(model), trained(model, **OTHER, use_dora=True)
    names, weights = list(dict(model.named_modules())), {key: one.clone() for key, one in model.state_dict().items()}
    base, expected = run(model), [run(a_peft), run(b_peft)]
    manager = DiffusionLoRAManager(model, max_cached_adapters=2)
    manager.cache.put(a)
    for swap in range(1001):
        manager.activate([((a, b)[swap % 2], 1.0)])
        if swap < 3 or swap > 997:
            assert torch.equal(run(model), expected[swap % 2])
    assert list(dict(model.named_modules())) == names
    torch.testing.assert_close(dict(model.state_dict()), weights, atol=0, rtol=0)
    manager.activate([None])
    assert torch.equal(run(model), base)


def test_a_denoiser_under_two_names_is_bound_once():
    model = denoiser()
    adapter, reference = trained(model)
    DiffusionLoRAManager(nn.ModuleDict({"dit": model, "transformer": model, "unet": model})).activate([(adapter, 1.0)])
    assert_close(run(model), run(reference))


@pytest.mark.parametrize("tight", [False, True])
@pytest.mark.parametrize(("owner", "method"), [(Site, "attach"), (staging, "Branch"), (staging, "_on_host")])
def test_an_exception_at_layer_k_keeps_the_old_adapter(monkeypatch, owner, method, tight):
    model = denoiser()
    (old, _), (new, new_peft) = trained(model), trained(model, **OTHER)
    budget = max(size_of(model, old), size_of(model, new)) if tight else None
    manager = DiffusionLoRAManager(model, max_device_bytes=budget)
    manager.activate([(old, 1.0)])
    before, real, calls = run(model), getattr(owner, method), iter(range(1000))

    def failing(*args):
        if next(calls) == 2:
            raise MemoryError
        return real(*args)

    monkeypatch.setattr(owner, method, failing)
    with pytest.raises(MemoryError):
        manager.activate([(new, 1.0)])
    assert torch.equal(run(model), before)
    manager.activate([(new, 1.0)])
    assert_close(run(model), run(new_peft))


def test_what_cannot_be_applied_changes_nothing():
    model = denoiser()
    adapter, reference = trained(model)
    foreign, _ = trained(denoiser("unet"))
    manager = DiffusionLoRAManager(model)
    manager.cache.put(adapter)
    manager.activate([(adapter, 1.0)])
    with pytest.raises(AdapterError, match="attentions"):
        manager.cache.put(foreign)
    with pytest.raises(AdapterError, match="attentions"):
        manager.activate([(foreign, 1.0)])
    with pytest.raises(InvalidRequestError, match="finite"):
        manager.activate([(adapter, float("nan"))])
    assert manager.cache.digests() == [adapter.digest]
    assert_close(run(model), run(reference))


def test_the_device_budget_evicts_and_restages():
    model = denoiser()
    pairs = [trained(model, seed=seed) for seed in range(3)]
    adapters = [adapter for adapter, _ in pairs]
    budget = 2 * size_of(model, adapters[0])
    large, _ = trained(model, rank=32)
    manager = DiffusionLoRAManager(model, max_cached_adapters=3, max_device_bytes=budget)
    for adapter, reference in pairs * 2:
        manager.cache.put(adapter)
        manager.activate([(adapter, 1.0)])
        assert 0 < manager.device_bytes <= budget
        assert_close(run(model), run(reference))
    assert manager.can_mix(adapters[:2] * 2)
    assert not manager.can_mix(adapters)
    with pytest.raises(BusyError):
        manager.activate([(adapter, 1.0) for adapter in adapters])
    with pytest.raises(TooLargeError):
        manager.cache.put(large)


def test_discard_frees_even_the_last_active_adapter_and_spares_the_rest_of_its_batch():
    model = denoiser()
    (gone, _), (kept, kept_peft) = trained(model), trained(model, **OTHER)
    memory = bytearray(gone.branches.buffer.numpy())
    array = torch.frombuffer(memory, dtype=torch.uint8).numpy()
    gone = Adapter(Branches(gone.layers, torch.from_numpy(array)))
    manager = DiffusionLoRAManager(model, max_cached_adapters=2, max_device_bytes=2**30)
    manager.cache.put(gone)
    manager.cache.put(kept)
    manager.activate([(gone, 1.0), (kept, 1.0)])
    run(model)
    watched, digest, before = [weakref.ref(gone), weakref.ref(array)], gone.digest, manager.device_bytes
    del gone, array
    gc.disable()  # by reference counts alone, since the collector doesn't see device memory run out
    try:
        manager.cache.discard(digest)
        assert [reference() for reference in watched] == [None, None]
    finally:
        gc.enable()
    assert 0 < manager.device_bytes < before
    assert_close(run(model)[1], run(kept_peft)[1])


@pytest.mark.slow
def test_offload_holds_nothing_until_the_next_activate():
    model = denoiser()
    adapter, reference = trained(model, use_dora=True)
    manager = DiffusionLoRAManager(model)
    manager.cache.put(adapter)
    manager.activate([(adapter, 1.0)])
    manager.offload()
    assert manager.device_bytes == 0
    manager.activate([(adapter, 1.0)])
    assert_close(run(model), run(reference))


@pytest.mark.slow
def test_a_loader_thread_never_disturbs_the_running_adapter():
    model = denoiser()
    pairs = [trained(model, seed=seed) for seed in range(3)]
    expected = [run(reference) for _, reference in pairs]
    manager, done = DiffusionLoRAManager(model, max_cached_adapters=2), threading.Event()

    def churn():
        while not done.wait(0.001):
            for adapter, _ in pairs:
                manager.cache.put(adapter)
                manager.cache.discard(adapter.digest)

    loader = threading.Thread(target=churn)
    loader.start()
    try:
        for step in range(30):
            adapter = pairs[step // 2 % 3][0]
            manager.cache.put(adapter, acquire=True)
            manager.activate([(adapter, 1.0)])
            assert_close(run(model), expected[step // 2 % 3])
            manager.cache.release(adapter.digest)
        assert loader.is_alive()
    finally:
        done.set()
        loader.join()


@pytest.mark.slow
@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize(("family", "targets"), [("sd3", "all-linear"), ("unet", ["conv1", "conv_shortcut", "to_k"])])
def test_a_policy_runs_on_top_of_a_fused_adapter(family, targets, dora):
    model = denoiser(family)
    distilled, reference = trained(model, 0.8, targets=targets, use_dora=dora)
    merged = reference.merge_and_unload()
    policy, policy_peft = trained(merged, seed=1, use_dora=dora)
    if family == "sd3":
        model.fuse_qkv_projections()
    manager = DiffusionLoRAManager(model)
    manager.fuse(distilled, 0.8)
    assert_close(run(model), run(merged))
    manager.activate([(policy, 1.0)])
    assert_close(run(model), run(policy_peft))


@pytest.mark.parametrize("lora_dtype", [None, torch.bfloat16])
def test_the_staging_buffer_holds_what_the_host_computes_with(lora_dtype):
    model = denoiser()
    adapter, _ = trained(model, rank=3, use_dora=True)
    places, nbytes = staging._lay_out(adapter.layers, lora_dtype)
    buffer = staging._pack(adapter.branches, places, nbytes, pin=False)
    for own, staged in places:
        view = staged.view(buffer)
        assert torch.equal(view, adapter.branches.tensor(own).to(lora_dtype or torch.float32))
        assert (view.data_ptr() - buffer.data_ptr()) % staging.DEVICE_ALIGNMENT == 0
    elsewhere = staging.StagedAdapter(adapter, layers.ModelSites(model), lora_dtype, torch.device("meta"), False)
    assert elsewhere.nbytes == len(buffer)
    assert [one.b.shape for one in elsewhere.weights.values()] == [one.b.shape for one in adapter.layers]


@pytest.mark.cuda
@pytest.mark.parametrize("dora", [False, True])
def test_on_cuda_a_swap_matches_peft_and_never_synchronises(dora):
    model = denoiser(dtype=torch.bfloat16).cuda()
    adapter, reference = trained(model, use_dora=dora)
    layer, x = model.transformer_blocks[0].attn.to_q, torch.ones(2, 32, dtype=torch.bfloat16, device="cuda")
    manager = DiffusionLoRAManager(model, exact=True)
    manager.cache.put(adapter)
    torch.cuda.set_sync_debug_mode("error")
    try:
        manager.activate([(adapter, 1.0)])
        layer(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(run(model), run(reference))


@pytest.mark.cuda(real="it tests the Triton kernel against cuBLAS")
@pytest.mark.parametrize("rank", [4, 16, 32, 48, 64, 100, 128])
@pytest.mark.parametrize(
    ("base", "own", "autocast"),
    [(torch.bfloat16, False, False), (torch.float16, False, False), *((torch.bfloat16, True, on) for on in (0, 1))],
)
def test_on_cuda_the_kernel_rounds_as_peft_does(base, own, autocast, rank):
    """`own` keeps the adapter in fp32. The sizes are large enough for the kernel, and fill none of its tiles."""
    torch.manual_seed(0)
    layers._kernel.cache_clear()
    model = torch.nn.ModuleDict({name: torch.nn.Linear(520, 1000) for name in ("to_q", "to_k", "to_out")}).to(
        "cuda", base
    )
    reference = toys.add_lora(copy.deepcopy(model), rank=rank, alpha=1.7 * rank, targets=list(model))
    reference = reference if own else reference.to(base)
    DiffusionLoRAManager(model).activate([(read_adapter(reference), 1.0)])
    x = torch.randn(3, 3100, 520, device="cuda", dtype=base)[:, :3001]
    with torch.no_grad(), torch.autocast("cuda", base, enabled=bool(autocast)):
        for name in model:
            assert torch.equal(model[name](x), getattr(reference, name)(x)), name
    assert bool(layers._kernel.cache_info().currsize) == (rank % 16 == 0)
    assert layers._kernel()


@pytest.mark.cuda
def test_on_cuda_offload_returns_the_memory():
    model = denoiser().cuda()
    adapter, reference = trained(model)
    expected, manager = run(reference).cpu(), DiffusionLoRAManager(model)
    before = torch.cuda.memory_allocated()
    manager.activate([(adapter, 1.0)])
    assert torch.cuda.memory_allocated() > before
    manager.offload()
    assert torch.cuda.memory_allocated() == before
    model.cpu().cuda()
    manager.activate([(adapter, 1.0)])
    assert_close(run(model).cpu(), expected)
