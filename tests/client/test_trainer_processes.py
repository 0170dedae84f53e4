"""Ranks, resumed jobs and forked children, against the running service."""

import multiprocessing
import os
import signal
import subprocess
import sys

import httpx
import pytest

import rlserve
from rlserve import errors
from tests.service import QUICK, difference, replicas


def test_a_late_rank_leaves_the_later_step_and_a_rollback_doesnt(service, over_http, references, tmp_path, name):
    five, six = references[0].model, references[1].model
    for a, b, policy in [(service, over_http, name), (over_http, service, f"{name}-swapped")]:
        first = a.publish(policy, five, step=5)
        a.publish(policy, six, step=6)
        assert b.publish(policy, five, step=5) == first
        assert difference(b.generate("a", lora=policy, seed=1, **QUICK)[0], references[1].image("a", 1)) <= 1
        assert a.publish(policy, five, step=5).version == 3

    service.publish(name, six, step=6)
    five.save_pretrained(tmp_path)
    files = {"weights": "adapter_model.safetensors", "config": "adapter_config.json"}
    files = {field: (tmp_path / file).read_bytes() for field, file in files.items()}
    reply = httpx.post(f"{service.url}/v1/adapters/{name}", files=files, data={"step": 5}, timeout=60).json()
    assert (reply["version"], reply["versions"]) == (3, [4])
    assert "if_version=4" in reply["notes"][-1]


def test_a_forked_child_gets_its_own_batch(client, references, name):
    def child():
        assert policy.rollout("child", **QUICK).prompts == ["child"]
        with pytest.raises(errors.ConfigError, match="forked"):
            rlserve.connect()
        client.close()

    policy = client.publish(name, references[0].model)
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    assert policy.rollout("meanwhile", **QUICK).prompts == ["meanwhile"]
    process.join(90)
    assert process.exitcode == 0
    assert policy.rollout("parent", **QUICK).prompts == ["parent"]


def test_a_publish_to_a_paused_publisher_says_that_its_outcome_is_unknown(client, references, name):
    [publisher] = replicas("rlserve", "Publisher")
    os.kill(publisher["pid"], signal.SIGSTOP)
    try:
        with pytest.raises(errors.DeadlineError, match="outcome is unknown"):
            client.publish(name, references[0].model, step=1, timeout=1)
    finally:
        os.kill(publisher["pid"], signal.SIGCONT)
    assert client.publish(name, references[1].model, step=2) == client.policy(name)


@pytest.mark.slow
@pytest.mark.own_ray
@pytest.mark.not_in_ci
def test_a_forked_child_that_exits_leaves_its_parents_service_running(sd3):
    script = f"""
import os, sys, rlserve
with rlserve.launch({str(sd3)!r}, port=0, dashboard=False, threads=1) as client:
    if os.fork() == 0:
        print("child", len(client.generate("child", steps=2)), flush=True)
        sys.exit()
    os.wait()  # its status says nothing: Ray's own destructors can crash in a forked child
    print("parent", len(client.generate("parent", steps=2, timeout=60)))
"""
    output = subprocess.check_output([sys.executable, "-c", script], timeout=240, text=True)
    assert {"child 1", "parent 1"} <= set(output.splitlines())
