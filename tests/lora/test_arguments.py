"""No reader ignores an argument: for each kind of source, each one changes the result or is refused."""

from __future__ import annotations

import inspect
import shutil
from types import SimpleNamespace

import pytest
from peft import LoraConfig, get_peft_model_state_dict

from rlserve.errors import AdapterError, RLServeError
from rlserve.lora.formats import read_adapter
from rlserve.lora.formats.locations import locate
from rlserve.lora.manager import LoRARequest, adapter_of
from rlserve.lora.table import LayerTable
from tests import toys
from tests.lora.reading import assert_updates, denoiser, peft_updates, table
from tests.lora.uploads import read_upload

OTHER_CONFIG = b'{"lora_alpha": 1}'
# One more block than the adapter's model has, so that its target_modules select a layer without tensors.
DEEPER = {"transformer_blocks.2.attn.to_q": (32, 32)}


@pytest.fixture(scope="module")
def model():
    model = toys.add_lora(denoiser())
    model.add_adapter("old", LoraConfig(r=2, lora_alpha=3, target_modules=["to_k"], init_lora_weights=False))
    return model


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    model.save_pretrained(folder := tmp_path_factory.mktemp("adapters"))
    return folder


@pytest.fixture(scope="module")
def calls(model, folder):
    """A reader and its arguments, for each kind of source."""
    weights, state = folder / "adapter_model.safetensors", get_peft_model_state_dict(model)
    sources = {
        "folder": folder,
        "file": weights,
        "model": model,
        "pipeline": SimpleNamespace(transformer=model.base_model.model),
        "Adapter": read_adapter(model),
    }
    upload = {"weights": weights.read_bytes(), "config": (folder / "adapter_config.json").read_bytes()}
    return {kind: (read_adapter, {"source": source}) for kind, source in sources.items()} | {
        "state dict": (read_adapter, {"source": state, "config": model.peft_config["default"]}),
        "upload": (read_upload, upload),
        "LoRARequest": (adapter_of, {"request": LoRARequest("a", 1, str(folder))}),
    }


def outcome(read, arguments):
    try:
        return read(**arguments).digest
    except RLServeError as error:
        return type(error)


@pytest.mark.parametrize(
    "kind", ["folder", "file", "state dict", "model", "pipeline", "Adapter", "upload", "LoRARequest"]
)
def test_each_argument_changes_the_result_or_is_refused(kind, calls):
    read, arguments = calls[kind]
    others = {"config": OTHER_CONFIG, "table": table("unet"), "partial": True, "adapter_name": "old", "max_bytes": 100}
    # The first is the source. `timeout` bounds a wait for other ranks, which test_sharded has.
    for name in set(list(inspect.signature(read).parameters)[1:]) - {"timeout"}:
        usual = arguments | {"table": table()}
        assert isinstance(outcome(read, usual), str)
        if name == "partial":
            if kind == "Adapter":  # it has no target_modules to fall short of
                continue
            usual["table"] = LayerTable(table().layers | DEEPER)
        assert outcome(read, usual | {name: others[name]}) != outcome(read, usual), name
    if read is read_adapter:
        with pytest.raises(AdapterError, match=r"'new'|adapter_name"):
            read(**arguments, adapter_name="new")
        assert outcome(read, arguments | {"adapter_name": "default"}) == outcome(read, arguments)


def test_a_name_chooses_the_subfolder_that_peft_saved(model, folder):
    old = read_adapter(folder, adapter_name="old", table=table())
    model.set_adapter("old")
    layers = {name: layer for name, layer in model.named_modules() if name.endswith("to_k")}
    expected = peft_updates(SimpleNamespace(named_modules=layers.items))
    model.set_adapter("default")
    assert_updates(old, expected)
    assert read_adapter(folder / "old", adapter_name="old").digest == old.digest
    assert {file.parent for file in locate(folder, "old")[:2]} == {folder / "old"}
    state = get_peft_model_state_dict(model, adapter_name="old")
    assert read_adapter(state, config=model.peft_config, adapter_name="old").digest == old.digest
    for name in ("new", "..", "", str(folder / "old")):
        with pytest.raises(AdapterError, match=r"no adapter .*only default, old"):
            read_adapter(folder, adapter_name=name)


def test_a_folder_without_a_default_adapter_lists_its_names(folder, tmp_path):
    shutil.copytree(folder / "old", tmp_path / "old")
    assert read_adapter(tmp_path, adapter_name="old").digest == read_adapter(folder / "old").digest
    for name in (None, "default", "new"):
        with pytest.raises(AdapterError, match="holds the adapters old"):
            read_adapter(tmp_path, adapter_name=name)


def test_the_config_of_a_request_counts_beside_any_source(folder):
    request = SimpleNamespace(lora_path=str(folder), peft_config={"lora_alpha": 1})
    assert {layer.scale for layer in adapter_of(request).layers} == {1 / 4}
    request.adapter = read_adapter(folder)
    with pytest.raises(AdapterError, match="has its own"):
        adapter_of(request)
