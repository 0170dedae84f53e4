"""Placing and retrying, with stand-ins for the deployments."""

import asyncio
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest

from rlserve.config import ServeConfig
from rlserve.diffusion.request import RolloutRequest
from rlserve.errors import NotFoundError, SampleError, UnavailableError
from rlserve.lora.formats.locations import file_signature
from rlserve.protocol.messages import Admitted, Lora, ModelInfo, ProbeReply, ShareReply, ShareSummary, Version
from rlserve.serving.gateway import _SETTLE, Gateway
from rlserve.waiting import removal, retry
from tests.diffusion.plans import PROFILE


def through_gateway(run, requests):
    """Sends the requests at once. Each admission gives a newer version, as if publishes kept passing."""
    admissions = []

    async def admit(*_):
        admissions.append(Version("policy", "digest", 1, 1, version=len(admissions) + 1))
        return Admitted(admissions[-1])

    async def answer(*args, **options):
        [piece] = await run(*args, **options)
        return ShareReply(piece, ShareSummary(options["prefer"], {}, {}))

    async def main():
        publisher = SimpleNamespace(admit=admit, renew=lambda *_: asyncio.sleep(0))
        workers = SimpleNamespace(run=answer, probe=lambda prefer: asyncio.sleep(0, ProbeReply(prefer, False)))
        gateway = Gateway(
            ServeConfig(model="toy"), ModelInfo(PROFILE, None), publisher, workers, lambda: ["left", "right"]
        )
        calls = (
            gateway.sample(RolloutRequest(**each), (Lora(name="policy"),), str(i)) for i, each in enumerate(requests)
        )
        return [getattr(each, "pieces", each) for each in await asyncio.gather(*calls, return_exceptions=True)]

    return asyncio.run(main())


@pytest.mark.slow
@pytest.mark.parametrize("prompts", ["a" * 8 + "b" * 8, "ab" * 8, "a" * 16])
def test_one_sample_requests_stay_with_their_group_and_keep_both_replicas_busy(prompts):
    placed = Counter()

    async def run(share, version, prefer, demand):
        placed[share.samples[0].group.inputs.prompt, prefer] += 1
        await asyncio.sleep(0.5)
        return [None]

    through_gateway(run, [{"prompts": prompt} for prompt in prompts])
    assert len(placed) == 2
    assert len({replica for _, replica in placed}) == 2
    assert min(placed.values()) >= 6


def test_a_share_is_retried_with_its_version_and_seeds_and_a_killer_is_failed():
    attempts = []

    async def run(share, version, prefer, demand):
        attempts.append((prompt := share.samples[0].group.inputs.prompt, share.samples, version))
        if prompt == "killer" or sum(each[0] == prompt for each in attempts) < 3:
            raise UnavailableError("lost the Worker replica")
        return ["done"]

    unlucky, killer = through_gateway(run, [{"prompts": "unlucky"}, {"prompts": "killer"}])
    assert unlucky == ["done"]
    assert isinstance(killer, SampleError)
    assert "3 replicas failed" in str(killer)
    for prompt in ("unlucky", "killer"):
        own = [each for each in attempts if each[0] == prompt]
        assert own == [own[0]] * 3


def test_a_removal_whose_reply_was_lost_succeeds():
    def remove(*outcomes):
        attempt = mock.AsyncMock(side_effect=outcomes)
        return asyncio.run(retry(removal(attempt), 10, "a removal"))

    assert remove(UnavailableError("died"), NotFoundError("gone")) is None
    with pytest.raises(NotFoundError):
        remove(NotFoundError("never there"))


def test_a_settled_file_is_recognised_until_its_bytes_change(tmp_path):
    (file := tmp_path / "a.safetensors").write_bytes(b"one")
    assert file_signature(file, _SETTLE) is None
    before = file_signature(file)
    assert before == file_signature(file) is not None
    (new := tmp_path / "new").write_bytes(b"two")
    new.replace(file)
    assert file_signature(file) != before
