"""Flow-Factory's own GRPO trainer, with nothing to slow it down: no evaluation, saving, EMA or checkpointing."""

import contextlib

import torch
from flow_factory.hparams import Arguments
from flow_factory.rewards import PointwiseRewardModel, RewardModelOutput
from flow_factory.trainers import load_trainer

from benchmarks.measure import timed
from benchmarks.step import recipe as common


class Redness(PointwiseRewardModel):
    """The same as rlserve's reward `color:red`."""

    use_tensor_inputs = True

    def __call__(self, prompt, image):
        red, green, blue = torch.stack(list(image)).float().mean(dim=(2, 3)).T
        return RewardModelOutput(rewards=red - (green + blue) / 2)


def settings(recipe, folder):
    dtype = {"float32": "fp32", "bfloat16": "bf16"}[recipe.dtype]
    return {
        "mixed_precision": "no" if dtype == "fp32" else dtype,
        "data": {
            "dataset_dir": str(folder),
            "cache_dir": str(folder / "embeddings"),
            "enable_preprocess": True,  # all prompts are encoded before the first step
            "dataloader_num_workers": 0,  # workers would be started again in every step
        },
        "model": {
            "model_type": "sd3-5",
            "model_name_or_path": str(recipe.model),
            "finetune_type": "lora",
            "lora_rank": common.RANK,
            "lora_alpha": common.ALPHA,
            "target_modules": common.TARGETS,
            "master_weight_dtype": dtype,
        },
        "log": {"logging_backend": "none", "save_dir": str(folder / "saves"), "save_freq": 0, "verbose": False},
        "train": {
            "trainer_type": "grpo",
            "resolution": recipe.side,
            "num_inference_steps": common.STEPS,
            "guidance_scale": common.GUIDANCE,
            "unique_sample_num_per_epoch": common.GROUPS,
            "group_size": common.N,
            "per_device_batch_size": recipe.micro_batch,
            "gradient_step_per_epoch": 1,
            "advantage_aggregation": "sum",
            "global_std": False,
            "clip_range": common.CLIP_RANGE,
            "adv_clip_range": common.MAX_ADVANTAGE,
            "kl_beta": 0,
            "learning_rate": common.LEARNING_RATE,
            "adam_weight_decay": common.WEIGHT_DECAY,
            "max_grad_norm": common.MAX_GRAD_NORM,
            "ema_decay": 0,
            "enable_gradient_checkpointing": False,
            "latent_storage_dtype": dtype,
        },
        "scheduler": {
            "dynamics_type": "Flow-SDE",
            "noise_level": common.NOISE,
            "sde_steps": common.WINDOW,
            "num_sde_steps": len(common.WINDOW),
        },
        "eval": {"eval_freq": 0},
        "rewards": [
            {"name": "red", "reward_model": f"{__name__}.Redness", "batch_size": common.N, "device": recipe.device}
        ],
    }


def train(recipe, folder, finished):
    recipe.write_prompts(folder / "train.txt")
    trainer = load_trainer(Arguments.from_dict(settings(recipe, folder)))
    if recipe.dtype == "float32":  # it would autocast to bfloat16 even without mixed precision
        trainer.autocast = contextlib.nullcontext
    seconds = {}

    def timing(method, name):
        def timed_method(*arguments):
            results = []
            seconds[name] = timed(lambda: results.append(method(*arguments)))
            return results[0]

        return timed_method

    trainer.sample = timing(trainer.sample, "sampling_seconds")
    trainer.optimize = timing(trainer.optimize, "update_seconds")
    for step in range(recipe.steps):
        trainer.training_args.max_epochs = step + 1  # its epoch is our step, and `start` goes on where it stopped
        trainer.start()
        finished(**seconds)
