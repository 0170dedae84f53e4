"""The `verl.plugins` entry point, which `import verl` loads.

Importing verl's registries from here would cost every process seconds, choose verl's platform before other plug-ins
name theirs, and import vLLM through the checkpoint engines. So each entry is made when its registry is imported.
"""

import importlib.machinery
import logging
import pkgutil
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from rlserve.errors import ConfigError

NAME = "rlserve"
TESTED = "0.9"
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


def _attempt(register: Callable[[], object]) -> None:
    try:
        register()
    except Exception:  # a job that doesn't use rlserve must still start
        logging.getLogger(NAME).exception("rlserve can't register with this verl; it is tested with verl %s", TESTED)


class _AfterImport:
    """An import finder that calls a module's function in `_HOOKS` once that module has been loaded."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _HOOKS or (spec := importlib.machinery.PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        load = loader.exec_module

        def load_and_register(module: ModuleType) -> None:
            load(module)
            _attempt(_HOOKS[name])

        loader.exec_module = load_and_register
        return spec


_HOOKS: dict[str, Callable[[], object]] = {
    "verl.workers.rollout": _register_rollout,
    "verl.checkpoint_engine": lambda: importlib.import_module(f"{__package__}.checkpoint"),  # it registers itself
}
sys.meta_path.insert(0, _AfterImport())
for _module, _register in _HOOKS.items():
    if _module in sys.modules:  # another plug-in was there first
        _attempt(_register)
