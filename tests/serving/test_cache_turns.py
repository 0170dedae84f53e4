"""An adapter that finds a replica's cache full of busy ones gets its turn."""

import asyncio
from types import SimpleNamespace

import pytest

from rlserve.diffusion.plan import make_plan
from rlserve.diffusion.request import ImageRequest
from rlserve.lora.formats import read_adapter
from rlserve.protocol.messages import PackedWeights, Version
from rlserve.serving import worker
from tests import toys
from tests.local import Local


@pytest.mark.slow
def test_a_ninth_adapter_waits_only_for_the_shares_ahead_of_it(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "_RECHECK", 600)  # so that polling can't be what lets it in
    adapters = [read_adapter(toys.add_lora(toys.pipeline("unet").unet, seed=seed)) for seed in range(9)]
    versions = [Version(str(i), each.digest, 1, each.nbytes) for i, each in enumerate(adapters)]
    publisher = SimpleNamespace(fetch=lambda each, _: asyncio.sleep(0, [PackedWeights.of(adapters[int(each.name)])]))
    finished = []

    async def main(local):
        held = worker.HeldVersions(local.config, local.engine, publisher, asyncio.Event(), 1 << 30)
        plan = make_plan(ImageRequest(steps=2), local.engine.profile, local.config)

        async def sample(index):
            await asyncio.wrap_future(await held.submit(plan, ((versions[index], 1.0),), None))
            finished.append(index)

        async def keep_busy(index):
            while 8 not in finished:
                await sample(index)

        busy = asyncio.gather(*(keep_busy(index % 8) for index in range(16)))
        while len(set(finished)) < 8:
            await asyncio.sleep(0.01)
        before = len(finished)
        await asyncio.gather(sample(8), busy)
        while not local.engine.idle:  # it tells this loop of each adapter that it lets go
            await asyncio.sleep(0.01)
        return finished.index(8) - before

    with Local(toys.save("unet", tmp_path), max_cpu_loras=8) as local:
        assert asyncio.run(asyncio.wait_for(main(local), 120)) <= 4 * 16
