"""What is particular to FLUX.2, on Klein, which needs no torchvision. test_conformance.py has the rest."""

import json
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from rlserve.diffusion.families.flux2 import Flux2, Flux2Klein
from rlserve.diffusion.settings import Sampling, Settings
from rlserve.errors import InvalidRequestError
from rlserve.training.score import score
from tests import toys
from tests.diffusion.zoo import PROMPTS, adapt, levels, load, options, reference
from tests.local import Local
from tests.toys.case import picture


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return toys.save("klein", tmp_path_factory.mktemp("klein"))


@pytest.fixture(scope="module")
def local(folder):
    with Local(folder, max_batch_size=8) as local:
        yield local


@pytest.fixture(scope="module")
def pipe(folder):
    return load(folder)


@pytest.mark.slow
def test_one_request_mixes_prompts_with_and_without_images(local):
    pipe, case = toys.pipeline("klein"), options("klein", steps=2)
    model = adapt(pipe)
    inputs = [[], [picture(0, 64, 70)], [picture(1, 72, 64), picture(0, 64, 70)]]
    plain = local.images([PROMPTS[0]] * 3, lora=model, input_images=inputs, seeds=[4] * 3, **case)
    for made, images in zip(plain, inputs, strict=True):
        given = {"input_images": [images]} if images else {}
        assert levels(made, reference(pipe, PROMPTS[:1], 4, **case, **given)[0]) <= 1
    assert min(levels(plain[0], plain[1]), levels(plain[1], plain[2])) > 4

    batch = local.rollout([PROMPTS[0]] * 3, lora=model, input_images=inputs, seed=0, images=False, **case)
    assert batch.final_latents.shape == (3, 4, 16)  # the output's tokens alone
    torch.testing.assert_close(score(model, batch, 0).log_prob, batch.log_probs[:, 0], atol=1e-5, rtol=0)


def test_the_first_image_gives_the_sides_that_are_left_out(local, pipe):
    case = {"steps": 1, "max_sequence_length": 8, "guidance_scale": 1.0}
    case["input_images"] = [[picture(0, 70, 83), picture(1, 64, 64)]]
    for size, shape in (({}, (64, 80)), ({"height": 16}, (16, 80))):
        images = local.images(PROMPTS[0], seed=1, **case, **size)
        assert images.shape[2:] == shape
        assert levels(images, reference(pipe, PROMPTS[:1], 1, **case, **size)) <= 1


class StopPipeline(Exception):
    pass


def pixels_given_to_the_vae(pipe, run):
    def stop(_, arguments):
        raise StopPipeline(arguments[0])

    with pipe.vae.encoder.register_forward_pre_hook(stop), pytest.raises(StopPipeline) as stopped:
        run()
    return stopped.value.args[0]


def pixels_from_the_pipeline(pipe, image):
    embeds = torch.zeros(1, 1, 48)
    return pixels_given_to_the_vae(pipe, lambda: pipe(image, prompt_embeds=embeds, guidance_scale=1))


def test_auto_shrinks_a_large_image_and_keep_does_not(pipe):
    family, image = Flux2Klein(pipe), picture(0, 1000, 1208)

    def pixels(input_size):
        chosen = Settings("", 16, 16, 1, input_size=input_size, constants=family.profile().constants)
        return pixels_given_to_the_vae(
            pipe, lambda: family.condition_on_images("", None, [image], chosen, lambda _: {})
        )

    assert torch.equal(pixels("auto"), pixels_from_the_pipeline(pipe, image))
    assert pixels("auto").shape[2:] == (928, 1120)
    assert torch.equal(pixels("keep"), pipe.image_processor.preprocess(image))


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(40, 1500), st.integers(40, 1500))
def test_sizes_are_the_pipelines_and_so_are_refusals(pipe, height, width):
    arguments = [(height, width)], Sampling("", 16, 16, 1, input_size="auto"), Flux2(pipe).profile()
    try:
        expected = pixels_from_the_pipeline(pipe, Image.new("L", (width, height))).shape[2:]
    except ValueError:
        with pytest.raises(InvalidRequestError, match=f"{width}x{height}"):
            Flux2.size_for(*arguments)
    else:
        assert Flux2.size_for(*arguments) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input_images": [[picture(0, 64, 64), picture(0, 63, 64)]]}, "64x63; FLUX.2 takes sides of at least 64"),
        ({"input_images": [[picture(0, 64, 513)]]}, "at most 8 times"),
        ({"input_images": [[picture(0, 64, 70)]], "input_size": "keep"}, "multiples of 8, such as 72x64"),
        ({"width": 20}, "multiples of 8"),
        ({"negative_prompt": "red"}, "no negative prompt"),
    ],
)
def test_bad_requests(local, changes, message):
    with pytest.raises(InvalidRequestError, match=message):
        local.images(PROMPTS, **options("klein", **changes))


@pytest.mark.slow
def test_a_distilled_klein_refuses_the_guidance_that_its_pipeline_ignores(tmp_path, pipe):
    index = toys.save("klein", tmp_path) / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"is_distilled": True}))
    with Local(tmp_path) as local:
        images = local.images(PROMPTS[:1], seed=1, **options("klein", guidance_scale=None))
        assert local.rollout(PROMPTS[:1], **options("klein", guidance_scale=None)).settings.guidance_scale == 1
        with pytest.raises(InvalidRequestError, match="distilled"):
            local.images(PROMPTS[:1], **options("klein"))
    assert levels(images, reference(load(tmp_path), PROMPTS[:1], 1, **options("klein"))) <= 1
    assert levels(images, reference(pipe, PROMPTS[:1], 1, **options("klein"))) > 4


@pytest.mark.slow
def test_the_ingress_can_import_these_families_without_diffusers():
    imports = "import sys, rlserve.diffusion.families.flux2, rlserve.diffusion.families.qwen_image_21"
    subprocess.run(
        [sys.executable, "-c", f"{imports}; assert not {{'diffusers', 'transformers'}} & {{*sys.modules}}"], check=True
    )
