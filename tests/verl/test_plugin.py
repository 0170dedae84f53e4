"""What verl finds when rlserve is installed, and a batch as verl's own container."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rlserve.errors import ConfigError, InvalidRequestError
from rlserve.integrations.verl import to_dataproto
from tests import toys
from tests.local import Local
from tests.verl.jobs import model_config, whole_config
from tests.verl.scoring import serve_reward

FRESH = """
import sys, verl
assert "rlserve.integrations.verl.plugin" in sys.modules
assert not {"vllm", "diffusers", "rlserve.client", "verl.workers.rollout", "verl.checkpoint_engine"} & set(sys.modules)
from verl.checkpoint_engine import CheckpointEngineRegistry
from verl.workers.rollout import get_rollout_class
from verl.workers.rollout.replica import get_rollout_replica_class
found = get_rollout_class("rlserve"), get_rollout_replica_class("rlserve"), CheckpointEngineRegistry.get("rlserve")
assert all(each.__module__.startswith("rlserve.") for each in found) and "vllm" not in sys.modules
"""


def test_importing_verl_registers_the_back_end_and_loads_nothing():
    subprocess.run([sys.executable, "-c", FRESH], check=True, timeout=300)


def test_a_verl_is_judged_by_what_it_has(monkeypatch):
    import verl
    from verl.workers.rollout.replica import get_rollout_replica_class

    monkeypatch.setattr(verl, "__version__", "0.10.0.dev")
    assert get_rollout_replica_class("rlserve").__module__.startswith("rlserve.")
    monkeypatch.delattr("verl.workers.rollout.replica.RolloutReplica.init_hybrid")
    with pytest.raises(ConfigError, match=r"RolloutReplica\.init_hybrid, which verl 0\.10\.0\.dev"):
        get_rollout_replica_class("rlserve")


def test_verl_loads_the_shipped_reward_function(monkeypatch):
    from omegaconf import OmegaConf
    from verl.trainer.ppo.reward import get_custom_reward_fn

    calls = serve_reward(monkeypatch)
    function = get_custom_reward_fn(OmegaConf.load(Path(__file__).parents[2] / "configs/verl/sd3_served_ocr.yaml"))
    image = torch.full((3, 4, 6), 7, dtype=torch.uint8)
    assert asyncio.run(function(data_source="ocr", solution_image=image, ground_truth="OPEN", extra_info={})) == 7
    assert calls[0][0] == "text"


def test_a_replica_checks_the_whole_job_s_reward_settings(monkeypatch):
    from omegaconf import OmegaConf
    from verl.workers.rollout.replica import get_rollout_replica_class

    monkeypatch.setattr("rlserve.integrations.verl.replica.omega_conf_to_dataclass", lambda config: config)
    rollout = {"_target_": "verl.workers.config.RolloutConfig", "name": "rlserve", "tensor_model_parallel_size": 1}
    function = {"path": "pkg://rlserve.integrations.verl.reward", "reward_kwargs": {"reward": "text"}}
    job = OmegaConf.create(whole_config({"custom_reward_function": function}))
    job.actor_rollout_ref.rollout.update(rollout)
    with pytest.raises(ConfigError, match=r"scores with text, and .*serve\.rewards has none"):
        get_rollout_replica_class("rlserve")(
            replica_rank=0, config=job.actor_rollout_ref.rollout, model_config=model_config(), gpus_per_node=1
        )


def test_equal_rewards_get_no_advantage_from_verl(sd3):
    from verl.trainer.ppo.core_algos import compute_grpo_outcome_advantage

    with Local(sd3) as local:
        batch = local.rollout("a", n=24, steps=2, height=16, width=16, max_sequence_length=8, images=False)

    def largest_advantage(rewards):
        data = to_dataproto(batch, rewards)
        columns = data.batch["token_level_rewards"], data.batch["response_mask"], data.non_tensor_batch["uid"]
        return compute_grpo_outcome_advantage(*columns)[0].abs().max()

    assert largest_advantage(torch.full((24,), -118.731)) == 0
    assert largest_advantage([-118.731] * 24) < 1e-7  # verl's own rounding in double precision


def test_a_batch_as_a_dataproto(tmp_path):
    with Local(toys.save("qwen", tmp_path)) as local:
        batch = local.rollout(["a", "a longer prompt"], n=2, steps=4, height=16, width=16, window=[[0, 1], [1, 2]])
        gapped = local.rollout("a", steps=4, height=16, width=16, window=[0, 2], images=False)
    batch = batch[[3, 0, 2, 1]]
    data = to_dataproto(batch, [1.0, 2.0, 3.0, 4.0])
    data.check_consistency()
    uid, lengths = data.non_tensor_batch["uid"], data.batch["prompt_embeds_mask"].sum(dim=1)
    assert uid[0] == uid[2] != uid[1] == uid[3] and lengths[0] - lengths[1] == len(" longer prompt")
    assert data.non_tensor_batch["prompt"].tolist() == ["a longer prompt", "a"] * 2
    assert torch.equal(data.batch["prompt_embeds"][1, : lengths[1]], batch.conditioning[0]["prompt_embeds"])
    assert torch.equal(data.batch["all_latents"][:, 1:], batch.next_latents)
    assert data.batch["token_level_rewards"].sum(dim=1).tolist() == [1, 2, 3, 4]
    assert torch.equal(data.chunk(2)[1].batch["responses"], batch.images[2:])

    assert "all_latents" not in (tensors := to_dataproto(gapped).batch)
    assert torch.equal(tensors["next_latents"], gapped.next_latents)
    with pytest.raises(InvalidRequestError, match="rewards"):
        to_dataproto(batch, [1.0])
