"""What is particular to Wan, beyond the conformance suite: two denoisers, given frames, and a VAE that has state."""

import threading
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch

from rlserve.diffusion.models import inspect_model
from rlserve.diffusion.request import ImageRequest, RolloutRequest
from rlserve.errors import ConfigError, InvalidRequestError
from rlserve.training.parity import check_parity
from rlserve.training.score import predict, score
from tests import toys
from tests.diffusion.zoo import PROMPTS, adapt, adapt_denoisers, levels, options, reference, trained
from tests.loading import load_denoisers
from tests.local import Local
from tests.toys.case import picture

A14B, FIVE_B = "wan-a14b", "wan-i2v-5b"
slow = pytest.mark.slow


def test_rows_on_both_sides_of_the_boundary_run_together(zoo):
    local, pipe = zoo.engine(A14B), toys.pipeline(A14B)
    model = adapt(pipe)
    # With its own shift, each request crosses the boundary at another step.
    cases = [options(A14B, guidance_scale_2=1.5, flow_shift=shift) for shift in (1.0, 12.0)]
    with local.together():
        futures = [local.submit(ImageRequest, PROMPTS[:1], model, seed=3, **case) for case in cases]
    for future, case in zip(futures, cases, strict=True):
        pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, flow_shift=case.pop("flow_shift"))
        assert levels(future.result(60).pixels, reference(pipe, PROMPTS[:1], 3, kind=A14B, **case)) <= 1


def test_a_step_is_scored_by_its_own_denoiser_at_its_own_guidance(zoo):
    model = adapt(toys.pipeline(A14B))
    case = options(A14B, guidance_scale_2=1.5, steps=4, window=[[1], [2]], images=False)
    batch = zoo.engine(A14B).rollout(PROMPTS, lora=model, seed=0, **case)
    assert batch.timesteps[0] > 800 > batch.timesteps[1]
    torch.testing.assert_close(score(model, batch, 0).log_prob, batch.log_probs[:, 0], atol=1e-5, rtol=0)
    assert check_parity(model, batch)
    for row, name in enumerate(model):
        gradients = torch.autograd.grad(score(model, batch, 0).log_prob[row], trained(model), allow_unused=True)
        moved = {id(p) for p, g in zip(trained(model), gradients, strict=True) if g is not None and g.any()}
        assert moved == set(map(id, trained(model[name])))
    swapped = dict(zip(model, reversed(model.values()), strict=True))
    assert set(check_parity(swapped, batch).causes) == {"base_weights", "adapter"}
    with pytest.raises(InvalidRequestError, match="one of two denoisers"):
        check_parity(model["transformer"], batch)


@pytest.mark.parametrize("name", [pytest.param("transformer", marks=slow), "transformer_2"])
def test_an_adapter_on_one_denoiser_leaves_the_other_alone(zoo, name):
    local, pipe, case = zoo.engine(A14B), toys.pipeline(A14B), options(A14B)
    model = {"transformer": pipe.transformer, "transformer_2": pipe.transformer_2}
    model[name] = toys.add_lora(model[name], targets="all-linear")
    videos = local.images(PROMPTS[:1], lora=model, seed=1, **case)
    assert levels(videos, reference(pipe, PROMPTS[:1], 1, kind=A14B, **case)) <= 1
    assert levels(videos, local.images(PROMPTS[:1], seed=1, **case)) > 4


@slow
@pytest.mark.parametrize(("absent", "ratio"), [("transformer", 1.0), ("transformer_2", 0.0)])
def test_either_denoiser_may_be_absent(absent, ratio, tmp_path):
    pipe, case = toys.pipeline(A14B), options(A14B)
    pipe = diffusers.WanPipeline(**pipe.components | {absent: None}, boundary_ratio=ratio)
    pipe.save_pretrained(tmp_path)
    model = adapt(pipe)
    with Local(tmp_path, dtype="float32") as local:
        videos = local.images(PROMPTS[:1], lora=model, seed=1, **case)
        assert check_parity(model, local.rollout(PROMPTS[:1], lora=model, seed=1, images=False, **case))
    assert levels(videos, reference(pipe, PROMPTS[:1], 1, kind=A14B, **case)) <= 1


@slow
def test_steps_of_a_denoiser_that_is_missing_or_unused_are_refused(tmp_path):
    parts = toys.pipeline(A14B).components
    diffusers.WanPipeline(**parts).save_pretrained(tmp_path / "unused")
    with pytest.raises(ConfigError, match="no boundary_ratio"):
        inspect_model(str(tmp_path / "unused"))
    diffusers.WanPipeline(**parts | {"transformer": None}, boundary_ratio=0.8).save_pretrained(tmp_path / "missing")
    with Local(tmp_path / "missing") as local:
        with pytest.raises(InvalidRequestError, match="transformer"):
            local.images(PROMPTS, **options(A14B))
        assert len(local.rollout(PROMPTS, sigmas=[0.7, 0.4, 0.1], images=False, **options(A14B))) == 2


@slow
def test_a_model_that_was_cast_whole_is_told_from_one_with_its_float32_layers(zoo):
    local = zoo.engine(A14B, dtype="bfloat16", deterministic=True)
    local.engine.sleep()
    local.engine.wake()
    for denoiser in local.family.denoisers.values():
        assert denoiser.dtype == torch.bfloat16
        assert denoiser.condition_embedder.time_embedder.linear_1.weight.dtype == torch.float32
    model = adapt_denoisers(load_denoisers(str(zoo.folder(A14B)), torch.bfloat16))
    batch = local.rollout(PROMPTS, lora=model, seed=0, images=False, **options(A14B))
    assert check_parity(model, batch, tolerance=0)
    for denoiser in model.values():
        denoiser.condition_embedder.to(torch.bfloat16)
    assert "time_embedder in float32" in check_parity(model, batch, tolerance=0).causes["dtype"]


def test_the_given_frame_is_no_part_of_the_latent_or_its_log_prob(zoo):
    pipe, case, seen = toys.pipeline(FIVE_B), options(FIVE_B, guided=False, frames=9), []
    batch = zoo.engine(FIVE_B).rollout(PROMPTS[:1], seeds=[4], window=[0], images=False, **case)
    with pipe.transformer.register_forward_hook(lambda _, __, given, out: seen.append((given, out)), with_kwargs=True):
        reference(pipe, PROMPTS[:1], 4, kind=FIVE_B, **case)
    given, [expected] = seen[0]
    latent, following = batch.transition(0)
    assert torch.equal(latent, given["hidden_states"][:, :, 1:]) and latent.shape[2] == 2
    torch.testing.assert_close(predict(pipe.transformer, batch, latent, batch.timesteps[:, 0]), expected[:, :, 1:])
    scored = score(pipe.transformer, batch, 0)
    by_torch = torch.distributions.Normal(scored.mean, scored.std).log_prob(following).mean()
    torch.testing.assert_close(batch.log_probs[0, 0], by_torch)


@pytest.mark.slow
def test_the_published_5b_checkpoint_takes_an_image_though_it_names_the_text_pipeline(zoo):
    local, from_text = zoo.engine("wan-5b"), toys.pipeline("wan-5b")
    model = adapt(from_text)
    from_image = diffusers.WanImageToVideoPipeline(**from_text.components, expand_timesteps=True)
    for pipe, kind in ((from_image, FIVE_B), (from_text, "wan-5b")):
        case = options(kind, guided=False, steps=2)
        videos = local.images(PROMPTS[:1], lora=model, seed=1, **case)
        assert levels(videos, reference(pipe, PROMPTS[:1], 1, kind=kind, **case)) <= 1
        assert check_parity(model, local.rollout(PROMPTS[:1], lora=model, seed=1, images=False, **case))
    with pytest.raises(InvalidRequestError, match="separate requests"):
        local.rollout(PROMPTS, input_images=[[picture(0)], []], **case)


@slow
def test_a_last_image_is_optional_without_clip(zoo):
    kind = "wan-i2v-a14b"
    pipe, case = toys.pipeline(kind), options(kind)
    [[first, last]] = case.pop("input_images")
    videos = zoo.engine(kind).images(PROMPTS[:1] * 2, input_images=[[first], [first, last]], seeds=[2, 2], **case)
    for video, images in zip(videos, ([first], [first, last]), strict=True):
        assert levels(video, reference(pipe, PROMPTS[:1], 2, kind=kind, input_images=[images], **case)[0]) <= 1
    assert levels(*videos) > 4


def test_a_kept_image_sets_the_size(zoo):
    case = {"input_images": [[picture(0, 32, 64)]], "input_size": "keep", "frames": 5, "steps": 1}
    assert zoo.engine(FIVE_B).images(PROMPTS[:1], max_sequence_length=8, **case).shape == (1, 5, 3, 32, 64)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        (A14B, {"frames": 8}, "5 or 9"),
        (A14B, {"height": 40}, "32 or 48"),
        (A14B, {"input_images": [[picture(0)]]}, "takes no input_images"),
        (A14B, {"guidance_scale": 1.0, "guidance_scale_2": 3.0}, "guidance_scale_2 would do nothing"),
        ("wan-5b", {"input_size": "keep"}, "none were given"),
        (FIVE_B, {"width": 48}, "32 or 64"),
        (FIVE_B, {"frames": 1}, "5 or more"),
        (FIVE_B, {"guidance_scale_2": 2.0}, "no guidance_scale_2"),
        (FIVE_B, {"input_images": None}, "needs 1"),
        (FIVE_B, {"input_images": [[picture(0), picture(1)]]}, "takes 1"),  # the pipeline would ignore the last
        (FIVE_B, {"input_size": "keep"}, "40x24, but it is a frame of a 64x64 video"),
        pytest.param("wan-i2v", {"max_sequence_length": 48}, "must be 512", marks=slow),
        pytest.param("wan-i2v", {"input_images": [[picture(0), picture(1)]]}, "takes 1", marks=slow),
    ],
)
def test_what_the_pipeline_would_change_or_ignore_is_refused(zoo, kind, changes, message):
    with pytest.raises(InvalidRequestError, match=message):
        zoo.engine(kind).images(PROMPTS[:1], **options(kind, **changes))


@slow
@pytest.mark.parametrize("kind", ["wan-i2v", FIVE_B])
def test_large_frames_are_tiled_only_when_asked(zoo, kind):
    pipe, case = toys.pipeline(kind), options(kind, guided=False, height=32, width=320, steps=1)
    whole = reference(pipe, PROMPTS[:1], 0, kind=kind, **case)
    assert levels(zoo.engine(kind).images(PROMPTS[:1], seed=0, **case), whole) <= 1
    videos = zoo.engine(kind).images(PROMPTS[:1], seed=0, vae_use_tiling=True, **case)
    pipe.vae.enable_tiling()
    assert levels(videos, reference(pipe, PROMPTS[:1], 0, kind=kind, **case)) <= 1 < levels(videos, whole)


@slow
def test_an_image_can_be_encoded_in_the_middle_of_a_decode(zoo):
    local, case = zoo.engine(FIVE_B), options(FIVE_B, guided=False, frames=9)
    expected = local.images(PROMPTS[:1], seed=0, **case)
    vae, between_frames, encoded = local.family.pipeline.vae, threading.Event(), threading.Event()

    def pause(*_):
        between_frames.set()
        assert encoded.wait(60)

    with vae.decoder.register_forward_hook(pause), ThreadPoolExecutor(1) as thread:
        first = thread.submit(local.images, PROMPTS[:1], seed=0, **case)
        assert between_frames.wait(60)
        # The denoiser's first call comes after all of the encoding.
        with local.family.denoiser.register_forward_pre_hook(lambda *_: encoded.set()):
            second = local.submit(RolloutRequest, PROMPTS[:1], **case | {"input_images": [[picture(7)]]})
            assert torch.equal(first.result(60), expected) and len(second.result(60)) == 1
