"""A compiled model takes any adapter without compiling again."""

from __future__ import annotations

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters

from rlserve.errors import AdapterError, ConfigError, InvalidRequestError
from rlserve.lora import DiffusionLoRAManager
from tests import toys
from tests.lora.applied import assert_close, denoiser, run, trained

TARGETS = [toys.ATTENTION, "all-linear", ["to_v", "add_k_proj", "proj_out"]]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def compiled(model):
    counter = CompileCounter()
    manager = DiffusionLoRAManager(model, slot_rank=8)
    manager.compile(backend=counter)
    return manager, counter


@pytest.mark.slow
def test_twenty_swaps_cause_no_recompilation_and_no_graph_break():
    model, plain = (toys.pipeline("sd3", num_layers=4).transformer for _ in range(2))
    manager, counter = compiled(model)
    assert_close(run(model), run(plain))
    assert counter.frame_count == 2  # three blocks share one graph; the last is built differently
    for swap in range(20):
        scale = (1.0, 0.5, -1.0)[swap // 7]
        lora = {"rank": 1 + swap % 8, "alpha": 1 + swap / 3, "targets": TARGETS[swap % 3], "use_dora": swap % 5 == 4}
        adapter, reference = trained(plain, scale, seed=swap, **lora)
        with torch.inference_mode(swap % 2 == 0):
            manager.activate([(adapter, scale)])
        assert_close(run(model), run(reference))
        if swap == 10:
            manager.offload()
    manager.activate([None])
    assert_close(run(model), run(plain))
    assert counter.frame_count == 2
    assert not counters["graph_break"]
    assert list(model.state_dict()) == list(plain.state_dict())


@pytest.mark.slow
def test_fused_projections_have_room_for_every_part():
    model = denoiser()
    adapter, reference = trained(model, rank=8, alpha_pattern={"to_k": 2})
    model.fuse_qkv_projections()
    compiled(model)[0].activate([(adapter, 1.0)])
    assert_close(run(model), run(reference))


@pytest.mark.slow
def test_branches_take_the_adapters_dtype():
    model = denoiser(dtype=torch.bfloat16)
    adapter, reference = trained(model)
    compiled(model)[0].activate([(adapter, 1.0)])
    assert torch.equal(run(model), run(reference))


@pytest.mark.slow
def test_a_refused_or_failed_swap_keeps_the_old_adapter(monkeypatch):
    model = denoiser()
    (old, reference), (new, _), (wide, _) = trained(model), trained(model, seed=1), trained(model, rank=9)
    manager, _ = compiled(model)
    manager.activate([(old, 1.0)])
    with pytest.raises(AdapterError, match="max_lora_rank"):
        manager.activate([(wide, 1.0)])
    assert not manager.can_mix(manager.cache.values())
    assert not manager.can_mix([old, new])
    with pytest.raises(InvalidRequestError):
        manager.activate([(new, 1.0), None])

    manager.fix_addresses()
    copy, calls = torch._foreach_copy_, iter(range(1000))

    def failing(targets, sources):
        if next(calls) == 0:
            copy(targets[:8], sources[:8])
            raise MemoryError
        copy(targets, sources)

    monkeypatch.setattr(torch, "_foreach_copy_", failing)
    with pytest.raises(MemoryError):
        manager.activate([(new, 1.0)])
    assert_close(run(model), run(reference))


def test_compiling_needs_a_rank_and_repeated_blocks():
    with pytest.raises(ConfigError, match="max_lora_rank"):
        DiffusionLoRAManager(denoiser()).compile()
    with pytest.raises(ConfigError, match="repeated blocks"):
        compiled(denoiser("unet"))
