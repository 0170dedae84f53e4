"""Which served rewards a verl-omni job uses, and the settings under which they can't work."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from rlserve.errors import ConfigError
from rlserve.integrations.verl.job import OPTIONS, VerlJob

_MODULE = "rlserve/integrations/verl/reward"


def with_rewards(job: VerlJob, settings: Mapping[str, Any]) -> VerlJob:
    """`settings` is the `reward` section of verl-omni's configuration."""
    if not (names := _names(settings)):
        return job
    model = settings.get("reward_model") or {}
    # verl-omni scores each sample as it is made, unless it must first free the GPUs for a reward model.
    if model.get("enable") and not model.get("enable_resource_pool") and job.shares_gpus and job.sleeps:
        raise ConfigError(
            "with a reward model on the trainer's GPUs, verl-omni scores while rlserve and its rewards are asleep. "
            "Set reward.reward_model.enable_resource_pool=True or actor_rollout_ref.rollout.free_cache_engine=False, "
            f"or name a running service in {OPTIONS}.attach"
        )
    if not job.options.attach:
        require_served(names, job.serve.get("rewards") or {}, f"{OPTIONS}.serve.rewards")
    return replace(job, rewards=tuple(names))


def require_served(names: Collection[str], served: Collection[str], where: str) -> None:
    if missing := [name for name in names if name not in served]:
        raise ConfigError(f"the job scores with {', '.join(missing)}, and {where} has {', '.join(served) or 'none'}")


def _names(settings: Mapping[str, Any]) -> list[str]:
    found = {}  # from the setting that names a reward to its value
    if _is_ours(custom := settings.get("custom_reward_function") or {}):
        found["reward.custom_reward_function.reward_kwargs.reward"] = (custom.get("reward_kwargs") or {}).get("reward")
    for key, entry in (settings.get("reward_functions") or {}).items():
        if not _is_ours(entry):
            continue
        if str(entry.get("required")).lower() != "true":
            raise ConfigError(f"set reward.reward_functions.{key}.required=True, or verl-omni scores a failure as 0")
        found[f"reward.reward_functions.{key}.reward"] = entry.get("reward")
    for setting, name in found.items():
        if not name or not isinstance(name, str):
            raise ConfigError(f"set {setting} to the name of one of the service's rewards")
    return [str(name) for name in found.values()]


def _is_ours(function: Mapping[str, Any]) -> bool:
    """verl takes a module's name, with dots or slashes, or a file's path."""
    return (function.get("path") or "").removesuffix(".py").replace(".", "/").endswith(_MODULE)
