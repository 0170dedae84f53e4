"""Runs verl-omni's own trainers on the shipped configs, scaled down to the toys, and watches them from inside."""

import contextlib
import io
from pathlib import Path
from unittest import mock

import diffusers
import httpx
import pandas
import ray
import torch
import verl_omni
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.types import RunMode
from omegaconf import OmegaConf
from ray.util.placement_group import PlacementGroup

from rlserve.integrations.verl.server import server_name
from tests import toys
from tests.service import eventually
from tests.toys.case import picture

CONFIGS = Path(__file__).parents[2] / "configs/verl"
IMAGE = {"prompt": "a fox", "seed": 5, "size": "32x32", "num_inference_steps": 3, "lora": {"name": "policy"}}
TEXT_AND_IMAGES = (
    "{% for part in messages[-1].content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}"
)
SMALL = """
actor_rollout_ref:
  model: {lora_rank: 4, lora_alpha: 8, enable_gradient_checkpointing: false}
  actor:
    optim: {lr: 0.02}
    ppo_mini_batch_size: 2
    ppo_micro_batch_size_per_gpu: 4
    fsdp_config:
      {mixed_precision: {param_dtype: fp32}, model_dtype: fp32, param_offload: false, optimizer_offload: false}
  rollout:
    n: 4
    dtype: float32
    log_prob_micro_batch_size_per_gpu: 4
    agent: {num_workers: 1}
    checkpoint_engine: {update_weights_bucket_megabytes: 1}
    pipeline: {height: 32, width: 32, num_inference_steps: 6, max_sequence_length: 32}
    val_kwargs: {pipeline: {num_inference_steps: 3}}
data: {train_batch_size: 2, max_prompt_length: 128, dataloader_num_workers: 0, val_max_samples: 2, seed: 0}
reward:
  num_workers: 1
  custom_reward_function: {path: pkg://tests.verl.reward, name: redness}
transfer_queue: {backend: {SimpleStorage: {num_data_storage_units: 1}}}
trainer: {device: cpu, logger: [console], n_gpus_per_node: 1, total_training_steps: 3, resume_mode: disable}
"""


def save_qwen(folder, kind="qwen"):
    """verl-omni takes for granted that Qwen-Image's VAE shrinks by 8, and that the tokenizer has a chat template."""
    pipeline = toys.pipeline(kind)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        shape = {"dim_mult": [1] * 4, "temperal_downsample": [False] * 3}
        pipeline.vae = diffusers.AutoencoderKLQwenImage.from_config(pipeline.vae.config, **shape)
    message = "{{ messages[-1].content }}" if kind == "qwen" else TEXT_AND_IMAGES
    pipeline.tokenizer.chat_template = pipeline.prompt_template_encode.format(message)
    if kind != "qwen":
        pipeline.processor.chat_template = pipeline.tokenizer.chat_template
        pipeline.vae.quant_conv.weight.data *= 20  # or the input image hardly shows
    pipeline.save_pretrained(folder)
    return folder


def data_row(index, with_image):
    def chat(text):
        return [{"role": "user", "content": f"Picture 1: <image>{text}" if with_image else text}]

    prompt = "a fox" + "!" * index
    row = {"prompt": chat(prompt), "negative_prompt": chat("blur"), "extra_info": {"raw_prompt": prompt}}
    if with_image:
        picture(index, 64, 64).save(file := io.BytesIO(), "PNG")
        row["images"] = [{"bytes": file.getvalue()}]
    return row | {"data_source": "toy", "reward_model": {"ground_truth": ""}}


def compose(name, model, folder, *overrides, with_images=False):
    data = str(folder / "prompts.parquet")
    pandas.DataFrame([data_row(index, with_images) for index in range(12)]).to_parquet(data)
    search = create_config_search_path(str(Path(verl_omni.__file__).parent / "trainer/config"))
    search.prepend("command-line", f"file://{CONFIGS}")  # as --config-dir does
    config = ConfigLoaderImpl(search).load_configuration(name, [], RunMode.RUN)
    OmegaConf.set_struct(config, False)
    del config["hydra"]
    paths = [f"data.train_files={data}", f"data.val_files={data}", f"trainer.default_local_dir={folder}"]
    given = OmegaConf.from_dotlist([*paths, f"actor_rollout_ref.model.path={model}", *overrides])
    config = OmegaConf.merge(config, OmegaConf.create(SMALL), given)
    OmegaConf.resolve(config)
    return config


def train(config, stale_after=None, ask_http=True):
    """Gives each step's metrics, and what HTTP answered after each sync. It leaves out the sync at `stale_after`."""
    driver = ray.remote(num_cpus=0)(Driver).remote()
    try:
        return ray.get(driver.run.remote(config, stale_after, ask_http))
    finally:
        ray.kill(driver)
        for group in ray.util.placement_group_table():  # they belong to the Ray job, which is the test's
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group)))
        eventually(lambda: server_name() not in ray.util.list_named_actors())


class Driver:
    def run(self, config, stale_after, ask_http):
        from verl.checkpoint_engine import CheckpointEngineManager
        from verl.utils.ray_utils import auto_await
        from verl.utils.tracking import Tracking

        metrics, answers, update = {}, {}, CheckpointEngineManager.update_weights

        def log(_, data, step, **__):
            metrics.setdefault(step, {}).update(data)

        @auto_await
        async def update_weights(manager, global_steps=None):
            if global_steps == stale_after:
                return await manager.wake_up_replicas()
            await update(manager, global_steps)
            if not ask_http:
                return None
            url = "http://" + manager.replicas[0].server_address.partition("#")[0]
            async with httpx.AsyncClient(base_url=url, timeout=120, trust_env=False) as http:
                image = (await http.post("/v1/images/generations", json=IMAGE)).json()
                answers[global_steps] = image, (await http.get("/v1/adapters/policy")).json()

        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(Tracking, "log", log))
            stack.enter_context(mock.patch.object(CheckpointEngineManager, "update_weights", update_weights))
            if config.trainer.use_v1:
                from verl_omni.trainer.main_diffusion_v1 import DiffusionTaskRunnerV1

                DiffusionTaskRunnerV1.__ray_actor_class__().run(config)
            else:
                from verl_omni.trainer.main_diffusion import TaskRunner

                TaskRunner().run(config)
        return metrics, answers
