"""How a reward's calls are joined and retried. None of it needs Ray."""

import asyncio
import threading
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlserve.errors import InvalidRequestError, ReplicaFailedError, RewardError, RewardValueError, UnavailableError
from rlserve.protocol.reward_inputs import RewardRow
from rlserve.rewards import Reward
from rlserve.rewards.reward import Unscored
from rlserve.serving import rpc
from rlserve.serving.rewards.batcher import RewardBatcher
from rlserve.serving.rewards.caller import GroupScorer, RewardCaller
from rlserve.serving.rewards.replica import score_rows
from tests.serving.dispatch.stand_ins import work


def ask(batcher, values, side=2, prompt="a", alone=False, caller=""):
    images = np.stack([np.full((3, side, side), value, np.uint8) for value in values])
    rows = [RewardRow(prompt, {"v": [v]}) for v in values]

    async def scores():
        return [
            each if isinstance(each, str) else each["r"] for each in await batcher.score(images, rows, alone, caller)
        ]

    return asyncio.ensure_future(scores())


class Recorder:
    """Scores an image with its first pixel, and then spoils its inputs. A prompt can make it misbehave."""

    def __init__(self):
        self.calls = []
        self.go = threading.Event()

    def __call__(self, images, rows):
        return score_rows(Reward("recorder", self.score, built_in=False), "r", images, rows)

    def score(self, images, prompts, metadata):
        values = images[:, 0, 0, 0].double()
        self.calls.append(values.tolist())
        assert [row["v"].pop() for row in metadata] == values.tolist()
        images.zero_()
        if "hang" in prompts:
            self.go.wait(60)
        if "raise" in prompts:
            raise RewardError("no")
        if "exit" in prompts:
            raise SystemExit(1)
        values = (values * 1e300 if "huge" in prompts else values).tolist()
        return [
            Unscored("blurred") if prompt == "decline" else each for prompt, each in zip(prompts, values, strict=True)
        ]


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 2), st.booleans()), min_size=1, max_size=8))
def test_every_caller_gets_its_own_scores_from_calls_within_the_batch_size(callers):
    async def main():
        batcher = RewardBatcher(reward := Recorder(), 4, 60)
        wanted = [list(range(10 * i, 10 * i + count)) for i, (count, _, _) in enumerate(callers)]
        asked = [
            ask(batcher, values, side, alone=alone, caller=str(len(values) % 3))
            for values, (_, side, alone) in zip(wanted, callers, strict=True)
        ]
        assert await asyncio.gather(*asked) == wanted
        for call in reward.calls:
            owners = {int(value) // 10 for value in call}
            assert len(call) <= 4 and (len(owners) == 1 or not any(callers[i][2] for i in owners))
        assert (batcher.counts["images"], batcher.counts["calls"]) == (sum(map(len, wanted)), len(reward.calls))

    asyncio.run(main())


def test_callers_lead_calls_in_turn_and_share_their_places():
    async def calls(*asks):
        batcher = RewardBatcher(reward := Recorder(), 4, 60)
        await asyncio.gather(*(ask(batcher, values, caller=caller) for caller, values in asks))
        assert not batcher._leaders
        return reward.calls

    whole = asyncio.run(calls(("x", [1] * 16), ("y", [2] * 8)))
    assert [call[0] for call in whole] == [1, 2, 1, 2, 1, 1]
    joined = asyncio.run(calls(*[("x", [1, 1])] * 4, *[("y", [2])] * 4))
    assert [sorted(call) for call in joined] == [[1, 1, 2, 2], [1, 1, 2, 2], [1, 1, 1, 1]]


def test_a_rollouts_images_reach_the_reward_as_its_callers(monkeypatch):
    monkeypatch.setattr(rpc, "put", lambda value: asyncio.sleep(0, value))

    async def main():
        replicas = SimpleNamespace(
            score=lambda *_, alone, caller, prefer: asyncio.sleep(0, [{"taste": caller == "trainer"}])
        )
        plan = replace(work(caller="trainer"), rewards=("taste",))
        scorer = GroupScorer(plan, {"taste": RewardCaller("taste", replicas, list, 300, patience=600)})
        scorer.on_group([0], torch.zeros(1, 3, 2, 2))
        return await scorer.scores()

    assert asyncio.run(main())["taste"].tolist() == [1]


@pytest.mark.parametrize("prompt", ["raise", "exit", "huge"])
def test_a_joined_call_that_fails_runs_again_in_parts(prompt):
    async def main():
        batcher = RewardBatcher(reward := Recorder(), 4, 60)
        asked = ask(batcher, [1, 2]), ask(batcher, [3], prompt=prompt), ask(batcher, [4])
        first, bad, last = await asyncio.gather(*asked, return_exceptions=True)
        assert (first, last) == ([1, 2], [4]) and isinstance(bad, RewardError)
        assert reward.calls == [[1, 2, 3, 4], [1, 2], [3], [4]] and batcher.failure is None

    asyncio.run(main())


def test_a_hang_fails_its_own_images_and_sends_the_waiting_ones_elsewhere():
    async def main():
        batcher = RewardBatcher(reward := Recorder(), 1, 0.05)
        results = await asyncio.gather(ask(batcher, [1], prompt="hang"), ask(batcher, [2]), return_exceptions=True)
        reward.go.set()
        assert [type(each) for each in results] == [RewardError, ReplicaFailedError]
        with pytest.raises(ReplicaFailedError, match=r"didn't return within 0\.05 s"):
            await ask(batcher, [3])

    asyncio.run(main())


def test_a_declined_image_spares_its_call_and_is_counted_apart_from_failures():
    async def main():
        batcher = RewardBatcher(Recorder(), 4, 60)
        await asyncio.gather(ask(batcher, [9], prompt="raise"), return_exceptions=True)
        assert batcher.last_error == "the reward recorder failed: no"
        assert await asyncio.gather(ask(batcher, [1, 2]), ask(batcher, [3], prompt="decline")) == [[1, 2], ["blurred"]]
        assert [batcher.counts[key] for key in ("images", "unscored", "failures", "calls")] == [2, 1, 1, 2]
        assert (batcher.last_error, batcher.call_seconds) == (None, 0)

    asyncio.run(main())


def test_a_failed_calls_error_holds_none_of_its_tensors():
    held = []

    def reward(images, rows):
        held.append(weakref.ref(activations := images.float()))
        raise RewardError(f"no room beside {len(activations)} images")

    async def main():
        [error] = await asyncio.gather(ask(RewardBatcher(reward, 4, 60), [1]), return_exceptions=True)
        assert isinstance(error, RewardError) and held[0]() is None

    asyncio.run(main())


def test_cancelled_images_are_not_scored():
    async def main():
        batcher = RewardBatcher(reward := Recorder(), 1, 60)
        first, cancelled, last = ask(batcher, [1], prompt="hang"), ask(batcher, [2, 3]), ask(batcher, [4])
        await asyncio.sleep(0)
        cancelled.cancel()
        await asyncio.wait([cancelled])
        reward.go.set()
        assert await asyncio.gather(first, last) == [[1], [4]] and reward.calls == [[1], [4]]

    asyncio.run(main())


def through_caller(outcomes, **options):
    """Gives the result or the error, and whether each attempt asked to run alone."""
    attempts = []

    async def score(images, rows, alone, caller, prefer):
        attempts.append(alone)
        if isinstance(outcome := outcomes[len(attempts) - 1], Exception):
            raise outcome
        return outcome

    async def main():
        caller = RewardCaller("taste", SimpleNamespace(score=score), list, 300, patience=600, pause=0)
        return await asyncio.gather(caller.score(None, [RewardRow("a", {})], **options), return_exceptions=True)

    return *asyncio.run(main()), attempts


@pytest.mark.parametrize("error", [RewardError("why"), RewardValueError("why"), UnavailableError("why")])
def test_a_reward_gets_three_attempts(error):
    assert through_caller([error, error, [0.5]]) == ([0.5], [False, True, True])
    failure, _ = through_caller([error] * 3)
    assert isinstance(failure, RewardError) and str(failure) == "the reward taste failed 3 times. The last time: why"


def test_a_failed_replica_costs_no_attempt_and_bad_input_gets_no_second():
    assert through_caller([*[ReplicaFailedError("hung")] * 5, [0.5]]) == ([0.5], [False] * 6)
    failure, attempts = through_caller([InvalidRequestError("no text", "metadata")])
    assert (type(failure), failure.param, attempts) == (InvalidRequestError, "metadata", [False])


def test_a_declined_image_is_passed_over_only_for_a_caller_that_allows_it():
    [score], attempts = through_caller([["blurred"]], allow_unscored=True)
    assert score == {} and attempts == [False]
    failure, _ = through_caller([["blurred"]] * 3)
    assert isinstance(failure, RewardError) and "blurred" in str(failure)


def test_a_frozen_replica_is_left_and_avoided_until_it_thaws_but_a_slow_one_is_not():
    async def main():
        asked, thawed = [], asyncio.Event()

        async def ping(prefer):
            if prefer == "frozen":
                await thawed.wait()

        async def score(*_, prefer, **__):
            asked.append(prefer)
            await ping(prefer)
            await asyncio.sleep(0.1)  # longer than the timeout, as behind a queue
            return [1.0]

        replicas = SimpleNamespace(score=score, ping=ping)
        caller = RewardCaller("taste", replicas, lambda: ["frozen", "slow"], 0.03, patience=60, pause=0)

        async def two_at_once():
            asked.clear()
            assert await asyncio.gather(*(caller.score(None, [RewardRow("a", {})]) for _ in range(2))) == [[1], [1]]
            return sorted(asked)

        assert await two_at_once() == ["frozen", "slow", "slow"]
        assert await two_at_once() == ["slow", "slow"]
        thawed.set()
        await asyncio.sleep(0)
        assert await two_at_once() == ["frozen", "slow"]

    asyncio.run(main())


def test_waiting_goes_on_while_a_replica_works_and_ends_once_none_does():
    async def main():
        pings = []

        async def ping(prefer):
            pings.append(None)
            if len(pings) > 10:
                raise ReplicaFailedError("hung")

        replicas = SimpleNamespace(score=lambda *_, **__: asyncio.Event().wait(), ping=ping)
        with pytest.raises(RewardError, match="taste has had no working replica"):
            await RewardCaller("taste", replicas, list, 0.1, patience=0.2).score(None, [RewardRow("a", {})])
        assert len(pings) > 10

    asyncio.run(main())
