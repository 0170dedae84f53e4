"""Calls between deployments. Our errors travel as values, so they arrive as themselves and log no traceback."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

import ray.exceptions
from ray.serve.exceptions import RayServeException

from rlserve.errors import BusyError, RLServeError, UnavailableError

P = ParamSpec("P")
T = TypeVar("T")
log = logging.getLogger("ray.serve")  # the logger whose lines the dashboard shows for each replica

INGRESS, PUBLISHER, WORKER = "Ingress", "Publisher", "Worker"
MAX_ONGOING = 1_000_000  # admission is ours, and long polls must never queue behind each other


def endpoint(method: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T | RLServeError]]:
    @functools.wraps(method)
    async def wrapper(*args: P.args, **kwargs: P.kwargs) -> T | RLServeError:
        try:
            return await method(*args, **kwargs)
        except RLServeError as error:
            return error

    return wrapper


async def call(handle: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    """Cancelling this cancels the call on its replica too."""
    response = None
    try:
        # Calls made for one request inherit its id, and Serve's router loses all but one of those that wait together.
        response = contextvars.Context().run(getattr(handle, method).remote, *args, **kwargs)
        result = await response
    except asyncio.CancelledError:
        if response is not None:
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


async def get(value: Any) -> Any:
    """The object behind a reference; anything else as it is."""
    try:
        return await value if isinstance(value, ray.ObjectRef) else value
    except ray.exceptions.RayError as error:
        raise UnavailableError(f"an object died with the process that put it ({type(error).__name__})") from None


async def put(value: Any) -> ray.ObjectRef[Any]:
    try:
        return await asyncio.to_thread(ray.put, value)
    except (ray.exceptions.ObjectStoreFullError, ray.exceptions.OutOfDiskError) as error:
        raise BusyError(f"Ray's object store is full ({type(error).__name__})") from None
