"""The `verl.plugins` entry point, which `import verl` loads.

Importing verl's registries from here would cost every process seconds, choose verl's platform before other plug-ins
name theirs, and import vLLM through the checkpoint engines. So each entry is made when its registry is imported.
"""

import importlib
import logging
import pkgutil
from collections.abc import Callable
from typing import Any

import wrapt

from rlserve.errors import ConfigError

NAME = "rlserve"
TESTED = "0.9"
log = logging.getLogger(NAME)
_USED = (
    "verl.utils.config:omega_conf_to_dataclass",
    "verl.utils.device:get_device_id",
    "verl.utils.device:get_torch_device",
    "verl.workers.rollout.base:BaseRollout.update_weights",
    "verl.workers.rollout.replica:RolloutMode.STANDALONE",
    "verl.workers.rollout.replica:RolloutReplica.init_hybrid",
    "verl.workers.rollout.replica:RolloutReplica.init_standalone",
    "verl.workers.rollout.replica:RolloutReplica.launch_servers",
    "verl.workers.rollout.utils:ensure_async_iterator",
)


def check_version() -> None:
    """Refuses a verl that lacks something that the plug-in calls or overrides, whatever its number.

    Called when the back end is chosen: verl hides what goes wrong while a plug-in loads.
    """
    import verl

    for name in _USED:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise ConfigError(
                f"rlserve's plug-in needs {name}, which verl {verl.__version__} doesn't give ({error}). "
                f"It is tested with verl {TESTED}"
            ) from error


def _load_replica() -> Any:
    check_version()
    return importlib.import_module(f"{__package__}.replica").VerlReplica


def _register_rollout() -> None:
    from verl.workers.rollout import base, replica

    base._ROLLOUT_REGISTRY[NAME, "async"] = f"{__package__}.rollout.Rollout"
    replica.RolloutReplicaRegistry.register(NAME, _load_replica)


def _after_import(module: str, register: Callable[[], object]) -> None:
    @wrapt.when_imported(module)  # or at once, if another plug-in was there first
    def attempt(_: object) -> None:
        try:
            register()
        except Exception:  # a job that doesn't use rlserve must still start
            log.exception("rlserve can't register with this verl; it is tested with verl %s", TESTED)


_after_import("verl.workers.rollout", _register_rollout)
# Our checkpoint engine registers itself.
_after_import("verl.checkpoint_engine", lambda: importlib.import_module(f"{__package__}.checkpoint"))
