"""Joining a Ray cluster, or starting a private one that stays on loopback and leaves nothing behind."""

import contextlib
import logging
import os
import signal
import site
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

import psutil
import ray
from ray import serve

from rlserve.config import TOKEN_PATH, ServeConfig
from rlserve.errors import ConfigError
from rlserve.files import write_file
from rlserve.serving import ray_internals
from rlserve.serving.launch import janitor

T = TypeVar("T")
log = logging.getLogger("rlserve")

_SCRATCH = "_RLSERVE_SCRATCH"  # tells the replicas of a private cluster which temporary folder is removed with it
_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes the node's address 127.0.0.1
    "RAY_worker_niceness": "0",  # at Ray's own 15, a busy trainer on the same cores starves the replicas
}


def session() -> str:
    """A name for the running cluster, which changes when the cluster is started again."""
    return str(ray.get_runtime_context().get_session_name())


def state_folder(config: ServeConfig) -> Path:
    """`state_dir`, or else a temporary folder that this application keeps for as long as the cluster lives."""
    parent = Path(os.environ.get(_SCRATCH) or tempfile.gettempdir())
    return config.state_dir or parent / f"rlserve-{serve.get_replica_context().app_name}-{session()}"


@contextlib.contextmanager
def joined(address: str) -> Iterator[str | None]:
    """Connects this process to a running cluster, unless it is on it already. Gives its dashboard's address."""
    host, _, port = address.rpartition(":")
    if ray.is_initialized():
        current = ray.get_runtime_context().gcs_address
        if address not in ("auto", current) and not (
            port.isdigit() and ray_internals.canonical_address(address) == current
        ):
            raise ConfigError(f"this process is on the Ray cluster at {current}, not {address}", "address")
        ray_internals.forget_stopped_serve()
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
    started: set[psutil.Process] = set()
    stopped = threading.Event()
    start = partial(_init, "local", include_dashboard=dashboard, dashboard_host="127.0.0.1", **options)
    with isolated() as folder, contextlib.ExitStack() as stack:
        stack.callback(stopped.set)
        stack.callback(_stop, started)
        before = set(psutil.Process().children())
        try:
            address = _call_on_lasting_thread(start, until=stopped)
        finally:
            started.update(set(psutil.Process().children()) - before)
        write_file(folder / janitor.PROCESSES, " ".join(str(each.pid) for each in started).encode())
        _warn_if_store_is_on_disk()
        yield address


def _call_on_lasting_thread(function: Callable[[], T], until: threading.Event) -> T:
    """Calls `function` on a thread that lives until the event is set.

    Linux kills Ray's processes when the thread that started them ends, and Ray then ends this process too.
    """
    if threading.current_thread() is threading.main_thread():
        return function()
    result: Future[T] = Future()

    def call_and_stay() -> None:
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)
        until.wait()

    threading.Thread(target=call_and_stay, name="rlserve-ray", daemon=True).start()
    return result.result()


def _init(address: str, **options: Any) -> str | None:
    handler = signal.getsignal(signal.SIGTERM)
    context = ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
    if threading.current_thread() is threading.main_thread():
        # Ray has replaced the program's own handler with one that prints a stack.
        signal.signal(signal.SIGTERM, _exit if handler in (signal.SIG_DFL, None) else handler)
    return context.dashboard_url or None


def _exit(number: int, frame: FrameType | None) -> None:
    """Unlike SIGTERM's default, this runs the `with` blocks and exit handlers that stop the service."""
    signal.signal(number, signal.SIG_IGN)  # a second signal must not cut that short
    sys.exit(128 + number)


def _warn_if_store_is_on_disk() -> None:
    """Ray's own warning is silenced with the rest of its log."""
    if sys.platform == "linux" and (folder := ray_internals.object_store_folder()) != "/dev/shm":
        size = ray.cluster_resources()["object_store_memory"]
        log.warning(
            f"Ray's object store of {size / 1e9:.1f} GB doesn't fit in /dev/shm, so it is on disk in {folder}, which "
            "slows every publish and rollout. Free or enlarge /dev/shm; in Docker, pass --shm-size 16g."
        )


def _stop(started: set[psutil.Process]) -> None:
    """Kills the processes too, because `ray.shutdown` returns before Ray's workers and agents have exited."""
    family = janitor.with_descendants(started)
    try:
        ray.shutdown()
    finally:
        janitor.end(family)


@contextlib.contextmanager
def isolated() -> Iterator[Path]:
    """Any Ray node started inside this listens on loopback and calls no outside host. Gives a temporary folder.

    Even with usage statistics off, the dashboard process asks three cloud metadata addresses where it is, unless
    its home folder has a cluster file. So that one process gets a home of its own; the user's is left alone.
    """
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="rlserve-"))
        # If this process is killed, the janitor ends Ray's processes and removes the folder.
        command = [sys.executable, janitor.__file__, str(os.getpid()), folder]
        watcher = stack.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True))
        stack.callback(watcher.kill)
        stack.enter_context(_environment({**_PRIVATE, _SCRATCH: folder}))
        stack.enter_context(ray_internals.loopback_nodes())
        stack.enter_context(ray_internals.around_dashboard_start(lambda: _other_home(folder)))
        write_file(Path(folder, "ray_bootstrap_config.yaml"), b"{}")
        yield Path(folder)


def _other_home(home: str) -> contextlib.AbstractContextManager[None]:
    """Gives child processes another home folder, from which they still find the user's packages and Ray's token."""
    values = {"HOME": home, "PYTHONUSERBASE": site.getuserbase()}
    token = os.environ.get("RAY_AUTH_TOKEN_PATH") or str(TOKEN_PATH.expanduser())
    if os.path.exists(token):
        values["RAY_AUTH_TOKEN_PATH"] = token
    return _environment(values)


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
