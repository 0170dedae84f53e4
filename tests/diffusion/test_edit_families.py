"""What is particular to FLUX.1 Kontext and Qwen-Image-Edit: how they size images, and prompts that hold them."""

from dataclasses import asdict, replace

import diffusers
import pytest
import torch
from diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus import calculate_dimensions
from hypothesis import given, settings
from hypothesis import strategies as st

from rlserve.config import ServeConfig, parse
from rlserve.diffusion.families import family_class
from rlserve.diffusion.families.qwen_edit import QwenEdit, QwenEditPlus
from rlserve.diffusion.plan import make_plan
from rlserve.diffusion.request import ImageRequest
from rlserve.diffusion.settings import Profile, Sampling, Settings
from rlserve.errors import InvalidRequestError
from tests import toys
from tests.diffusion.parity import gap
from tests.diffusion.zoo import PROMPTS, adapt, levels, options, reference
from tests.local import Local
from tests.toys.case import picture
from tests.toys.editing import qwen_edit_ids

PLUS = "qwen-edit-plus"
PROFILE = Profile(
    "QwenImageEditPlusPipeline",
    "flow",
    {"height": 1024, "width": 1024, "steps": 3, "input_size": "auto"},
    size_multiple=16,
    min_input_images=1,
    max_input_images=3,
)


def with_torchvision(test):
    return pytest.mark.slow(pytest.mark.extras(test))


@pytest.fixture(scope="module")
def plus(tmp_path_factory):
    with Local(toys.save(PLUS, tmp_path_factory.mktemp(PLUS)), dtype="float32") as local:
        yield local


def planned(profile, **request):
    return make_plan(parse(ImageRequest, {"prompts": "a cat"} | request), profile, ServeConfig(model="toy")).sampling


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.integers(40, 4000), st.integers(40, 4000)), min_size=1, max_size=3))
def test_qwens_default_size_is_the_pipelines_for_the_last_image(sizes):
    height, width = sizes[-1]
    size = QwenEditPlus.size_for(sizes, Sampling(PROFILE.family, **PROFILE.defaults), PROFILE)
    assert size[::-1] == calculate_dimensions(1024 * 1024, width / height)


@pytest.mark.parametrize(
    ("changes", "size"),
    [({}, (736, 1440)), ({"height": 64}, (64, 1440)), ({"input_size": "keep"}, (16, 32))],
)
def test_a_side_that_isnt_given_follows_the_image(changes, size):
    sampling = planned(PROFILE, input_images=[[picture(0, 16, 32)]], **changes)
    assert (sampling.height, sampling.width) == size


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({}, "needs 1 in input_images"),
        ({"prompts": PROMPTS, "input_images": [[picture(0)], []]}, "needs 1 in input_images"),
        ({"prompts": PROMPTS, "input_images": [[picture(0)], [picture(0, 16, 32)]]}, "give height and width"),
        ({"input_images": [[picture(0, 1, 5000), picture(0)]]}, "5000x1, too narrow"),
        ({"input_images": [[picture(0, 20, 16), picture(0)]], "input_size": "keep"}, "multiples of 16"),
    ],
)
def test_qwen_refuses_images_that_cant_work(request_, message):
    with pytest.raises(InvalidRequestError, match=message):
        planned(PROFILE, **request_)


def test_qwen_refuses_an_image_that_resizing_makes_too_narrow():
    with pytest.raises(InvalidRequestError, match="too narrow"):  # it would be 14496x64
        QwenEdit.size_for([(10, 2000)], Sampling(PROFILE.family, **PROFILE.defaults), PROFILE)


class Called(Exception):
    """Carries the arguments of a denoiser's first call, which is too large to run."""


def stop(**arguments):
    raise Called(arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("kontext", [(50, 77)]),
        pytest.param("qwen-edit", [(50, 77)], marks=pytest.mark.extras),
        pytest.param(PLUS, [(90, 41), (50, 77)], marks=pytest.mark.extras),
    ],
)
def test_by_default_the_denoiser_gets_what_the_pipeline_gives_it(kind, sizes):
    """At the real sizes, of about a million pixels."""
    pipe, images = toys.pipeline(kind), [picture(i, *size) for i, size in enumerate(sizes)]
    if kind != "kontext":  # the toy's VAE would attend over 512 x 512 latents
        shape = {"base_dim": 2, "z_dim": 4, "dim_mult": [1] * 4, "num_res_blocks": 1}
        vae = diffusers.AutoencoderKLQwenImage(**shape, latents_mean=[0.1] * 4, latents_std=[2.0] * 4)
        pipe = type(pipe)(**pipe.components | {"vae": vae})
    family = family_class(type(pipe).__name__)(pipe)
    profile = family.profile()
    chosen = Settings(**asdict(planned(profile, input_images=[images])), constants=profile.constants)
    pipe.transformer.forward = stop

    with pytest.raises(Called) as theirs:
        pipe(images if kind == PLUS else images[0], "a cat", generator=torch.Generator().manual_seed(0))
    with pytest.raises(Called) as ours, torch.no_grad():
        conditioning = family.condition_on_images("a cat", None, images, chosen, lambda text: family.encode(text, 512))
        noise = family.noise(chosen, torch.Generator().manual_seed(0), torch.float32)
        family.predict(stop, noise, family.scheduler(chosen).timesteps[:1], [conditioning], chosen)
    [actual], [expected] = ours.value.args, theirs.value.args
    torch.testing.assert_close(actual, {name: expected[name] for name in actual}, atol=0, rtol=0)


@with_torchvision
def test_prompts_with_different_numbers_of_images_in_one_request(plus):
    pipe, case = toys.pipeline(PLUS), options(PLUS)
    model = adapt(pipe)
    del case["input_images"]
    wide, tall = picture(1, 8, 16), picture(2, 16, 8)
    images, prompts = [[wide], [wide, tall], [tall, wide]], [PROMPTS[0]] * 3
    made = plus.images(prompts, input_images=images, lora=model, seeds=[5] * 3, **case)
    for one, own in zip(made, images, strict=True):
        assert levels(one, reference(pipe, prompts[:1], 5, kind=PLUS, input_images=[own], **case)[0]) <= 1
    assert gap(model, plus.rollout(prompts, input_images=images, lora=model, n=2, seed=0, window=[1], **case)) <= 1e-5


@with_torchvision
def test_with_token_ids_only_the_vae_gets_a_resized_image(plus, monkeypatch):
    """As in verl-omni, whose ids have placeholders for the image as the data set has it."""
    monkeypatch.setattr(QwenEdit, "vae_area", 32 * 32)
    pipe, images = toys.pipeline(PLUS), [picture(3, 90, 90)]
    case = options(PLUS, guided=False, input_images=[images], input_size="auto", window=[0], images=False)
    ids = qwen_edit_ids(pipe, "a cat", images)
    [conditioning] = plus.rollout(ids, **case).conditioning
    expected = pipe.encode_prompt("a cat", images)[0][0]
    torch.testing.assert_close(conditioning["prompt_embeds"], expected)
    assert conditioning["image_latents_0"].shape == (4, 16, 16)
    [cut] = plus.rollout(ids, **case | {"max_sequence_length": 25}).conditioning
    torch.testing.assert_close(cut["prompt_embeds"], expected[:25])


@with_torchvision
def test_a_prompt_that_doesnt_fit_its_images_is_refused(plus):
    pipe, small, large = toys.pipeline(PLUS), picture(0, 56, 56), picture(1, 84, 84)
    case = options(PLUS, guided=False, input_images=[[small, large]])
    for prompt, changes, message in [
        (qwen_edit_ids(pipe, "a cat", [large, small]), {}, r"runs of \[9, 4\].* take \[4, 9\]"),
        (qwen_edit_ids(pipe, "a cat", [small]), {}, r"runs of \[4\]"),
        (pipe.tokenizer(pipe.prompt_template_encode.format("a cat")).input_ids, {}, r"runs of \[\]"),
        ([1, 2, 3], {}, "chat template"),
        ("a <|image_pad|>", {}, "marks an image"),
        ("a cat", {"max_sequence_length": 13}, "images take the first 13 tokens"),
        ("a" * 4096, {}, "has room for 4086"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            plus.images(prompt, **case | changes)


@with_torchvision
def test_an_encode_and_a_decode_may_interrupt_each_other(plus):
    """They run on two threads, and each resets the cache of frames that this VAE keeps on its module."""
    family, vae = plus.family, plus.family.pipeline.vae
    chosen = Settings(PROFILE.family, 16, 16, 3, input_size="keep", constants=plus.engine.profile.constants)
    latent = family.noise(chosen, torch.Generator().manual_seed(0), torch.float32)

    def encode():
        return family.condition_on_images("a cat", None, [picture(0)], chosen, None)["image_latents_0"]

    def decode():
        return family.decode(latent, chosen)

    for outer, inner, network in (encode, decode, vae.encoder), (decode, encode, vae.decoder):
        expected, made = [inner(), outer()], []
        with network.mid_block.register_forward_hook(lambda *_, made=made, inner=inner: made.append(inner())):
            made.append(outer())
        torch.testing.assert_close(made, expected, atol=0, rtol=0)


def test_a_services_default_size_goes_before_the_images():
    request = parse(ImageRequest, {"prompts": "a", "input_images": [[picture(0, 16, 64)]]})
    profile = replace(PROFILE, defaults=PROFILE.defaults | {"height": 64})
    sampling = make_plan(request, profile, ServeConfig(model="toy", defaults={"height": 64})).sampling
    assert (sampling.height, sampling.width) == (64, calculate_dimensions(1024 * 1024, 4)[0])
