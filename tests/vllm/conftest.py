import os

import pytest


@pytest.fixture(autouse=True)
def cpu_and_loopback(monkeypatch):
    # Left alone, vLLM reports its usage, and finds its own address by the route to a public one.
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
