"""verl's settings, calls and reply fields, against the engine. None of this needs verl or Ray."""

import functools
import pickle

import pytest
import torch

import rlserve
from rlserve.errors import ConfigError, InvalidRequestError
from rlserve.integrations.verl.job import read_job
from rlserve.integrations.verl.pipelines import pipeline_for
from tests import toys
from tests.local import Local
from tests.verl.jobs import PARAMS, job, model_config, tokens, without_a_model

IDS = {"prompt_ids": [1], "extra_prompt_ids": {"clip": [1], "t5": [1]}}
GUIDANCE = {"sd3": "guidance_scale", "qwen": "true_cfg_scale"}


class Toy:
    def __init__(self, kind, folder):
        self.kind, self.pipeline = kind, toys.pipeline(kind)
        self.local, self.model = Local(toys.save(kind, folder)), toys.add_lora(self.pipeline.transformer)

    def generate(self, algorithm="flow_grpo", negative="blur", **changes):
        omni = pipeline_for(job(self.kind, algorithm), self.local.engine.profile)
        params = omni.read_params(PARAMS | changes)
        arguments = omni.arguments(params, **tokens(self.pipeline, "a fox", negative))
        self.batch = self.local.rollout(**arguments, lora=self.model)
        return pickle.loads(pickle.dumps(omni.reply(self.batch, params)))


@pytest.fixture(scope="module", params=["sd3", "qwen"])
def toy(request, tmp_path_factory):
    toy = Toy(request.param, tmp_path_factory.mktemp(request.param))
    with toy.local:
        yield toy


def arguments(settings=None, inputs=IDS, **changes):
    omni = without_a_model(settings or job())
    return omni.arguments(omni.read_params(PARAMS | changes), **inputs)


@pytest.mark.parametrize("sde_type", ["sde", "cps", "dance_sde"])
def test_a_reply_has_what_the_trainer_scores(toy, sde_type):
    output = toy.generate(sde_type=sde_type, **{GUIDANCE[toy.kind]: 3.0})
    fields, batch = output.extra_fields, toy.batch
    assert batch.settings.sampler == sde_type and output.stop_reason == "completed"
    assert output.diffusion_output.shape == (3, 32, 32) and output.diffusion_output.dtype == torch.uint8
    assert torch.equal(fields["all_latents"][:-1], batch.latents[0])
    assert torch.equal(fields["all_latents"][1:], batch.next_latents[0])
    assert torch.equal(fields["all_timesteps"], batch.timesteps[0])
    for j in range(2):
        assert abs(rlserve.score(toy.model, batch, j).log_prob[0] - output.log_probs[j]) <= 1e-5
    for prefix, text in (("", "a fox"), ("negative_", "blur")):
        texts = (text, None, None) if toy.kind == "sd3" else (text,)
        expected = toy.pipeline.encode_prompt(*texts, max_sequence_length=16)
        assert torch.allclose(fields[f"{prefix}prompt_embeds"], expected[0][0], atol=1e-6)
        assert fields[f"{prefix}prompt_embeds_mask"].tolist() == [1] * expected[0].shape[1]
        assert (f"{prefix}pooled_prompt_embeds" in fields) == (toy.kind == "sd3")


def test_diffusion_nft_gets_the_pipelines_clean_latents(toy):
    output = toy.generate("diffusion_nft", noise_level=0.0, logprobs=False)
    size = {"height": 32, "width": 32, "num_inference_steps": 6, "max_sequence_length": 16, GUIDANCE[toy.kind]: 1.0}
    expected = toy.pipeline("a fox", generator=torch.Generator().manual_seed(7), output_type="latent", **size).images
    assert torch.allclose(output.extra_fields["latents_clean"], expected[0], atol=1e-4)
    assert torch.equal(output.extra_fields["train_timesteps"], toy.pipeline.scheduler.timesteps)
    assert output.log_probs is None
    assert not {"all_latents", "negative_prompt_embeds"} & output.extra_fields.keys()  # an unset scale is no guidance


def test_output_types(toy):
    latent, both = toy.generate(output_type="latent"), toy.generate(output_type="both", logprobs=False)
    assert torch.equal(latent.diffusion_output, both.extra_fields["latents_clean"])
    assert both.diffusion_output.dtype == torch.uint8 and both.log_probs is None
    assert "all_latents" in both.extra_fields  # the trainer needs them even when it recomputes every log-prob


def test_a_reply_declares_its_media_and_names_them_for_a_verl_omni_that_knows_names(toy):
    old = toy.generate().extra_fields
    assert old["media_kind"] == "image" and "media_artifact_specs" not in old
    latent = {"modality": "image", "representation": "latent", "layout": "CHW" if toy.kind == "sd3" else "LC"}
    pixels = {"modality": "image", "representation": "decoded", "layout": "CHW", "fps": None}
    for output_type, requested, primary, preview in [
        ("image", None, "image_preview", "image_preview"),
        ("latent", [], "image_latent", None),
        ("latent", ["image_preview"], "image_latent", "image_preview"),
    ]:
        output = toy.generate(output_type=output_type, requested_outputs=requested)
        fields = output.extra_fields
        assert (fields["primary_artifact"], fields["preview_artifact"]) == (primary, preview)
        assert fields["media_artifact_specs"] == {"image_latent": latent} | ({preview: pixels} if preview else {})
        assert torch.equal(fields[f"media_artifact__{primary}"], output.diffusion_output)
        assert torch.equal(fields["media_artifact__image_latent"], toy.batch.final_latents[0])
        assert not preview or torch.equal(fields["media_artifact__image_preview"], toy.batch.images[0])


def test_the_other_familys_guidance_is_refused(toy):
    [other] = set(GUIDANCE.values()) - {GUIDANCE[toy.kind]}
    with pytest.raises(InvalidRequestError, match=other):
        toy.generate(**{other: 4.0})


def test_calls_of_one_sample_share_a_batch_and_an_encoding(toy):
    from rlserve.diffusion.request import RolloutRequest

    inputs, family = tokens(toy.pipeline, "a new prompt"), toy.local.engine.executor.family
    encoded, rows = [], []
    hooks = [
        family.pipeline.text_encoder.register_forward_hook(lambda *_: encoded.append(1)),
        family.denoiser.register_forward_hook(lambda _, __, output: rows.append(len(output[0]))),
    ]
    with toy.local.together():
        futures = [toy.local.submit(RolloutRequest, **arguments(job(toy.kind), inputs, seed=i)) for i in range(2)]
    first, second = (future.result(60) for future in futures)
    for hook in hooks:
        hook.remove()
    assert len(encoded) == 1 and max(rows) == 2
    assert not torch.equal(first.images, second.images)


def test_a_group_shares_its_window_unless_told_otherwise():
    def starts(settings, name):
        return {arguments(settings, **{name: i})["window"][0] for i in range(40)}

    assert len(starts(job(), "seed")) == 1
    assert starts(job(), "global_steps") == starts(job(), "sde_window_seed") == {0, 1, 2, 3}
    assert starts(job(window_per="sample"), "seed") == {0, 1, 2, 3}


def test_mix_grpo_windows():
    mix = functools.partial(arguments, job(algorithm="mix_grpo"))
    sliding = [mix(sample_strategy="progressive", iters_per_group=2, global_steps=i)["window"] for i in range(1, 7)]
    assert sliding == [[0, 1], [2, 3], [2, 3], [3, 4], [3, 4], [3, 4]]
    other = {"prompt_ids": [2], "extra_prompt_ids": {"clip": [2], "t5": [2]}}
    drawn = [mix(global_steps=i)["window"] for i in range(20)]
    assert drawn == [mix(other, global_steps=i, seed=i)["window"] for i in range(20)]
    assert len({window[0] for window in drawn}) == 4


def test_default_windows():
    assert arguments(sde_window_size=None)["window"] == [0, 1, 2, 3, 4]
    assert arguments(sde_window_range=None, num_inference_steps=2)["window"] == [0, 1]
    assert arguments(noise_level=0.0, logprobs=False, num_inference_steps=1)["window"] == []


def test_a_size_is_rounded_down_where_verl_omni_does_so():
    assert arguments(job("qwen"), {"prompt_ids": [1]}, height=47)["height"] == 32
    assert arguments(height=47)["height"] == 47  # for the service to refuse


def test_same_noise_is_for_a_group_in_training():
    shared = functools.partial(arguments, job(same_noise=True))
    assert shared(seed=1)["noise_seeds"] == shared(seed=2)["noise_seeds"] != shared(global_steps=2)["noise_seeds"]
    assert "noise_seeds" not in shared(noise_level=0, logprobs=False) and "noise_seeds" not in arguments()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", 0.5),
        ("task", "t2va"),
        ("frame_indices", [0]),
        ("requested_outputs", ["preview"]),
        ("reference_image_short_edge", 0),
        ("reference_guidance_scale", 2.0),
        ("num_frames", 81),
        ("video_flow_shift", 3.0),
        ("aspect_ratio", "16:9"),
        ("output_type", "video"),
        ("sample_strategy", "decay"),
        ("sde_contiguous", False),
        ("sde_window_range", [0, 7]),
        ("sde_window_range", [4, 5]),
        ("noise_level", 0.0),
    ],
)
def test_a_parameter_is_never_dropped(name, value):
    with pytest.raises(InvalidRequestError, match=name):
        arguments(**{name: value})


def test_unset_parameters_and_inputs_pass():
    unset = dict.fromkeys(["requested_outputs", "reference_image_short_edge", "task", "frame_indices", "num_frames"])
    inputs = IDS | {"audio_data": None, "mm_processor_kwargs": {}}
    assert arguments(inputs=inputs, **unset, reference_guidance_scale=4.5) == arguments()
    assert arguments(output_type=None, requested_outputs=[]) == arguments()
    assert without_a_model(job()).read_params(PARAMS | {"sde_window_seed": None}).sde_window_seed is None


def test_inputs_that_cant_be_used():
    for name, value in {"audio_data": [object()], "mm_processor_kwargs": {"fps": 2}}.items():
        with pytest.raises(InvalidRequestError, match=name):
            arguments(inputs=IDS | {name: value})
    assert arguments(inputs=IDS | {"image_data": None, "video_data": []})
    with pytest.raises(InvalidRequestError, match="image_data"):
        arguments(inputs=IDS | {"image_data": [object()]})
    with pytest.raises(InvalidRequestError, match="extra_tokenizers"):
        arguments(inputs={"prompt_ids": [1]})
    with pytest.raises(InvalidRequestError, match="negative_prompt"):
        arguments(job("qwen"), {"prompt_ids": [1]}, true_cfg_scale=4.0)


@pytest.mark.parametrize(
    ("rollout", "model", "kind", "words"),
    [
        ({}, {"architecture": "LTX2Pipeline"}, ConfigError, "LTX2Pipeline"),
        ({}, {"kind": "flux"}, ConfigError, "algorithm=dance_grpo"),
        (
            {},
            {"kind": "wan", "algorithm": "dance_grpo", "transformer_subfolder": "transformer_2"},
            ConfigError,
            "wrong",
        ),
        ({}, {"kind": "qwen21", "algorithm": "diffusion_art"}, ConfigError, "flow_grpo or diffusion_nft"),
        (
            {"pipeline": {"guidance_scale": 3.5}},
            {"kind": "flux", "algorithm": "dance_grpo", "pipeline": {"guidance_scale": 1.0}},
            ConfigError,
            "guidance_scale 3.5 and scored with 1.0",
        ),
        ({"ulysses_degree": 2}, {}, ConfigError, r"ulysses_degree=1, and .*serve.parallel to \{sequence: 2\}"),
        (
            {"nnodes": 2, "n_gpus_per_node": 3, "engine_kwargs": {"rlserve": {"serve": {"parallel": {"weights": 2}}}}},
            {},
            ConfigError,
            r"rollout.n_gpus_per_node is 3: .* to \{weights: 3\}",
        ),
        ({"ring_degree": 2}, {}, ConfigError, "ring_degree=1"),
        ({"checkpoint_engine": {"backend": "delta_sharded"}}, {}, ConfigError, "backend=rlserve"),
        ({"quantization": "fp8"}, {}, ConfigError, "quantization"),
        ({"engine_kwargs": {"rlserve": {"atach": "a"}}}, {}, ConfigError, "atach: unknown"),
        ({"engine_kwargs": {"rlserve": {"serve": {"prot": 1}}}}, {}, ConfigError, "prot: unknown"),
        ({"engine_kwargs": {"rlserve": {"serve": {"replicas": 3}}}}, {}, ConfigError, "replicas"),
        ({"engine_kwargs": {"rlserve": {"attach": "a", "serve": {"port": 1}}}}, {}, ConfigError, "attach"),
    ],
)
def test_a_job_that_cant_work_is_refused_at_once(rollout, model, kind, words):
    with pytest.raises(kind, match=words):
        read_job(rollout, model_config(**model))


def test_parallel_divides_a_jobs_gpus_into_replicas():
    settings = {"engine_kwargs": {"rlserve": {"serve": {"parallel": {"weights": 2}}}}}
    own = read_job(settings | {"nnodes": 3, "n_gpus_per_node": 4}, model_config())
    assert own.placement([]) == {"replicas": 6, "devices": []}
    shared, devices = read_job(settings, model_config()), ["0a/0", "0a/1", "0b/0", "0b/1"]
    assert shared.placement(devices) == {"replicas": 2, "devices": devices}
    with pytest.raises(ConfigError, match=r"trainer\.n_gpus_per_node is 1"):
        shared.placement(devices[::2])
