"""Which device a replica takes, on a cluster whose GPUs are only on Ray's books."""

import asyncio
import os
import tempfile
from pathlib import Path

import pytest
import ray
import torch
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import rlserve
from rlserve.config import ServeConfig
from rlserve.errors import ConfigError
from rlserve.serving import ray_internals
from rlserve.serving.launch.cluster import private
from rlserve.serving.launch.placement import claim_device, placement
from rlserve.serving.ranks import FurtherRanks

pytestmark = [pytest.mark.slow, pytest.mark.own_ray]
GPUS = ["61", "63"]  # no machine has these, so CUDA fails on any


@pytest.fixture(scope="module")
def logical_gpus():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", ",".join(GPUS))
        patch.setenv("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", "1")
        with private(dashboard=False, num_cpus=2, num_gpus=2, object_store_memory=200 << 20):
            yield
    ray_internals.forget_serve()


def test_each_replica_takes_its_own_gpu_when_ray_sets_none(logical_gpus):
    @ray.remote(num_gpus=1, num_cpus=0)
    class Holder:
        def visible(self):
            before = os.environ["CUDA_VISIBLE_DEVICES"]
            torch.cuda.init = lambda: None  # in this actor's process
            return before, claim_device(ServeConfig(model="org/model")), os.environ["CUDA_VISIBLE_DEVICES"]

    holders = [Holder.remote() for _ in GPUS]
    try:
        seen = ray.get([holder.visible.remote() for holder in holders], timeout=200)
    finally:
        for holder in holders:
            ray.kill(holder)
    assert sorted(seen) == [("61,63", "cuda", gpu) for gpu in GPUS]


@pytest.mark.not_in_ci
@pytest.mark.parametrize("shared", [None, "65"])
def test_a_further_rank_takes_another_gpu_than_the_first_or_the_one_that_it_is_given(logical_gpus, shared):
    config = ServeConfig(model="org/model", parallel={"weights": 2})
    wanted = placement(config)
    group = ray.util.placement_group(wanted["placement_group_bundles"], wanted["placement_group_strategy"])

    @ray.remote(**wanted["ray_actor_options"], scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0, True))
    class First:
        def start(self):
            with pytest.raises(ConfigError) as refusal:
                asyncio.run(FurtherRanks(config).start([None, shared], {}))
            return ray.get_runtime_context().get_accelerator_ids()["GPU"], str(refusal.value)

    try:
        first = First.remote()
        own, refusal = ray.get(first.start.remote(), timeout=200)
    finally:
        ray.util.remove_placement_group(group)
    [other] = set(GPUS) - set(own)
    assert refusal.startswith(f"rank 1: this replica holds GPU {shared or other}, but CUDA doesn't work")


@pytest.mark.not_in_ci
def test_a_replica_whose_gpu_has_no_cuda_fails_to_start(logical_gpus, sd3):
    with pytest.raises(ConfigError, match=r"holds GPU 6[13], but CUDA doesn't work in torch .+: .+gpus_per_replica"):
        rlserve.launch(sd3, port=0, threads=1)


@pytest.mark.not_in_ci
def test_so_does_one_on_a_shared_gpu_and_its_lock_is_not_left_in_the_temporary_folder(logical_gpus, sd3):
    context = ray.get_runtime_context()
    with pytest.raises(ConfigError, match=r"holds GPU 63, but CUDA doesn't work"):
        rlserve.launch(sd3, port=0, threads=1, devices=[f"{context.get_node_id()}/63"])
    temporary = Path(tempfile.gettempdir())
    assert [path for pattern in ("rlserve*device*", "rlserve*/*device*") for path in temporary.glob(pattern)] == []
