"""verl's settings and calls, as verl-omni spells them."""

import torch

from rlserve.diffusion.settings import Profile
from rlserve.integrations.verl.job import FLUX, QWEN_EDIT, QWEN_IMAGE, SD3, WAN, read_job
from rlserve.integrations.verl.pipelines import pipeline_for
from tests import toys

ARCHITECTURES = {"sd3": SD3, "qwen": QWEN_IMAGE, "qwen-edit-plus": QWEN_EDIT, "flux": FLUX}
ARCHITECTURES["qwen21"] = "QwenImage21Pipeline"
# All that verl-omni's agent loop sends in training.
PARAMS = {
    "height": 32,
    "width": 32,
    "num_inference_steps": 6,
    "output_type": "image",
    "true_cfg_scale": 1.0,
    "max_sequence_length": 16,
    "guidance_scale": None,
    "num_frames": 1,
    "frame_rate": 24.0,
    "aspect_ratio": None,
    "video_flow_shift": 12.0,
    "noise_level": 0.7,
    "sde_type": "sde",
    "sde_window_size": 2,
    "sde_window_range": [0, 5],
    "sde_contiguous": True,
    "sample_strategy": "random",
    "iters_per_group": 1,
    "sde_window_seed": 0,
    "logprobs": True,
    "global_steps": 1,
    "seed": 7,
}


def model_config(path="a/model", kind="sd3", **changes):
    architecture = WAN if kind.startswith("wan") else ARCHITECTURES[kind]
    return {"path": str(path), "architecture": architecture, "algorithm": "flow_grpo", "lora_rank": 4, **changes}


def job(kind="sd3", algorithm="flow_grpo", path="a/model", **options):
    rollout = {"dtype": "float32", "engine_kwargs": {"rlserve": options}}
    return read_job(rollout, model_config(path, kind, algorithm=algorithm))


def whole_config(reward, data=None, n=4, **trainer):
    """As much of verl-omni's configuration as the checks of a served reward read."""
    return {
        "reward": {"num_workers": 1} | reward,
        "data": {"train_batch_size": 8} | (data or {}),
        "actor_rollout_ref": {"rollout": {"n": n}},
        "trainer": {"val_before_train": False, "test_freq": -1} | trainer,
    }


def without_a_model(settings):
    """The job's pipeline, for tests that sample nothing."""
    return pipeline_for(settings, Profile(settings.architecture, "flow", {}, size_multiple=16))


def trained(seed, kind="sd3"):
    """The toy's denoiser, with every parameter moved."""
    model, generator = toys.pipeline(kind).transformer, torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    return model


def tokens(pipeline, prompt, negative=None):
    """The prompt arguments of `generate`."""
    found = {}
    for prefix, text in (("", prompt), ("negative_", negative)):
        if text is None:
            continue
        if hasattr(pipeline, "tokenizer_2"):
            t5 = getattr(pipeline, "tokenizer_3", pipeline.tokenizer_2)
            ids = {"clip": pipeline.tokenizer(text).input_ids, "t5": t5(text).input_ids}
            found |= {f"{prefix}prompt_ids": ids["clip"], f"{prefix}extra_prompt_ids": ids}
        else:
            template = getattr(pipeline, "prompt_template_encode", "{}")
            found[f"{prefix}prompt_ids"] = pipeline.tokenizer(template.format(text)).input_ids
    return found
