"""Draft steps: the steps after the window are cheaper, and nothing before them changes."""

import dataclasses

import pytest
import torch
from diffusers import DDIMScheduler

import rlserve
from rlserve.config import ServeConfig, parse
from rlserve.diffusion.plan import with_defaults
from rlserve.diffusion.request import ImageRequest, RolloutRequest
from rlserve.diffusion.samplers import Schedule
from rlserve.errors import ConfigError, InvalidRequestError, SampleError
from tests import toys
from tests.diffusion.plans import PROFILE
from tests.local import Local, watch

SMALL = {"height": 16, "width": 16, "max_sequence_length": 8, "guidance_scale": 3, "steps": 8, "seed": 0}


@pytest.fixture(scope="module")
def local(sd3):
    with Local(sd3, deterministic=True, draft={"stride": 2, "guided_steps": 1}) as engine:
        yield engine


@torch.no_grad()
def test_a_draft_keeps_the_recorded_steps_and_ends_as_diffusers_would_on_fewer(local, tmp_path):
    full, draft = (local.rollout("a fox", n=2, window=[1, 2], draft=each, **SMALL) for each in (False, True))
    assert torch.equal(draft.states, full.states) and torch.equal(draft.log_probs, full.log_probs)
    assert draft.schedule == full.schedule and not torch.equal(draft.final_latents, full.final_latents)
    draft.save(tmp_path / "batch")
    assert rlserve.Batch.load(tmp_path / "batch").settings.draft and not full.settings.draft
    with pytest.raises(InvalidRequestError, match="draft"):
        rlserve.Batch.concat([full, draft])

    pipe, latents = toys.pipeline("sd3"), draft.next_latents[:, -1]
    text, negative, pooled, negative_pooled = pipe.encode_prompt(["a fox"] * 2, None, None, max_sequence_length=8)
    scheduler = type(pipe.scheduler)(shift=1.0)
    scheduler.set_timesteps(sigmas=draft.sigmas[[3, 4, 6]].tolist())
    for number, t in enumerate(scheduler.timesteps):
        velocity = pipe.transformer(latents, text, pooled, t.expand(2)).sample
        if number == 0:
            velocity = pipe.transformer(latents, negative, negative_pooled, t.expand(2)).sample.lerp(velocity, 3)
        latents = scheduler.step(velocity, t, latents).prev_sample
    torch.testing.assert_close(draft.final_latents, latents, rtol=0, atol=1e-4)


def test_a_drafts_sample_depends_on_its_seed_and_not_on_what_shares_its_passes(sd3, local):
    windows, options = [[0], [3]], SMALL | {"seed": None, "draft": True, "same_noise": True}
    with Local(sd3, draft=local.config.draft) as engine:
        sizes = watch(engine)
        with engine.together():
            mixed = engine.submit(RolloutRequest, ["a", "b"], seeds=[1, 2, 3, 4], window=windows, **options)
            plain = engine.submit(ImageRequest, "a", **SMALL)
        drafts, image = mixed.result(60), plain.result(60)
    # Shared steps, and then each sample's own: 4 in place of 7, and 2 in place of 4. The plain image takes all 8.
    assert sum(sizes) == (1 + 2 * 4) + (4 + 2 * 2) + 8 and max(sizes) > 2
    assert engine.engine.counts["unguided_rows"] == 2 * 3 + 2 * 1 and not image.settings.draft
    for group, prompt, window in zip(drafts.groups(), "ab", windows, strict=True):
        alone = local.rollout(prompt, seeds=group.seeds, window=window, **options)
        torch.testing.assert_close(group.final_latents, alone.final_latents, rtol=0, atol=1e-4)


def test_a_draft_that_turns_nan_names_the_step_of_the_full_schedule(local):
    last = local.rollout("a fox", window=[0], images=False, **SMALL).schedule.timesteps[6]  # after 0, 1, 2 and 4

    def spoil(_, __, inputs, output):
        return (output[0] * torch.nan,) if inputs["timestep"][0] == last else output

    denoiser = local.family.pipeline.transformer
    with denoiser.register_forward_hook(spoil, with_kwargs=True), pytest.raises(SampleError, match="at step 6"):
        local.rollout("a fox", window=[0], draft=True, **SMALL)


@pytest.mark.slow
def test_a_draft_does_not_step_over_the_second_denoiser(tmp_path):
    options = {"height": 16, "width": 16, "frames": 5, "steps": 8, "flow_shift": 12.0, "window": [0, 1], "seed": 0}
    with Local(toys.save("wan-a14b", tmp_path), draft={"stride": 3}) as engine:
        seen, second = [], engine.family.pipeline.transformer_2
        second.register_forward_pre_hook(lambda _, __, inputs: seen.append(inputs["timestep"][0]), with_kwargs=True)
        batch = engine.rollout("a fox", draft=True, images=False, **options)
    timesteps = batch.schedule.timesteps  # the stride alone would end with step 5
    assert timesteps[6] >= batch.settings.constants["boundary"] > timesteps[7]
    assert {float(each) for each in seen} == {timesteps[7]}


def test_a_ddim_schedule_with_every_second_step_is_diffusers_own_of_half_the_steps():
    def schedule(steps):
        scheduler = DDIMScheduler(timestep_spacing="trailing")
        scheduler.set_timesteps(steps)
        return Schedule.of(scheduler, "ddim", steps)

    assert schedule(10).only(range(0, 10, 2)) == schedule(5)


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "7 of the 8 steps"), ({"window": range(8)}, "8 of the 8"), ({"window": [], "held_out": True}, "held_out")],
)
def test_a_draft_is_refused_if_it_would_save_nothing_or_evaluate(local, options, message):
    with pytest.raises(InvalidRequestError, match=message) as error:
        local.rollout("a fox", draft=True, **SMALL, **options)
    assert error.value.param == "draft"
    with pytest.raises(InvalidRequestError, match="draft"):
        local.images("a fox", draft=True)


@pytest.mark.parametrize(
    ("draft", "model", "message"),
    [
        ("stride=1", {}, "saves nothing"),
        ("fast", {}, "such as"),
        ("stride=2, cache=1", {}, "cache"),
        ("stride=3", {"schedule": None}, "plain images only"),
        ("stride=1,guided_steps=0", {"prompted": False}, "no unconditional pass"),
        ({"guided_steps": 2}, {"negatives": False, "family": "Flux2Pipeline"}, "no unconditional pass"),
        ({"guided_steps": 2}, {"negatives": False, "family": "StableDiffusionPipeline"}, "no unconditional pass"),
    ],
)
def test_a_draft_that_cannot_run_is_refused_at_start_up(draft, model, message):
    with pytest.raises(ConfigError, match=message):
        with_defaults(dataclasses.replace(PROFILE, **model), parse(ServeConfig, {"model": "toy", "draft": draft}))
