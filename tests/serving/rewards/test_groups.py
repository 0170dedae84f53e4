"""Whole groups, input images and named outputs in the service. Its parts run here without Ray."""

import asyncio
import itertools
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from rlserve.diffusion.batch import Batch
from rlserve.errors import InvalidRequestError, RewardError, TooLargeError
from rlserve.protocol.messages import pack
from rlserve.protocol.reward_inputs import RewardRow
from rlserve.rewards import Reward
from rlserve.serving.rewards.batcher import RewardBatcher
from rlserve.serving.rewards.caller import GroupScorer, RewardCaller
from rlserve.serving.rewards.replica import score_rows
from tests import toys
from tests.local import Local
from tests.serving.dispatch.stand_ins import StandIns, simulate, work
from tests.serving.in_process import in_process
from tests.toys.case import picture

REWARDS = {"group": {"spec": "color:red", "per_group": True, "batch_size": 2}, "single": "color:red"}


class Counting:
    """Its score is the call's size. It names each image's place and inputs, and for an owl one more output."""

    reads_input_images = True

    def __call__(self, images, prompts, metadata, input_images):
        widths = [sum(each.width for each in own) for own in input_images]
        owls = {"owl": [1 if prompt == "owl" else None for prompt in prompts]} if "owl" in prompts else {}
        return {"reward": [len(images)] * len(images), "place": list(range(len(images))), "width": widths} | owls


def serve_rewards(service):
    def caller(name, settings):
        reward = partial(score_rows, Reward(name, Counting(), built_in=False), name)
        batcher = RewardBatcher(reward, settings.batch_size, 60, settings.per_group)
        replica = SimpleNamespace(
            score=lambda images, rows, alone, caller, prefer: batcher.score(images[0], rows, alone, caller)
        )
        return RewardCaller(name, replica, list, 60, patience=60)

    async def sample(plan, weights):
        scorer = GroupScorer(plan, callers)
        batch = asyncio.wrap_future(service.engine.submit(plan, (), scorer.on_group))
        return pack(replace(await batch, rewards=await scorer.scores()))

    callers = service.gateway._rewards = {name: caller(name, each) for name, each in service.config.rewards.items()}
    service.sample = sample


@settings(max_examples=15)
@given(st.integers(1, 3), st.sampled_from([2, 5, 17, 70]), st.integers(1, 4), st.booleans(), st.integers(0, 3))
def test_no_share_or_rerun_holds_a_part_of_a_group(groups, n, replicas, same_noise, dies_at):
    async def main():
        workers, calls = StandIns(*range(40, 40 + 30 * replicas, 30)), itertools.count(1)
        workers.kills = lambda plan: next(calls) == dies_at
        await workers.sample(replace(work(groups, n, same_noise=same_noise), scored_together=n))
        for _, _, share, _ in workers.sent:
            assert [sample.leaf for sample in share.samples] == list(range(n)) * (len(share) // n)

    simulate(main)


def test_groups_are_neither_cut_nor_joined_also_after_a_failure():
    def reward(images, rows):
        calls.append([row.prompt for row in rows])
        if rows[0].prompt == "bad":
            raise RewardError("no")
        return [{} for _ in rows]

    async def main():
        batcher = RewardBatcher(reward, 4, 60, per_group=True)
        asked = [
            batcher.score(np.zeros((len(each), 3, 2, 2)), [RewardRow(p, {}) for p in each], False, "")
            for each in groups
        ]
        await asyncio.gather(*asked, return_exceptions=True)

    calls, groups = [], [["a"] * 2, ["a"] * 2, ["bad"] * 2, ["b"] * 9]
    asyncio.run(main())
    assert calls == groups


@pytest.mark.slow
@pytest.mark.parametrize("http", [False, True])
def test_a_call_of_a_group_reward_is_one_group(tmp_path, monkeypatch, http):
    images, prompts = torch.zeros(40, 3, 32, 32, dtype=torch.uint8), ["fox"] * 40
    # Forty images would take several stacks, and several bodies if they didn't compress.
    with in_process(tmp_path, monkeypatch, rewards=REWARDS, max_body_bytes=65536, max_input_images=2) as service:
        serve_rewards(service)
        client = service.connect(http)
        found = client.reward_outputs("group", images, prompts)
        assert found["group"].tolist() == [40] * 40 and found["group/place"].tolist() == list(range(40))
        for arguments, message in [
            ((images[:1], ["fox"]), "groups of 2 or more"),
            ((images[:2], ["fox", "owl"]), "one prompt and one size"),
            (([images[0], images[0, :, :8]], prompts[:2]), "one prompt and one size"),
        ]:
            with pytest.raises(InvalidRequestError, match=f"group has per_group.*{message}"):
                client.reward("group", *arguments)

        wide, narrow = Image.new("RGB", (7, 2)), Image.new("RGB", (3, 2))
        inputs = [[wide], [], [narrow, wide]]
        mixed = [images[0], images[0, :, :8], images[0]]
        found = client.reward_outputs("single", mixed, ["fox", "owl", "fox"], input_images=inputs)
        assert found["single/width"].tolist() == [7, 0, 10] and found["single/owl"].nan_to_num().tolist() == [0, 1, 0]
        with pytest.raises(InvalidRequestError, match="input_images has 3 entries for 2 images"):
            client.reward("single", images[:2], prompts[:2], input_images=inputs)
        with pytest.raises(TooLargeError, match="max_input_images is 2"):
            client.reward("single", images[:1], prompts[:1], input_images=[[wide] * 3])


@pytest.mark.slow
def test_a_rollouts_rewards_get_its_groups_and_inputs_and_give_their_outputs(tmp_path, monkeypatch):
    options = {"steps": 2, "height": 16, "width": 16, "input_size": "keep", "max_sequence_length": 8, "lora": None}
    options |= {"input_images": [[picture(0, 16, 16)], [picture(1, 8, 24)]], "rewards": ["group", "single"], "seed": 0}
    with (
        Local(toys.save("kontext", tmp_path / "model")) as local,
        in_process(tmp_path, monkeypatch, local.engine, rewards=REWARDS) as service,
    ):
        serve_rewards(service)
        shares = []
        service.work = lambda plan, version: asyncio.sleep(0, shares.append(plan.scored_together))
        whole = service.connect(http=True).rollout(["fox", "owl"], n=3, **options)
        streamed = service.connect().stream(["fox", "owl"], branches=[3], **options)
        joined = Batch.concat(sorted(streamed, key=lambda group: group.prompts))
        with pytest.raises(InvalidRequestError, match="group has per_group"):
            service.connect().rollout(["fox", "owl"], **options)
    assert set(shares) == {3}
    whole.save(tmp_path / "batch")
    for batch in (whole, joined, Batch.load(tmp_path / "batch")):
        assert batch.rewards["group"].tolist() == [3] * 6 and batch.rewards["group/place"].tolist() == [0, 1, 2] * 2
        assert batch.rewards["single/width"].tolist() == [16] * 3 + [24] * 3
        assert batch.rewards["group/owl"].nan_to_num(-1).tolist() == [-1] * 3 + [1] * 3
