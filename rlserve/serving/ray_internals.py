"""Every use of a name that Ray doesn't promise to keep. Read this file first when upgrading Ray.

Names are replaced with `patch.object`, so one that Ray has renamed raises instead of doing nothing.
tests/serving/test_ray_internals.py checks that each still has its effect.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import psutil
import ray
from ray._common.tls_utils import add_port_to_grpc_server
from ray._private import ray_constants, services, state
from ray.serve import context
from ray.serve._private import replica
from ray.serve._private.constants import SERVE_NAMESPACE


def serve_client() -> Any:
    """Serve's own client, or None before Serve starts. No public call gives its HTTP options or its routes."""
    return context._get_global_client(raise_if_no_controller_running=False)


def forget_stopped_serve() -> None:
    """Serve keeps its client and handles, even after another process has stopped it and started it again."""
    context._check_cached_client_alive()


def http_address() -> tuple[str, int] | None:
    """Where Serve listens, or None before it starts."""
    client = serve_client()
    return None if client is None else (client.http_config.host or "127.0.0.1", client.http_config.port)


def route_prefixes() -> dict[str, str]:
    """Each application's route prefix, by its name."""
    return {name: each["route_prefix"] for name, each in serve_client().get_serve_details()["applications"].items()}


def deployment_messages(application: str) -> dict[str, str]:
    """What Serve says about each deployment. The public `serve.status()` would fetch every replica's details too."""
    with contextlib.suppress(ray.exceptions.RayError):  # its controller is restarting
        if ray.is_initialized() and (client := serve_client()):
            return {each.name: each.message for each in client.get_serve_status(application).deployment_statuses}
    return {}


def free_resources() -> list[dict[str, float]]:
    """Those of each live node. The public `ray.available_resources()` gives only their sum."""
    return list(state.available_resources_per_node().values())


def dashboard_url() -> str | None:
    """Where the cluster's dashboard is, if it has one. Ray's variable for a proxied address overrides that."""
    if not ray.is_initialized():
        return None
    address = os.environ.get(ray_constants.RAY_OVERRIDE_DASHBOARD_URL) or services.get_webui_url_from_internal_kv()
    if not address:
        return None
    return address if "://" in address else f"http://{address}"


def forget_serve() -> None:
    """Drops this process's handles without stopping Serve. Ending the whole cluster is quicker than draining it."""
    if ray.is_initialized():
        serve_client().shutdown_cached_handles()
    context._disconnect()


def direct(handle: Any) -> Any:
    """Makes a handle send plain actor calls. Use it for a deployment that many processes call.

    Serve streams an acceptance before each reply, and Ray blocks the whole actor until the caller has acknowledged
    a stream. So one caller behind a cut link would freeze the replica for everybody.
    """
    patch.object(handle._init_router()._asyncio_router, "_enable_strict_max_ongoing_requests", False).__enter__()
    return handle


def routable_replicas(handle: Any) -> list[str]:
    """The replicas that this handle's router knows now. Serve's controller pushes each change to it."""
    router = handle._init_router()._asyncio_router._request_router
    return [] if router is None else [each.unique_id for each in list(router.curr_replicas)]


async def ping_replica(name: str) -> None:
    """Returns once the actor of this name answers. Raises ValueError if there is none, or a RayError if it has died."""
    actor = await asyncio.to_thread(ray.get_actor, name, SERVE_NAMESPACE)
    await actor.__ray_ready__.remote()


def run_in_actor(actor: Any, function: Callable[[Any], Any]) -> ray.ObjectRef[Any]:
    """Calls `function` with the actor's instance, in the actor's process."""
    return actor.__ray_call__.remote(function)


def keep_replica_private() -> None:
    """Once its constructor returns, a Serve replica opens a gRPC port on every interface, even on a loopback node."""
    if ray.util.get_node_ip_address() == "127.0.0.1":
        name = "add_port_to_grpc_server"
        patch.object(replica, name, lambda server, _: add_port_to_grpc_server(server, "127.0.0.1:0")).__enter__()


def canonical_address(address: str) -> str | None:
    """HOST:PORT as Ray spells a cluster's address."""
    return services.canonicalize_bootstrap_address(address)


def loopback_nodes() -> AbstractContextManager[Any]:
    """Nodes started inside this have the address 127.0.0.1. Ray reads its own variable for that only on import."""
    return patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False)


def around_dashboard_start(surroundings: Callable[[], AbstractContextManager[None]]) -> AbstractContextManager[Any]:
    """Inside this, Ray starts its dashboard process, and no other, within `surroundings()`."""
    start_dashboard = services.start_api_server

    def start(*args: Any, **kwargs: Any) -> Any:
        with surroundings():
            return start_dashboard(*args, **kwargs)

    return patch.object(services, "start_api_server", start)


def object_store_folder() -> str:
    """Where the node that this process started keeps its object store. Only the raylet's command line says."""
    node: Any = ray._private.worker._global_node
    [raylet] = node.all_processes[ray_constants.PROCESS_TYPE_RAYLET]
    flags = dict(word.partition("=")[::2] for word in psutil.Process(raylet.process.pid).cmdline())
    return flags["--plasma_directory"]
