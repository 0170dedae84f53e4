"""Replicas of two ranks on Ray Serve. Expected images come from diffusers with PEFT."""

import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import ray
import torch

import rlserve
from rlserve.cli.status import render
from tests import toys
from tests.service import QUICK, Reference, difference, eventually, further_ranks, have_ended, replicas

pytestmark = pytest.mark.slow
TWO = {"weights": 2}


def check(policy, reference):
    """Of two samples, each rank makes one."""
    images = policy.generate("a", seed=1, n=2, timeout=300, **QUICK)
    assert max(difference(image, reference.image("a", seed)) for seed, image in enumerate(images, 1)) <= 1


def replaced(client, old, state="ready"):
    """Waits until these replicas have gone and as many others are up. Gives the `further_ranks` of all."""

    def is_done():
        status = client.status()
        states = [each["state"] for each in status["replicas"] if each["pid"] not in old]
        return states == [state] * len(status["replicas"]) and len(states) >= max(status["min_replicas"], 1)

    eventually(is_done, 300)
    assert have_ended(rank for ranks in old.values() for rank in ranks)
    return further_ranks(client)


def test_adapters_full_weights_sleep_and_a_killed_rank(launch, sd3, references):
    trained = Reference()
    for parameter in trained.pipeline.transformer.parameters():
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0))
    assert difference(trained.image("a", 1), Reference().image("a", 1)) > 10

    with launch(sd3, parallel=TWO) as client, ThreadPoolExecutor(1) as pool:
        adapter = client.publish("adapter", references[0].model)
        check(adapter, references[0])
        client.sleep()
        full = client.publish("full", trained.pipeline.transformer, full=True)
        client.wake()
        check(full, trained)
        assert "cpu (weights=2)" in render(client.status())

        [[rank]] = (before := further_ranks(client)).values()
        rank.suspend()  # so that the request is under way when it dies
        running = pool.submit(adapter.rollout, "a", n=2, seed=0, timeout=300, **QUICK)
        eventually(lambda: client.status()["replicas"][0]["busy_share"] > 0 and client.status()["queued"]["samples"])
        rank.kill()
        batch = running.result()
        assert (rlserve.score(references[0].model, batch, 0).log_prob - batch.log_probs[:, 0]).abs().max() <= 1e-5
        [ranks] = replaced(client, before).values()
        check(full, trained)
        assert "rank" in client.status()["last_loss"]["reason"]
    eventually(lambda: have_ended(ranks))


@pytest.mark.not_in_ci
def test_on_shared_devices_no_fault_of_a_rank_goes_unnoticed_and_none_outlives_its_replica(launch, sd3, references):
    devices = [f"{ray.get_runtime_context().get_node_id()}/cpu"] * 2
    with launch(sd3, name="faults", parallel=TWO, devices=devices, stall_timeout=8) as client:
        policy = client.publish("policy", references[0].model)

        [[rank]] = (ranks := further_ranks(client)).values()
        rank.suspend()  # it hangs while idle
        ranks = replaced(client, ranks)
        assert "rank 1 hasn't answered" in client.status()["last_loss"]["reason"]

        def hang_rank(worker):
            def hang(_):
                torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: threading.Event().wait())

            ray.get(worker._user_callable_wrapper._callable._ranks._actors[1].__ray_call__.remote(hang))

        # Its pass hangs, while its process still answers.
        [running] = eventually(lambda: replicas("faults", "Worker"))  # Serve lists it later than the status does
        worker = ray.get_actor(running["actor_name"], "serve")
        ray.get(worker.__ray_call__.remote(lambda replica: hang_rank(replica._replica_impl)), timeout=60)
        check(policy, references[0])
        [[rank]] = (ranks := replaced(client, ranks)).values()

        client.sleep()
        rank.suspend()  # so that it can't end by itself
        psutil.Process(*ranks).kill()
        [[rank]] = (ranks := replaced(client, ranks, "asleep")).values()
        rank.kill()  # it dies while idle
        replaced(client, ranks, "asleep")
        client.wake()
        check(policy, references[0])


@pytest.mark.not_in_ci
def test_replicas_that_split_tokens_scale_from_zero_and_back(launch, tmp_path):
    pipeline = toys.pipeline("flux")
    settings = {"replicas": 0, "max_replicas": 1, "downscale_delay": 1, "parallel": "sequence=2"}
    with launch(toys.save("flux", tmp_path), **settings) as client:
        free = ray.available_resources()["CPU"]
        [image] = client.generate("a", seed=1, height=32, width=32, timeout=300, **QUICK)
        options = {"height": 32, "width": 32, "num_inference_steps": 3, "max_sequence_length": 16}
        assert difference(image, pipeline("a", generator=torch.Generator().manual_seed(1), **options).images[0]) <= 1
        eventually(lambda: any(each.get("counts", {}).get("split_passes") for each in client.status()["replicas"]))
        [ranks] = further_ranks(client).values()
        assert ray.available_resources()["CPU"] == free - 0.5
        eventually(lambda: have_ended(ranks) and ray.available_resources()["CPU"] == free, 200)
