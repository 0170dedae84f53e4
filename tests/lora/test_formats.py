"""PEFT's adapters: every option, every source and every spelling gives PEFT's update and one digest."""

from __future__ import annotations

import json
import pickle
import subprocess
import sys
import tempfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel, get_peft_model_state_dict
from safetensors.torch import load, load_file, save_file

from rlserve.cli import main
from rlserve.errors import AdapterError
from rlserve.lora.formats import peft_files, read_adapter, write_peft
from rlserve.lora.table import LayerTable
from rlserve.weights.models import adaptable_roots
from tests import toys
from tests.lora.reading import assert_updates, denoiser, peft_updates, pipeline_updates, predict, table
from tests.lora.uploads import read_upload

PREFIXES = [
    "",
    "base_model.model.",
    "transformer.",
    "base_model.model.transformer.",
    "transformer.base_model.model.",
    "unet.",
    "diffusion_model.",
    "module.base_model.model.",
    "_orig_mod.module.",
    "_fsdp_wrapped_module.base_model.model._orig_mod.",
]
WRAPPERS = ["", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module.", "_orig_mod."]
TARGETS = {
    "sd3": ["to_q", "to_k", "attn.to_out.0", "add_v_proj", "net.2", "proj_out", "pos_embed.proj", "linear"],
    "unet": ["to_q", "to_v", "conv1", "conv_shortcut", "time_emb_proj", "conv_in", "downsamplers.0.conv"],
}
PATTERNS = ["to_q", r"1\.attn\.to_.*", "^proj_out", "^to_k", "transformer_blocks.0.attn.to_k", "conv[12]", "proj"]


def respell(state, prefix, wrapper="", name=""):
    spelt = {}
    for key, tensor in reversed(state.items()):
        layer, part = key.removeprefix("base_model.model.").rsplit(".lora_", 1)
        part = part.replace(".weight", f"{name}.weight") if part.endswith(".weight") else part + name
        spelt[f"{prefix}{layer.replace('.0.', f'.0.{wrapper}')}.{wrapper}lora_{part}"] = tensor
    return spelt


@st.composite
def adapters(draw):
    kind = draw(st.sampled_from(list(TARGETS)))
    ranks, alphas = st.integers(1, 9), st.integers(1, 12) | st.floats(0.1, 12)
    names = st.lists(st.sampled_from(TARGETS[kind]), min_size=1, max_size=4, unique=True)
    return kind, {
        "targets": draw(names | st.sampled_from(["all-linear", r".*\.1\..*to_[qv]"])),
        "rank": draw(ranks),
        "alpha": draw(alphas),
        "use_rslora": draw(st.booleans()),
        "use_dora": draw(st.booleans()),
        "rank_pattern": draw(st.dictionaries(st.sampled_from(PATTERNS), ranks, max_size=2)),
        "alpha_pattern": draw(st.dictionaries(st.sampled_from(PATTERNS), alphas, max_size=3)),
    }


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The following .*_pattern keys")
@pytest.mark.parametrize("examples", [10, pytest.param(25, marks=pytest.mark.slow)])
def test_any_adapter_reads_as_peft_means_it(examples):
    spellings = map(st.sampled_from, (PREFIXES, WRAPPERS, ["", ".default", ".old"]))
    seeded = settings(max_examples=examples, derandomize=True, deadline=None, database=None)
    seeded(given(adapters(), *spellings)(assert_reads_as_peft_means_it))()


def assert_reads_as_peft_means_it(drawn, prefix, wrapper, name):
    kind, options = drawn
    model = toys.add_lora(denoiser(kind), **options)
    state = respell(get_peft_model_state_dict(model), prefix, wrapper, name)
    adapter = read_adapter(state, config=model.peft_config["default"], table=table(kind))
    assert_updates(adapter, peft_updates(model))
    assert read_adapter(model, table=table(kind)).digest == adapter.digest
    with tempfile.TemporaryDirectory() as folder:
        write_peft(adapter, folder)
        assert read_adapter(folder, table=table(kind)).digest == adapter.digest
        reopened = PeftModel.from_pretrained(denoiser(kind), folder)
    torch.testing.assert_close(predict(kind, reopened), predict(kind, model), atol=1e-5, rtol=0)


@pytest.fixture(scope="module")
def model():
    return toys.add_lora(denoiser(), rank=3, alpha=7, rank_pattern={"to_k": 2}, alpha_pattern={"to_v": 5})


@pytest.fixture
def folder(model, tmp_path):
    model.save_pretrained(tmp_path)
    return tmp_path


def test_every_source_and_spelling_has_one_digest(model, folder):
    config, state = model.peft_config["default"], get_peft_model_state_dict(model)
    weights = folder / "adapter_model.safetensors"
    with weights.open("rb") as file:
        found = [read_upload(file, (folder / "adapter_config.json").read_bytes(), table=table())]
    for max_size in (1, 1 << 30):  # an upload is spooled to disk, or in memory
        with tempfile.SpooledTemporaryFile(max_size) as file:
            file.write(weights.read_bytes())
            found += [read_upload(file, (folder / "adapter_config.json").read_bytes(), table=table())]
    found += [read_adapter(source, table=table()) for source in (model, folder, str(weights), found[0])]
    found += [read_adapter(state, config=given) for given in (config.to_dict(), model.peft_config)]
    found += [read_adapter(respell(state, p, w, ".default"), config=config) for p in PREFIXES for w in WRAPPERS]
    found += [read_upload(*peft_files(found[0]), table=table()), pickle.loads(pickle.dumps(found[1]))]
    assert len({adapter.digest for adapter in found}) == 1
    assert found[0].format == "peft" and not found[0].notes


def test_the_digest_sees_scales_names_dtypes_and_bytes():
    def digest(name="q", alpha=4, dtype=torch.float16, last=0.0):
        a, b = torch.zeros(2, 4, dtype=dtype), torch.zeros(4, 2, dtype=dtype)
        b[-1, -1] = last
        return read_adapter({f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b, f"{name}.alpha": alpha}).digest

    assert len({digest(), digest(name="k"), digest(alpha=5), digest(dtype=torch.bfloat16), digest(last=1.0)}) == 5


def test_the_digest_of_mixed_dtypes_never_changes():
    """Branches and buckets order tensors of one width differently, and stored versions depend on both orders."""
    state = {}
    for name, dtype in {"a": torch.float16, "b": torch.bfloat16, "c": torch.float32}.items():
        for index, key in enumerate([f"{name}.lora_A.weight", f"{name}.lora_B.weight", f"{name}_whole.weight"]):
            state[key] = torch.arange(index, index + 4).view(2, 2).to(dtype)
    assert read_adapter(state, config={"lora_alpha": 2}).digest == "6efbbdfe7399837390c0ff5a366a1c9f"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_from_windows_and_a_newer_peft_reads_the_same(model, folder, encoding):
    path = folder / "adapter_config.json"
    config = json.loads(path.read_text()) | {"future_config": None, "future_size": 0}
    path.write_bytes(json.dumps(config, indent=2).replace("\n", "\r\n").encode(encoding))
    adapter = read_adapter(folder, table=table())
    assert adapter.digest == read_adapter(model).digest
    assert not adapter.notes


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"layers_to_transform": [1], "layers_pattern": "resnets", "targets": ["conv1"]},
        {"layers_to_transform": 1, "layers_pattern": ["attentions"]},
        {"exclude_modules": ["attentions.1.to_q"]},
        {"exclude_modules": r"up_blocks\.0\..*", "targets": "all-linear"},
        {"init_lora_weights": "gaussian", "lora_dropout": 0.1},
    ],
)
def test_coverage_follows_peft(options, tmp_path):
    model = toys.add_lora(denoiser("unet"), **options)
    model.save_pretrained(tmp_path)
    assert_updates(read_adapter(tmp_path, table=table("unet")), peft_updates(model))


def test_a_written_folder_selects_no_layer_that_merely_ends_alike(tmp_path):
    model = toys.add_lora(denoiser("flux"), targets="proj_out")
    write_peft(read_adapter(model), tmp_path)
    assert list(peft_updates(PeftModel.from_pretrained(denoiser("flux"), tmp_path))) == ["proj_out"]
    assert len(read_adapter(tmp_path, table=table("flux")).layers) == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_tensors_arrive_bit_for_bit_and_are_copies(device):
    dtypes = {"a": torch.bfloat16, "b": torch.float32, "c": torch.float16, "d": torch.float64}
    state = {}
    for name, dtype in dtypes.items():
        state[f"{name}.lora_A.weight"] = torch.randn(5, 3).to(device, dtype).T
        state[f"{name}.lora_B.weight"] = torch.randn(7, 6).to(device, dtype)[:, ::2]
    expected = {f"base_model.model.{key}": tensor.cpu().clone() for key, tensor in state.items()}
    adapter = read_adapter(state, config={"lora_alpha": 5})
    for tensor in state.values():
        tensor.zero_()
    torch.testing.assert_close(load(peft_files(adapter)[0]), expected, atol=0, rtol=0)


def test_memory_is_reused_only_after_its_last_view_is_gone(model):
    state, config = get_peft_model_state_dict(model), model.peft_config["default"]
    view = read_adapter(state, config=config).branches.buffer[8:].numpy()
    before = view.copy()
    for _ in range(4):
        read_adapter({key: tensor + 1 for key, tensor in state.items()}, config=config)
    assert (view == before).all()


def test_overwriting_a_file_changes_the_next_read_only(model, folder):
    weights = folder / "adapter_model.safetensors"
    first = read_adapter(folder)
    with weights.open("r+b") as file:
        file.seek(-4, 2)
        file.write(bytes(4))
    assert first.digest == read_adapter(model).digest != read_adapter(folder).digest


def test_a_pipeline_gives_its_text_encoders_and_its_current_weights(tmp_path):
    pipe = toys.pipeline("sdxl")
    for module, targets, dora in [
        (pipe.unet, ["to_q", "conv1"], False),
        (pipe.text_encoder, ["q_proj"], True),
        (pipe.text_encoder_2, ["fc1", "text_projection"], False),
    ]:
        config = LoraConfig(r=2, lora_alpha=5, target_modules=targets, init_lora_weights=False, use_dora=dora)
        module.add_adapter(config, "style")
    pipe.set_adapters("style", 0.3)
    adapter = read_adapter(pipe, table=table("sdxl"))
    assert_updates(adapter, pipeline_updates(pipe))
    assert LayerTable.of(pipe) == table("sdxl")
    assert read_upload(*peft_files(adapter), table=table("sdxl")).digest == adapter.digest


def test_text_model_spellings_agree():
    def digest(path):
        state = {f"text_encoder.{path}.lora_{part}.weight": torch.ones(16, 16) for part in "AB"}
        config = {"lora_alpha": 1, "alpha_pattern": {"text_model.encoder.layers.0.self_attn.q_proj": 8}}
        adapter = read_adapter(state, config=config, table=table())
        assert adapter.layers[0].scale == 0.5
        return adapter.digest

    assert digest("text_model.encoder.layers.0.self_attn.q_proj") == digest("encoder.layers.0.self_attn.q_proj")


def test_one_of_several_adapters():
    model = toys.add_lora(denoiser())
    model.add_adapter("old", LoraConfig(r=2, lora_alpha=3, target_modules=["to_k"], init_lora_weights=False))
    old = read_adapter(model, adapter_name="old", table=table())
    assert {layer.scale for layer in old.layers} == {1.5}
    assert {layer.scale for layer in read_adapter(model).layers} == {2.0}
    state = {key: tensor for key, tensor in model.state_dict().items() if "lora_" in key}
    assert read_adapter(state, config=model.peft_config, adapter_name="old").digest == old.digest
    model.base_model.set_adapter(["default", "old"])
    for source, keywords in [(model, {}), (state, {"config": {"lora_alpha": 1}})]:
        with pytest.raises(AdapterError, match=r"default, old.*adapter_name"):
            read_adapter(source, **keywords)
    with pytest.raises(AdapterError, match="no adapter 'new'"):
        read_adapter(model, adapter_name="new")


def test_a_denoiser_under_two_names_counts_once():
    holder = torch.nn.Module()
    holder.model = holder.unet = holder.transformer = denoiser()
    assert adaptable_roots(holder) == {"": holder.model}
    layers = LayerTable.of(holder)
    model = toys.add_lora(holder.model)
    assert read_adapter(holder, table=layers).digest == read_adapter(model).digest


def test_a_table_needs_no_weights_and_crosses_json():
    layers = LayerTable.of(denoiser().to("meta"))
    assert layers.layers["pos_embed.proj"] == (32, 4, 2, 2)
    assert LayerTable.from_json(json.loads(json.dumps(layers.to_json()))) == layers
    assert (table().pipeline, table().denoiser) == ("StableDiffusion3Pipeline", "transformer")


def test_check_says_what_binds(model, folder, sd3, capsys):
    def check(path):
        return main(["check", str(path), "--model", str(sd3)]), capsys.readouterr().out

    code, said = check(folder)
    assert code == 0 and f"digest   {read_adapter(model).digest}" in said
    assert "ranks    3 (6 layers), 2 (2 layers)" in said and "layers   8 of 8 bind" in said
    weights = folder / "adapter_model.safetensors"
    save_file({key.replace("1.attn.to_q", "1.atn.to_q"): t.clone() for key, t in load_file(weights).items()}, weights)
    code, said = check(folder)
    assert code == 1 and "nearest: transformer_blocks.1.attn.to_q" in said
    code, said = check(folder / "none")
    assert code == 1 and "no adapter file" in said


LEAN = """
import sys
from rlserve.lora.formats import read_adapter, write_peft
peak = lambda: next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if line.startswith("VmHWM"))
before = peak()
adapter = read_adapter(sys.argv[1])
adapter.check_finite(), adapter.digest, write_peft(adapter, sys.argv[1])
assert not {"peft", "diffusers", "transformers", "ray"} & sys.modules.keys()
print((peak() - before) / adapter.nbytes)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_folder_costs_its_size_and_no_heavy_import(tmp_path):
    state = {f"layer{i}.lora_{part}.weight": torch.zeros(1024, 1024) for i in range(12) for part in "AB"}
    write_peft(read_adapter(state, config={"lora_alpha": 8}), tmp_path)
    growth = subprocess.run([sys.executable, "-c", LEAN, tmp_path], capture_output=True, text=True)
    assert growth.returncode == 0, growth.stderr
    assert float(growth.stdout) < 1.5
