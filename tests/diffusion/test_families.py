"""Loading models, the registry, and the traps of single families."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial

import diffusers
import pytest
import torch
import transformers
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from safetensors.torch import load_file, save_file

from rlserve.diffusion.families import family_class, registry
from rlserve.diffusion.models import inspect_model
from rlserve.errors import ConfigError, InvalidRequestError
from rlserve.lora.table import LayerTable
from tests import toys
from tests.diffusion.zoo import FAMILIES, PROMPTS, levels, load, options, reference
from tests.loading import load_denoiser, load_family
from tests.local import Local


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def assert_as_pipeline(folder, case, dtype="float32"):
    with Local(folder, dtype=dtype, deterministic=True) as local:
        images = local.images(PROMPTS, seed=1, **case)
    assert levels(images, reference(load(folder, getattr(torch, dtype)), PROMPTS, 1, **case)) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*FAMILIES, "chroma"])
def test_configs_alone_describe_the_loaded_model(kind, tmp_path, capfd):
    folder = toys.save(kind, tmp_path)
    capfd.readouterr()
    family = load_family(str(folder), torch.bfloat16, "cpu")
    trainer = load_denoiser(str(folder), torch.bfloat16)
    torch.testing.assert_close(trainer.state_dict(), family.denoiser.state_dict(), atol=0, rtol=0)
    assert not family.denoiser.training and not any(p.requires_grad for p in family.denoiser.parameters())
    for weights in folder.rglob("*.safetensors"):
        weights.unlink()
    profile, table = inspect_model(str(folder))
    assert (replace(profile, prompt_bytes=0), table) == (family.profile(), LayerTable.of(family.pipeline))
    assert capfd.readouterr() == ("", "")


def test_a_flat_folder_and_grey_images(tmp_path):
    pipe = toys.pipeline("unet", in_channels=1, out_channels=1)
    for part in (pipe.unet, pipe.scheduler):
        part.save_pretrained(tmp_path)
    pipe.save_config(tmp_path)
    assert inspect_model(str(tmp_path))[0].defaults == {"height": 16, "width": 16, "steps": 1000}
    with Local(tmp_path) as local:
        images = local.images(None, seed=0, steps=3)
    expected = pipe(1, torch.Generator().manual_seed(0), 3, "pt").images * 255
    assert levels(images, expected.round().expand(1, 3, 16, 16)) <= 1


def test_overwriting_the_folder_leaves_a_loaded_model_alone(tmp_path):
    model = load_denoiser(str(toys.save("unet", tmp_path)), torch.float32)
    (weights,) = tmp_path.rglob("*.safetensors")
    with weights.open("r+b") as file:
        file.write(bytes(weights.stat().st_size))
    torch.testing.assert_close(model.state_dict(), toys.pipeline("unet").unet.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (None, "no model_index.json"),
        ("{", "can't be loaded"),
        ('{"_class_name": "NoSuchPipeline"}', "has no pipeline NoSuchPipeline"),
        ('{"_class_name": ["own_code", "OwnPipeline"]}', "has no pipeline"),
        ('{"_class_name": "LTXPipeline"}', "not a text-to-image pipeline"),
        ('{"_class_name": "StableDiffusionImg2ImgPipeline"}', "not a text-to-image pipeline"),
        *(
            (f'{{"_class_name": "{name}Pipeline"}}', "not a text-to-image pipeline")
            for name in ("QwenImageEditInpaint", "LTXImageToVideo", "StableDiffusionAdapter", "Kandinsky", "SanaVideo")
        ),
        ('{"_class_name": "DDPMPipeline"}', "neither a transformer nor a UNet"),
    ],
)
def test_an_unsupported_model_is_one_message(tmp_path, index, message):
    if index:
        (tmp_path / "model_index.json").write_text(index)
    with pytest.raises(ConfigError, match=message):
        inspect_model(str(tmp_path))


def test_a_missing_folder(tmp_path):
    with pytest.raises(ConfigError, match="is not a folder"):
        inspect_model(str(tmp_path / "absent"))


def test_pickled_and_missing_weights_are_refused(tmp_path):
    toys.pipeline("unet").save_pretrained(tmp_path / "pickled", safe_serialization=False)
    with pytest.raises(ConfigError, match="safetensors"):
        load_family(str(tmp_path / "pickled"), torch.float32, "cpu")

    file = toys.save("sd15", tmp_path / "cut") / "text_encoder" / "model.safetensors"
    save_file({key: value.clone() for key, value in load_file(file).items() if "final_layer" not in key}, file)
    with pytest.raises(ConfigError, match=r"text_encoder .* lacks 2 weights"):
        load_family(str(tmp_path / "cut"), torch.float32, "cpu")


@pytest.mark.parametrize(
    ("part", "sharded"), [("transformer", False), ("transformer", True), ("text_encoder_2", False), ("vae", False)]
)
def test_float8_weights_are_not_loaded_without_their_scales(tmp_path, part, sharded):
    folder = toys.save("flux", tmp_path) / part
    if sharded:  # the scales are then in a shard, but not in the index
        shutil.rmtree(folder)
        toys.pipeline("flux").transformer.save_pretrained(folder, max_shard_size="50KB")
    file = min(folder.glob("*.safetensors"))
    tensors = {key: value.clone() for key, value in load_file(file).items()}
    key = next(key for key, value in tensors.items() if value.ndim > 1)
    scale = tensors[key].abs().max() / 448
    save_file(tensors | {key: (tensors[key] / scale).to(torch.float8_e4m3fn), f"{key}_scale": scale}, file)
    for load_model in (partial(load_family, device="cpu"), *[load_denoiser] * (part == "transformer")):
        with pytest.raises(ConfigError, match=rf"The {part} .* would not use: \['.*weight_scale'\]"):
            load_model(str(tmp_path), torch.float32)


@pytest.mark.slow
def test_a_text_encoder_may_be_stored_with_its_unused_head(tmp_path):
    file = toys.save("sd15", tmp_path) / "text_encoder" / "model.safetensors"
    tensors = {key: value.clone() for key, value in load_file(file).items()}
    ids = {"text_model.embeddings.position_ids": torch.arange(77)[None]}  # as in the published SD 1.5
    save_file(tensors | ids | {"text_projection.weight": torch.ones(16, 16)}, file)
    assert_as_pipeline(tmp_path, options("sd15", steps=2))


@pytest.mark.slow
def test_the_registry_imports_no_diffusers():
    code = "import sys, rlserve.diffusion.families as f; f.registry(); sys.exit('diffusers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


PLUG_IN = """
import diffusers
from rlserve.diffusion.families.sd3 import SD3

class OwnPipeline(diffusers.StableDiffusion3Pipeline):
    pass

class Own(SD3):
    pipeline_class = OwnPipeline
"""


def test_another_package_adds_a_family(tmp_path, monkeypatch, request):
    (tmp_path / "own_family.py").write_text(PLUG_IN)
    info = tmp_path / "own_family-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: own-family\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[rlserve.families]\nOwnPipeline = own_family:Own\nBad = own_family:Gone\n")
    monkeypatch.syspath_prepend(tmp_path)
    registry.cache_clear()
    request.addfinalizer(registry.cache_clear)

    folder = toys.save("sd3", tmp_path / "model")
    edit(folder / "model_index.json", _class_name="OwnPipeline")
    assert inspect_model(str(folder))[0].family == "OwnPipeline"
    with Local(folder) as local:
        batch = local.rollout(PROMPTS, seeds=[0, 1], window=[], **options("sd3"))
    assert family_class(batch.settings.family).__name__ == "Own"
    assert levels(batch.images, reference(toys.pipeline("sd3"), PROMPTS, 0, **options("sd3"))) <= 1
    with pytest.raises(ConfigError, match="own_family:Gone"):
        family_class("Bad")


def test_a_pipeline_without_a_family_refuses_what_it_cannot_do(tmp_path):
    with Local(toys.save("chroma", tmp_path)) as local:
        with pytest.raises(InvalidRequestError, match="needs a family"):
            local.rollout("a cat", **options("chroma"))
        with pytest.raises(InvalidRequestError, match="token ids need a family"):
            local.images([1, 2, 3], **options("chroma"))
        with pytest.raises(InvalidRequestError, match="can't make 18x16"):
            local.images("a cat", **options("chroma", width=18))
        with pytest.raises(InvalidRequestError, match="max_sequence_length"):
            local.images("a cat", **options("chroma", max_sequence_length=513))


def test_kontext_makes_plain_images_of_the_size_asked_for(tmp_path):
    edit(toys.save("flux", tmp_path) / "model_index.json", _class_name="FluxKontextPipeline")
    case = options("flux", width=24)
    with Local(tmp_path) as local:
        images = local.images(PROMPTS, seed=1, **case)
    assert levels(images, reference(load(tmp_path), PROMPTS, 1, max_area=16 * 24, **case)) <= 1


@pytest.mark.parametrize(
    ("kind", "ids", "message"),
    [
        ("sd3", [1, 2], r"keys \['clip', 't5'\], not one list"),
        ("sd3", {"clip": [1]}, r"keys \['clip', 't5'\]"),
        ("sd15", {"clip": [1], "t5": [1]}, r"keys \['clip'\]"),
        ("sd15", [toys.VOCABULARY], "no token id of clip"),
        ("sd15", [-1], "no token id of clip"),
        ("sd15", [], "empty"),
        ("qwen", [1] * 34, "chat template"),
    ],
)
def test_bad_token_ids(kind, ids, message):
    pipe = toys.pipeline(kind)
    with pytest.raises(InvalidRequestError, match=message):
        family_class(type(pipe).__name__)(pipe).encode(ids, 16)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "shift"), [("sd3", 1.5), ("zimage", 5.0)])
def test_flow_shift_is_the_schedulers_shift(tmp_path, kind, shift):
    pipe = load(toys.save(kind, tmp_path))
    pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, shift=shift)
    with Local(tmp_path) as local:
        images = local.images(PROMPTS, seed=1, flow_shift=shift, **options(kind))
    assert levels(images, reference(pipe, PROMPTS, 1, **options(kind))) <= 1


def test_sd3_without_t5(tmp_path):
    edit(toys.save("sd3", tmp_path) / "model_index.json", text_encoder_3=[None, None], tokenizer_3=[None, None])
    pipe = diffusers.DiffusionPipeline.from_pretrained(tmp_path, text_encoder_3=None, tokenizer_3=None)
    with Local(tmp_path) as local:
        images = local.images([PROMPTS[0], pipe.tokenizer(PROMPTS[1]).input_ids], seed=1, **options("sd3"))
    assert levels(images, reference(pipe, PROMPTS, 1, **options("sd3"))) <= 1


@pytest.mark.slow
def test_flux_schnell_has_no_guidance_scale(tmp_path):
    toys.save("flux", tmp_path, guidance_embeds=False)
    edit(tmp_path / "scheduler" / "scheduler_config.json", use_dynamic_shifting=False, shift=1.0)
    defaults = inspect_model(str(tmp_path))[0].defaults
    assert "guidance_scale" not in defaults and defaults["flow_shift"] == 1
    assert_as_pipeline(tmp_path, options("flux"))


def test_qwen_image_takes_one_step(tmp_path):
    pipe = load(toys.save("qwen", tmp_path))
    pipe.scheduler.register_to_config(shift_terminal=None)
    with Local(tmp_path) as local:
        images = local.images(PROMPTS, seed=1, **options("qwen", steps=1))
    assert levels(images, reference(pipe, PROMPTS, 1, **options("qwen", steps=1))) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sd15", "sdxl"])
def test_a_unet_with_embedded_guidance(tmp_path, kind):
    assert_as_pipeline(toys.save(kind, tmp_path, time_cond_proj_dim=8), options(kind))


@pytest.mark.slow
def test_sdxl_tells_no_negative_prompt_from_an_empty_one(tmp_path):
    pipe = load(toys.save("sdxl", tmp_path))
    empty = options("sdxl", negative_prompt="")
    assert levels(reference(pipe, PROMPTS, 1, **empty), reference(pipe, PROMPTS, 1, **options("sdxl"))) > 4
    assert_as_pipeline(tmp_path, empty)


@pytest.mark.slow
def test_sdxl_decodes_fp16_in_fp32_with_the_vaes_statistics(tmp_path):
    config = toys.save("sdxl", tmp_path) / "vae" / "config.json"
    edit(config, latents_mean=[3.0, -2.0, 0.0, 1.0], latents_std=[1e5, 2e5, 1e5, 3e5])  # past fp16's range
    assert_as_pipeline(tmp_path, options("sdxl", steps=2), "float16")


@pytest.mark.slow
@pytest.mark.parametrize("threshold", [-1.0, 1.0])
def test_the_safety_checker_blanks_plain_images_but_no_rollout(tmp_path, threshold):
    tiny = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.CLIPConfig(vision_config=tiny | {"image_size": 8, "patch_size": 4}, projection_dim=8)
    checker = StableDiffusionSafetyChecker(config)
    checker.concept_embeds_weights.fill_(threshold)
    pipe = toys.pipeline("sd15")
    pipe.register_modules(
        safety_checker=checker, feature_extractor=transformers.CLIPImageProcessor(size=8, crop_size=8)
    )
    pipe.save_pretrained(tmp_path)
    with Local(tmp_path) as local:
        assert inspect_model(str(tmp_path))[1] == local.manager.table
        images = local.images(PROMPTS, seed=1, **options("sd15"))
        assert local.rollout(PROMPTS, **options("sd15")).images.any()
    assert bool(images.any()) == (threshold > 0)
    assert levels(images, reference(pipe, PROMPTS, 1, **options("sd15"))) <= 1
