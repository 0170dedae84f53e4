"""An adapter's saved modules, biases and trained base tensors, held to what PEFT and diffusers make of them."""

import copy
import functools

import peft
import pytest
import torch
from peft import LoKrConfig, LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file

from rlserve.cli import main
from rlserve.errors import AdapterError, TooLargeError
from rlserve.lora.formats import export_adapter, peft_files, read_adapter, write_peft
from tests import toys
from tests.lora.applied import run
from tests.lora.reading import UNFROZEN, denoiser, table, trained
from tests.lora.uploads import read_upload

pytestmark = pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")  # the other denoiser's
OPTIONS = {
    "saved modules": {"modules_to_save": ["proj_out", "norm_out", "pos_embed"]},
    "a saved module that is targeted too": {"modules_to_save": ["transformer_blocks.0.attn"]},
    "all biases": {"bias": "all"},
    "the adapted layers' biases": {"bias": "lora_only"},
    "saved modules and all biases": {"modules_to_save": ["proj_out", "norm_out"], "bias": "all"},
}
built = functools.cache(toys.pipeline)


def in_peft(adapter, folder):
    write_peft(adapter, folder)
    return PeftModel.from_pretrained(denoiser(), folder)


@pytest.mark.parametrize("case", OPTIONS)
def test_a_model_and_what_peft_saves_of_it_are_one_adapter(case, tmp_path):
    model = trained(**OPTIONS[case])
    adapter = read_adapter(model, table=table())
    model.save_pretrained(tmp_path)
    if case == "the adapted layers' biases" and not any("bias" in key for key in get_peft_model_state_dict(model)):
        with pytest.raises(AdapterError, match=r"lora_only.*missing"):  # older versions of PEFT lose them
            read_adapter(tmp_path, table=table())
        return
    files = [(tmp_path / name).read_bytes() for name in (peft.utils.SAFETENSORS_WEIGHTS_NAME, peft.utils.CONFIG_NAME)]
    for other in (
        read_adapter(tmp_path),
        read_adapter(tmp_path, table=table()),
        read_adapter(get_peft_model_state_dict(model), config=model.peft_config, table=table()),
        read_upload(*files, table=table()),
        read_adapter({"transformer": tmp_path}, table=table()),
        read_adapter(torch.compile(model, backend="eager")),
    ):
        assert other.whole.shapes == adapter.whole.shapes
        assert other.digest == adapter.digest


@pytest.mark.slow
@pytest.mark.parametrize("options", [*OPTIONS.values(), {"unfrozen": UNFROZEN}], ids=[*OPTIONS, "unfrozen weights"])
def test_a_written_folder_reads_back_and_gives_peft_the_same_outputs(options, tmp_path):
    model = trained(**options)
    adapter = read_adapter(model)
    opened = in_peft(adapter, tmp_path)
    assert torch.equal(run(opened), run(model))
    for other in read_adapter(tmp_path), read_upload(*peft_files(adapter), table=table()), read_adapter(opened):
        assert other.digest == adapter.digest


def test_a_folder_that_peft_saved_again_without_them_is_refused(tmp_path):
    in_peft(read_adapter(trained(unfrozen=UNFROZEN)), tmp_path / "ours").save_pretrained(tmp_path / "again")
    with pytest.raises(AdapterError, match=r"missing: proj_out\.weight"):
        read_adapter(tmp_path / "again")


def test_the_trainable_parameters_as_a_state_dict_keep_their_dtypes(tmp_path):
    model = trained(modules_to_save=["norm_out"], unfrozen=UNFROZEN, rank=3).to(torch.bfloat16)
    model.proj_out.double()
    adapter = read_adapter(model)
    state = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    assert read_adapter(state, config=model.peft_config, table=table()).digest == adapter.digest
    write_peft(adapter, tmp_path)
    assert read_adapter(tmp_path).digest == adapter.digest
    stored = load_file(tmp_path / "adapter_model.safetensors")
    torch.testing.assert_close(stored["base_model.model.proj_out.weight"], model.proj_out.weight.data, atol=0, rtol=0)


def test_each_adapter_has_its_own_saved_modules(tmp_path):
    model = trained(modules_to_save=["proj_out"])
    model.add_adapter("other", LoraConfig(r=2, target_modules=["to_k"], modules_to_save=["proj_out", "norm_out"]))
    model.save_pretrained(tmp_path)
    state = {name: weight for name, weight in model.named_parameters() if ".default." in name or ".other." in name}
    for name, count in ("default", 2), ("other", 4):
        adapter = read_adapter(model, adapter_name=name)
        whole = dict(adapter.whole.tensors())
        assert len(whole) == count
        assert torch.equal(whole["proj_out.weight"], model.proj_out.modules_to_save[name].weight)
        assert read_adapter(tmp_path, adapter_name=name).digest == adapter.digest
        assert read_adapter(state, config=model.peft_config, adapter_name=name).digest == adapter.digest


def test_lokr_carries_them_too(tmp_path):
    config = LoKrConfig(r=2, target_modules=["to_q"], modules_to_save=["proj_out"], init_weights=False)
    (model := get_peft_model(denoiser(), config)).save_pretrained(tmp_path)
    assert set(read_adapter(tmp_path).whole.shapes) == {"proj_out.weight", "proj_out.bias"}
    assert read_adapter(tmp_path).digest == read_adapter(model).digest


def test_two_denoisers_keep_their_own(tmp_path):
    pipe, wan = copy.deepcopy(built("wan-a14b")), table("wan-a14b")
    models = {
        "transformer": trained(pipe.transformer, targets=["to_q"], bias="all"),
        "transformer_2": trained(pipe.transformer_2, targets=["to_k"], modules_to_save=["proj_out"]),
    }
    adapter = read_adapter(models, table=wan)
    assert torch.equal(dict(adapter.whole.tensors())["transformer_2.proj_out.bias"], pipe.transformer_2.proj_out.bias)
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
    write_peft(adapter, tmp_path / "ours")
    for source in pipe, {name: tmp_path / name for name in models}, tmp_path / "ours":
        assert read_adapter(source, table=wan).digest == adapter.digest
    assert read_adapter(tmp_path / "ours").digest == adapter.digest


def test_what_is_incomplete_or_too_much_is_refused():
    model = trained(modules_to_save=["proj_out"], bias="all")
    state = get_peft_model_state_dict(model)
    for lost, option in ("proj_out.weight", "modules_to_save"), ("context_embedder.bias", "bias='all'"):
        rest = {key: tensor for key, tensor in state.items() if not key.endswith(lost)}
        with pytest.raises(AdapterError, match=f"{option}.*missing: {lost}"):
            read_adapter(rest, config=model.peft_config, table=table())
    for known in table(), None:
        with pytest.raises(AdapterError, match=r"base weights are here.*full=True"):
            read_adapter(model.state_dict(), config=model.peft_config, table=known)
    adapter = read_adapter(model)
    for source, config in (model, None), (state, model.peft_config), (adapter, None):
        with pytest.raises(TooLargeError, match=f"{adapter.nbytes} bytes"):
            read_adapter(source, config=config, max_bytes=adapter.nbytes - 1)
    pipe = copy.deepcopy(built("sd3"))
    toys.add_lora(pipe.text_encoder, targets=["q_proj"], modules_to_save=["text_projection"])
    with pytest.raises(AdapterError, match=r"text encoder's: text_encoder\.text_projection\.weight"):
        read_adapter(pipe)


def test_check_names_them(tmp_path, sd3, capsys):
    (model := trained(modules_to_save=["proj_out"])).save_pretrained(tmp_path)
    assert main(check := ["check", str(tmp_path), "--model", str(sd3)]) == 0
    said, nbytes = capsys.readouterr().out, sum(each.nbytes for each in get_peft_model_state_dict(model).values())
    assert "replaces proj_out.weight (1)" in said and f"{nbytes:,} bytes" in said
    trained(toys.pipeline("sd3", out_channels=8).transformer, modules_to_save=["proj_out"]).save_pretrained(tmp_path)
    assert main(check) == 1 and "proj_out.bias is [32]" in capsys.readouterr().out


@pytest.mark.parametrize("format", ["diffusers", "comfyui"])
def test_export_refuses_what_the_tool_would_leave_out(format, tmp_path):
    with pytest.raises(AdapterError, match=r"proj_out\.bias, proj_out\.weight"):
        export_adapter(read_adapter(trained(modules_to_save=["proj_out"])), table(), tmp_path / "a.safetensors", format)
    assert not list(tmp_path.iterdir())


def test_flux_norms_go_through_diffusers_and_back(tmp_path):
    norm = "transformer_blocks.0.attn.norm_q.weight"
    model = trained(denoiser("flux"), [norm], targets=["to_q"])
    adapter = read_adapter(model)
    export_adapter(adapter, table("flux"), file := tmp_path / "control.safetensors")
    pipe = copy.deepcopy(built("flux"))
    pipe.load_lora_weights(file)
    assert torch.equal(pipe.transformer.get_parameter(norm), model.base_model.model.get_parameter(norm))
    assert read_adapter(pipe).digest == read_adapter(file, table=table("flux")).digest == adapter.digest


def test_comfyui_sets_qwens_tensors(tmp_path):
    model = trained(denoiser("qwen"), targets=["to_q"], modules_to_save=["proj_out"])
    adapter = read_adapter(model)
    export_adapter(adapter, table("qwen"), file := tmp_path / "a.safetensors", "comfyui")
    assert torch.equal(load_file(file)["diffusion_model.proj_out.set_weight"], model.proj_out.weight)
    assert torch.equal(load_file(file)["diffusion_model.proj_out.bias.set_weight"], model.proj_out.bias)
    assert read_adapter(file, table=table("qwen")).digest == adapter.digest
    model.transformer_blocks[0].attn.to_q.base_layer.weight.requires_grad_(True)
    with pytest.raises(AdapterError, match="would drop the branch"):
        export_adapter(read_adapter(model), table("qwen"), file, "comfyui")
