"""`ranks: N` on one machine: what is refused, and how the ranks end."""

import json
import os
import pickle
import signal
import subprocess
import sys
from functools import partial

import psutil
import pytest
import torch
import yaml

from rlserve import devices
from rlserve.errors import ConfigError, RLServeError
from rlserve.training import launch, processes
from rlserve.training.loop import train
from rlserve.training.nodes import node_counts
from tests.service import eventually, free_port
from tests.training import rank_work
from tests.training.jobs import job, metrics, settings, weights
from tests.training.local_service import serving_locally

CLUSTER = {"address": "auto"}
SERVED = {"red": {"spec": "color:red", "gpus": 1}}


def eight_groups(**changes):
    return job("model", rollout={"groups": 8}, **changes)


@pytest.fixture
def started(monkeypatch):
    """What `run_job` would have run."""
    calls = []
    monkeypatch.setattr(launch.loop, "train", lambda *_: calls.append("in this process"))
    monkeypatch.setattr(launch, "run_here", lambda work, count, on_look: calls.append(count))
    monkeypatch.setattr(launch, "_run_on_cluster", lambda config, count, *_: calls.append(f"{count} on Ray"))
    return calls


@pytest.mark.parametrize(
    ("changes", "variables", "expected"),
    [
        ({}, {}, "in this process"),
        ({"service": CLUSTER}, {}, "in this process"),
        ({"ranks": 1}, {}, "in this process"),
        ({"ranks": 4}, {}, 4),
        ({"ranks": 4}, {"PMI_SIZE": "1"}, 4),
        ({"ranks": 1, "service": CLUSTER}, {}, "1 on Ray"),
        ({}, {"WORLD_SIZE": "4", "LOCAL_RANK": "0"}, "in this process"),
        ({"ranks": 4, "service": CLUSTER}, {"WORLD_SIZE": "4", "LOCAL_RANK": "0"}, "in this process"),
    ],
)
def test_ranks_start_unless_another_launcher_has(changes, variables, expected, started, monkeypatch, tmp_path):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    launch.run_job(eight_groups(**changes), tmp_path)
    assert started == [expected]


@pytest.mark.parametrize("size", [1, 2])
def test_ranks_that_contradict_torchrun_are_refused(size, started, monkeypatch, tmp_path):
    monkeypatch.setenv("WORLD_SIZE", str(size))
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(ConfigError, match=f"ranks is 4, but torchrun .* set ranks={size}"):
        launch.run_job(eight_groups(ranks=4), tmp_path)
    assert not started


@pytest.mark.parametrize(
    ("changes", "gpus", "advice", "working"),
    [
        ({"ranks": 3}, 0, "rollout.groups=9", {"rollout": {"groups": 9}}),
        ({"ranks": 8, "update": {"minibatches": 6}}, 0, "update.minibatches=4", {"update": {"minibatches": 4}}),
        ({"ranks": 8}, 6, "this machine has 6: set ranks=4", {"ranks": 4}),
        ({"ranks": 2, "service": {"replicas": 3}}, 2, "service.replicas=2", {"service": {"replicas": 2}}),
        ({"ranks": 4, "reward": SERVED}, 4, "service.replicas=3", {"service": {"replicas": 3}}),
    ],
)
def test_a_refusal_gives_a_value_that_works(changes, gpus, advice, working, started, monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "gpu_count", lambda: gpus)
    changes = {"rollout": {"groups": 8}} | changes
    with pytest.raises(ConfigError, match=advice):
        launch.run_job(job("model", **changes), tmp_path)
    assert not started
    launch.run_job(job("model", **changes | working), tmp_path)
    assert started


@pytest.mark.parametrize(
    ("changes", "needed"),
    [
        ({"service": CLUSTER}, 8),
        ({"service": CLUSTER, "reward": SERVED}, 9),
        ({"service": CLUSTER | {"replicas": 3}}, 11),
        ({"service": CLUSTER | {"gpus_per_replica": 1}}, 16),
        ({"service": CLUSTER | {"parallel": {"weights": 2}}}, 8),
    ],
)
def test_on_a_cluster_replicas_share_the_ranks_gpus_unless_they_are_placed_otherwise(changes, needed):
    launch.check_gpus(eight_groups(ranks=8, **changes), needed)
    with pytest.raises(ConfigError, match=f"the cluster has {needed - 1} free: set ranks=4"):
        launch.check_gpus(eight_groups(ranks=8, **changes), needed - 1)
    launch.check_gpus(eight_groups(ranks=4, **changes), needed - 1)


def test_every_rank_gets_a_replica_unless_the_service_says_otherwise():
    def replicas(**changes):
        return eight_groups(**changes).serve_config().replicas

    assert (replicas(), replicas(ranks=4), replicas(ranks=4, service={"replicas": 3})) == (1, 4, 3)
    assert replicas(ranks=4, service={"max_replicas": 2}) == 1
    assert replicas(ranks=4, service={"parallel": {"weights": 2}}) == 2
    with pytest.raises(ConfigError, match="set ranks=4"):
        replicas(ranks=2, service={"parallel": {"weights": 4}})


def test_nodes_get_equally_many_ranks_and_whole_replicas():
    assert node_counts(12, [8, 8, 8], 1) == [2, 3]
    assert node_counts(12, [8, 8, 8], 4) == [3]
    assert node_counts(12, [8, 4], 1) == []


def run(folder, *parts):
    launch.run_here(processes.Work(partial(rank_work.act, folder, *parts), folder), len(parts))


def still_running(folder):
    found = []
    for pid in (int(word) for file in folder.glob("*.pid") for word in file.read_text().split()):
        try:
            found += [pid] * (psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            continue
    return found


@pytest.fixture
def folder(tmp_path):
    """Afterwards no rank is left, nor any process that a rank started."""
    yield tmp_path
    assert list(tmp_path.glob("*.pid"))
    eventually(lambda: not still_running(tmp_path), timeout=10)


def saved(folder):
    return sorted(int(each.stem) for each in folder.glob("*.saved"))


@pytest.mark.slow
def test_ranks_meet_as_under_torchrun_and_leave_nothing_running(folder):
    run(folder, rank_work.meet, rank_work.meet)
    assert not saved(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "message", "saving"),
    [
        (rank_work.divide_by_zero, r"(?s)^rank 1 failed: Traceback.*in divide_by_zero.*by zero$", [0, 1, 2]),
        (rank_work.refuse, "^lora.targets matches nothing$", [0, 1, 2]),
        (rank_work.be_killed, "^rank 1 failed: its process was killed by signal 9", [0, 2]),
    ],
)
def test_one_failure_stops_all_ranks_and_is_the_only_error(part, message, saving, folder, capfd):
    with pytest.raises(RLServeError, match=message):
        run(folder, rank_work.work_on, part, rank_work.work_on)
    assert saved(folder) == saving and capfd.readouterr() == ("", "")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_every_rank_save(number, folder):
    before = signal.getsignal(number)
    with pytest.raises(KeyboardInterrupt):
        run(folder, rank_work.work_on, partial(rank_work.signal_the_launcher, number))
    assert saved(folder) == [0, 1] and signal.getsignal(number) == before


@pytest.mark.slow
def test_a_stuck_rank_is_killed_but_not_while_another_saves(folder, monkeypatch):
    monkeypatch.setattr(processes, "PATIENCE", 1.5)
    with pytest.raises(ConfigError):
        run(folder, rank_work.be_stuck, rank_work.refuse, partial(rank_work.write_slowly, folder))
    assert saved(folder) == [1, 2] and (folder / "part-29").exists()


@pytest.mark.slow
def test_ranks_save_and_stop_when_the_launcher_is_killed(folder):
    parts = rank_work.work_on, partial(rank_work.signal_the_launcher, signal.SIGKILL)
    launcher = (
        "import sys, time; from rlserve.training.processes import Machine;"
        "machine = Machine(); machine.start(sys.stdin.buffer.read(), range(2), '127.0.0.1', {}, '.'); time.sleep(60)"
    )
    work = pickle.dumps(processes.Work(partial(rank_work.act, folder, *parts), folder))
    assert subprocess.run([sys.executable, "-c", launcher], input=work).returncode == -signal.SIGKILL
    eventually(lambda: saved(folder) == [0, 1])


FAILING_REWARD = """
import os
from rlserve.rewards.kinds.pixels import color


def red(images, prompts):
    if os.environ["RANK"] == "1" and os.path.exists("fail") and os.path.exists("two/metrics.jsonl"):
        raise OSError("the judge has gone home")
    return color(images, prompts, 0)
"""


@pytest.mark.slow
@pytest.mark.not_in_ci
@pytest.mark.own_ray
def test_one_command_fails_with_one_error_and_resumes_to_what_one_rank_learns(sd3, tmp_path, monkeypatch):
    (tmp_path / "failing.py").write_text(FAILING_REWARD)
    service = {"deterministic": True, "dashboard": False, "threads": 1}
    values = settings(sd3, ranks=2, steps=3, reward="failing.py:red", service=service)
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(values))

    def command():
        words = [sys.executable, "-m", "rlserve", "train", "job.yaml", "--out", "two"]
        environment = os.environ | {"MARK_OF_THIS_TEST": str(tmp_path)}
        result = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        print(result.stdout, result.stderr)
        marks = psutil.process_iter(["environ"])
        assert not [each for each in marks if (each.info["environ"] or {}).get("MARK_OF_THIS_TEST") == str(tmp_path)]
        return result

    (tmp_path / "fail").touch()
    failed = command()
    assert failed.returncode == 1 and "Step 1 is saved" in failed.stderr
    assert failed.stderr.count("rlserve: ") == failed.stderr.count("the judge has gone home") == 1
    (tmp_path / "fail").unlink()
    resumed = command()
    assert resumed.returncode == 0 and "Resuming from" in resumed.stdout and resumed.stdout.count("step 3/3") == 1
    assert json.loads((tmp_path / "two" / "result.json").read_text())["steps"] == 3
    with serving_locally(sd3, monkeypatch, deterministic=True):
        train(job(sd3, steps=3), tmp_path / "one")
    for one, two in zip(metrics(tmp_path / "one"), metrics(tmp_path / "two"), strict=True):
        assert two["reward"] == pytest.approx(one["reward"], abs=1e-4)
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), rtol=0, atol=1e-3)


LAUNCHERS = {
    "torchrun": "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} -m rlserve",
    "accelerate": "accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {port} -m rlserve",
    "ranks": "rlserve",
}


@pytest.mark.slow
@pytest.mark.not_in_ci
@pytest.mark.own_ray
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_each_launcher_trains_sharded_beside_a_replica_of_two_ranks(launcher, sd3, tmp_path):
    service = {"deterministic": True, "dashboard": False, "threads": 1, "parallel": {"weights": 2}}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(settings(sd3, ranks=2, shard=True, service=service)))
    start = LAUNCHERS[launcher].format(port=free_port()).split()
    subprocess.run([sys.executable, "-m", *start, "train", "job.yaml", "--out", "run"], cwd=tmp_path, check=True)
    assert [(each["log_prob_gap"], each["grad_norm"] > 0) for each in metrics(tmp_path / "run")] == [(0, True)] * 2
