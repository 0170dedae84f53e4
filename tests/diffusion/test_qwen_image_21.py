"""What is particular to Qwen-Image 2.1 in the engine. test_prefix_cache.py has the trainer's side of its cache."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlserve.diffusion.batch import Batch
from rlserve.diffusion.families.qwen_image_21 import QwenImage21
from rlserve.diffusion.request import ImageRequest
from rlserve.diffusion.settings import Sampling
from rlserve.errors import InvalidRequestError
from rlserve.training.score import score
from tests import toys
from tests.diffusion.zoo import PROMPTS, STEPS, adapt, levels, load, options, reference
from tests.local import Local
from tests.toys.case import picture

pytestmark = [pytest.mark.slow, pytest.mark.extras]
KIND = "qwen21_images"


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with Local(toys.save(KIND, tmp_path_factory.mktemp(KIND)), max_batch_size=8) as local:
        yield local


def test_a_group_is_prefilled_once_and_its_rows_share_each_call(local):
    calls = []

    def note(_, __, arguments):
        calls.append((arguments["kv_cache_mode"], len(arguments["hidden_states"])))

    with local.family.denoiser.register_forward_pre_hook(note, with_kwargs=True):
        local.rollout(PROMPTS[0], n=4, seed=0, images=False, **options(KIND))
    assert calls == [("extract", 1)] * 2 + [("cached", 4)] * 2 * STEPS  # the prompt, and the negative one


def test_no_version_or_scale_reads_the_cache_of_another(local):
    """The adapters are on a layer that only the text passes, so they act through the cache alone."""
    case = options(KIND, guided=False)
    versions = [(1, 1.0), (2, 1.0), (2, -1.0)]
    pipes = [toys.pipeline(KIND) for _ in versions]
    expected, stacks = [reference(pipes[0], PROMPTS[1:], 3, kind=KIND, **case)], [(None, 1.0)]
    for pipe, (seed, scale) in zip(pipes, versions, strict=True):
        stacks.append((adapt(pipe, seed=seed, targets=["in_layer"], alpha=64), scale))
        expected.append(reference(pipe, PROMPTS[1:], 3, kind=KIND, attention_kwargs={"scale": scale}, **case))
        assert all(levels(expected[-1], earlier) > 4 for earlier in expected[:-1])
    with local.together():  # so that all the caches are alive at once
        futures = [local.submit(ImageRequest, PROMPTS[1:], *stack, seed=3, **case) for stack in stacks]
    for future, stack, images in zip(futures, stacks, expected, strict=True):
        assert levels(future.result(60).images, images) <= 1
        assert levels(local.images(PROMPTS[1:], lora=stack[0], scale=stack[1], seed=3, **case), images) <= 1


def test_a_saved_batch_of_prompts_with_and_without_images_is_scored_without_a_stored_cache(local, tmp_path):
    model = adapt(toys.pipeline(KIND))
    case = options(KIND, input_images=[[], [picture(0, 32, 64)]], window=[1], images=False)
    local.rollout(PROMPTS, lora=model, n=2, seed=0, **case).save(tmp_path / "batch")
    batch = Batch.load(tmp_path / "batch")
    assert not any("prefix" in key for each in batch.conditioning for key in each)
    assert batch.final_latents.shape == (4, 4, 8)  # the output's tokens alone
    torch.testing.assert_close(score(model, batch, 0).log_prob, batch.log_probs[:, 0], atol=1e-5, rtol=0)


def test_auto_resizes_an_image_as_the_pipeline_does(local):
    case = options(KIND, guided=False, steps=2, input_images=[[picture(0, 50, 70)]], input_size="auto")
    expected = reference(toys.pipeline(KIND), PROMPTS[:1], 1, kind=KIND, **case)
    assert levels(local.images(PROMPTS[:1], seed=1, **case), expected) <= 1


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.integers(30, 6000), st.integers(30, 6000))
def test_the_last_image_gives_the_default_size(local, height, width):
    from diffusers.pipelines.qwenimage21.pipeline_qwenimage21 import calculate_dimensions

    sampling = Sampling("", 32, 32, 1, input_size="auto")
    expected_width, expected_height, _ = calculate_dimensions(1024**2, width / height)
    size = QwenImage21.size_for([(50, 70), (height, width)], sampling, local.engine.profile)
    assert size == (expected_height, expected_width)


@pytest.mark.parametrize(
    ("prompt", "changes", "message"),
    [
        ("a cat", {"input_images": [[picture(0, 32, 48)]]}, "multiples of 32"),
        ("a cat", {"input_images": [[picture(0, 1, 201)]], "input_size": "auto"}, "at most 200 times"),
        ("a cat", {"width": 48}, "multiples of 32"),
        ("a <|image_pad|>", {}, "can't hold"),
        ("a <|video_pad|>", {"input_images": [[]]}, "can't hold"),
        pytest.param("a" * 8192, {"input_images": [[]]}, "room for 8191", id="long"),
    ],
)
def test_bad_requests(local, prompt, changes, message):
    with pytest.raises(InvalidRequestError, match=message):
        local.images(prompt, **options(KIND, **changes))


def test_a_checkpoint_with_its_own_sigmas_and_no_cache(tmp_path):
    index = toys.save(KIND, tmp_path, causal_condition=False) / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"sample_sigmas": [1.0, 0.8]}))
    case = options(KIND)
    with Local(tmp_path) as local:
        with pytest.raises(InvalidRequestError, match="sample_sigmas make 2 steps"):
            local.images(PROMPTS, **case)
        images = local.images(PROMPTS, seed=1, **case | {"steps": None})
    assert levels(images, reference(load(tmp_path), PROMPTS, 1, kind=KIND, **case)) <= 1
