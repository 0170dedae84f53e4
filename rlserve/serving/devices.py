"""Which device and how many threads a worker gets."""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter
from typing import Any, NamedTuple

import filelock
import ray

from rlserve.config import ServeConfig
from rlserve.errors import ConfigError
from rlserve.serving.cluster import scratch_path

_CLAIM_WAIT = 60.0  # for the replica that had the device to exit


class Claim(NamedTuple):
    accelerated: bool
    lock: Any = None


def placement(config: ServeConfig) -> dict[str, Any]:
    """The deployment options that put workers where they belong."""
    options: dict[str, Any] = {"num_cpus": config.cpus_per_replica, "resources": dict(config.worker_resources)}
    if not config.devices:
        gpus = config.gpus_per_replica
        options["num_gpus"] = float(ray.cluster_resources().get("GPU", 0) > 0) if gpus is None else gpus
        return {"ray_actor_options": options}
    # A replica can't join the placement group of the job that holds the GPUs: it asks for none, and picks its node.
    nodes = Counter(device.split("/")[0] for device in config.devices)
    if len(set(nodes.values())) > 1:
        raise ConfigError("devices must name equally many on each node", "devices")
    if unknown := nodes.keys() - {node["NodeID"] for node in ray.nodes() if node["Alive"]}:
        raise ConfigError(f"devices names nodes that aren't in the cluster: {', '.join(unknown)}", "devices")
    options |= {"num_gpus": 0, "label_selector": {"ray.io/node-id": f"in({','.join(nodes)})"}}
    return {"ray_actor_options": options, "max_replicas_per_node": max(nodes.values())}


def claim_device(config: ServeConfig) -> Claim:
    """Takes one of this node's `devices` with a file lock, which the system releases if this process dies."""
    context = ray.get_runtime_context()
    if not config.devices:
        return Claim(bool(context.get_accelerator_ids().get("GPU")))
    deadline = time.monotonic() + _CLAIM_WAIT
    while time.monotonic() < deadline:
        for index, entry in enumerate(config.devices):
            node, device = entry.split("/")
            if node == context.get_node_id():
                lock = filelock.FileLock(f"{scratch_path()}-device-{index}.lock", thread_local=False)
                with contextlib.suppress(filelock.Timeout):
                    lock.acquire(timeout=0)
                    os.environ["CUDA_VISIBLE_DEVICES"] = "" if device == "cpu" else device
                    return Claim(device != "cpu", lock)
        time.sleep(0.2)
    raise ConfigError(f"waited {_CLAIM_WAIT:g} s for one of this node's devices to be free", "devices")


def node_resources() -> dict[str, float]:
    here = ray.get_runtime_context().get_node_id()
    return next(dict(node["Resources"]) for node in ray.nodes() if node["NodeID"] == here)


def torch_threads(config: ServeConfig) -> int:
    if config.threads:
        return config.threads
    cores = node_resources().get("CPU", 1)
    return max(1, int(min(cores, os.cpu_count() or 1)) // (config.max_replicas or config.replicas))
