"""Calls to deployments: typed stubs, the replica that a call goes to, and the objects that calls carry.

Our errors travel as return values, so they arrive as themselves and log no traceback.
"""

import asyncio
import contextvars
import functools
import logging
import random
from collections.abc import Awaitable, Callable
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import ray.exceptions
from ray.serve.exceptions import RayServeException
from ray.serve.request_router import RequestRouter

from rlserve.errors import ObjectStoreFullError, RLServeError, UnavailableError

T = TypeVar("T")
Call = TypeVar("Call", bound=Callable[..., Awaitable[Any]])
log = logging.getLogger("ray.serve")  # the logger whose lines the dashboard shows for each replica

INGRESS, PUBLISHER, WORKER = "Ingress", "Publisher", "Worker"
MAX_ONGOING = 1_000_000  # the ingress limits the work itself, and long polls must never queue behind each other


def reward_deployment(name: str) -> str:
    return f"Reward-{name}"


def implements(api: type[T]) -> Callable[[type[T]], type[T]]:
    """Decorates a deployment's class, which mypy then checks against `api`.

    The API's methods return our errors instead of raising them, so one of them must never call another.
    """

    def decorate(deployment: type[T]) -> type[T]:
        for name in _calls(api):
            setattr(deployment, name, returning_errors(getattr(deployment, name)))
        return deployment

    return decorate


def _calls(api: type) -> list[str]:
    return [name for name in dir(api) if not name.startswith("_")]


def returning_errors(method: Call) -> Call:
    @functools.wraps(method)
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return await method(*args, **kwargs)
        except RLServeError as error:
            return error

    return cast(Call, wrapper)


def stub(api: type[T], handle: Any) -> T:
    """The deployment behind a Serve handle, as an object with the methods of `api`."""
    methods = {name: functools.partial(_call, handle, name) for name in _calls(api)}
    return cast(T, SimpleNamespace(**methods))


async def _call(handle: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    """Cancelling this cancels the call on its replica too."""
    _require_ray()
    response = None
    try:
        # Calls made for one request inherit its id, and Serve's router loses all but one of those that wait together.
        response = contextvars.Context().run(getattr(handle, method).remote, *args, **kwargs)
        result = await response
    except asyncio.CancelledError:
        if response is not None and ray.is_initialized():  # or else cancelling would start a cluster
            response.cancel()
        raise
    except (ray.exceptions.RayError, RayServeException) as error:
        cause = getattr(error, "cause", None) if isinstance(error, ray.exceptions.RayTaskError) else None
        if isinstance(cause, Exception) and not isinstance(cause, ray.exceptions.RayError | RayServeException):
            raise RLServeError(f"{handle.deployment_name}.{method} failed: {cause!r}") from error
        raise UnavailableError(f"lost the {handle.deployment_name} replica ({type(error).__name__})") from None
    if isinstance(result, RLServeError):
        raise result
    return result


class PreferenceRouter(RequestRouter):
    """Sends a call to the replica that its argument `prefer` names, so that Serve honours the caller's choice.

    Serve pickles this class by value, and would copy any function of this module that it used.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # On a `direct` handle, Serve would ask for the queue's length before every call. Our queues are never full.
        kwargs["use_replica_queue_len_cache"] = True
        super().__init__(*args, **kwargs)

    async def choose_replicas(self, candidate_replicas: list[Any], pending_request: Any = None) -> list[list[Any]]:
        others = random.sample(candidate_replicas, min(2, len(candidate_replicas)))
        if pending_request is None:
            return [others]
        first_try = not pending_request.routing_context.should_backoff
        pending_request.routing_context.should_backoff = True  # otherwise Serve would ask again without a pause
        prefer = pending_request.kwargs.get("prefer")
        preferred = [replica for replica in candidate_replicas if replica.replica_id.unique_id == prefer]
        if preferred and first_try:
            # Otherwise Serve may ask for the queue's length, and skip a busy replica that takes 0.1 s to answer.
            self.replica_queue_len_cache.update(preferred[0].replica_id, 0)
        return [preferred, others]


async def get(value: Any) -> Any:
    """The object behind a reference; anything else as it is."""
    try:
        return await value if isinstance(value, ray.ObjectRef) else value
    except ray.exceptions.RayError as error:
        raise UnavailableError(f"an object died with the process that put it ({type(error).__name__})") from None


async def put(value: Any) -> ray.ObjectRef[Any]:
    _require_ray()
    try:
        return await asyncio.to_thread(ray.put, value)
    except (ray.exceptions.ObjectStoreFullError, ray.exceptions.OutOfDiskError) as error:
        raise ObjectStoreFullError(f"Ray's object store is full ({type(error).__name__})") from None


def _require_ray() -> None:
    if not ray.is_initialized():  # Ray would start a cluster of its own
        raise RLServeError("this process has left the service's Ray cluster")
