"""Which device and how many threads a replica gets."""

import contextlib
import functools
import os
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import filelock
import ray
from ray import serve

from rlserve.config import ServeConfig
from rlserve.devices import claim_gpu, default_dtype, report_unused_accelerator
from rlserve.errors import ConfigError

_CLAIM_WAIT = 60.0  # for the replica that had the device to exit
_device_locks: list[Any] = []  # kept until the process exits, since a lock is released when it is collected


def placement(config: ServeConfig) -> dict[str, Any]:
    """The deployment options that put workers where they belong."""
    options: dict[str, Any] = {"num_cpus": config.cpus_per_replica, "resources": dict(config.worker_resources)}
    if not config.devices:
        if (gpus := config.gpus_per_replica) is None:  # Ray also counts a Mac's GPU, which has no CUDA
            gpus = float(sys.platform != "darwin" and ray.cluster_resources().get("GPU", 0) > 0)
        return {"ray_actor_options": options | {"num_gpus": gpus}}
    # A replica can't join the placement group of the job that holds the GPUs: it asks for none, and picks its node.
    nodes = Counter(device.split("/")[0] for device in config.devices)
    if len(set(nodes.values())) > 1:
        raise ConfigError("devices must name equally many on each node", "devices")
    if unknown := nodes.keys() - {node["NodeID"] for node in ray.nodes() if node["Alive"]}:
        raise ConfigError(f"devices names nodes that aren't in the cluster: {', '.join(unknown)}", "devices")
    options |= {"num_gpus": 0, "label_selector": {"ray.io/node-id": f"in({','.join(nodes)})"}}
    return {"ray_actor_options": options, "max_replicas_per_node": max(nodes.values())}


def replica_dtype(config: ServeConfig) -> str:
    """What the workers will load the model in."""
    on_gpus = any(not device.endswith("/cpu") for device in config.devices)
    on_gpus = on_gpus or placement(config)["ray_actor_options"]["num_gpus"] > 0
    return config.dtype or default_dtype(on_gpus)


def reward_placement(config: ServeConfig, name: str) -> dict[str, Any]:
    """What each replica of a reward asks Ray for."""
    return {"num_cpus": config.cpus_per_replica, "num_gpus": config.rewards[name].gpus, "resources": {}}


def claim_device(config: ServeConfig) -> str:
    """Leaves this process with only its own GPU, or none, and gives "cuda" or "cpu". Call it before CUDA starts."""
    if config.devices:
        gpu = _lock_device(config)
        return claim_gpu(None if gpu == "cpu" else gpu, "name NODE/cpu in devices")
    device = claim_gpu(assigned_gpu(), "set gpus_per_replica to 0")
    if device == "cpu" and config.gpus_per_replica is None:
        report_unused_accelerator()
    return device


def assigned_gpu() -> str | None:
    # Ray has already looked these up in any CUDA_VISIBLE_DEVICES that the node started with.
    return min(ray.get_runtime_context().get_accelerator_ids().get("GPU", []), default=None)


def _lock_device(config: ServeConfig) -> str:
    """Takes one of this node's `devices` with a file lock, which the system releases if this process dies."""
    node = this_node()
    folder = Path(node["RayletSocketName"]).parent  # Ray's folder for this node, so no file is left elsewhere
    application = serve.get_replica_context().app_name
    deadline = time.monotonic() + _CLAIM_WAIT
    while time.monotonic() < deadline:
        for index, entry in enumerate(config.devices):
            node_id, device = entry.split("/")
            if node_id == node["NodeID"]:
                lock = filelock.FileLock(folder / f"rlserve-{application}-device-{index}.lock", thread_local=False)
                with contextlib.suppress(filelock.Timeout):
                    lock.acquire(timeout=0)
                    _device_locks.append(lock)
                    return device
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
    return max(1, int(min(cores, os.cpu_count() or 1)) // (config.max_replicas or config.replicas))
