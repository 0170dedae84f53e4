"""The actor that verl calls, as a plain object in front of a service that never answers."""

import asyncio

import pytest

from rlserve.integrations.verl.server import Server
from tests.verl.jobs import PARAMS, job, without_a_model

PROMPT = {"prompt_ids": [1], "extra_prompt_ids": {"clip": [1], "t5": [1]}}


class BusyClient:
    def __init__(self):
        self.requests = asyncio.Queue()

    async def rollout_async(self, **arguments):
        self.requests.put_nowait(arguments)
        await asyncio.Event().wait()


@pytest.mark.parametrize("shared", ["request_id", "session_id"])
def test_an_abort_stops_every_sample_with_that_id_and_no_other(shared, monkeypatch):
    async def scenario():
        monkeypatch.setattr(Server, "_client", client := BusyClient())
        server = Server(job())
        server._pipeline = without_a_model(job())
        await server.synced(1, 0)
        ids = [{"request_id": f"own-{i}", shared: group} for i, group in enumerate(["a", "a", "b"])]
        *group, other = [asyncio.create_task(server.generate(sampling_params=PARAMS, **each, **PROMPT)) for each in ids]
        for _ in ids:
            await client.requests.get()
        assert (await server.abort_request("a"))["aborted"]
        assert [each.stop_reason for each in await asyncio.gather(*group)] == ["aborted"] * 2
        assert (await server.abort_all_requests())["request_ids"] == [ids[2]["request_id"]]
        assert (await other).stop_reason == "aborted"

    asyncio.run(asyncio.wait_for(scenario(), 30))
