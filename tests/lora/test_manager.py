"""vLLM-Omni's methods, with their return values, and without its stale adapters."""

from __future__ import annotations

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from peft.utils import get_peft_model_state_dict

from rlserve.errors import AdapterError, CacheFullError, InvalidRequestError
from rlserve.lora import DiffusionLoRAManager, LoRARequest
from tests.lora.applied import assert_close, denoiser, run, trained


@pytest.fixture(scope="module")
def peft():
    """Three adapters by id, each with its PEFT model."""
    return {number: trained(denoiser(), seed=number, rank=number + 1) for number in (1, 2, 3)}


@pytest.fixture
def requests(peft):
    return {number: LoRARequest(f"lora{number}", number, adapter=adapter) for number, (adapter, _) in peft.items()}


def test_add_list_pin_and_remove(requests):
    manager = DiffusionLoRAManager(denoiser(), torch.device("cpu"), torch.float32, 2)
    assert [manager.add_adapter(requests[number]) for number in (1, 2, 1, 3)] == [True, True, False, True]
    assert manager.list_adapters() == [1, 3]
    assert [manager.pin_adapter(number) for number in (1, 2, 3)] == [True, False, True]
    with pytest.raises(CacheFullError):
        manager.add_adapter(requests[2])
    assert [manager.remove_adapter(number) for number in (1, 1, 2)] == [True, False, False]
    assert manager.add_adapter(requests[2])
    assert manager.list_adapters() == [3, 2]


def test_switching_loads_evicted_adapters_again_and_removal_restores_the_base(peft, requests):
    model = denoiser()
    base, manager = run(model), DiffusionLoRAManager(model)
    for number in (1, 2, 1):
        manager.set_active_adapter(requests[number])
        assert manager.list_adapters() == [number]
        assert_close(run(model), run(peft[number][1]))
    manager.set_active_adapter(requests[1], 0.0)
    assert torch.equal(run(model), base)
    manager.set_active_adapter(requests[1])
    assert manager.remove_adapter(1)
    assert torch.equal(run(model), base)
    assert (manager.cache.values(), manager.device_bytes) == ([], 0)


@pytest.mark.parametrize(("size", "left"), [(1, [1, 3]), (2, [1, 3]), (3, [1, 2, 3])])
def test_adding_never_takes_the_active_adapter_off_the_model(peft, requests, size, left):
    model = denoiser()
    manager = DiffusionLoRAManager(model, max_cached_adapters=size)
    manager.set_active_adapter(requests[1])
    assert manager.add_adapter(requests[2])
    assert manager.add_adapter(requests[3])
    assert manager.list_adapters() == left
    assert_close(run(model), run(peft[1][1]))
    manager.set_active_adapter(None)
    assert len(manager.list_adapters()) == size


def test_a_switch_that_finds_the_cache_pinned_changes_nothing(peft, requests):
    model = denoiser()
    manager = DiffusionLoRAManager(model)
    manager.set_active_adapter(requests[1])
    manager.pin_adapter(1)
    with pytest.raises(CacheFullError):
        manager.set_active_adapter(requests[2])
    assert manager.list_adapters() == [1]
    assert_close(run(model), run(peft[1][1]))


def test_two_ids_for_the_same_weights_are_independent(peft):
    manager = DiffusionLoRAManager(denoiser())
    for number in (1, 2):
        assert manager.add_adapter(LoRARequest("same", number, adapter=peft[1][0]))
    assert manager.remove_adapter(1)
    assert manager.list_adapters() == [2]


def test_new_bytes_under_an_old_id_and_path_are_noticed(peft, tmp_path):
    model, request = denoiser(), LoRARequest("policy", 1, str(tmp_path))
    manager = DiffusionLoRAManager(model)
    peft[1][1].save_pretrained(tmp_path)
    manager.set_active_adapter(request)
    manager.pin_adapter(1)
    peft[2][1].save_pretrained(tmp_path)
    manager.set_active_adapter(request)
    assert_close(run(model), run(peft[2][1]))
    peft[3][1].save_pretrained(tmp_path)
    assert [manager.add_adapter(request), manager.add_adapter(request)] == [True, False]
    assert_close(run(model), run(peft[3][1]))

    (tmp_path / "adapter_model.safetensors").write_bytes(b"cut short")
    with pytest.raises(AdapterError):
        manager.set_active_adapter(request)
    assert_close(run(model), run(peft[3][1]))
    with pytest.raises(CacheFullError):  # the pin has followed the id
        manager.add_adapter(LoRARequest("other", 2, adapter=peft[1][0]))


def test_the_start_up_adapter_is_like_any_other(tmp_path):
    model = denoiser()
    base, (_, reference) = run(model), trained(model, -0.5)
    reference.save_pretrained(tmp_path)
    manager = DiffusionLoRAManager(model, lora_path=tmp_path, lora_scale=-0.5)
    assert_close(run(model), run(reference))
    assert manager.remove_adapter(*manager.list_adapters())
    assert torch.equal(run(model), base)


def test_tensors_sent_as_verl_does_serve_later_requests_for_their_id(peft):
    model = denoiser()
    manager = DiffusionLoRAManager(model)
    for _, reference in (peft[1], peft[2]):
        tensors, config = get_peft_model_state_dict(reference), reference.peft_config["default"].to_dict()
        assert manager.add_adapter(
            SimpleNamespace(lora_int_id=123, lora_path="placeholder", lora_tensors=tensors, peft_config=config)
        )
        manager.set_active_adapter(LoRARequest("123", 123, "placeholder"))
        assert_close(run(model), run(reference))


@pytest.mark.parametrize("fields", [("name", 0, "path"), ("name", 1)])
def test_a_request_needs_an_id_and_a_source(fields):
    with pytest.raises(InvalidRequestError):
        LoRARequest(*fields)


@pytest.mark.slow
def test_plain_models_import_neither_vllm_nor_ray():
    code = (
        "import sys, torch, rlserve.lora; rlserve.lora.DiffusionLoRAManager(torch.nn.Linear(2, 2));"
        "assert not {'vllm', 'ray', 'rlserve.integrations.vllm'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
