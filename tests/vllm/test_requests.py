"""vLLM's own request class works here, and vLLM's own readers take the folders that we write."""

from __future__ import annotations

import pytest
import torch
from peft.tuners.lora import LoraLayer
from peft.utils import get_peft_model_state_dict

from rlserve.lora import DiffusionLoRAManager
from rlserve.lora.formats import write_peft
from tests.lora.applied import assert_close, denoiser, run, trained

pytest.importorskip("vllm")

from vllm.lora import lora_model
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest


class TensorLoRARequest(LoRARequest):
    """Has the two fields that verl adds."""

    peft_config: dict | None = None
    lora_tensors: dict | None = None


def test_a_request_with_a_path(tmp_path):
    model = denoiser()
    manager, request = DiffusionLoRAManager(model), LoRARequest("policy", 7, str(tmp_path))
    for rank in (4, 2):
        _, reference = trained(model, 0.5, rank=rank)
        reference.save_pretrained(tmp_path)
        assert manager.add_adapter(request)
        manager.set_active_adapter(request, 0.5)
        assert_close(run(model), run(reference))
        manager.set_active_adapter(None)
    assert not manager.add_adapter(LoRARequest("policy", 7, str(tmp_path), load_inplace=True))
    assert manager.list_adapters() == [7]


def test_a_request_with_tensors():
    model = denoiser()
    _, reference = trained(model, use_rslora=True)
    tensors = {
        key.replace("base_model.model.", "transformer."): tensor
        for key, tensor in get_peft_model_state_dict(reference).items()
    }
    config = reference.peft_config["default"].to_dict()
    request = TensorLoRARequest("policy", 1, "placeholder", peft_config=config, lora_tensors=tensors)
    DiffusionLoRAManager(model).set_active_adapter(request)
    assert_close(run(model), run(reference))


@pytest.mark.parametrize("lora", [{}, {"use_rslora": True}, {"rank": 8, "alpha": 3}])
def test_vllm_reads_our_folders(tmp_path, monkeypatch, lora):
    adapter, reference = trained(denoiser(), **lora)
    write_peft(adapter, tmp_path / "adapter")
    folder = str(tmp_path / "adapter")
    monkeypatch.setattr(lora_model, "PIN_MEMORY", False)
    helper = PEFTHelper.from_local_dir(folder, max_position_embeddings=None)
    expected = {"to_q", "to_k", "to_v", "0"}
    loaded = lora_model.LoRAModel.from_local_checkpoint(
        folder, expected, helper, lora_model_id=1, device="cpu", dtype=torch.float32
    )

    layers = {name: layer for name, layer in reference.base_model.model.named_modules() if isinstance(layer, LoraLayer)}
    assert loaded.loras.keys() == layers.keys()
    for name, theirs in loaded.loras.items():
        assert_close(theirs.scaling * theirs.lora_b @ theirs.lora_a, layers[name].get_delta_weight("default"))
