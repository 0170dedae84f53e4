"""The service with its replicas on a GPU, and a trainer beside them."""

import json

import pytest
import ray
import torch

import rlserve
from rlserve.training.loop import train
from tests.service import QUICK, Reference, Traffic, eventually, inside_worker, kill, whole
from tests.training.jobs import job, metrics

pytestmark = pytest.mark.cuda


@pytest.fixture(scope="module")
def shared(launch, sd3):
    """Two replicas on one GPU that Ray doesn't give them, as in a verl job."""
    device = f"{ray.get_runtime_context().get_node_id()}/{torch.cuda.current_device()}"
    with launch(sd3, name="shared", replicas=2, devices=[device] * 2, dtype="float32") as client:
        yield client


def on_gpu(seed):
    reference = Reference(seed, rank=256, alpha=300)  # large enough to travel through the object store
    reference.pipeline.to("cuda")
    return reference


def test_publishes_from_a_gpu_pass_traffic_and_a_dying_replica(shared, name):
    assert [each["device"] for each in shared.status()["replicas"]] == ["cuda", "cuda"]
    with Traffic([shared] * 4, name, [on_gpu(seed) for seed in range(3)]) as traffic:
        dead = []
        for number in range(30):
            if number == 20:
                dead.append(kill("shared", "Worker"))
            traffic.publish(shared)
            traffic.more(2)
        eventually(lambda: whole("shared", 2, dead), 300)
        traffic.more(8)


def test_sleep_gives_the_memory_back(shared, name):
    def allocated():
        return inside_worker(
            "shared", lambda engine: (engine.executor.family.denoiser.device.type, engine.executor.manager.device_bytes)
        )

    shared.publish(name, on_gpu(0).model).generate("a", n=2, **QUICK)
    shared.sleep()
    shared.publish(name, model := on_gpu(1).model)
    assert allocated() == ("cpu", 0)
    shared.wake()
    assert rlserve.check_parity(model, shared.rollout("a", lora=name, n=4, **QUICK)).gap <= 1e-5
    assert allocated()[0] == "cuda"


def test_a_bf16_job_learns_on_a_gpu_from_ray(cluster, sd3, tmp_path):
    service = {"name": "own", "route_prefix": "/own", "deterministic": True}
    quick = {"lora": {"targets": ["norm_out.linear", "proj_out"]}, "update": {"learning_rate": 0.03}}
    train(job(sd3, dtype=None, service=service, steps=10, rollout={"n": 8}, **quick), tmp_path)
    result = json.loads((tmp_path / "result.json").read_text())
    assert {each["log_prob_gap"] for each in metrics(tmp_path)} == {0}
    assert result["reward_after"] > result["reward_before"] + 0.05
