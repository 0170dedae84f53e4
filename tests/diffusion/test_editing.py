"""Input images on their way through the plan, the engine and the trainer. FLUX.1 Kontext stands for any edit model."""

import subprocess
import sys

import pytest
import torch

from rlserve.config import ServeConfig, parse
from rlserve.diffusion.batch import Batch
from rlserve.diffusion.plan import make_plan
from rlserve.diffusion.request import ImageRequest, RolloutRequest, by_group
from rlserve.errors import InvalidRequestError, TooLargeError
from tests import toys
from tests.diffusion.parity import gap
from tests.diffusion.zoo import PROMPTS, adapt, levels, options, reference
from tests.toys.case import picture

SMALL = options("kontext", guided=False)
del SMALL["input_images"]
ROLLOUT = SMALL | {"window": [1], "images": False}


@pytest.fixture
def local(zoo):
    return zoo.engine("kontext")


def test_images_of_different_sizes_and_none_in_one_request(local):
    pipe = toys.pipeline("kontext")
    model = adapt(pipe)
    # The first two have the same number of tokens, in different grids.
    images = [[picture(1, 8, 16)], [picture(2, 16, 8)], [], [picture(3, 8, 16)]]
    prompts = [PROMPTS[0]] * 4
    made = local.images(prompts, input_images=images, lora=model, seeds=[5] * 4, **SMALL)
    for one, given in zip(made, images, strict=True):
        expected = reference(pipe, prompts[:1], 5, kind="kontext", input_images=[given] if given else None, **SMALL)
        assert levels(one, expected[0]) <= 1
    batch = local.rollout(prompts, input_images=images, lora=model, n=2, seed=0, **ROLLOUT)
    assert batch.latents.shape == (8, 1, 16, 16)  # the output's tokens alone
    assert gap(model, batch[[7, 2, 4, 0, 3, 6, 1, 5]]) <= 1e-5


def test_an_image_is_encoded_once_for_a_group_and_for_later_requests(local):
    encoded = []
    with local.engine.executor.family.pipeline.vae.encoder.register_forward_hook(lambda *_: encoded.append(1)):
        local.rollout(PROMPTS[0], input_images=[[picture(10)]], n=4, seed=0, **ROLLOUT)
        for seed in (1, 2):
            local.rollout(PROMPTS[0], input_images=[[picture(10)]], seed=seed, **ROLLOUT | {"steps": 4})
        assert len(encoded) == 1
        local.rollout(PROMPTS[0], input_images=[[picture(11)]], seed=1, **ROLLOUT)
        assert len(encoded) == 2


def test_one_pixel_tells_images_apart_in_every_cache(zoo):
    """With `same_noise`, a request leaves its conditioning and its first steps behind for the next."""
    local = zoo.engine("kontext", deterministic=True)
    first, second = picture(20), picture(20)
    second.putpixel((3, 3), tuple(255 - value for value in first.getpixel((3, 3))))
    case = ROLLOUT | {"seeds": [1, 2], "same_noise": True}
    cold = local.rollout(PROMPTS[0], input_images=[[second]], **case)
    other = local.rollout(PROMPTS[0], input_images=[[first]], **case)
    warm = local.rollout(PROMPTS[0], input_images=[[second]], **case)
    assert not torch.equal(other.conditioning[0]["image_latents_0"], cold.conditioning[0]["image_latents_0"])
    assert not torch.equal(other.latents, cold.latents)
    assert torch.equal(warm.final_latents, cold.final_latents)
    assert other.input_digests != cold.input_digests == warm.input_digests
    assert [len(Batch.concat([cold, each]).groups()) for each in (other, warm)] == [2, 1]


def test_a_request_for_each_group_gives_the_whole(zoo):
    local = zoo.engine("kontext", deterministic=True)
    images = [[picture(30)], [picture(31, 8, 12)], []]
    case = ROLLOUT | {"prompts": [PROMPTS[0]] * 3, "input_images": images, "n": 2, "seed": 3}
    whole = local.rollout(**case)
    plans = [make_plan(each, local.engine.profile, local.config) for each in by_group(parse(RolloutRequest, case))]
    joined = Batch.concat(local.engine.submit(plan, ()).result(60) for plan in plans)
    assert (joined.group_ids, joined.input_digests) == (whole.group_ids, whole.input_digests)
    for name in ("final_latents", "log_probs", "conditioning"):
        torch.testing.assert_close(getattr(joined, name), getattr(whole, name), atol=0, rtol=0)


def test_a_saved_tree_of_edits_is_scored_as_it_was_sampled(local, tmp_path):
    model = adapt(toys.pipeline("kontext"))
    case = ROLLOUT | {"branches": [2, 2], "window": [0, 1], "input_images": [[picture(40)], [picture(41, 8, 12)]]}
    batch = local.rollout(PROMPTS, lora=model, seed=0, **case)
    batch.save(tmp_path / "batch.safetensors")
    loaded = Batch.load(tmp_path / "batch.safetensors")
    assert (loaded.settings, loaded.input_digests) == (batch.settings, batch.input_digests)
    torch.testing.assert_close(loaded.conditioning, batch.conditioning, atol=0, rtol=0)
    assert gap(model, loaded) <= 1e-5


@pytest.mark.parametrize(
    ("changes", "limits", "error", "message"),
    [
        ({"input_images": [[picture(0)] * 2]}, {}, InvalidRequestError, "takes 1 input_images.*has 2"),
        ({"input_images": [[picture(0)]] * 3}, {}, InvalidRequestError, "3 entries; give 1, or 2"),
        ({"input_images": [[picture(0, 15, 21)]]}, {}, InvalidRequestError, "21x15.*multiples of 4, such as 20x16"),
        ({"input_images": [[picture(0, 3, 64)]], "input_size": "auto"}, {}, InvalidRequestError, "at least 4"),
        ({"input_images": [[picture(0)]]}, {"max_input_images": 0}, TooLargeError, "max_input_images is 0"),
        ({"input_images": [[picture(0, 32, 32)]]}, {"max_pixels": 1000}, TooLargeError, "in an input image"),
        ({"input_images": [[picture(0)]], "input_size": "auto"}, {"max_input_pixels": 255}, TooLargeError, "is 255"),
    ],
)
def test_bad_input_images_are_refused_before_any_work(local, changes, limits, error, message):
    request = parse(ImageRequest, SMALL | changes | {"prompts": PROMPTS})
    with pytest.raises(error, match=message):
        make_plan(request, local.engine.profile, ServeConfig(model="toy", **limits))


def test_an_image_for_a_model_that_takes_none(zoo):
    with pytest.raises(InvalidRequestError, match="FluxPipeline takes no input_images"):
        zoo.engine("flux").images(PROMPTS, input_images=[[picture(0)]], **options("flux"))


@pytest.mark.slow
def test_the_ingress_sizes_images_without_diffusers():
    code = (
        "import sys; from rlserve.diffusion.families import family_class; "
        "family_class('FluxKontextPipeline'), family_class('QwenImageEditPlusPipeline'); "
        "assert not {'diffusers', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
