"""Which versions may run together."""

from rlserve.config import ServeConfig
from rlserve.errors import InvalidRequestError
from rlserve.protocol.messages import Weights


def check_stack(weights: Weights, config: ServeConfig) -> None:
    """Refuses a stack that no replica could run, or in which a member would have no effect."""
    seen = set()
    for version, scale in weights:
        label = f"{version.name} v{version.version}"
        if version.full and scale != 1:
            raise InvalidRequestError(f"{label} is full weights, which have no scale", "scale")
        if label in seen:
            raise InvalidRequestError(f"lora names {label} twice; for more strength, give it a scale", "lora")
        seen.add(label)
    if len(full := [version.name for version, _ in weights if version.full]) > 1:
        raise InvalidRequestError(f"{' and '.join(full)} are each full weights; a stack takes only one such", "lora")
    if (count := len({version.digest for version, _ in weights})) > config.max_cpu_loras:
        raise InvalidRequestError(f"the stack has {count} members; max_cpu_loras is {config.max_cpu_loras}", "lora")
