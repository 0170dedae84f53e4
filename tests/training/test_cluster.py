"""A job with `ranks: 2` on a Ray cluster of two hosts."""

import subprocess
import sys

import pytest
import torch
import yaml

from rlserve.training.loop import train
from tests.service import eventually
from tests.training.jobs import job, metrics, settings, weights
from tests.training.local_service import serving_locally
from tests.training.namespaces import ADDRESS, HEAD, WORKER, can_make_namespaces, two_hosts

pytestmark = [pytest.mark.slow, pytest.mark.not_in_ci, pytest.mark.own_ray, pytest.mark.timeout(1800)]

# While the file "hold" exists, the ranks wait in the third step, each having left a file.
HOLDING_REWARD = """
import os, pathlib, time
from rlserve.rewards.kinds.pixels import color

here = pathlib.Path(__file__).parent


def red(images, prompts):
    lines = here / "shared" / "metrics.jsonl"
    while (here / "hold").exists() and lines.exists() and len(lines.read_text().splitlines()) >= 2:
        (here / f"rank-{os.environ['RANK']}").touch()
        time.sleep(0.1)
    return color(images, prompts, 0)
"""
REPLICAS = f"""
import ray, rlserve

with rlserve.connect("{ADDRESS}") as client:
    addresses = {{node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}}
    assert sorted(addresses[each["node"]] for each in client.status()["replicas"]) == ["{HEAD}", "{WORKER}"]
"""
NO_SERVICE = f"import ray; from ray import serve; ray.init('{ADDRESS}'); assert not serve.status().applications"


@pytest.fixture(scope="module")
def hosts():
    if not can_make_namespaces():
        pytest.skip("needs the right to make network namespaces, and the commands unshare, nsenter and ip")
    with two_hosts() as hosts:
        yield hosts


@pytest.fixture
def start(hosts, sd3, tmp_path):
    (tmp_path / "holding.py").write_text(HOLDING_REWARD)
    service = {"address": ADDRESS, "deterministic": True, "threads": 1}
    values = settings(sd3, ranks=2, steps=4, reward="holding.py:red", service=service, checkpoint={"every": 1})
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(values))

    def start(out, *overrides):
        command = [sys.executable, "-m", "rlserve", "train", tmp_path / "job.yaml", "--out", tmp_path / out, *overrides]
        return hosts[0].start(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    return start


def ended(process, code):
    said = process.communicate(timeout=600)[0]
    print(said)
    assert process.returncode == code and said.count("rlserve: ") == bool(code)
    return said


def ranks_on(host):
    return [each for each in host.processes() if "rlserve.training.processes" in each.cmdline()]


def test_a_folder_that_a_node_lacks_and_too_many_ranks_are_refused(hosts, start, tmp_path):
    (tmp_path / "local").mkdir()
    hosts[1].run("mount", "-t", "tmpfs", "none", tmp_path / "local")
    assert f"local/run isn't shared with the node {WORKER}" in ended(start("local/run"), 1)
    assert "nodes have 1, 1: set ranks=2" in ended(start("shared", "ranks=4", "rollout.groups=4"), 1)


def test_a_job_resumes_after_a_node_is_lost(hosts, start, sd3, tmp_path, monkeypatch):
    head, worker = hosts
    (tmp_path / "hold").touch()
    first = start("shared")
    eventually(lambda: first.poll() is not None or len(list(tmp_path.glob("rank-*"))) == 2, timeout=600)
    assert [[each.environ()["RANK"] for each in ranks_on(host)] for host in hosts] == [["0"], ["1"]]
    head.run(sys.executable, "-c", REPLICAS)
    worker.lose_power()
    (tmp_path / "hold").unlink()
    assert f"rank 1 on {WORKER} failed: its node was lost" in ended(first, 1)
    assert not ranks_on(head)

    worker.plug_in()
    worker.start_ray(f"--address={ADDRESS}")
    said = ended(start("shared"), 0)
    assert "step-000002" in said and "step 4/4" in said and not ranks_on(head) + ranks_on(worker)

    with serving_locally(sd3, monkeypatch, deterministic=True):
        train(job(sd3, steps=4), tmp_path / "one")
    for one, two in zip(metrics(tmp_path / "one"), metrics(tmp_path / "shared"), strict=True):
        assert two["reward"] == pytest.approx(one["reward"], abs=1e-4) and two["log_prob_gap"] <= 1e-5
    torch.testing.assert_close(weights(tmp_path / "shared"), weights(tmp_path / "one"), rtol=0, atol=1e-3)


def test_the_service_is_removed_when_the_first_rank_is_killed(hosts, start, tmp_path):
    (tmp_path / "hold").touch()
    first = start("shared")
    eventually(lambda: first.poll() is not None or len(list(tmp_path.glob("rank-*"))) == 2, timeout=600)
    ranks_on(hosts[0])[0].kill()
    assert f"rank 0 on {HEAD} failed: its process was killed by signal 9" in ended(first, 1)
    assert not ranks_on(hosts[1])
    hosts[0].run(sys.executable, "-c", NO_SERVICE)
