"""Every folder of weights that a job writes loads where a user would load it: in diffusers, PEFT and rlserve."""

import re
import shutil

import diffusers
import pytest
import torch
from peft import PeftModel

from rlserve.errors import AdapterError
from rlserve.lora.formats import read_adapter
from rlserve.training import checkpoints
from rlserve.training.loop import train
from rlserve.weights.sources import named_tensors
from tests import toys
from tests.lora import reading
from tests.lora.reading import assert_updates, peft_updates, pipeline, table
from tests.training.jobs import job
from tests.training.local_service import serving_locally

pytestmark = pytest.mark.filterwarnings(
    "ignore:(Unexpected keyword|Found unexpected adapter keys|The following .*_pat)"
)

EXPORT = "pytorch_lora_weights.safetensors"
DENOISERS = {"sd3": ["transformer"], "wan-a14b": ["transformer", "transformer_2"]}
ROLLOUT = {"sd3": {"steps": 2}, "wan-a14b": {"steps": 4, "height": 16, "width": 16, "frames": 5}}
KINDS = ["sd3", pytest.param("wan-a14b", marks=pytest.mark.slow)]
CHECKPOINTS = {f"{parent}/step{average}" for parent in ("best", "checkpoints") for average in ("", "/ema", "/old")}


def outdone(folder):
    """So that the best checkpoint is the newest, and never the untrained one, which would load as the base model."""
    return next(((-1e9, path) for path in checkpoints.saved(folder).values()), None)


@pytest.fixture(scope="module")
def run(sd3, tmp_path_factory):
    """Runs a job that keeps every kind of output."""

    def run(kind, out, **changes):
        model = sd3 if kind == "sd3" else toys.save(kind, tmp_path_factory.mktemp("model"))
        (prompts := out.with_suffix(".txt")).write_text("a held-out fox\n")
        rollout = {"groups": 1, "n": 2, "same_noise": False} | ROLLOUT[kind]
        values = {"steps": 1, "algorithm": "nft", "rollout": rollout, "ema": {"decay": 0.5}, "grid": {"images": 1}}
        with pytest.MonkeyPatch.context() as patch, serving_locally(model, patch):
            patch.setattr(checkpoints, "best", outdone)
            train(job(model, **values | {"evaluation": {"prompts": str(prompts), "every": 1}} | changes), out)

    return run


def outputs(out):
    """Every folder with weights of any name, or with a denoiser's subfolder of them. The keys have no step."""
    folders = {file.parent for file in out.rglob("*.safetensors")}
    folders = {each.parent if each.name.startswith("transformer") else each for each in folders}
    return {re.sub(r"-\d+", "", each.relative_to(out).as_posix()): each for each in folders}


def by_diffusers(kind, folder):
    pipe = pipeline(kind)
    pipe.load_lora_weights(folder)
    updates = peft_updates(pipe.transformer)
    if kind == "wan-a14b":
        pipe.load_lora_weights(folder / "transformer_2", load_into_transformer_2=True)
        updates |= peft_updates(pipe.transformer_2, "transformer_2.")
    return updates


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_adapter_loads_at_full_strength(kind, run, tmp_path):
    run(kind, out := tmp_path / "out", nft={"decay_rate": 0.5})
    folders = outputs(out)
    assert folders.keys() == {".", "adapter", "ema", *CHECKPOINTS}
    for folder in folders.values():
        for_peft = out / "adapter" if folder == out else folder
        first = peft_updates(PeftModel.from_pretrained(pipeline(kind).transformer, for_peft))
        updates = by_diffusers(kind, folder)
        assert any(update.any() for update in first.values())
        torch.testing.assert_close({name: each for name, each in updates.items() if name in first}, first)
        torch.testing.assert_close(reading.updates(read_adapter(for_peft, table=table(kind))), updates)
    if kind == "wan-a14b":
        with pytest.raises(AdapterError, match=r"only half of the adapter.*adapter/"):
            read_adapter(out, table=table(kind))
    else:
        assert_updates(read_adapter(out, table=table(kind)), by_diffusers(kind, out))


@pytest.mark.slow
@pytest.mark.parametrize("kind", DENOISERS)
def test_all_full_weights_load_in_diffusers_and_rlserve(kind, run, tmp_path):
    run(kind, out := tmp_path / "out", full=True, nft={"decay_rate": 0.5})
    folders = outputs(out)
    assert folders.keys() == {"weights", "ema", *CHECKPOINTS}
    base = dict(named_tensors(pipeline(kind), table(kind).tensors, 60))
    for folder in folders.values():
        loaded = {name: diffusers.AutoModel.from_pretrained(str(folder), subfolder=name) for name in DENOISERS[kind]}
        theirs = dict(named_tensors(loaded, table(kind).tensors, 60))
        torch.testing.assert_close(dict(named_tensors(folder, table(kind).tensors, 60)), theirs, atol=0, rtol=0)
        assert any(not torch.equal(theirs[name], base[name]) for name in base)


@pytest.mark.slow
def test_a_run_without_files_for_diffusers_resumes_and_gets_them(run, tmp_path):
    run("sd3", out := tmp_path / "out")
    for file in [file for file in out.rglob(EXPORT) if file.parent != out]:
        file.unlink()
    shutil.rmtree(out / "ema")
    (out / "result.json").unlink()
    run("sd3", out)
    for name in ("adapter", "ema"):
        assert_updates(read_adapter(outputs(out)[name]), by_diffusers("sd3", outputs(out)[name]))


@pytest.mark.slow
def test_diffusers_fails_on_an_adapter_with_saved_modules_and_peft_loads_it(run, tmp_path):
    run("sd3", out := tmp_path / "out", lora={"targets": ["to_v"], "modules_to_save": ["proj_out"]})
    for folder in outputs(out).values():
        with pytest.raises(ValueError, match="Invalid LoRA checkpoint"):
            pipeline().load_lora_weights(folder)
    loaded = PeftModel.from_pretrained(pipeline().transformer, out / "ema")
    assert not torch.equal(loaded.proj_out.weight, pipeline().transformer.proj_out.weight)
    assert read_adapter(loaded).digest == read_adapter(out / "ema").digest
