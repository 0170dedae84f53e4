"""verl's settings and calls, as verl-omni spells them."""

from rlserve.integrations.verl.job import QWEN_IMAGE, SD3, read_job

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
    architecture = SD3 if kind == "sd3" else QWEN_IMAGE
    return {"path": str(path), "architecture": architecture, "algorithm": "flow_grpo", "lora_rank": 4, **changes}


def job(kind="sd3", algorithm="flow_grpo", **options):
    rollout = {"dtype": "float32", "engine_kwargs": {"rlserve": options}}
    return read_job(rollout, model_config(kind=kind, algorithm=algorithm))


def tokens(pipeline, prompt, negative=None):
    """The prompt arguments of `generate`."""
    found = {}
    for prefix, text in (("", prompt), ("negative_", negative)):
        if text is None:
            continue
        if hasattr(pipeline, "tokenizer_3"):
            ids = {"clip": pipeline.tokenizer(text).input_ids, "t5": pipeline.tokenizer_3(text).input_ids}
            found |= {f"{prefix}prompt_ids": ids["clip"], f"{prefix}extra_prompt_ids": ids}
        else:
            found[f"{prefix}prompt_ids"] = pipeline.tokenizer(pipeline.prompt_template_encode.format(text)).input_ids
    return found
