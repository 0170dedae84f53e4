"""Starting and stopping as a new user does, from an empty home folder."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

import rlserve
from rlserve.config import KEY_VARIABLES, read_yaml
from tests.checkout import ROOT
from tests.service import Reference, decoded, difference, eventually, free_port

LOOPBACK = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
LAUNCH = """
import sys, time, ray, rlserve
ray._private.utils.get_shared_memory_bytes = lambda: 64 << 20  # Docker's default
client = rlserve.launch(sys.argv[1], port=0, threads=1, dashboard=False)
print("serving", flush=True)
time.sleep(600)
"""
ON_A_THREAD = """
import asyncio, sys, threading, time, ray, rlserve
launched = []
settings = dict(port=int(sys.argv[2]), state_dir=sys.argv[3], threads=1, dashboard=False)
thread = threading.Thread(target=lambda: launched.append(rlserve.launch(sys.argv[1], **settings)))
thread.start()
thread.join()
time.sleep(3)  # Ray looks for its processes every second
[client] = launched
assert len(client.generate("a", lora="policy", steps=2, max_sequence_length=16)) == 1

def never(*args, **options):
    print("Ray was started again", flush=True)
    raise SystemExit(1)

async def leave_under_calls():
    clients = [client, await rlserve.connect_async(), await rlserve.connect_async(client.url)]
    ray.init = never
    async with client:
        calls = [asyncio.create_task(each.generate_async("a", n=64, steps=200, timeout=500)) for each in clients]
        while (await client.status_async())["queued"]["samples"] < 3 * 64:
            await asyncio.sleep(0.1)
        await clients[2].close_async()
    for call in await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 30):
        print(type(call).__name__, call, flush=True)
    assert not ray.is_initialized()

asyncio.run(leave_under_calls())
"""
ISOLATE = """
import time
from rlserve.serving.launch.cluster import isolated
with isolated():
    print("serving", flush=True)
    time.sleep(600)
"""


@pytest.fixture
def newcomer(tmp_path):
    """An environment with no token. Without the one file in its home, Ray would ask which cloud it is on."""
    (home := tmp_path / "home").mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (temporary := tmp_path / "tmp").mkdir()
    kept = {k: v for k, v in os.environ.items() if not k.startswith("RAY_") and k not in KEY_VARIABLES.values()}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # Ray's socket paths must be short
        yield kept | LOOPBACK | {"HOME": str(home), "TMPDIR": str(temporary), "RAY_TMPDIR": short, "PATH": path}


def alive(processes):
    def running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if running(process)]


@contextlib.contextmanager
def started(command, environment, log, ready):
    """Gives the process, once its output says `ready`. Whatever is left of it and its children is ended."""
    with log.open("w") as output:
        process = psutil.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        eventually(lambda: ready in log.read_text() or process.poll() is not None, 300)
        assert process.poll() is None, log.read_text()
        yield process
    finally:
        if process.poll() is None:
            for each in (*process.children(recursive=True), process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait(60)


@pytest.mark.slow
@pytest.mark.own_ray
@pytest.mark.not_in_ci
def test_the_manuals_commands_deploy_the_laptop_config(newcomer, sd3, tmp_path):
    section = (ROOT / "docs/reference/service.md").read_text().partition("## Serve configs")[2]
    token, start, deploy, status = section.split("```")[1].removeprefix("sh").strip().splitlines()
    config = read_yaml(ROOT / shlex.split(deploy)[-1])
    config["http_options"]["port"] = port = free_port()
    config["applications"][0]["args"] |= {"model": str(sd3), "threads": 1}
    (tmp_path / "configs/serve").mkdir(parents=True)
    (tmp_path / shlex.split(deploy)[-1]).write_text(yaml.safe_dump(config))
    newcomer["RAY_DASHBOARD_ADDRESS"] = f"http://127.0.0.1:{(dashboard := free_port())}"

    def run(line):
        done = subprocess.run(line, shell=True, cwd=tmp_path, env=newcomer, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def healthy():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).status_code == 200

    run(token)
    # --block keeps Ray's processes as this test's children.
    flags = f"--block --port {free_port()} --dashboard-port {dashboard} --object-store-memory {200 << 20}"
    with started(shlex.split(f"{start} {flags}"), newcomer, tmp_path / "log", "Ray runtime started"):
        run(deploy)
        eventually(healthy, 300)
        body = {"prompt": "a fox", "seed": 3, "num_inference_steps": 3, "max_sequence_length": 16}
        reply = httpx.post(f"http://127.0.0.1:{port}/v1/images/generations", json=body, timeout=200, trust_env=False)
        assert difference(decoded(reply.json()["data"][0]), Reference().image("a fox", 3)) <= 1
        eventually(lambda: "status: RUNNING" in run(status))


@pytest.mark.slow
@pytest.mark.own_ray
@pytest.mark.not_in_ci
def test_a_script_is_told_of_a_store_on_disk_and_sigterm_leaves_nothing(newcomer, sd3, tmp_path):
    with started([sys.executable, "-c", LAUNCH, str(sd3)], newcomer, tmp_path / "log", "serving") as script:
        family = script.children(recursive=True)
        assert list((tmp_path / "tmp").rglob("rlserve.json"))
        script.terminate()
        assert script.wait(120) == 128 + signal.SIGTERM
    assert alive(family) == []
    assert list((tmp_path / "tmp").glob("rlserve*")) == []
    lines = (tmp_path / "log").read_text().splitlines()
    said = [line for line in lines if "Generated new authentication token" not in line]  # Ray's, once in a new home
    assert len(said) == 2, said
    assert ("--shm-size" in said[0]) == (sys.platform == "linux")


@pytest.mark.slow
@pytest.mark.own_ray
@pytest.mark.not_in_ci
def test_a_killed_service_restarts_at_once_from_a_thread_and_closes_under_calls(newcomer, sd3, tmp_path):
    """Three cases share two starts of Ray."""
    port, state = str(free_port()), str(tmp_path / "state")
    command = ["rlserve", "serve", str(sd3), "--port", port, "--state-dir", state, "--threads", "1", "--no-dashboard"]
    with started([sys.executable, "-m", *command], newcomer, tmp_path / "log", "serving") as first:
        with rlserve.connect(f"http://127.0.0.1:{port}") as client:
            client.publish("policy", Reference(1).model)
        family = first.children(recursive=True)
        first.kill()
        first.wait(60)
    try:
        again = [sys.executable, "-c", ON_A_THREAD, str(sd3), port, state]
        done = subprocess.run(again, env=newcomer, capture_output=True, text=True, timeout=400)
        assert alive(family) == []
    finally:
        for each in alive(family):
            each.kill()
    assert done.returncode == 0, done.stdout + done.stderr
    said = [line for line in done.stdout.splitlines() if "Error" in line or "Ray was" in line]
    assert said == ["RLServeError this client was closed while it waited for the service to sample"] * 3


@pytest.mark.slow
def test_a_killed_script_leaves_no_temporary_folder(newcomer, tmp_path):
    with started([sys.executable, "-c", ISOLATE], newcomer, tmp_path / "log", "serving") as script:
        family = script.children()
        assert list((tmp_path / "tmp").glob("rlserve*"))
        script.kill()
        script.wait(60)
    eventually(lambda: not alive(family), 30)
    assert list((tmp_path / "tmp").glob("rlserve*")) == []
