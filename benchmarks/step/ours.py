"""The job of `rlserve train`."""

import contextlib
from collections import Counter

from benchmarks.step import recipe as common
from rlserve.training.config import load_config
from rlserve.training.launch import run_job


def job(recipe, name, rollout):
    return {
        "model": str(recipe.model),
        "dtype": recipe.dtype,
        "name": name,
        "reward": "color:red",
        "steps": recipe.steps,
        "sleep": False,
        "checkpoint": {"every": recipe.steps},
        "lora": {"rank": common.RANK, "alpha": common.ALPHA, "targets": common.TARGETS},
        "rollout": {
            "groups": common.GROUPS,
            "n": common.N,
            "steps": common.STEPS,
            "window": common.WINDOW,
            "guidance_scale": common.GUIDANCE,
            "noise_level": common.NOISE,
            "height": recipe.side,
            "width": recipe.side,
            "max_sequence_length": common.T5_TOKENS,
            **rollout,
        },
        "update": {
            "learning_rate": common.LEARNING_RATE,
            "weight_decay": common.WEIGHT_DECAY,
            "clip_range": common.CLIP_RANGE,
            "max_advantage": common.MAX_ADVANTAGE,
            "max_grad_norm": common.MAX_GRAD_NORM,
            "micro_batch_size": recipe.micro_batch,
        },
    }


def train(recipe, folder, finished, rollout, overrides, address):
    """`address` is the Ray cluster of a running service. Without one, the job samples from an engine in its process."""
    recipe.write_prompts(prompts := folder / "prompts.txt")
    values = job(recipe, folder.name, rollout) | {"prompts": str(prompts)}
    config = load_config(values, overrides)
    if address:
        # The trainer's blocks are compiled whenever those of a job that starts this service itself would be.
        compiles = config.serve_config().compile if config.update.compile is None else config.update.compile
        config = load_config(values, [*overrides, "service={}", f"connect='{address}'", f"update.compile={compiles}"])
    with contextlib.nullcontext() if address else _local_engine(config, recipe) as clients:

        def callback(metrics):
            fields = {"sampling_seconds": metrics["rollout_seconds"], "update_seconds": metrics["update_seconds"]}
            if clients:
                engine = clients[0].engine.engine
                fields |= {"engine_counts": Counter(engine.counts), "fallbacks": engine.fallbacks}
            finished(**fields)

        run_job(config, folder / "run", [callback])


def _local_engine(config, recipe):
    import pytest

    from tests.training.local_service import serving_locally

    settings = config.service_settings() | {"device": recipe.device, "dtype": recipe.dtype}
    return serving_locally(recipe.model, pytest.MonkeyPatch(), **settings)
