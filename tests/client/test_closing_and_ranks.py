"""What the client itself adds to a call: an end when it is closed, and its rank's own samples."""

import asyncio
import threading

import pytest
import torch

from rlserve.errors import RLServeError
from tests.service import QUICK, eventually
from tests.serving.in_process import in_process


@pytest.mark.slow
@pytest.mark.parametrize("http", [False, True])
def test_closing_a_client_fails_its_running_calls_at_once(tmp_path, monkeypatch, http):
    working = threading.Event()

    async def leave_under_a_call(client):
        async with client:
            call = asyncio.create_task(client.generate_async("a", timeout=500))
            await asyncio.to_thread(working.wait, 60)
        await asyncio.wait_for(call, 20)

    with in_process(tmp_path, monkeypatch) as service:
        service.work = lambda plan, version: working.set() or asyncio.sleep(500)
        with pytest.raises(RLServeError, match="closed while it waited for the service to sample"):
            asyncio.run(leave_under_a_call(service.connect(http)))


def test_a_change_that_closing_interrupts_says_that_its_outcome_is_unknown(tmp_path, monkeypatch):
    async def leave_under_a_call(client):
        async with client:
            call = asyncio.create_task(client.remove_async("policy"))
            await asyncio.to_thread(eventually, client._connection._calls.get)
        await asyncio.wait_for(call, 20)

    message = r"closed while it waited for policy to be removed\. The outcome is unknown"
    with in_process(tmp_path, monkeypatch) as service, service.paused(), pytest.raises(RLServeError, match=message):
        asyncio.run(leave_under_a_call(service.connect()))


@pytest.mark.slow
def test_ranks_with_one_seed_get_different_samples_and_seeds_stay_exact(tmp_path, monkeypatch, engine):
    def samples(rank, **options):
        monkeypatch.setenv("RANK", str(rank))
        return client.rollout("a", n=2, **QUICK, **options).final_latents

    with in_process(tmp_path, monkeypatch, engine) as service, service.connect() as client:
        monkeypatch.delenv("RANK", raising=False)
        alone = client.rollout("a", n=2, seed=1, **QUICK).final_latents
        by_step_and_rank = {(step, rank): samples(rank, seed=step) for step in (0, 1) for rank in (0, 1, 2)}
        assert len(torch.cat(list(by_step_and_rank.values())).unique(dim=0)) == 12
        assert torch.equal(by_step_and_rank[1, 0], alone)
        assert torch.equal(by_step_and_rank[1, 2], samples(2, seed=1))
        assert torch.equal(samples(0, seeds=[5, 6]), samples(1, seeds=[5, 6]))
        assert client.generate("a", seed=7, **QUICK)[0].info["seed"] == 7  # a plain image stays the pipeline's

        # A process group's own rank wins over the launcher's variable.
        monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.distributed, "get_rank", lambda: 2)
        assert torch.equal(samples(0, seed=1), by_step_and_rank[1, 2])
