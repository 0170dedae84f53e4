"""Three ranks of FSDP2 each send their own shard. The version must be the one that the unsharded model gives."""

import copy

import pytest
import torch

from rlserve import errors
from rlserve.client.connection import wait_for
from tests import sharded_trainer
from tests.diffusion.weights import copy_of, full, nudge
from tests.serving.publisher.conftest import BUCKET_BYTES, holds_only
from tests.serving.publisher.replica import Replica
from tests.training.several import RankPool


@pytest.mark.slow
def test_ranks_send_their_own_shards_through_restarts_and_failures(served, tuned):
    model, client, replica = copy.deepcopy(tuned[0].model), served.connect(), Replica(served, tuned[1].model)
    with RankPool(3) as ranks, served.listening() as url:  # no tensor's rows divide by three

        def outcomes(weights, how=None, **options):
            arguments = url, served.info(), "a", weights, {"full": True} | options, BUCKET_BYTES, how
            return ranks.outcomes(sharded_trainer.publish, *arguments)

        def share_sent(seed, how=None, **options):
            before = copy_of(model)
            found = outcomes(state := copy_of(nudge(model, seed)), how, **options)
            changed = torch.cat([(state[key] != before[key]).flatten() for key in state]).double().mean().item()
            assert found == [(seed, full(model).digest)] * 3
            assert replica.serves(client.policy("a"), model.state_dict())
            [record] = client.status()["adapters"]
            assert record["sent_bytes"] >= record["nbytes"] or record["changed"] == pytest.approx(changed)
            return record["sent_bytes"] / record["nbytes"]

        assert 1 <= share_sent(1) < 1.05
        assert share_sent(2) < 0.1 and share_sent(3, wait=False) < 0.1
        assert served.publisher._resident.pool.nbytes < 2.3 * client.status()["adapters"][0]["nbytes"]
        wait_for(served.restart_publisher())
        assert share_sent(4) >= 1 and share_sent(5, deltas=False) >= 1
        nudge(model, 0, share=1)
        share_sent(6, "divided")
        assert share_sent(7, "divided") < 0.1
        wait_for(served.restart_publisher())
        assert share_sent(8, "divided") >= 1

        diverged = copy_of(model)
        diverged["proj_out.bias"][-1] = torch.nan  # which only the last rank has
        assert all(type(each) is errors.AdapterError and "proj_out.bias" in str(each) for each in outcomes(diverged))
        share_sent(9)
        first, dead, third = outcomes(copy_of(tuned[1].model), "dies", timeout=3)
        assert dead is None and type(first) is type(third) is errors.DeadlineError
    assert client.policy("a").version == 9 and replica.serves(client.policy("a"), model.state_dict())
    client.remove("a")
    served.publisher._resident.pool.uploads.clear()  # as when their leases end
    served.publisher._versions.leases.clear()
    holds_only(client, 0)
