"""Keeps a forked child from using its parent's Ray connection, and from stopping its parent's service.

A child inherits its parent's sockets, locks and exit handlers, but none of the threads that they need.
"""

import atexit
import contextlib
import ctypes
import os
import sys
import weakref
from collections.abc import Callable

from rlserve.errors import ConfigError

_ray_inherited = False
_cleanups: weakref.WeakSet[contextlib.ExitStack] = weakref.WeakSet()


def only_in_this_process(cleanup: contextlib.ExitStack) -> Callable[[], None]:
    """Gives `cleanup.close`, as a call that does nothing in a forked child."""
    owner = os.getpid()
    _cleanups.add(cleanup)

    def close() -> None:
        if os.getpid() == owner:
            cleanup.close()

    return close


def ray_session() -> str | None:
    """The Ray cluster that this process can use, if any."""
    ray = sys.modules.get("ray")
    if _ray_inherited or ray is None or not ray.is_initialized():
        return None
    return str(ray.get_runtime_context().get_session_name())


def refuse_inherited_ray() -> None:
    if _ray_inherited:
        raise ConfigError(
            "Ray doesn't work in a process that was forked from one on a cluster: connect to the service's URL, "
            'or start the process with "spawn"',
            "address",
        )


def _after_fork_in_child() -> None:
    global _ray_inherited
    for cleanup in _cleanups:
        # Python closes suspended context managers when it exits, which would stop the parent's service.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(cleanup))
    ray = sys.modules.get("ray")
    if ray is not None and hasattr(ray, "is_initialized") and ray.is_initialized():
        _ray_inherited = True
        atexit.unregister(ray.shutdown)  # it would disconnect the parent


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
