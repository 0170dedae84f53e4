"""Which files of a model are loaded, from a folder or from the Hub, and how two models are told apart."""

import shutil

import diffusers
import pytest
import torch
from huggingface_hub import constants

from rlserve.diffusion.loading.identity import base_checksum
from rlserve.diffusion.loading.model_files import downloaded_bytes
from rlserve.diffusion.models import identify_model, inspect_model, resolve_revision
from rlserve.errors import ConfigError
from tests import toys
from tests.hub import REPO
from tests.loading import load_denoiser, load_family


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), atol=0, rtol=0)


def tuned(kind, part="unet"):
    """Another checkpoint of the same shapes, which differs in one number."""
    pipe = toys.pipeline(kind)
    list(getattr(pipe, part).parameters())[3].data.view(-1)[-1] += 0.5
    return pipe


@pytest.mark.slow
@pytest.mark.parametrize("max_shard_size", ["1GB", "20KB"])
def test_a_checkpoint_with_only_fp16_files(tmp_path, max_shard_size):
    pipe = toys.pipeline("sd15").to(torch.float16)
    pipe.save_pretrained(tmp_path, variant="fp16", max_shard_size=max_shard_size)
    loaded = load_family(str(tmp_path), torch.float16, "cpu").pipeline
    for part in ("unet", "vae", "text_encoder"):
        assert_same_weights(getattr(loaded, part), getattr(pipe, part))
    assert identify_model(str(tmp_path)).variant == "fp16"


@pytest.mark.slow
def test_variant_chooses_among_the_files_as_diffusers_does(tmp_path):
    toys.save("sd15", tmp_path)
    tuned("sd15").unet.save_pretrained(tmp_path / "unet", variant="ema")
    expected = diffusers.DiffusionPipeline.from_pretrained(tmp_path, variant="ema")
    assert_same_weights(load_family(str(tmp_path), torch.float32, "cpu", variant="ema").denoiser, expected.unet)
    assert_same_weights(load_denoiser(str(tmp_path), torch.float32), toys.pipeline("sd15").unet)
    assert identify_model(str(tmp_path)).weights != identify_model(str(tmp_path), variant="ema").weights
    with pytest.raises(ConfigError, match="no variant 'fp61'"):
        load_denoiser(str(tmp_path), torch.float32, variant="fp61")
    with pytest.raises(ConfigError, match="revision applies to a Hub id"):
        inspect_model(str(tmp_path), "main")


@pytest.mark.slow
def test_the_identity_follows_the_tensors_and_not_their_files(tmp_path):
    first = identify_model(str(toys.save("sd15", tmp_path / "first")))
    toys.pipeline("sd15").save_pretrained(tmp_path / "sharded", max_shard_size="20KB")
    assert identify_model(str(tmp_path / "sharded")).weights == first.weights
    for part in ("unet", "vae", "text_encoder"):
        tuned("sd15", part).save_pretrained(tmp_path / part)
        assert identify_model(str(tmp_path / part)).weights != first.weights

    copy = shutil.copytree(tmp_path / "first", tmp_path / "copy")
    assert identify_model(str(copy)).configs == first.configs
    diffusers.PNDMScheduler(steps_offset=1).save_pretrained(copy / "scheduler")
    assert identify_model(str(copy)).configs != first.configs


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_trainers_checksum_passes_over_its_adapter_and_its_master_weights_dtype(dtype):
    replica = base_checksum(toys.pipeline("unet").unet.to(getattr(torch, dtype)), dtype)
    assert base_checksum(toys.add_lora(toys.pipeline("unet").unet), dtype) == replica
    assert base_checksum(tuned("unet").unet, dtype) != replica


@pytest.mark.slow
def test_a_resolved_revision_stays_when_main_moves(hub, tmp_path):
    commit = hub.push(toys.save("unet", tmp_path / "first"))
    assert resolve_revision(REPO, None) == commit
    tuned("unet").save_pretrained(tmp_path / "second")
    hub.push(tmp_path / "second")
    assert_same_weights(load_family(REPO, torch.float32, "cpu", commit).denoiser, toys.pipeline("unet").unet)
    assert_same_weights(load_denoiser(REPO, torch.float32), tuned("unet").unet)
    with pytest.raises(ConfigError, match="RevisionNotFound"):
        resolve_revision(REPO, "no-such-tag")


@pytest.fixture
def sdxl_repository(hub, tmp_path):
    """As the real one: two variants, and a VAE that the pipeline doesn't use."""
    folder = toys.save("sdxl", tmp_path / "sdxl")
    toys.pipeline("sdxl").to(torch.float16).save_pretrained(folder, variant="fp16")
    shutil.copytree(folder / "vae", folder / "vae_1_0")
    hub.push(folder)


@pytest.mark.slow
def test_only_what_is_needed_is_downloaded(hub, sdxl_repository):
    inspect_model(REPO)
    assert all(name.endswith(".json") for name in hub.downloads)
    before = downloaded_bytes(REPO)
    load_denoiser(REPO, torch.float16, variant="fp16")
    unet = "unet/diffusion_pytorch_model.fp16.safetensors"
    assert [name for name in hub.downloads if not name.endswith(".json")] == [unet]
    assert downloaded_bytes(REPO) - before == len(hub.commits[hub.main][unet])
    load_family(REPO, torch.float16, "cpu", variant="fp16")
    assert all(".fp16." in name for name in hub.downloads if name.endswith(".safetensors"))
    assert not any(name.startswith("vae_1_0") for name in hub.downloads)


@pytest.mark.slow
@pytest.mark.parametrize("variant", [None, "fp16"])
def test_offline_on_a_cache_that_diffusers_filled(sdxl_repository, monkeypatch, variant):
    expected = diffusers.DiffusionPipeline.from_pretrained(REPO, variant=variant)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert inspect_model(REPO)[0].family == "StableDiffusionXLPipeline"
    assert_same_weights(load_family(REPO, torch.float32, "cpu").denoiser, expected.unet.float())
