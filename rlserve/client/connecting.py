"""Getting a client: for a running service, or for one started in this job."""

import asyncio
import atexit
import contextlib
import functools
import os
from collections.abc import Callable, Container, Coroutine, Iterator
from pathlib import Path
from typing import Any, ParamSpec

from typing_extensions import Unpack

from rlserve.client.client import Client
from rlserve.client.connection import Transport, close_ray_connections, open_connection, wait_for
from rlserve.client.forking import only_in_this_process, ray_session, refuse_inherited_ray
from rlserve.client.keywords import LaunchKeywords, listed
from rlserve.client.over_http import HttpTransport
from rlserve.config import ServeConfig, find_path, parse, read_yaml
from rlserve.errors import RLServeError
from rlserve.rewards.registry import find_spec

P = ParamSpec("P")


def connect(
    address: str | None = None,
    *,
    name: str = "rlserve",
    api_key: str | None = None,
    timeout: float | None = None,
    caller: str | None = None,
) -> Client:
    """A client for a running service.

    With a URL as `address`, it speaks HTTP. Otherwise it uses the object store of the Ray cluster that this process is
    on, or joins the one at `address` ("auto" by default).

    Options:
        name: On a Ray cluster, the Serve application's name.
        api_key: The service's key. By default $RLSERVE_API_KEY.
        timeout: The default for all of the client's calls, in seconds. By default the service's request_timeout.
        caller: Processes that give the same caller share one fair part of the service. By default $RLSERVE_CALLER.
    """
    with contextlib.ExitStack() as stack:
        transport: Transport
        if address is not None and address.startswith(("http://", "https://")):
            transport = HttpTransport(address, api_key)
        else:
            from rlserve.client.over_ray import find_service
            from rlserve.serving.launch import cluster

            stack.enter_context(_on_ray(cluster.joined(address or "auto")))
            transport = find_service(name, api_key)
        return Client(wait_for(open_connection(transport, timeout, caller)), only_in_this_process(stack.pop_all()))


@listed(LaunchKeywords)
def launch(
    model: str | os.PathLike[str] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    **settings: Unpack[LaunchKeywords],
) -> Client:
    """Starts a service for `model`, a Hugging Face id or a diffusers folder.

    Its settings are those of `rlserve serve`, given as keywords or in the YAML file `config`.
    It runs on this process's Ray cluster, the one at `address`, or else a private one. Closing the client stops it.
    """
    given = {**settings} | ({"model": os.fspath(model)} if model else {})
    in_file = read_settings(config, overridden=given) if config else {}
    parsed = parse(ServeConfig, in_file | given, os.fspath(config or ""))
    from rlserve.client.over_ray import find_service
    from rlserve.serving.launch.launcher import running

    api_key = parsed.api_key.get_secret_value() if parsed.api_key else None
    with contextlib.ExitStack() as stack:
        dashboard = stack.enter_context(_on_ray(running(parsed)))
        connection = wait_for(open_connection(find_service(parsed.name, api_key), None))
        stop = only_in_this_process(stack.pop_all())
    atexit.register(stop)
    return Client(connection, stop, dashboard)


def _async_twin(function: Callable[P, Client]) -> Callable[P, Coroutine[Any, Any, Client]]:
    @functools.wraps(function)
    async def twin(*args: P.args, **kwargs: P.kwargs) -> Client:
        return await asyncio.to_thread(function, *args, **kwargs)

    twin.__name__ = twin.__qualname__ = f"{function.__name__}_async"
    return twin


connect_async = _async_twin(connect)
launch_async = _async_twin(launch)


def read_settings(file: str | os.PathLike[str], overridden: Container[str] = ()) -> dict[str, Any]:
    """The service's settings in a YAML file. A relative path may start beside the file, or in the working directory.

    A value of the wrong type is left as it is, for validation to name.
    """
    values = {name: value for name, value in read_yaml(os.fspath(file)).items() if name not in overridden}
    folder = Path(file).absolute().parent

    def path(value: Any) -> Any:
        if isinstance(value, list):
            return [path(each) for each in value]
        return str(find_path(value, folder) or value) if value and isinstance(value, str) else value

    def reward(value: Any) -> Any:
        if isinstance(value, dict) and "spec" in value:
            return value | {"spec": reward(value["spec"])}
        return find_spec(value, folder) if value and isinstance(value, str) else value

    for name in values.keys() & {"model", "state_dir", "lora_path", "lora_dirs"}:
        values[name] = path(values[name])
    if isinstance(values.get("rewards"), dict):
        values["rewards"] = {name: reward(value) for name, value in values["rewards"].items()}
    return values


@contextlib.contextmanager
def _on_ray(cluster: contextlib.AbstractContextManager[str | None]) -> Iterator[str | None]:
    """Enters `cluster`. If leaving it takes this process off Ray, every other client that uses Ray is closed first."""
    refuse_inherited_ray()
    leaves_ray = ray_session() is None
    with cluster as dashboard:
        try:
            yield dashboard
        finally:
            if leaves_ray:
                with contextlib.suppress(RLServeError):
                    wait_for(close_ray_connections())
