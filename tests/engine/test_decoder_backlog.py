"""Finished samples keep their recorded steps on the device until they are decoded, so only a few may wait."""

import threading

import pytest

from rlserve.diffusion.request import RolloutRequest
from rlserve.engine import loop
from tests.local import Local
from tests.service import QUICK, eventually


@pytest.mark.slow
def test_denoising_waits_once_the_backlog_holds_its_bytes(sd3, monkeypatch):
    options = QUICK | {"window": [0, 1], "seed": 0}
    with Local(sd3, deterministic=True) as local:
        first = local.rollout("a", **options)
        monkeypatch.setattr(loop, "_MAX_BACKLOG_BYTES", 2 * (first.states.nbytes + first.final_latents.nbytes))
        engine, release, ahead = local.engine, threading.Event(), []
        decode, predict = engine.executor.family.decode, engine.executor.family.predict
        engine.counts.clear()

        def watched(*args):
            ahead.append(engine.counts["forward_rows"] // QUICK["steps"] - engine.counts["samples"])
            return predict(*args)

        engine.executor.family.predict = watched
        engine.executor.family.decode = lambda *args: release.wait(60) and decode(*args)
        future = local.submit(RolloutRequest, "a", n=6, **options)
        eventually(lambda: len(ahead) >= 3 * QUICK["steps"])
        threading.Timer(0.3, release.set).start()
        assert len(future.result(60)) == 6
    assert max(ahead) == 2
