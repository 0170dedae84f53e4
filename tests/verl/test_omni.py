"""verl-omni's own trainers, unchanged, against rlserve on Ray Serve. They take minutes: `-s` shows the gaps."""

import importlib.util

import pytest
from ray import serve

import rlserve
from tests import toys

if importlib.util.find_spec("verl_omni") is None:
    pytest.skip("verl-omni isn't installed", allow_module_level=True)

importlib.import_module("tests.verl.shims")
omni = importlib.import_module("tests.verl.omni")

pytestmark = [pytest.mark.own_ray, pytest.mark.usefixtures("gpu_cluster"), pytest.mark.timeout(1200)]
ROLLOUT = "actor_rollout_ref.rollout"
TOLERANCE = 1e-5
FULL = "actor_rollout_ref.model.lora_rank=0", "actor_rollout_ref.actor.optim.lr=0.003"
MERGE = ("actor_rollout_ref.model.lora={merge: true}",)
NO_VALIDATION = "trainer={val_before_train: false, test_freq: -1}"
V1 = (
    f"{ROLLOUT}={{nnodes: 1, n_gpus_per_node: 1, checkpoint_engine: {{backend: rlserve}}}}",
    f"{ROLLOUT}.engine_kwargs.rlserve.serve.gpus_per_replica=0",
    "trainer={use_v1: true, v1: {trainer_mode: separate_async}}",
    "trainer.v1.separate_async={parameter_sync_step: 1, sync_compatible: true, num_warmup_batches: 0}",
)


def gaps(metrics):
    found = {step: each.get("rollout_corr/logprob_abs_diff_max") for step, each in metrics.items() if step}
    print("largest log-prob gap of each step:", found)
    return found


def check_http(answers, steps):
    """After each sync, an image came from that step's adapter."""
    assert list(answers) == steps
    for step, (image, newest) in answers.items():
        assert newest["step"] == step and not newest["unchanged"]
        assert image["lora"] == {key: newest[key] for key in ("name", "version", "digest")}
        assert newest["version"] == steps.index(step) + 1  # all the ranks together made one
    assert len({image["data"][0]["b64_json"] for image, _ in answers.values()}) == len(steps)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return omni.save_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.mark.parametrize(("ranks", "load_format"), [(1, "dummy"), (2, "safetensors")])
def test_flow_grpo_on_shared_gpus(sd3, tmp_path, ranks, load_format):
    settings = f"trainer.n_gpus_per_node={ranks}", f"{ROLLOUT}.load_format={load_format}"
    config = omni.compose("sd3_flow_grpo", sd3, tmp_path, *settings, "trainer.total_training_steps=4")
    metrics, answers = omni.train(config, stale_after=3)
    gap = gaps(metrics)
    assert max(gap[1], gap[2], gap[3]) <= TOLERANCE
    assert gap[4] > 10 * TOLERANCE
    check_http(answers, [0, 1, 2, 4])
    assert not serve.status().applications  # the service ended with its job


def test_dance_grpo_attached_over_http(sd3, tmp_path):
    with rlserve.launch(sd3, port=0, threads=1, gpus_per_replica=0) as service:
        settings = (
            f"{ROLLOUT}.engine_kwargs.rlserve={{attach: '{service.url}', same_noise: true}}",
            f"{ROLLOUT}.algo={{sde_type: dance_sde, noise_level: 0.3, sde_window_size: null}}",
            "actor_rollout_ref.actor.diffusion_loss.loss_mode=dance_grpo",
        )
        metrics, answers = omni.train(omni.compose("sd3_attached", sd3, tmp_path, *settings))
        assert service.policy("policy").step == 3  # it outlives the job
    assert max(gaps(metrics).values()) <= TOLERANCE
    check_http(answers, [0, 1, 2, 3])


def test_a_served_reward_on_shared_gpus(sd3, tmp_path):
    settings = (
        f"{ROLLOUT}.engine_kwargs.rlserve.serve.rewards.text=tests.verl.reward:prompt_length",
        "reward.custom_reward_function={path: 'pkg://rlserve.integrations.verl.reward', name: compute_score}",
    )
    metrics, _ = omni.train(omni.compose("sd3_served_ocr", sd3, tmp_path, *settings))
    assert all(len("a fox") <= metrics[step]["critic/rewards/mean"] <= len("a fox") + 11 for step in (1, 2, 3))


@pytest.mark.parametrize("trainer", [(), V1], ids=["main", "v1"])
def test_a_group_reward_with_a_named_output(sd3, tmp_path, trainer):
    settings = (
        *trainer,
        f"{ROLLOUT}.engine_kwargs.rlserve.serve.rewards.wins.spec=tests.verl.reward:win_rate",
        "reward.custom_reward_function={path: 'pkg://rlserve.integrations.verl.reward', name: compute_score}",
        # In the main trainer, two agent workers split the second of three groups, and pad validation to four samples.
        f"{ROLLOUT}.agent.num_workers=2",
        "reward.num_workers=2",
        "data={train_batch_size: 3, val_max_samples: 3}",
        "actor_rollout_ref.actor.ppo_mini_batch_size=3",
        "trainer.total_training_steps=2",
    )
    config = omni.compose("sd3_group_reward", sd3, tmp_path, *settings)
    # All rows have the same prompt, so that it can't tell the groups apart.
    rows = [omni.data_row(0, False) | {"extra_info": {"raw_prompt": "a fox", "row": row}} for row in range(12)]
    omni.pandas.DataFrame(rows).to_parquet(config.data.train_files)
    metrics, _ = omni.train(config, ask_http=False)
    print({(step, key): x for step in metrics for key, x in metrics[step].items() if key.startswith(("critic", "val"))})
    assert max(gaps(metrics).values()) <= TOLERANCE
    for step in metrics[1], metrics[2]:
        assert [step[f"critic/rewards/{each}"] for each in ("min", "mean", "max")] == pytest.approx([0, 0.5, 1])
        assert 0 < abs(step["critic/wins/redness/mean"]) < 0.5 and step["actor/grad_norm"] > 0
    [validation] = [value for key, value in metrics[0].items() if key.endswith("toy/reward/mean@1")]
    assert 0 < abs(validation) < 0.5  # the redness, and not a win rate


@pytest.mark.parametrize("weights", [(), FULL, MERGE], ids=["lora", "full", "merge"])
def test_separate_async_through_the_checkpoint_engine(sd3, tmp_path, weights):
    settings = (
        *weights,
        f"{ROLLOUT}.n_gpus_per_node=1",
        f"{ROLLOUT}.engine_kwargs.rlserve.serve.gpus_per_replica=0",  # Ray's GPUs aren't real here
        "trainer.v1.separate_async={sync_compatible: true, num_warmup_batches: 0}",  # so that it stays on policy
    )
    metrics, answers = omni.train(omni.compose("sd3_separate_async", sd3, tmp_path, *settings))
    assert max(gaps(metrics).values()) <= TOLERANCE
    check_http(answers, [0, 1, 2, 3])


def test_mix_grpo_on_qwen_image(qwen, tmp_path):
    config = omni.compose("qwen_image_mix_grpo", qwen, tmp_path, f"{ROLLOUT}.algo.iters_per_group=1")
    metrics, answers = omni.train(config)
    assert max(gaps(metrics).values()) <= TOLERANCE
    check_http(answers, [0, 1, 2, 3])


def test_diffusion_nft_on_qwen_image(qwen, tmp_path):
    metrics, answers = omni.train(omni.compose("qwen_image_nft", qwen, tmp_path))
    assert all(metrics[step]["actor/grad_norm"] > 0 for step in (1, 2, 3))
    check_http(answers, [0, 1, 2, 3])


def check_four_steps(config):
    """Three steps agree with the trainer, and the fourth, whose sync is left out, doesn't."""
    config.trainer.total_training_steps = 4
    metrics, _ = omni.train(config, stale_after=3, ask_http=False)
    gap = gaps(metrics)
    assert max(gap[1], gap[2], gap[3]) <= TOLERANCE
    assert gap[4] > 10 * TOLERANCE


@pytest.mark.parametrize(
    ("name", "weights"), [("wan_dance_grpo", ()), ("wan_dance_grpo_full", FULL)], ids=["lora", "full"]
)
def test_dance_grpo_on_wan_with_a_served_reward(tmp_path, name, weights):
    settings = (
        *weights,
        f"{ROLLOUT}.pipeline={{height: 72, width: 64, num_inference_steps: 10}}",  # 72 is rounded down
        f"{ROLLOUT}.engine_kwargs.rlserve.serve.rewards.red=tests.verl.reward:video_redness",
        "reward.custom_reward_function={path: 'pkg://rlserve.integrations.verl.reward', name: compute_score}",
        "reward.custom_reward_function.reward_kwargs.reward=red",
    )
    check_four_steps(omni.compose(name, toys.save("wan-5b", tmp_path / "model"), tmp_path, *settings))


def test_full_weights_on_two_shared_gpus(sd3, tmp_path):
    check_four_steps(omni.compose("sd3_flow_grpo", sd3, tmp_path, *FULL, NO_VALIDATION, "trainer.n_gpus_per_node=2"))


def test_lora_merge_on_shared_gpus(sd3, tmp_path):
    check_four_steps(omni.compose("sd3_flow_grpo", sd3, tmp_path, *MERGE, NO_VALIDATION))


def test_flow_grpo_on_qwen_image_edit(tmp_path):
    pytest.importorskip("qwen_vl_utils")  # verl reads the images with it, and it needs torchvision
    model = omni.save_qwen(tmp_path / "model", "qwen-edit-plus")
    settings = (  # few samples and steps, since every input image is 4,096 tokens
        f"{ROLLOUT}={{n: 2, prompt_length: 192, pipeline: {{num_inference_steps: 3, max_sequence_length: 128}}}}",
        f"{ROLLOUT}.algo={{sde_window_size: 1, sde_window_range: [0, 2]}}",
        "data.max_prompt_length=192",
        NO_VALIDATION,
    )
    check_four_steps(omni.compose("qwen_image_edit_flow_grpo", model, tmp_path, *settings, with_images=True))
