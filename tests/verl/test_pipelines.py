"""Wan, FLUX.1 and Qwen-Image-Edit. Each reply is scored from its own fields, with the inputs that verl-omni's trainer
gives diffusers' transformer. None of this needs verl or Ray."""

import asyncio
import json
import pickle
from dataclasses import replace

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from peft import get_peft_model_state_dict

from rlserve.diffusion.samplers import dance_sde
from rlserve.errors import InvalidRequestError
from rlserve.integrations.verl.pipelines import pipeline_for
from rlserve.integrations.verl.reward import compute_score
from rlserve.lora.formats import read_adapter
from tests import toys
from tests.local import Local
from tests.toys.case import picture
from tests.verl.jobs import PARAMS, job, tokens, without_a_model
from tests.verl.scoring import serve_reward

DANCE = {"sde_type": "dance_sde", "noise_level": 1.2, "num_inference_steps": 10}
WAN = DANCE | {"num_frames": 8, "guidance_scale": 5.0, "true_cfg_scale": 5.0}
FLUX = DANCE | {"width": 48, "guidance_scale": 2.0, "sde_window_size": None, "sde_window_range": None}
LATENT = {"output_type": "latent"}


class OmniJob:
    def __init__(self, kind, algorithm, folder, params):
        self.pipeline = toys.pipeline(kind)
        self.pipeline.save_pretrained(folder)
        self.local = Local(folder)
        self.omni = pipeline_for(job(kind, algorithm, folder), self.local.engine.profile)
        self.params = PARAMS | params
        self.model = toys.add_lora(self.pipeline.transformer)
        exported = {
            name.replace("base_model.model", "transformer"): tensor
            for name, tensor in get_peft_model_state_dict(self.model).items()
        }
        table = self.local.engine.executor.manager.table
        source = {"transformer": exported} if table.has_second_denoiser else exported
        self.adapter = read_adapter(source, config=self.model.peft_config["default"], table=table)

    def arguments(self, inputs=None, **changes):
        inputs = inputs or tokens(self.pipeline, "a fox", "blur")
        return self.omni.arguments(self.omni.read_params(self.params | changes), **inputs)

    def generate(self, inputs=None, **changes):
        self.batch = self.local.rollout(**self.arguments(inputs, **changes), lora=self.adapter)
        return pickle.loads(pickle.dumps(self.omni.reply(self.batch, self.omni.read_params(self.params | changes))))


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    made = OmniJob("wan-a14b", "dance_grpo", tmp_path_factory.mktemp("wan"), WAN)
    with made.local:
        yield made


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    made = OmniJob("flux", "dance_grpo", tmp_path_factory.mktemp("flux"), FLUX)
    with made.local:
        yield made


def dance_log_prob(x, velocity, following, timestep, shift):
    """DanceGRPO's step, at the sigma whose timestep is exactly this one."""
    scheduler = FlowMatchEulerDiscreteScheduler(shift=shift)
    scheduler.set_timesteps(sigmas=[1 - i / 10 for i in range(10)])
    [[step]] = (scheduler.timesteps == timestep).nonzero().tolist()
    sigma, dt = scheduler.sigmas[step], scheduler.sigmas[step + 1] - scheduler.sigmas[step]
    score = (1 - sigma) * (x - sigma * velocity) / sigma**2 - x / sigma**2
    mean = x + dt * (velocity - 1.2**2 / 2 * score)
    return torch.distributions.Normal(mean, 1.2 * (-dt).sqrt()).log_prob(following).mean()


@torch.no_grad()
def test_wan_is_sampled_at_the_integer_timesteps_that_its_trainer_uses(wan):
    output = wan.generate(height=47, sde_window_range=[1, 3], frame_rate=16, requested_outputs=["video_latent"])
    fields = output.extra_fields
    assert (fields["media_kind"], fields["fps"], fields["primary_artifact"]) == ("video", 16, "video_preview")
    assert fields["media_artifact_specs"] == {
        "video_preview": {"modality": "video", "representation": "decoded", "layout": "TCHW", "fps": 16},
        "video_latent": {"modality": "video", "representation": "latent", "layout": "CTHW"},
    }
    assert output.diffusion_output.shape == (9, 3, 32, 32) and output.diffusion_output.dtype == torch.uint8
    assert fields["prompt_embeds_mask"].tolist() == [1] * 16  # the trainer cuts what is masked, and Wan reads padding

    def gap(j, timestep):
        x, following = fields["all_latents"][j : j + 2, None]
        positive, negative = (
            wan.model(x, timestep[None], fields[f"{prefix}prompt_embeds"][None])[0] for prefix in ("", "negative_")
        )
        velocity = negative + 5 * (positive - negative)
        return abs(dance_log_prob(x, velocity, following, fields["all_timesteps"][j], 5.0) - output.log_probs[j])

    for j, timestep in enumerate(fields["all_timesteps"]):
        assert gap(j, timestep.long()) <= 1e-5 < gap(j, timestep)


@pytest.mark.parametrize(("asked", "made"), [(1, 1), (3, 1), (7, 5), (8, 9), (81, 81), (None, 81)])
def test_wans_frames_are_those_of_verl_omni(wan, asked, made):
    assert wan.arguments(num_frames=asked)["frames"] == made


def test_a_checkpoints_own_shift_comes_on_top_for_wan_alone(wan, flux):
    assert wan.arguments(num_inference_steps=2, noise_level=0, logprobs=False)["sigmas"] == pytest.approx([1, 5 / 6])
    assert flux.arguments(num_inference_steps=2)["sigmas"] == [1, 0.75]
    euler = json.dumps(FlowMatchEulerDiscreteScheduler(shift=3.0).config)
    omni = pipeline_for(replace(wan.omni.job, scheduler_config=euler), wan.omni.profile)
    params = omni.read_params(wan.params | {"num_inference_steps": 2, "sde_window_size": None})
    assert omni.arguments(params, **tokens(wan.pipeline, "a", "b"))["sigmas"] == pytest.approx([1, 15 / 16])


@pytest.mark.parametrize("model", ["wan", "flux"])
def test_a_group_shares_its_first_noise(model, request):
    made = request.getfixturevalue(model)
    first = made.arguments(seed=1)["noise_seeds"]
    assert (
        first == made.arguments(seed=2)["noise_seeds"] == made.arguments(noise_level=0, logprobs=False)["noise_seeds"]
    )
    assert first != made.arguments(global_steps=2)["noise_seeds"]
    assert first != made.arguments(tokens(made.pipeline, "a hen", "blur"))["noise_seeds"]
    apart = pipeline_for(replace(made.omni.job, options=job(same_noise=False).options), made.omni.profile)
    assert "noise_seeds" not in apart.arguments(apart.read_params(made.params), **tokens(made.pipeline, "a", "b"))


@pytest.mark.parametrize(
    ("model", "changes", "name"),
    [
        ("wan", {"true_cfg_scale": 1.0}, "true_cfg_scale"),
        ("wan", {"guidance_scale": None, "true_cfg_scale": None}, "guidance_scale 5"),
        ("wan", {"sde_window_range": [0, 8]}, r"sde_window_range within \[0, 6\]"),
        ("wan", {"sde_window_size": None}, "transformer_2"),
        ("wan", {"boundary_ratio": 0.5}, "boundary_ratio"),
        ("wan", {"video_flow_shift": 3.0}, "video_flow_shift"),
        ("wan", {"inputs": {"prompt_ids": [1], "negative_prompt_ids": []}}, "negative_prompt"),
        ("wan", {"inputs": {"prompt_ids": [1], "image_data": [picture(0, 32, 32)]}}, "image_data"),
        ("flux", {"sde_window_size": 2}, "sde_window_size"),
        ("flux", {"guidance_scale": None}, "sampled at 3.5 and .* score it at 1"),
        ("flux", {"true_cfg_scale": 4.0}, "true_cfg_scale"),
        ("flux", {"drop_last_transition": False}, "drop_last_transition"),
        ("flux", {"num_frames": 9}, "num_frames"),
        ("flux", {"inputs": {"prompt_ids": [1]}}, "tokenizer_2"),
    ],
)
def test_what_the_trainer_would_score_wrongly_is_refused(model, changes, name, request):
    with pytest.raises(InvalidRequestError, match=name):
        request.getfixturevalue(model).arguments(**changes)


def test_validation_has_no_trajectory(wan, flux):
    for made in wan, flux:
        output = made.generate(noise_level=0.0, logprobs=False, num_inference_steps=2, true_cfg_scale=1.0, **LATENT)
        assert not {"all_latents", "all_timesteps"} & output.extra_fields.keys()


def test_a_served_reward_gets_the_whole_video(monkeypatch):
    calls = serve_reward(monkeypatch)
    video = torch.arange(240, dtype=torch.uint8).reshape(5, 3, 4, 4)
    assert asyncio.run(compute_score(reward="motion", solution_image=video, ground_truth="a fox")) == 119.5
    assert torch.equal(calls[0][1], video[None])


@torch.no_grad()
def test_flux_gives_a_random_subset_of_its_steps_in_pairs(flux):
    output = flux.generate(**LATENT)
    fields = output.extra_fields

    def velocity(x, timestep):
        return flux.model(
            hidden_states=x,
            timestep=timestep[None] / 1000,
            guidance=torch.tensor([2.0]),
            encoder_hidden_states=fields["prompt_embeds"][None],
            pooled_projections=fields["pooled_prompt_embeds"][None],
            txt_ids=fields["text_ids"],
            img_ids=fields["image_ids"],
        )[0]

    assert torch.equal(fields["image_ids"], flux.pipeline._prepare_latent_image_ids(1, 8, 12, "cpu", torch.float32))
    assert len(fields["all_timesteps"].unique()) == len(output.log_probs) == 5  # 0.6 of the first 9
    for j, timestep in enumerate(fields["all_timesteps"]):
        x, following = fields["all_latents"][j, None], fields["all_next_latents"][j, None]
        assert abs(dance_log_prob(x, velocity(x, timestep), following, timestep, 3.0) - output.log_probs[j]) <= 1e-5
    last, sigma = flux.batch.next_latents[:, -1], flux.batch.sigmas[-2]
    assert torch.allclose(output.diffusion_output, last - sigma * velocity(last, sigma * 1000), atol=1e-4)
    assert not torch.equal(flux.generate(seed=8, **LATENT).extra_fields["all_timesteps"], fields["all_timesteps"])
    assert flux.arguments(guidance_scale=None, noise_level=0, logprobs=False)["guidance_scale"] == 3.5  # validation


def test_qwen_edit_takes_one_image_of_the_outputs_aspect_ratio():
    def arguments(*images):
        return omni.arguments(omni.read_params(PARAMS | {"width": 64}), prompt_ids=[1], image_data=list(images))

    omni = without_a_model(job("qwen-edit-plus"))
    wide = picture(0, 28, 56)
    assert [[image.size for image in row] for row in arguments(wide)["input_images"]] == [[(28, 56)]]
    for images, words in ((), "has 0 images"), ((wide, wide), "has 2 images"), ((picture(0, 56, 28),), "64x32"):
        with pytest.raises(InvalidRequestError, match=f"image_data.*{words}"):
            arguments(*images)


@pytest.mark.extras
@torch.no_grad()
def test_qwen_edits_reply_has_the_images_tokens_and_grid(tmp_path, monkeypatch):
    from rlserve.diffusion.families.qwen_edit import QwenEdit
    from tests.toys.editing import qwen_edit_ids

    monkeypatch.setattr(QwenEdit, "vae_area", 32 * 64)  # a million pixels would take the toy minutes
    params = {"width": 64, "sde_type": "dance_sde", "max_sequence_length": 8192, **LATENT}
    edit = OmniJob("qwen-edit-plus", "flow_grpo", tmp_path, params)
    pipe, image = edit.pipeline, picture(0, 56, 112)
    with edit.local:
        output = edit.generate({"prompt_ids": qwen_edit_ids(pipe, "a fox", [image]), "image_data": [image]})
    fields = output.extra_fields
    pixels = pipe.image_processor.preprocess(image, 32, 64).unsqueeze(2)
    _, expected = pipe.prepare_latents([pixels], 1, 4, 32, 64, torch.float32, "cpu", None)
    assert torch.allclose(fields["condition_image_latents"], expected[0], atol=1e-5)
    x = fields["all_latents"][:1]
    velocity = edit.model(
        hidden_states=torch.cat([x, fields["condition_image_latents"][None]], dim=1),
        timestep=fields["all_timesteps"][:1] / 1000,
        encoder_hidden_states=fields["prompt_embeds"][None],
        img_shapes=[fields["img_shapes"]],
    )[0][:, : x.shape[1]]
    step = int(edit.batch.step_indices[0, 0])
    gaussian = dance_sde(x, velocity, edit.batch.schedule, step, PARAMS["noise_level"])
    log_prob = torch.distributions.Normal(gaussian.mean, gaussian.std).log_prob(fields["all_latents"][1]).mean()
    assert abs(log_prob - output.log_probs[0]) <= 1e-5


@pytest.mark.extras
@torch.no_grad()
def test_qwen_21_from_token_ids_under_flow_grpo_and_diffusion_nft(tmp_path):
    made = OmniJob("qwen21", "flow_grpo", tmp_path, {"width": 64, "sde_type": "dance_sde", **LATENT})
    pipe = made.pipeline
    ids = {"prompt_ids": pipe.processor.tokenizer(pipe.prompt_template_t2i.format("a fox")).input_ids}
    with made.local:
        output, batch = made.generate(ids), made.batch
        made.omni = pipeline_for(job("qwen21", "diffusion_nft", tmp_path), made.omni.profile)
        clean = made.generate(ids, noise_level=0.0, logprobs=False).extra_fields
    with pytest.raises(InvalidRequestError, match="image_data"):
        made.arguments(ids | {"image_data": [picture(0, 64, 64)]})

    fields = output.extra_fields
    embeds, _, tags = pipe.encode_prompt("a fox")
    assert torch.allclose(fields["prompt_embeds"], embeds[0], atol=1e-6) and "vision_slots" not in fields
    x = fields["all_latents"][:1]
    velocity = made.model(
        hidden_states=x,
        timestep=fields["all_timesteps"][:1] / 1000,
        encoder_hidden_states=embeds,
        img_shapes=[[(1, 2, 4)]],
        img_mask=torch.cat([tags, tags.new_ones(1, 2)], dim=1),
    )[0][:, -x.shape[1] :]
    gaussian = dance_sde(x, velocity, batch.schedule, int(batch.step_indices[0, 0]), PARAMS["noise_level"])
    log_prob = torch.distributions.Normal(gaussian.mean, gaussian.std).log_prob(fields["all_latents"][1]).mean()
    assert abs(log_prob - output.log_probs[0]) <= 1e-5

    size = {"height": 32, "width": 64, "num_inference_steps": 6}
    expected = pipe(prompt="a fox", generator=torch.Generator().manual_seed(7), output_type="latent", **size).images
    assert torch.allclose(clean["latents_clean"], expected[0], atol=1e-4)
    assert torch.equal(clean["prompt_token_tags"], tags[0]) and clean["target_image_shape"].tolist() == [1, 2, 4]
    assert clean["condition_image_rows"].shape == (0, 8) and clean["condition_image_shapes"].tolist() == [[0] * 3] * 4
