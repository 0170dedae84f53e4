"""Samples on their way from verl-omni's agent loop, through its reward managers, to the service. Ray isn't needed."""

import asyncio
import copy
import importlib.util
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from rlserve.integrations.verl.job import with_rewards
from rlserve.integrations.verl.replies import VerlOutput
from rlserve.integrations.verl.server import Server
from tests.serving.in_process import in_process
from tests.serving.rewards.test_groups import REWARDS, serve_rewards
from tests.verl.jobs import PARAMS, job, without_a_model

if importlib.util.find_spec("verl_omni") is None:
    pytest.skip("verl-omni isn't installed", allow_module_level=True)

importlib.import_module("tests.verl.shims")
omni = importlib.import_module("tests.verl.omni")
load_reward_manager = importlib.import_module("verl.trainer.ppo.reward").load_reward_manager
AgentLoopWorker = importlib.import_module("verl_omni.agent_loop").DiffusionAgentLoopWorker

FUNCTION = "path: 'pkg://rlserve.integrations.verl.reward', name: compute_score"
ONE = "reward.custom_reward_function={" + FUNCTION + ", reward_kwargs: {reward: group, outputs: [place, width]}}"
ENTRY = FUNCTION + ", required: true, outputs: [place, width]"
SEVERAL = (
    "reward.reward_manager.name=MultiVisualRewardManager",
    "reward.custom_reward_function.path=null",
    f"reward.reward_functions.a={{{ENTRY}, reward: group}}",
    f"reward.reward_functions.b={{{ENTRY}, reward: single, weight: 0}}",
    f"reward.reward_functions.c={{{ENTRY}, reward: group, weight: 10}}",
)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts an edit job with groups of four, whose rewards give the size of their call. It can score one sample."""

    async def start(*overrides, **options):
        config = omni.compose("sd3_group_reward", "a/model", tmp_path, *overrides)
        settings = job("qwen-edit-plus", validation_reward="single", **options)
        server = Server(with_rewards(replace(settings, serve={"rewards": REWARDS}), config))
        server._pipeline = without_a_model(settings)
        server._pipeline.reply = lambda *_: VerlOutput(torch.ones(3, 4, 4, dtype=torch.uint8))
        await server.synced(1, 0)
        monkeypatch.setattr("rlserve.integrations.verl.reward.ask_server", lambda _, *args: server.score(*args))

        def reward_worker():
            manager = load_reward_manager(config, None)
            call = SimpleNamespace(remote=lambda data: manager.run_single(copy.deepcopy(data)))
            return SimpleNamespace(compute_score=call)

        worker = SimpleNamespace(reward_loop_worker_handles=[reward_worker(), reward_worker()])

        async def score(uid, width, index=None, validate=False):
            made = await server.generate("id", [1], PARAMS, image_data=[Image.new("RGB", (width, width))])
            output = SimpleNamespace(reward_score=None, num_turns=2, extra_fields=made.extra_fields)
            output.metrics = SimpleNamespace()
            row = (
                omni.data_row(0, False) | {"uid": uid} | ({} if index is None else {"_rollout_seed_global_idx": index})
            )
            pixels = made.diffusion_output[None]
            await AgentLoopWorker._compute_score(worker, output, torch.ones(1, 1), pixels, row, validate)
            return {"score": output.reward_score} | output.extra_fields["reward_extra_info"]

        return score

    with in_process(tmp_path, monkeypatch, rewards=REWARDS) as service:
        serve_rewards(service)
        monkeypatch.setattr(Server, "_client", client := service.connect())
        client.rollout_async = lambda **_: asyncio.sleep(0)
        yield start


def run(scenario):
    return asyncio.run(asyncio.wait_for(scenario(), 60))


@pytest.mark.parametrize("uids", ["abc", "aab"], ids=["new uids", "the data set's uids"])
def test_rows_with_one_prompt_stay_apart_in_order_and_with_their_input_images(start, uids):
    async def scenario():
        score = await start(ONE)
        return await asyncio.gather(*(score(uids[i // 4], 28 + i // 4, i) for i in arrivals))

    arrivals = random.Random(0).sample(range(12), 12)
    assert run(scenario) == [{"score": 4, "acc": 4, "group/place": i % 4, "group/width": 28 + i // 4} for i in arrivals]


def test_the_v1_trainers_samples_are_grouped_by_their_uid_alone(start):
    async def scenario():
        score = await start(ONE)
        return await asyncio.gather(*(score(uid, width) for uid, width in [("a", 28), ("b", 29)] * 4))

    found = run(scenario)
    assert [(each["score"], each["group/width"]) for each in found] == [(4, 28), (4, 29)] * 4
    assert sorted(each["group/place"] for each in found[::2]) == [0, 1, 2, 3]


def test_a_weighted_sum_of_group_rewards_and_others(start):
    async def scenario():
        score = await start(*SEVERAL)
        return await asyncio.gather(*(score("ab"[i // 4], 28 + i // 4, i) for i in range(8)))

    for i, found in enumerate(run(scenario)):
        assert found["score"] == 4 + 10 * 4 and found["reward/b/single/width"] == 28 + i // 4
        assert found["reward/a/group/place"] == found["reward/c/group/place"] == i % 4


def test_validation_scores_one_sample_with_the_other_reward(start):
    async def scenario():
        return await (await start(ONE))("a", 28, validate=True)

    expected = {"score": 1, "acc": 1, "group/place": torch.nan, "group/width": torch.nan}
    assert run(scenario) == pytest.approx(expected, nan_ok=True)
