"""The command line as a newcomer meets it."""

import contextlib
import ipaddress
import os
import signal
import socket
import subprocess
import sys

import httpx
import psutil
import pytest

from rlserve.cli import main
from tests import toys
from tests.service import QUICK, Reference, decoded, difference, eventually, free_port

# Loaded by every Python process of the service. It stops a call beyond loopback before it is made, and notes it.
WATCH = """
import os, sys
def watch(event, args):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo"):
        target = args[0] if event == "socket.getaddrinfo" else isinstance(args[1], tuple) and args[1][0]
        if target and target not in ("127.0.0.1", "::1", "localhost"):
            with open(os.environ["OUTSIDE_CALLS"], "a") as log:
                print(event, target, sys.argv[0], file=log)
            raise OSError("stopped by the test")
sys.addaudithook(watch)
"""


@pytest.mark.own_ray  # in a process that has a cluster, `serve` would join it, and meet other errors first
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("serve", "model: Field required"),
        ("serve {tmp}/missing --port 0", "missing"),
        ("serve {sd3} --replicas many", "replicas: Input should be a valid integer"),
        ("serve {sd3} --dtype int4", "'float32', 'bfloat16' or 'float16'"),
        ("serve {sd3} --offload blocks --compile", "choose compile or offload blocks"),
        ("serve --config {tmp}/typo.yaml", "replicsa: unknown setting"),
        ("serve --config {tmp}/twice.yaml", "line 2: model is set twice"),
        ("serve {sd3} --port {busy}", "Address already in use"),
        ("serve {sd3} --host 0.0.0.0", "set RLSERVE_API_KEY"),
        ("serve {sd3} --port 0 --lora-path {tmp}/typo.yaml", "typo.yaml"),
        ("serve {sd3} --port 0 --lora-dirs {tmp} {tmp}/missing", "isn't a folder"),
        ("serve {sd3} --port 0 --reward mine=color:pink", "rewards.mine: 'color:pink' is no reward"),
        ("serve {sd3} --reward color:red", "NAME=SPEC"),
        ("serve {sd3} --reward a=ocr --reward a=color:red", "given twice"),
        ("publish policy {tmp} --url http://127.0.0.1:{free}", "can't reach"),
        ("train {tmp}/missing.yaml", "can't read"),
    ],
)
def test_bad_input_gets_one_line(sd3, tmp_path, capsys, words, message):
    (tmp_path / "typo.yaml").write_text("model: x\nreplicsa: 2\n")
    (tmp_path / "twice.yaml").write_text("model: x\nmodel: y\n")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert main(words.format(sd3=sd3, tmp=tmp_path, busy=busy.getsockname()[1], free=free_port()).split()) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_check_needs_no_weights(sd3, tmp_path, capsys):
    Reference(0).model.save_pretrained(tmp_path / "adapter")
    for kind, status, said in [("sd3", 0, "digest"), ("unet", 1, "transformer_blocks.0.attn.to_k")]:
        for file in toys.save(kind, tmp_path / kind).rglob("*.safetensors"):
            file.unlink()
        assert main(["check", str(tmp_path / "adapter"), "--model", str(tmp_path / kind)]) == status
        assert said in capsys.readouterr().out


@pytest.mark.slow
def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "rlserve", "--help"]
    imported = {
        line.split("|")[-1].strip()
        for line in subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    }
    assert "rlserve.cli.options" in imported
    assert not imported & {"torch", "ray", "numpy", "diffusers", "fastapi", "httpx"}


def is_loopback(address):
    ip = ipaddress.ip_address(address.ip)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


@pytest.mark.slow
@pytest.mark.own_ray
def test_serve_is_private_and_quiet_and_ctrl_c_leaves_nothing(sd3, tmp_path, capsys):
    (tmp_path / "sitecustomize.py").write_text(WATCH)
    (home := tmp_path / "home").mkdir()
    (temporary := tmp_path / "tmp").mkdir()
    environment = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    environment |= {"HOME": str(home), "PYTHONPATH": str(tmp_path), "OUTSIDE_CALLS": str(tmp_path / "calls")}
    environment |= {"TMPDIR": str(temporary), "RAY_TMPDIR": "/tmp"}  # Ray's socket paths must be short
    url, key = f"http://127.0.0.1:{(port := free_port())}", "not-for-the-dashboard"
    command = [sys.executable, "-m", "rlserve", "serve", str(sd3), "--port", str(port), "--api-key", key]
    with (log := tmp_path / "log").open("w") as output:
        server = psutil.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    try:
        (reference := Reference(1)).model.save_pretrained(tmp_path / "adapter")
        eventually(lambda: "dashboard" in log.read_text() or server.poll() is not None, 400)
        assert f"at {url}" in log.read_text(), log.read_text()
        assert main(["publish", "policy", str(tmp_path / "adapter"), "--url", url, "--api-key", key]) == 0
        assert main(["status", "--url", url, "--api-key", key]) == 0
        assert capsys.readouterr().out.count("policy") >= 2
        body = {"prompt": "a", "seed": 1, "num_inference_steps": QUICK["steps"], "model": "policy"}
        reply = httpx.post(
            f"{url}/v1/images/generations", json=body, headers={"Authorization": f"Bearer {key}"}, timeout=60
        )
        assert difference(decoded(reply.json()["data"][0]), reference.image("a", 1, max_sequence_length=256)) <= 1

        family, sockets = [server, *server.children(recursive=True)], []
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                sockets += process.net_connections()
                assert key not in " ".join(process.cmdline())
        assert len(sockets) > 10
        assert {end for each in sockets for end in (each.laddr, each.raddr) if end and not is_loopback(end)} == set()
        os.killpg(server.pid, signal.SIGINT)  # as a terminal sends it, to the group that this test made
        assert server.wait(60) == 0
    finally:
        if server.poll() is None:
            server.terminate()
            server.wait(60)
    assert [each for each in family if each.is_running() and each.status() != psutil.STATUS_ZOMBIE] == []
    assert not (tmp_path / "calls").exists(), (tmp_path / "calls").read_text()
    assert len(log.read_text().splitlines()) <= 5, log.read_text()
    assert not list(temporary.glob("rlserve*"))
    assert not (home / "ray_bootstrap_config.yaml").exists()
