"""Starts the service from this process, says promptly why it can't, and stops exactly what it started."""

import contextlib
import logging
import socket
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

import ray
from ray import serve

from rlserve.config import ServeConfig
from rlserve.devices import report_unused_accelerator
from rlserve.diffusion.loading.model_files import PROGRESS_SECONDS, log_download
from rlserve.errors import ConfigError, DeadlineError
from rlserve.lora.formats import read_adapter
from rlserve.protocol.api import PublisherApi
from rlserve.serving import ray_internals, rpc
from rlserve.serving.app import bind, read_model
from rlserve.serving.http.guard import Keys, check_exposure
from rlserve.serving.launch import cluster
from rlserve.serving.launch.room import check_room
from rlserve.serving.notices import last_error
from rlserve.serving.publisher.store import Store

T = TypeVar("T")
_RESOURCE_WAIT = 5.0  # seconds, since Ray takes a moment to free a deleted application's resources


@contextlib.contextmanager
def running(config: ServeConfig) -> Iterator[str | None]:
    """The service runs while the block does. Gives the address of Ray's dashboard, if there is one."""
    own_cluster = not ray.is_initialized() and config.address is None
    check_exposure(config.host, config, Keys.of(config))
    if own_cluster:
        _free_port(config)
        if config.gpus_per_replica is None:
            report_unused_accelerator()  # a replica says so too, but only in its own log
    if config.state_dir and (own_cluster or config.state_dir.exists()):  # on a cluster it may be another host's
        Store(config.state_dir).close()
    for folder in config.lora_dirs:
        if not folder.is_dir():
            raise ConfigError(f"lora_dirs: {folder} isn't a folder", "lora_dirs")
    config, model_info = read_model(config)
    if config.lora_path and own_cluster:
        read_adapter(config.lora_path, table=model_info.table, max_bytes=config.max_adapter_bytes).check_finite()

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    with contextlib.ExitStack() as stack:
        on_ray = cluster.private(config.dashboard) if own_cluster else cluster.joined(config.address or "auto")
        dashboard = stack.enter_context(on_ray)
        _check_resources(config, 0 if own_cluster else _RESOURCE_WAIT)
        if _start_serve(config):
            stack.callback(ray_internals.forget_serve if own_cluster else _stop_idle_serve)
        check_unused(config)
        stack.callback(_delete_application, config.name, own_cluster)
        target = serve.RunTarget(bind(config, model_info), config.name, config.route_prefix)
        serve.run_many([target], wait_for_applications_running=False)
        _wait_until_running(config)
        yield dashboard


def _free_port(config: ServeConfig) -> int:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        with socket.create_server((config.host, config.port), family=family) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise ConfigError(f"can't listen on {config.host}:{config.port}: {reason}. Choose another --port") from None


def _check_resources(config: ServeConfig, patience: float) -> None:
    deadline = time.monotonic() + patience
    while True:
        nodes = ray_internals.free_resources() if patience else [node["Resources"] for node in ray.nodes()]
        try:
            return check_room(config, nodes)
        except ConfigError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(0.2)


def _start_serve(config: ServeConfig) -> bool:
    """Gives whether Serve had to be started."""
    if (current := ray_internals.http_address()) is None:
        http = {"host": config.host, "port": _free_port(config)}
        serve.start("HeadOnly", http, logging_config={"enable_access_log": False})
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        return True
    other_host = config.host != current[0] and (config.port != 0 or "host" in config.model_fields_set)
    if other_host or config.port not in (0, current[1]):
        raise ConfigError(
            f"Serve on this cluster already listens on {current[0]}:{current[1]}, and would ignore "
            f"{config.host}:{config.port}. Pass that host and port, or port 0 and no host",
            "port",
        )
    return False


def check_unused(config: ServeConfig) -> None:
    """Serve would silently replace an application of the same name."""
    if ray_internals.serve_client() is None:
        return
    for name, route_prefix in ray_internals.route_prefixes().items():
        if name == config.name:
            raise ConfigError(
                f"an application named {name!r} is running: connect to it, or choose another name", "name"
            )
        if route_prefix == config.route_prefix:
            raise ConfigError(f"the application {name!r} has the route_prefix {config.route_prefix}", "route_prefix")


def _wait_until_running(config: ServeConfig) -> None:
    deadline = time.monotonic() + config.startup_timeout
    downloaded: dict[str, int] = {}
    next_look = 0.0
    while (status := serve.status().applications[config.name]).status != "RUNNING":
        parts = {name: each for name, each in status.deployments.items() if each.status != "HEALTHY"}
        if status.status == "DEPLOY_FAILED":
            failed = [(name, each.message) for name, each in parts.items() if each.status == "DEPLOY_FAILED"]
            name, message = failed[0] if failed else ("service", status.message)
            raise ConfigError(f"the {name} failed to start: {last_error(message)}")
        publisher_up = rpc.PUBLISHER in status.deployments.keys() - parts.keys()
        if config.revision is not None and publisher_up and time.monotonic() >= next_look:
            next_look = time.monotonic() + PROGRESS_SECONDS
            if _download_moved(config, downloaded):
                deadline = time.monotonic() + config.startup_timeout
        if time.monotonic() > deadline:
            late = "; ".join(f"{name}: {each.message or 'starting'}" for name, each in parts.items())
            raise DeadlineError(f"waited {config.startup_timeout:g} s for the service to start. {late}")
        time.sleep(0.2)


def _download_moved(config: ServeConfig, downloaded: dict[str, int]) -> bool:
    """Whether any node's download of a Hub model has grown. Logs it, and updates `downloaded`, the bytes by node."""
    replicas = _ask_publisher(config.name, PublisherApi.replicas, 60)
    now = {each["node"]: each["downloaded_bytes"] for each in replicas if "downloaded_bytes" in each}
    growing = [nbytes for node, nbytes in now.items() if nbytes > downloaded.get(node, nbytes)]
    downloaded.update(now)
    if growing:
        log_download(config.model, min(growing))
    return bool(growing)


def _ask_publisher(application: str, method: Callable[[PublisherApi], Awaitable[T]], timeout: float) -> T:
    """Blocks, and needs no event loop, so it also works while Python exits."""
    handle = serve.get_deployment_handle(rpc.PUBLISHER, application)
    return getattr(handle, method.__name__).remote().result(timeout_s=timeout)


def _delete_application(name: str, own_cluster: bool) -> None:
    if not ray.is_initialized():
        return
    with contextlib.suppress(Exception):  # it may never have started
        if serve.status().applications[name].deployments[rpc.PUBLISHER].status == "HEALTHY":
            _ask_publisher(name, PublisherApi.close, 30)
    if not own_cluster:
        serve.delete(name)


def remove_abandoned(name: str) -> None:
    """Stops a service on a joined cluster, in place of the process that started it and has died."""
    if ray_internals.serve_client() is not None and name in serve.status().applications:
        _delete_application(name, own_cluster=False)


def _stop_idle_serve() -> None:
    if ray.is_initialized() and not serve.status().applications:
        serve.shutdown()
