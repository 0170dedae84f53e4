"""Joining a Ray cluster, or starting a private one that stays on loopback and leaves nothing behind."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import site
import socket
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import ray
from ray import serve

from rlserve.config import TOKEN_PATH, ServeConfig
from rlserve.errors import ConfigError

_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes the node's address 127.0.0.1
    "RAY_worker_niceness": "0",  # at Ray's own 15, a busy trainer on the same cores starves the replicas
}


def session() -> str:
    """Differs between any two clusters, and between two lives of one."""
    return str(ray.get_runtime_context().get_session_name())


def serve_client() -> Any:
    """Serve's own client, or None before Serve starts. No public call gives its HTTP options or its routes."""
    from ray.serve.context import _get_global_client

    return _get_global_client(raise_if_no_controller_running=False)


def route_prefixes() -> dict[str, str]:
    """By application."""
    return {name: each["route_prefix"] for name, each in serve_client().get_serve_details()["applications"].items()}


def keep_replica_private() -> None:
    """Once its constructor returns, a Serve replica opens a gRPC port on every interface, even on a loopback node."""
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica

    if ray.util.get_node_ip_address() == "127.0.0.1":
        replica.add_port_to_grpc_server = lambda server, address: add_port_to_grpc_server(server, "127.0.0.1:0")


def scratch_path() -> Path:
    """The same for every replica and every redeployment of this application, for as long as the cluster lives."""
    return Path(tempfile.gettempdir()) / f"rlserve-{serve.get_replica_context().app_name}-{session()}"


def state_folder(config: ServeConfig) -> Path:
    return config.state_dir or scratch_path()


@contextlib.contextmanager
def joined(address: str) -> Iterator[str | None]:
    """Connects this process to a running cluster, unless it is on it already. Gives its dashboard's address."""
    host, _, port = address.rpartition(":")
    if ray.is_initialized():
        from ray._private.services import canonicalize_bootstrap_address

        current = ray.get_runtime_context().gcs_address
        if address not in ("auto", current) and not (
            port.isdigit() and canonicalize_bootstrap_address(address) == current
        ):
            raise ConfigError(f"this process is on the Ray cluster at {current}, not {address}", "address")
        yield None
        return
    if "://" in address:
        raise ConfigError("address takes HOST:PORT or auto: Ray Client has no object store to share", "address")
    try:
        if port.isdigit():  # Ray itself would try for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        dashboard = _init(address)
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        raise ConfigError(f"can't join a Ray cluster at {address}: {error}", "address") from None
    try:
        yield dashboard
    finally:
        ray.shutdown()


@contextlib.contextmanager
def private(dashboard: bool, **options: Any) -> Iterator[str | None]:
    """Starts a cluster for this process alone. Gives its dashboard's address."""
    before = set(psutil.Process().children())
    started: set[psutil.Process] = set()
    with isolated():
        try:
            try:
                address = _init("local", include_dashboard=dashboard, dashboard_host="127.0.0.1", **options)
            finally:
                started = set(psutil.Process().children()) - before
            yield address
        finally:
            _stop(started)


def _init(address: str, **options: Any) -> str | None:
    handler = signal.getsignal(signal.SIGTERM)
    context = ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # Ray has replaced the program's own with one that prints a stack
    return context.dashboard_url or None


def _stop(started: set[psutil.Process]) -> None:
    """`ray.shutdown` returns before the workers and agents have noticed that it has."""
    family = set(started)
    for process in started:
        with contextlib.suppress(psutil.Error):
            family.update(process.children(recursive=True))
    try:
        ray.shutdown()
    finally:
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()  # psutil checks that the id still belongs to the same process
        psutil.wait_procs(list(family), timeout=2)


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Any Ray node started inside this listens on loopback and calls no outside host.

    Even with usage statistics off, the dashboard process asks three cloud metadata addresses where it is, unless
    its home folder has a cluster file. So that one process gets a home of its own; the user's is left alone.
    """
    from ray._private import ray_constants, services

    start_dashboard = services.start_api_server

    def start_in_own_home(*args: Any, **kwargs: Any) -> Any:
        token = os.environ.get("RAY_AUTH_TOKEN_PATH") or str(TOKEN_PATH.expanduser())
        found_by_home = {"PYTHONUSERBASE": site.getuserbase()}
        if os.path.exists(token):
            found_by_home["RAY_AUTH_TOKEN_PATH"] = token
        with _environment({"HOME": home, **found_by_home}):
            return start_dashboard(*args, **kwargs)

    with (
        tempfile.TemporaryDirectory(prefix="rlserve-") as home,
        _environment(_PRIVATE),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # read when Ray was imported
        mock.patch.object(services, "start_api_server", start_in_own_home),
    ):
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield


@contextlib.contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
