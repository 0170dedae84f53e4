"""How many copies the ingress makes of a reply, and that the default limits fit the shipped head node."""

import asyncio
import json
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
import yaml

from rlserve.config import GiB, MiB, ServeConfig
from rlserve.diffusion.batch import Batch
from rlserve.protocol.messages import SampleReply, pack, unpack
from tests.serving.http.planner import Planner

TESTS = Path(__file__).parents[2]


@pytest.mark.slow
def test_a_large_reply_leaves_in_chunks_and_counts_until_it_is_read(tmp_path):
    batch = Batch.load(TESTS / "release/stored/batch.safetensors")
    large = torch.randint(256, (len(batch), 48 * MiB // len(batch) + 1), dtype=torch.uint8)
    batch = batch.with_extras(large=large, narrow=torch.rand(len(batch), 3).bfloat16())
    planner = Planner()
    planner.sample = lambda *_, **__: asyncio.sleep(0, SampleReply([pack(batch)], {}))
    asked = [{"type": "http.request", "body": json.dumps({"prompts": "a"}).encode()}]
    scope = {"type": "http", "method": "POST", "path": "/v1/rollouts", "query_string": b""}
    scope["headers"] = [(b"content-type", b"application/json")]
    sizes, counted = [], set()

    async def receive():
        return asked.pop() if asked else {"type": "http.disconnect"}

    async def send(message):
        sizes.append(file.write(message.get("body", b"")))
        counted.add(planner.admission.queued["bytes"])

    with (tmp_path / "reply").open("wb") as file:
        tracemalloc.start()  # it sees bytes, and not the one copy in torch's memory
        try:
            asyncio.run(planner.app(scope, receive, send))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert max(sizes) <= 8 * MiB
    assert peak < large.nbytes * 2 / 3
    assert counted == {sum(sizes)}
    assert planner.admission.queued["bytes"] == 0

    replace(unpack([pack(batch)]), timings={}).save(tmp_path / "saved")
    ours, theirs = (safetensors.torch.load_file(tmp_path / name) for name in ("reply", "saved"))
    assert ours.keys() == theirs.keys()
    assert all(ours[key].dtype == theirs[key].dtype and torch.equal(ours[key], theirs[key]) for key in ours)
    assert Batch.load(tmp_path / "reply").prompts == batch.prompts


def test_chunks_do_not_pile_up_before_a_server_that_only_queues_them(monkeypatch):
    """As Serve does: its `send` returns at once, and another task takes all that waits."""
    from rlserve.serving.http import routes

    monkeypatch.setattr(routes, "_CHUNK", 4096)
    monkeypatch.setattr(routes, "_PATIENCE", 60)
    waiting, piles = [], []

    async def send(message):
        waiting.append(message)

    async def main():
        reply = routes.BatchFile(Batch.load(TESTS / "release/stored/batch.safetensors"))
        sending = asyncio.create_task(reply({}, None, send))
        while not sending.done():
            await asyncio.sleep(0.02)
            piles.append(len(waiting))
            waiting.clear()

    asyncio.run(main())
    assert sum(piles) > 10
    assert max(piles) <= 5  # with the reply's headers, or its end


def test_a_full_queue_of_replies_fits_the_shipped_head_node():
    *_, service = yaml.safe_load_all((TESTS.parent / "configs/kuberay/rayservice.yaml").read_text())
    [head] = service["spec"]["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]["containers"]
    memory = int(head["resources"]["limits"]["memory"].removesuffix("Gi")) * GiB
    limits = ServeConfig(model="toy")
    assert limits.max_trajectory_bytes <= limits.max_queued_bytes
    # One copy is in Ray's object store, which gets 30% of a node, and one in the ingress. The processes get a quarter.
    assert limits.max_queued_bytes <= 0.3 * memory
    assert 0.3 * memory + limits.max_queued_bytes <= 0.75 * memory
