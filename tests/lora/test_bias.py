"""A bias on B, which PEFT calls `lora_bias` and distilled Wan files bring, against PEFT's own layers."""

import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict

from rlserve.lora import DiffusionLoRAManager
from rlserve.lora.formats import read_adapter, write_peft
from rlserve.training.config import TrainConfig
from rlserve.training.model import build_model, read_start
from tests import toys
from tests.lora.applied import assert_close, denoiser, run, trained
from tests.training.jobs import settings

BIASED = {"lora_bias": True, "targets": ["to_q", "to_v", "net.2", "pos_embed.proj"]}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_swap_gives_pefts_bits_at_fixed_addresses_too(dtype):
    model = denoiser(dtype=dtype)
    pairs = [trained(model, 0.7, **BIASED, seed=seed) for seed in (0, 1)]
    manager = DiffusionLoRAManager(model, exact=True)
    manager.fix_addresses()
    for adapter, reference in pairs:
        manager.activate([(adapter, 0.7)])
        assert torch.equal(run(model), run(reference))


def test_it_applies_to_fused_projections_and_can_be_merged():
    model = denoiser()
    adapter, reference = trained(model, 0.7, **BIASED)
    model.fuse_qkv_projections()
    manager = DiffusionLoRAManager(model)
    manager.activate([(adapter, 0.7)])
    assert_close(run(model), run(reference))
    manager.activate([None])
    manager.fuse(adapter, 0.7)
    assert_close(run(model), run(reference))


def test_every_source_gives_one_adapter_and_peft_opens_our_folder(tmp_path):
    adapter, reference = trained(denoiser(), **BIASED)
    reference.save_pretrained(tmp_path / "theirs")
    write_peft(adapter, tmp_path / "ours")
    state = read_adapter(get_peft_model_state_dict(reference), config=reference.peft_config)
    assert {state.digest, *(read_adapter(each).digest for each in tmp_path.iterdir())} == {adapter.digest}
    assert_close(run(PeftModel.from_pretrained(denoiser(), tmp_path / "ours")), run(reference))


@pytest.mark.slow
def test_it_applies_in_compiled_blocks():
    model = denoiser()
    adapter, reference = trained(model, **BIASED)
    manager = DiffusionLoRAManager(model, slot_rank=4)
    manager.compile(backend="aot_eager")
    manager.activate([(adapter, 1.0)])
    assert_close(run(model), run(reference))


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["under", "start_from"])
def test_a_job_builds_on_an_adapter_with_a_bias(setting, sd3, tmp_path):
    write_peft(trained(denoiser(), **BIASED)[0], tmp_path)
    config = TrainConfig(**settings(sd3) | {"lora": {setting: str(tmp_path)}})
    model, _ = build_model(config, torch.device("cpu"), read_start(config))
    reference = PeftModel.from_pretrained(toys.pipeline("sd3").transformer, tmp_path)
    assert_close(run(model), run(reference))
