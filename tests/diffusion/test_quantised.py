"""Checkpoints that were saved quantised, against diffusers with PEFT on the same files."""

import json
import shutil

import diffusers
import pytest
import torch
import transformers

from rlserve.cli import main
from rlserve.diffusion.loading.identity import base_checksum
from rlserve.diffusion.loading.memory import weigh
from rlserve.diffusion.loading.quantised import move, stored_tensors
from rlserve.diffusion.models import check_packages, identify_model, inspect_model
from rlserve.errors import AdapterError, ConfigError
from rlserve.lora.branch import Site
from rlserve.training.score import score
from tests import toys
from tests.diffusion.zoo import PROMPTS, levels, load, options, reference
from tests.loading import load_denoiser
from tests.local import Local
from tests.service import eventually

EXTRAS = [pytest.mark.slow, pytest.mark.extras]
FORMATS = [pytest.param(name, marks=EXTRAS) for name in ("nf4", "llm-int8", "torchao-int8")]
ON_CUDA = pytest.mark.cuda(real="the quantisers choose their kernels by the real device")
CASE = options("sd3", max_sequence_length=8)


def quantisation(name, library):
    if name == "torchao-int8":
        from torchao.quantization import Int8WeightOnlyConfig

        return library.TorchAoConfig(Int8WeightOnlyConfig(version=2))
    if name == "llm-int8":
        return library.BitsAndBytesConfig(load_in_8bit=True)
    return library.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16")


@pytest.fixture(scope="module")
def bitsandbytes_on_the_cpu():
    """bitsandbytes runs on a CPU, but diffusers loads it only onto a GPU."""
    from diffusers.quantizers.bitsandbytes import BnB4BitDiffusersQuantizer, BnB8BitDiffusersQuantizer

    with pytest.MonkeyPatch.context() as patch:
        if not torch.cuda.is_available():
            for quantiser in (BnB4BitDiffusersQuantizer, BnB8BitDiffusersQuantizer):
                patch.setattr(quantiser, "validate_environment", lambda *_, **__: None)
                patch.setattr(quantiser, "update_device_map", lambda *_: None)
        # Some CPUs get a kernel of their own, which takes no layer as small as a toy's.
        patch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False, raising=False)
        yield


@pytest.fixture(scope="module")
def saved(sd3, tmp_path_factory, bitsandbytes_on_the_cpu):
    """Gives a toy SD3 whose transformer and T5 are quantised in a format."""
    root = tmp_path_factory.mktemp("quantised")
    parts = [
        ("transformer", diffusers.SD3Transformer2DModel, diffusers),
        ("text_encoder_3", transformers.T5EncoderModel, transformers),
    ]

    def save(name):
        if not (root / name).exists():
            shutil.copytree(sd3, root / name, ignore=shutil.ignore_patterns(*(part for part, _, _ in parts)))
            for part, cls, library in parts:
                config = quantisation(name, library)
                network = cls.from_pretrained(sd3 / part, quantization_config=config, dtype=torch.bfloat16)
                network.save_pretrained(root / name / part)
        return root / name

    return save


def gap(model, batch):
    with torch.no_grad():
        scored = torch.cat([score(model, batch[i : i + 1], 0).log_prob.cpu() for i in range(len(batch))])
    return (scored - batch.log_probs[:, 0]).abs().max()


@pytest.mark.slow
@pytest.mark.extras
def test_by_default_a_sample_of_an_8_bit_denoiser_does_not_depend_on_the_others(saved):
    with Local(saved("llm-int8"), dtype="bfloat16") as local:
        for layer in local.family.denoiser.modules():
            if type(layer).__name__ == "Linear8bitLt":
                layer.state.threshold = 2.0  # a toy's activations stay below the usual 6
        together = local.rollout("a", seeds=[0, 1, 2], n=3, window=[1], images=False, **CASE)
        alone = local.rollout("a", seeds=[2], window=[1], images=False, **CASE)
    assert torch.equal(together.final_latents[2:], alone.final_latents)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_CUDA)])
@pytest.mark.parametrize("name", FORMATS)
def test_adapters_give_what_diffusers_with_peft_gives(saved, sd3, name, device):
    folder = saved(name)
    with Local(folder, device, dtype="bfloat16", deterministic=True) as local:
        assert local.manager.table == inspect_model(str(folder))[1] == inspect_model(str(sd3))[1]
        plain = local.images(PROMPTS[:1], seed=0, **CASE)
        # On a CPU, PEFT's DoRA loses an 8-bit layer's scales, so there is nothing to compare with.
        for dora in (False,) if (name, device) == ("llm-int8", "cpu") else (False, True):
            pipe = load(folder, torch.bfloat16, device)
            model = toys.add_lora(pipe.transformer, alpha=6, use_dora=dora)
            images = local.images(PROMPTS[:1], lora=model, seed=0, **CASE)
            assert levels(images, reference(pipe, PROMPTS[:1], 0, **CASE)) <= 1
            assert levels(images, plain) > 4
            batch = local.rollout(PROMPTS, lora=model, seed=0, window=[1], images=False, **CASE)
            assert gap(model, batch) == 0
            with model.disable_adapter():
                assert gap(model, batch) > 0
            assert batch.base_checksum == base_checksum(model, "bfloat16")

        eventually(lambda: local.engine.idle)
        local.engine.sleep()
        local.engine.wake()
        assert torch.equal(local.images(PROMPTS[:1], lora=model, seed=0, **CASE), images)


@pytest.mark.parametrize("name", FORMATS)
def test_a_quantised_base_is_told_from_the_plain_one_and_takes_no_fusing(saved, sd3, name, tmp_path):
    folder = str(saved(name))
    denoiser = load_denoiser(folder, torch.bfloat16)
    plain = load_denoiser(str(sd3), torch.bfloat16)
    (count, total), (plain_count, plain_total) = (base_checksum(m, "bfloat16").split(":") for m in (denoiser, plain))
    assert count == plain_count
    assert total != plain_total
    assert identify_model(folder).weights != identify_model(str(sd3)).weights

    def nbytes(weights):
        return sum(tensor.nbytes for weight in weights for tensor in stored_tensors(weight))

    scales = [layer.weight.SCB for layer in denoiser.modules() if type(layer).__name__ == "Linear8bitLt"]
    held = nbytes([*denoiser.parameters(), *denoiser.buffers(), *scales])
    assert weigh(folder, torch.bfloat16).components["transformer"] == pytest.approx(held, rel=0.05)

    layer = "transformer_blocks.0.attn.to_q"
    weight = plain.get_submodule(layer).weight.float()
    restored = Site(denoiser.get_submodule(layer)).dequantised_weight().float()  # what DoRA takes its norms from
    assert 0 < (restored - weight).norm() / weight.norm() < (0.15 if name == "nf4" else 0.01)

    toys.add_lora(plain).save_pretrained(tmp_path)
    with pytest.raises(AdapterError, match=r"can't be fused .* quantised with (torchao|bitsandbytes)"):
        Local(folder, dtype="bfloat16", lora_backend="distill", lora_path=tmp_path)


@pytest.mark.slow
@pytest.mark.extras
def test_torchao_blocks_can_be_offloaded(saved):
    model = toys.add_lora(toys.pipeline("sd3").transformer)
    states = []
    for offload in ([], ["text_encoders", "blocks"]):
        with Local(saved("torchao-int8"), dtype="bfloat16", offload=offload) as local:
            states.append(local.rollout(PROMPTS, lora=model, seed=0, window=[0, 1], images=False, **CASE).states)
    assert torch.equal(*states)


@pytest.mark.slow
@pytest.mark.extras
def test_an_8_bit_layer_leaves_nothing_behind_when_it_moves():
    from bitsandbytes.nn import Linear8bitLt

    model = torch.nn.Sequential(Linear8bitLt(8, 8, has_fp16_weights=False)).to("cpu")
    expected = model(torch.ones(1, 8))
    model[0].weight.data = model[0].weight.data.clone()  # as a move to another device does
    move(model, "cpu")
    assert model[0].state.CB.data_ptr() == model[0].weight.data_ptr()
    assert torch.equal(model(torch.ones(1, 8)), expected)


def declared(sd3, folder, **configs):
    """A copy whose configs say that networks are quantised. It will do for what reads no weights."""
    shutil.copytree(sd3, folder, dirs_exist_ok=True)
    for part, config in configs.items():
        file = folder / part / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": config}))
    return str(folder)


NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True}


def test_missing_quantisers_are_named_at_once_but_check_needs_none(sd3, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("rlserve.diffusion.loading.checkpoint.find_spec", lambda _: None)
    model = declared(sd3, tmp_path, transformer=NF4, text_encoder_3={"quant_method": "torchao"})
    for start in (check_packages, identify_model, Local):
        with pytest.raises(ConfigError, match=r"needs bitsandbytes and torchao.*'rlserve\[bitsandbytes,torchao\]'"):
            start(model)
    with pytest.raises(ConfigError, match=r"transformer .* needs bitsandbytes, .*'rlserve\[bitsandbytes\]'"):
        load_denoiser(model, torch.bfloat16)
    assert main(["check", "--model", model, "--offload", "text_encoders"]) == 0
    said = capsys.readouterr().out
    assert "transformer is quantised, so its size is approximate" in said
    assert "text_encoder_3 is quantised, in a format of unknown size" in said
    assert "of host memory" in said


def test_bitsandbytes_layers_are_not_offloaded(sd3, tmp_path):
    with pytest.raises(ConfigError, match=r"transformer .* quantised with bitsandbytes.*Drop blocks"):
        Local(declared(sd3, tmp_path, transformer=NF4), offload=["blocks"])
