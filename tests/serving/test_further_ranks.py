"""How a worker waits for its further ranks and watches them. Each actor's call is a future that the test ends."""

import asyncio
import threading
from types import SimpleNamespace

import pytest
import ray

from rlserve.config import ServeConfig
from rlserve.errors import ConfigError, UnavailableError
from rlserve.serving.ranks import FurtherRanks


def run(scenario):
    async def with_one_rank():
        ranks = FurtherRanks(ServeConfig(model="toy", parallel={"weights": 2}, stall_timeout=1))
        calls = {"follow": asyncio.Future(), "describe": asyncio.Future()}
        methods = {name: SimpleNamespace(remote=lambda *_, call=call: call) for name, call in calls.items()}
        ranks._actors[1] = SimpleNamespace(**methods)
        await asyncio.wait_for(scenario(ranks, calls["follow"]), 120)

    asyncio.run(with_one_rank())


def test_a_rank_that_dies_before_they_meet_ends_the_start():
    async def scenario(ranks, following):
        following.set_exception(ray.exceptions.ActorDiedError())
        met = threading.Event()
        try:
            with pytest.raises(UnavailableError, match="rank 1 died"):
                await ranks.load(lambda _: met.wait(), asleep=False)
        finally:
            met.set()

    run(scenario)


def test_the_first_ranks_error_is_raised_after_it_has_dismissed_the_others():
    def refuse(_):
        raise ConfigError("the files are torn")

    async def scenario(ranks, following):
        following.set_result(None)
        with pytest.raises(ConfigError, match="torn"):
            await ranks.load(refuse, asleep=False)

    run(scenario)


@pytest.mark.slow
@pytest.mark.parametrize(("dies", "reason"), [(True, "rank 1 died"), (False, "rank 1 hasn't answered")])
def test_an_idle_rank_that_is_lost_fails_the_replica_and_is_killed(monkeypatch, dies, reason):
    monkeypatch.setattr(ray, "kill", (killed := []).append)

    async def scenario(ranks, following):
        assert (await ranks.load(lambda meeting: meeting, asleep=False)).startswith("127.0.0.1:")
        ranks.watch((failure := asyncio.Future()).set_result)
        if dies:
            asyncio.get_running_loop().call_soon(following.set_exception, ray.exceptions.ActorDiedError())
        assert (await failure).startswith(reason)
        assert killed == [ranks._actors[1]]

    run(scenario)
