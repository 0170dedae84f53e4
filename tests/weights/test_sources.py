"""Every source of full weights gives the tensors of the plain model's state dict, in the model's order."""

import copy
import functools
import io
import json
import os

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import save, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from rlserve.errors import AdapterError
from rlserve.weights.packing import pack_full
from rlserve.weights.sources import can_read_again, locate_weights, named_tensors, uploaded_tensors
from tests import toys
from tests.lora import reading
from tests.lora.applied import assert_close, run
from tests.lora.reading import denoiser

A14B = "wan-a14b"
INDEX = "diffusion_pytorch_model.safetensors.index.json"
built = functools.cache(toys.pipeline)


def table(kind="sd3"):
    return reading.table(kind).tensors


def weight_files(path):
    return [file for found in locate_weights(path) for file in (found.index_file, *found.files) if file is not None]


def read(source, kind="sd3", **keywords):
    return {name: tensor.clone() for name, tensor in named_tensors(source, table(kind), 5, **keywords)}


def assert_same(found, expected):
    assert list(found) == list(expected)
    torch.testing.assert_close(found, dict(expected), atol=0, rtol=0)


def shards(folder):
    return sorted(folder.glob("*.safetensors"))


def uploads(files, root):
    return [(file.relative_to(root).as_posix(), io.BytesIO(file.read_bytes())) for file in files]


@pytest.fixture
def sharded(tmp_path):
    denoiser().save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(shards(tmp_path)) > 2
    return tmp_path


@pytest.mark.parametrize("kind", ["sd3", "unet"])
def test_models_dicts_and_streams(kind):
    model = denoiser(kind)
    expected = model.state_dict()
    wrapped = copy.deepcopy(model)
    blocks = wrapped.transformer_blocks if kind == "sd3" else wrapped.down_blocks
    blocks[0], blocks[1] = checkpoint_wrapper(blocks[0]), torch.compile(blocks[1], backend="eager")
    compiled = torch.compile(wrapped, backend="eager")
    trainer = nn.ModuleDict({"critic": nn.Linear(2, 1), "transformer" if kind == "sd3" else "unet": compiled})
    backwards = {f"module.{key}": tensor for key, tensor in reversed(expected.items())}
    for source in model, built(kind), compiled, compiled.state_dict(), trainer, {"transformer": model}, backwards:
        assert_same(read(source, kind), expected)
        assert can_read_again(source)
    stream = ((f"transformer.{key}", tensor) for key, tensor in expected.items())
    assert not can_read_again(stream)
    assert_same(read(stream, kind), expected)


def test_a_stream_may_reuse_its_memory():
    expected = denoiser().state_dict()
    scratch = torch.empty(max(tensor.numel() for tensor in expected.values()))
    assert_same(read((key, scratch[: t.numel()].view_as(t).copy_(t)) for key, t in expected.items()), expected)


def test_folders_files_and_uploads(tmp_path):
    model = denoiser()
    expected = model.state_dict()
    built("sd3").save_pretrained(tmp_path / "pipeline")
    model.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    model.save_pretrained(tmp_path / "v1" / "transformer", max_shard_size="100KB", variant="ema")
    save_file(expected, tmp_path / "one.safetensors")
    half = copy.deepcopy(model).half()
    half.save_pretrained(tmp_path / "shards", variant="fp16")
    for path in "pipeline", "pipeline/transformer", "shards", f"shards/{INDEX}", "v1", "one.safetensors":
        assert_same(read(tmp_path / path), expected)
    assert_same(read(tmp_path / "shards/diffusion_pytorch_model.fp16.safetensors"), half.state_dict())
    files = weight_files(tmp_path / "v1")
    assert set(files) == set((tmp_path / "v1/transformer").glob("*safetensors*"))
    assert_same(dict(uploaded_tensors(uploads(files[::-1], tmp_path), table())), expected)
    half.save_pretrained(tmp_path / "v1" / "transformer", variant="fp16")
    with pytest.raises(AdapterError, match=r"model\.ema, diffusion_pytorch_model\.fp16: give the path of one"):
        read(tmp_path / "v1")


def test_two_denoisers_are_told_apart(tmp_path):
    pipe = built(A14B)
    pipe.save_pretrained(tmp_path)
    first = pipe.transformer.state_dict()
    second = {f"transformer_2.{key}": tensor for key, tensor in pipe.transformer_2.state_dict().items()}
    models = {"transformer_2": pipe.transformer_2, "transformer": pipe.transformer}
    mixed = {"transformer": iter(first.items()), "transformer_2": tmp_path / "transformer_2"}
    for source in pipe, models, nn.ModuleDict(models), nn.ModuleDict(models).state_dict(), tmp_path, mixed:
        assert_same(read(source, A14B), first | second)
    for source in {"transformer_2": pipe.transformer_2}, {"transformer_2": tmp_path}, tmp_path / "transformer_2":
        assert_same(read(source, A14B), second)
    assert_same(dict(uploaded_tensors(uploads(weight_files(tmp_path), tmp_path), table(A14B))), first | second)
    folder = (tmp_path / "transformer_2").rename(tmp_path / "low noise")
    bare = uploads(shards(folder), folder)
    assert_same(dict(uploaded_tensors(bare, table(A14B), "transformer_2")), second)
    for source in pipe.transformer_2, first, iter(first.items()), folder:
        with pytest.raises(AdapterError, match="don't say which one"):
            read(source, A14B)
    with pytest.raises(AdapterError, match="don't say which one"):
        next(uploaded_tensors(bare, table(A14B)))
    with pytest.raises(AdapterError, match="given for transformer hold transformer_2"):
        read({"transformer": second}, A14B)


def test_an_adapter_is_refused_until_it_is_merged():
    base = denoiser()
    model = toys.add_lora(copy.deepcopy(base), modules_to_save=["proj_out"])
    model.base_model.model.proj_out.modules_to_save.default.weight.data.mul_(1.5)
    model.add_adapter("unused", LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False))
    expected = run(model)
    with pytest.raises(AdapterError, match="adapter default, unused isn't merged"):
        read(model)
    assert_same(read(model, ignore_adapters=True), base.state_dict())
    model.merge_adapter()
    base.load_state_dict(read(model))
    assert_close(run(base), expected)
    for source in model.state_dict(), model.named_parameters():
        with pytest.raises(AdapterError, match="belongs to an adapter"):
            read(source)
    model.base_model.set_adapter(["unused"])
    model.merge_adapter(["default"])
    with pytest.raises(AdapterError, match="adapter unused isn't merged"):
        read(model)


def test_a_fused_pipeline_and_an_adapted_text_encoder():
    pipe = copy.deepcopy(built("sd3"))
    pipe.transformer.add_adapter(LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False))
    pipe.transformer.fuse_lora()
    fused = read(pipe)
    pipe.transformer.unload_lora()
    assert_same(fused, pipe.transformer.state_dict())
    toys.add_lora(pipe.text_encoder, targets=["q_proj"])
    with pytest.raises(AdapterError, match="text_encoder has an adapter"):
        read(pipe)


def test_bad_sources_are_refused_before_the_first_tensor(tmp_path):
    state = denoiser().state_dict()
    denoiser().save_pretrained(tmp_path / "pickled", safe_serialization=False)
    toys.add_lora(denoiser()).save_pretrained(tmp_path / "adapter")
    (tmp_path / "empty").mkdir()
    (tmp_path / "cut.safetensors").write_bytes(save(state)[:-1])
    os.mkfifo(tmp_path / "pipe.safetensors")
    for source, message in [
        (denoiser("unet"), "don't fit the model"),
        (state | {"proj_out.weight": torch.ones(2)}, r"proj_out.weight is \[2\]"),
        (state | {"module.proj_out.bias": state["proj_out.bias"]}, "proj_out.bias twice"),
        (state | {"proj_out.bias": [1.0]}, "list, not a tensor"),
        ({1: torch.ones(1)}, "strings"),
        (denoiser().parameters(), r"\(name, tensor\) pairs, not a Parameter"),
        (None, "not NoneType"),
        ("", "empty"),
        ("a\0b", "no file or folder"),
        ("someone/model", "never downloaded"),
        (tmp_path / "pickled", "pickle"),
        (tmp_path / "adapter", "holds an adapter"),
        (tmp_path / "adapter/adapter_model.safetensors", "belongs to an adapter"),
        (tmp_path / "empty", "no safetensors file"),
        (tmp_path / "cut.safetensors", "truncated"),
        (tmp_path / "pipe.safetensors", "no file or folder"),
    ]:
        with pytest.raises(AdapterError, match=message):
            next(named_tensors(source, table(), 5))


def test_a_lost_shard_never_passes_for_frozen_tensors(sharded):
    first, second, *_ = shards(sharded)
    save_file({}, first)
    with pytest.raises(AdapterError, match="lists tensors that its shards don't hold"):
        read(sharded)
    first.unlink()
    with pytest.raises(AdapterError, match=f"{first.name}.*No such file"):
        read(sharded)
    (sharded / INDEX).unlink()
    for attempt in (
        lambda: read(sharded),
        lambda: read(second),
        lambda: next(uploaded_tensors(uploads(shards(sharded), sharded), table())),
    ):
        with pytest.raises(AdapterError, match=f"{first.name} is missing"):
            attempt()


@pytest.mark.parametrize("index", [{"weight_map": {"a": "../other.safetensors"}}, {"weight_map": {"a": 1}}, [], {}])
def test_a_bad_index(sharded, index):
    (sharded / INDEX).write_text(json.dumps(index))
    with pytest.raises(AdapterError, match=r"own folder|damaged"):
        weight_files(sharded)


@pytest.mark.parametrize("which", [0, -1], ids=["one that was read", "one still to come"])
@pytest.mark.parametrize("how", ["replaced", "truncated"])
def test_a_shard_that_changes_meanwhile(sharded, which, how):
    def changing():
        names = list(table().tensors)
        for name, tensor in named_tensors(sharded, table(), 5):
            yield name, tensor
            if name == names[-1 - which]:
                file = shards(sharded)[which]
                if how == "replaced":
                    (sharded / "new").write_bytes(file.read_bytes())
                    (sharded / "new").replace(file)
                else:
                    os.truncate(file, 100)

    with pytest.raises(AdapterError, match="changed while"):
        list(pack_full(changing(), table()))
