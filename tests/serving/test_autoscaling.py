"""Replicas come, stop and go on real Serve, whose autoscaler follows the queued work."""

import os
import signal
import time
from types import SimpleNamespace

import pytest
import torch
from ray import serve

from rlserve.serving import ray_internals, rpc
from rlserve.serving.autoscaling import DemandGauge, follow_demand
from tests import toys
from tests.service import QUICK, eventually, replicas, return_to_base_weights


def wanted(*readings, requests=0):
    series = {"demand": {"replica": [SimpleNamespace(value=each["demand"]) for each in readings]}} if readings else {}
    bounds = {"capacity_adjusted_min_replicas": 0, "capacity_adjusted_max_replicas": 8}
    return follow_demand(SimpleNamespace(raw_metrics=series, total_num_requests=requests, **bounds))[0]


def test_one_rollout_at_a_time_keeps_eight_replicas_and_idleness_none():
    gauge = DemandGauge()
    with gauge.during_share(64):
        assert wanted(gauge.read()) == wanted(gauge.read()) == 8
    assert wanted(gauge.read(), gauge.read()) == 8
    assert wanted(gauge.read()) == 0
    with gauge.during_share(3):  # wholly between two readings
        pass
    assert wanted(gauge.read()) == 3
    assert wanted(requests=1) == 1


def test_a_handle_knows_the_replicas_that_serve_routes_to(service):
    handle = serve.get_deployment_handle(rpc.WORKER, "rlserve")
    running = {each["replica_id"] for each in replicas("rlserve", rpc.WORKER)}
    eventually(lambda: set(ray_internals.routable_replicas(handle)) == running)
    for replica in running:
        assert handle.probe.remote(prefer=replica).result(timeout_s=60).replica == replica


@pytest.mark.slow
def test_a_stopped_replica_holds_up_no_rollout_and_works_again_afterwards(service):
    def rollout():
        return service.rollout(["a", "b"], n=4, seed=0, timeout=25, **QUICK)

    def made():
        return next(each["counts"]["samples"] for each in service.status()["replicas"] if each["pid"] == pid)

    return_to_base_weights(service)
    expected, pid = rollout(), replicas("rlserve", rpc.WORKER)[0]["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        batch = rollout()
    finally:
        os.kill(pid, signal.SIGCONT)
    torch.testing.assert_close(batch.log_probs, expected.log_probs)
    assert "own" not in batch.timings
    before = made()
    eventually(lambda: rollout() and made() > before + 8)


@pytest.mark.slow
@pytest.mark.not_in_ci
def test_it_grows_to_its_limit_under_the_readmes_loop_and_shrinks_when_idle(launch, tmp_path):
    model = toys.add_lora(toys.pipeline("unet").unet)
    settings = {"name": "elastic", "replicas": 1, "max_replicas": 2, "upscale_delay": 1, "downscale_delay": 2}
    with launch(toys.save("unet", tmp_path), **settings) as client:

        def step():
            policy = client.publish("policy", model)
            assert len(policy.rollout(n=8, steps=10, window=range(2), same_noise=True)) == 8
            time.sleep(0.5)  # the trainer's update
            return sum(bool(each.get("counts", {}).get("samples")) for each in client.status()["replicas"])

        eventually(lambda: step() == 2, 240)
        eventually(lambda: len(client.status()["replicas"]) == len(replicas("elastic", "Worker")) == 1, 120)
        assert step() <= 1
        assert client.status()["samples"]["failed"] == 0
