"""Whole tensors on a bare model, through the manager."""

import copy

import pytest
import torch

from rlserve.errors import AdapterError, InvalidRequestError
from rlserve.lora import DiffusionLoRAManager, LoRARequest
from rlserve.lora.formats import read_adapter
from rlserve.lora.runtime import weights_key
from rlserve.weights import packing
from tests import toys
from tests.diffusion.weights import copy_of, full, holds, tune, with_whole
from tests.lora.applied import MEMBERS, assert_close, denoiser, run, stacked, trained


def with_head(model, seed=0):
    """An adapter with `modules_to_save`, and PEFT's model."""
    reference = toys.add_lora(copy.deepcopy(model), alpha=7, seed=seed, modules_to_save=["proj_out"])
    tune(reference.base_model.model.proj_out.modules_to_save["default"], seed)
    return read_adapter(reference), reference


def test_modules_to_save_equal_pefts_and_the_base_comes_back():
    model = denoiser()
    before, manager = copy_of(model), DiffusionLoRAManager(model)
    for seed, (adapter, reference) in enumerate([with_head(model, 1), with_head(model, 2)], start=1):
        manager.set_active_adapter(LoRARequest("head", seed, adapter=adapter))
        assert_close(run(model), run(reference))
    manager.remove_adapter(2)
    assert holds(model, before) and not any(map(torch.is_tensor, manager.replacer.originals.kept.values()))


def test_fused_projections_follow_the_layers_that_they_repeat():
    model = denoiser()
    base, tuned = copy.deepcopy(model), tune(copy.deepcopy(model), 1)
    version = full(tuned)
    model.fuse_qkv_projections()
    manager = DiffusionLoRAManager(model)
    for row, reference in (((version, 1.0), tuned), (None, base)):
        manager.activate([row])
        assert_close(run(model), run(reference))


def test_only_buckets_that_differ_are_copied(monkeypatch):
    monkeypatch.setattr(packing, "BUCKET_BYTES", 4096)
    model, tuned = denoiser(), tune(denoiser(), 1)
    first, second = full(tuned), full(tune(tuned, 2, "proj_out"))
    manager, written = DiffusionLoRAManager(model), []
    manager.activate([(first, 1.0)])
    write = manager.replacer._write
    manager.replacer._write = lambda name, *rest: written.append(name) or write(name, *rest)
    manager.activate([(second, 1.0)])
    assert holds(model, tuned.state_dict()) and "proj_out.weight" in written and len(written) < 5


def test_a_swap_that_fails_midway_keeps_the_previous_weights():
    model, tuned = denoiser(), tune(denoiser(), 1)
    manager, calls = DiffusionLoRAManager(model), []
    manager.activate([(full(tuned), 1.0)])
    write = manager.replacer._write

    def failing(*args):
        write(*args)
        calls.append(0)
        if len(calls) == 5:
            raise MemoryError

    manager.replacer._write = failing
    with pytest.raises(MemoryError):
        manager.activate([(full(tune(denoiser(), 2)), 1.0)])
    assert holds(model, tuned.state_dict())


def test_samples_with_other_whole_tensors_never_share_a_batch():
    model = denoiser()
    manager, head, plain = DiffusionLoRAManager(model), with_head(model)[0], trained(model)[0]
    assert weights_key([(head, 1.0)]) != weights_key([(plain, 1.0)])
    for other in (None, (plain, 1.0)):
        with pytest.raises(InvalidRequestError, match="same whole tensors"):
            manager.activate([(head, 1.0), other])


def test_fusing_keeps_an_adapters_whole_tensors():
    model = denoiser()
    (adapter, reference), other = with_head(model), full(tune(denoiser(), 1))
    manager = DiffusionLoRAManager(model)
    manager.activate([(other, 1.0)])
    manager.fuse(adapter)
    assert holds(model, tune(denoiser(), 1).state_dict())
    manager.activate([None])
    assert_close(run(model), run(reference))


def test_whole_tensors_that_overflow_the_model_are_refused():
    adapter = with_whole(trained(denoiser())[1], {"proj_out.bias": torch.full_like(denoiser().proj_out.bias, 1e5)})
    DiffusionLoRAManager(denoiser(dtype=torch.bfloat16)).check(adapter)
    with pytest.raises(AdapterError, match=r"proj_out\.bias would overflow in the model's float16"):
        DiffusionLoRAManager(denoiser(dtype=torch.float16)).check(adapter)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "fused"), [("unet", False), ("sd3", True)])
def test_a_stack_rounds_as_peft_does_on_convolutions_and_fused_projections(kind, fused):
    model = denoiser(kind, torch.bfloat16)
    targets = {"targets": ["conv1", "to_q", "to_v"]}
    stack, reference = stacked(copy.deepcopy(model), [(lora | targets, scale) for lora, scale in MEMBERS])
    if fused:
        model.fuse_qkv_projections()
    DiffusionLoRAManager(model, exact=True).activate_stacks([tuple(stack)])
    assert torch.equal(run(model), run(reference))


def test_dora_takes_its_norms_from_the_weights_under_it():
    model, tuned = denoiser(), tune(denoiser(), 1)
    adapter, reference = trained(tuned, use_dora=True)
    manager = DiffusionLoRAManager(model)
    manager.cache.put(adapter)
    manager.activate([(adapter, 1.0)])
    run(model)
    manager.activate_stacks([((full(tuned), 1.0), (adapter, 1.0))])
    assert_close(run(model), run(reference))
