"""The rule that keeps a service, and its state folder, to one model."""

from dataclasses import dataclass

from rlserve.diffusion.loading.identity import ModelIdentity
from rlserve.errors import ConfigError


@dataclass(frozen=True)
class ModelRecord:
    """What the state folder says about its model."""

    identity: ModelIdentity
    deployment: str  # the start of the application whose first replica had it


def accept_model(recorded: ModelRecord | None, offered: ModelRecord, may_change: bool) -> ModelRecord:
    """The record once a starting replica has offered its model. Raises if that replica must not serve."""
    if recorded is None:
        return offered
    before = recorded.identity
    now = offered.identity
    if recorded.deployment == offered.deployment:
        if (before.weights, before.configs) != (now.weights, now.configs):
            raise ConfigError(
                f"this replica has {now}, and the service runs {before}. "
                "Give every node the same files, or start the service again",
                "model",
            )
        return recorded
    if before.weights != now.weights and not may_change:
        raise ConfigError(
            f"the state folder holds adapters for {before}, and this is {now}. Serve that model (see the settings "
            "revision and variant), choose another state_dir, or set allow_other_model to use them with this one",
            "state_dir",
        )
    return offered
