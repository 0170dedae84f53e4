"""Whether a cluster has room for the service, and which settings would fit. Serve itself would wait for ever."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rlserve.config import Parallel, ServeConfig
from rlserve.errors import ConfigError
from rlserve.serving.launch.placement import gpus_per_rank

Nodes = Sequence[Mapping[str, float]]  # each node's free resources
_ROUNDING = 1e-6


def check_room(config: ServeConfig, nodes: Nodes) -> None:
    config = config.model_copy(update={"gpus_per_replica": gpus_per_rank(config)})
    if (shortage := _shortage(config, nodes)) is None:
        return
    ways = []
    for candidates in (_fewer_processes(config), [{"cpus_per_replica": 0}], [{"gpus_per_replica": 0}]):
        if changes := next((each for each in candidates if not _shortage(config.model_copy(update=each), nodes)), None):
            ways.append(" and ".join(f"{name} to {value}" for name, value in changes.items()))
    advice = f"set {', or '.join(ways)}" if ways else "add nodes, or ask for less"
    raise ConfigError(f"{shortage}: {advice}", "replicas")


def _shortage(config: ServeConfig, nodes: Nodes) -> str | None:
    replicas, ranks = max(config.replicas, 1), config.parallel.ranks
    each = {"CPU": config.cpus_per_replica * ranks, "GPU": gpus_per_rank(config) * ranks, **config.worker_resources}
    for_rewards = {
        "CPU": sum(config.cpus_per_replica * reward.replicas for reward in config.rewards.values()),
        "GPU": sum(reward.gpus * reward.replicas for reward in config.rewards.values()),
    }
    who = f"{replicas} replicas" if replicas > 1 else "1 replica"
    who += f" of {ranks} ranks" * (ranks > 1) + (" need" if replicas > 1 else " needs")

    for name, amount in each.items():
        free, more = sum(node.get(name, 0) for node in nodes), for_rewards.get(name, 0)
        if replicas * amount + more > free + _ROUNDING:
            apiece = f" ({amount:g} each)" if replicas > 1 else ""
            rewards = f"the rewards' replicas need {more:g} more, " if more else ""
            return f"{who} {replicas * amount:g} {name}{apiece}, {rewards}and the cluster has {free:g} free"

    if asked := {name: amount for name, amount in each.items() if amount}:
        room = sum(min((node.get(name, 0) + _ROUNDING) // amount for name, amount in asked.items()) for node in nodes)
        if room < replicas:
            amounts = " and ".join(f"{amount:g} {name}" for name, amount in asked.items())
            return f"{who} {amounts}{' each' * (replicas > 1)} on one node, and the nodes have room for {room:g}"
    return None


def _fewer_processes(config: ServeConfig) -> Iterator[dict[str, Any]]:
    """Changes of `replicas` and `parallel`. Those with the most ranks come first, since the model may need them."""
    if config.devices:
        return
    weights, sequence = config.parallel.weights, config.parallel.sequence
    if sequence > 1:  # only its divisors are sure to divide the model's attention heads too
        splits = [Parallel(sequence=n) for n in range(sequence - 1, 0, -1) if sequence % n == 0]
    else:
        splits = [Parallel(weights=n) for n in range(weights - 1, 0, -1)]
    counts: list[dict[str, Any]] = [{}, *({"replicas": n} for n in range(config.replicas - 1, 0, -1))]
    yield from counts
    yield from (count | {"parallel": split} for split in splits for count in counts)
