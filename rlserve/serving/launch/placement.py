"""What a replica asks Ray for, and which devices and threads it then takes."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import filelock
import ray
from ray import serve
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from rlserve.config import ServeConfig
from rlserve.devices import claim_gpu, default_dtype, report_unused_accelerator
from rlserve.errors import ConfigError

_CLAIM_WAIT = 60.0  # for the replica that had the device to exit
_device_locks: list[Any] = []  # kept until the process exits, since a lock is released when it is collected


def placement(config: ServeConfig) -> dict[str, Any]:
    """The deployment options that put workers where they belong. A replica's ranks are always on one node."""
    cpus, gpus, ranks = config.cpus_per_replica, gpus_per_rank(config), config.parallel.ranks
    options: dict[str, Any] = {"num_cpus": cpus, "num_gpus": gpus, "resources": dict(config.worker_resources)}
    if config.devices:
        # A replica can't join the placement group of the job that holds the GPUs: it asks for none, and picks its
        # node. Serve can't limit the placement groups on a node, so the first rank asks for the others' CPUs too.
        nodes = config.devices_by_node
        if unknown := nodes.keys() - {node["NodeID"] for node in ray.nodes() if node["Alive"]}:
            raise ConfigError(f"devices names nodes that aren't in the cluster: {', '.join(unknown)}", "devices")
        options |= {"num_cpus": cpus * ranks, "label_selector": {"ray.io/node-id": f"in({','.join(nodes)})"}}
        return {"ray_actor_options": options, "max_replicas_per_node": config.replicas // len(nodes)}
    bundle = {name: amount for name, amount in {"CPU": cpus, "GPU": gpus}.items() if amount}
    if ranks == 1 or not bundle:  # Ray refuses an empty bundle
        return {"ray_actor_options": options}
    return {
        "ray_actor_options": options,
        "placement_group_bundles": [bundle | config.worker_resources, *[bundle] * (ranks - 1)],
        "placement_group_strategy": "STRICT_PACK",
    }


def rank_placement(rank: int) -> dict[str, Any]:
    """The actor options for a further rank of the replica that calls this."""
    if (group := ray.util.get_current_placement_group()) is None:
        return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(this_node()["NodeID"], soft=False)}
    bundle = group.bundle_specs[rank]
    strategy = PlacementGroupSchedulingStrategy(group, rank)
    return {"num_cpus": bundle.get("CPU", 0), "num_gpus": bundle.get("GPU", 0), "scheduling_strategy": strategy}


def gpus_per_rank(config: ServeConfig) -> float:
    if config.devices:
        return 0
    if config.gpus_per_replica is None:  # Ray also counts a Mac's GPU, which has no CUDA
        return float(sys.platform != "darwin" and ray.cluster_resources().get("GPU", 0) > 0)
    return config.gpus_per_replica


def replica_dtype(config: ServeConfig) -> str:
    """What the workers will load the model in."""
    on_gpus = any(not device.endswith("/cpu") for device in config.devices) or gpus_per_rank(config) > 0
    return config.dtype or default_dtype(on_gpus)


def claim_device(config: ServeConfig, shared: str | None = None) -> str:
    """Leaves this process with only its own GPU, or none, and gives "cuda" or "cpu". Call it before CUDA starts.

    `shared` is this rank's entry from `lock_devices`.
    """
    if shared is not None:
        return claim_gpu(None if shared == "cpu" else shared, "name NODE/cpu in devices")
    device = claim_gpu(assigned_gpu(), "set gpus_per_replica to 0")
    if device == "cpu" and config.gpus_per_replica is None:
        report_unused_accelerator()
    return device


def assigned_gpu() -> str | None:
    # Ray has already looked these up in any CUDA_VISIBLE_DEVICES that the node started with.
    return min(ray.get_runtime_context().get_accelerator_ids().get("GPU", []), default=None)


def lock_devices(config: ServeConfig) -> Sequence[str | None]:
    """Takes one of this node's `devices` for each rank of this replica. Without that setting, each entry is None.

    The system releases the file lock if this process dies.
    """
    ranks = config.parallel.ranks
    if not config.devices:
        return [None] * ranks
    node = this_node()
    here = config.devices_by_node[node["NodeID"]]
    folder = Path(node["RayletSocketName"]).parent  # Ray's folder for this node, so no file is left elsewhere
    prefix = f"rlserve-{serve.get_replica_context().app_name}-{node['NodeID']}"  # nodes may share that folder
    deadline = time.monotonic() + _CLAIM_WAIT
    while time.monotonic() < deadline:
        for first in range(0, len(here), ranks):
            lock = filelock.FileLock(folder / f"{prefix}-device-{first}.lock", thread_local=False)
            with contextlib.suppress(filelock.Timeout):
                lock.acquire(timeout=0)
                _device_locks.append(lock)
                return here[first : first + ranks]
        time.sleep(0.2)
    raise ConfigError(f"waited {_CLAIM_WAIT:g} s for one of this node's devices to be free", "devices")


@functools.cache
def this_node() -> dict[str, Any]:
    """Read once: the call lists every node of the cluster."""
    here = ray.get_runtime_context().get_node_id()
    return next(node for node in ray.nodes() if node["NodeID"] == here)


def torch_threads(config: ServeConfig, node: dict[str, Any]) -> int:
    if config.threads:
        return config.threads
    cores = node["Resources"].get("CPU", 1)
    processes = (config.max_replicas or config.replicas) * config.parallel.ranks
    return max(1, int(min(cores, os.cpu_count() or 1)) // processes)
