"""The ranks' places on a Ray cluster: a placement group, and on each of its nodes an actor that runs ranks."""

from __future__ import annotations

import contextlib
import logging
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rlserve.errors import ConfigError, DeadlineError, RLServeError, StorageError, UnavailableError
from rlserve.files import failing_as, file_checksum
from rlserve.rewards import key_variables
from rlserve.serving.app import secrets
from rlserve.serving.launch import cluster, launcher
from rlserve.serving.notices import last_error
from rlserve.training.config import TrainConfig
from rlserve.training.preflight import rank_counts
from rlserve.training.processes import Ending, Machine, News

_RESOURCE_WAIT = 10.0  # seconds, since Ray takes a moment to free what an earlier job held
_FILE_WAIT = 10.0  # seconds, since a network file system may show a new file late
_CALL_SECONDS = 300.0
# Ranks have their node's environment, and of the launcher's the variables that start like these.
_PASSED_ON = (
    "RLSERVE_",
    "NCCL_",
    "TORCH_NCCL_",
    "PYTORCH_",
    "WANDB_",
    "OMP_NUM_THREADS",
    "HF_ENDPOINT",
    "HF_HUB_OFFLINE",
    "HF_HUB_VERBOSITY",
    "TRANSFORMERS_VERBOSITY",
    "DIFFUSERS_VERBOSITY",
)


@contextlib.contextmanager
def joined(config: TrainConfig) -> Iterator[tuple[str, int]]:
    """Joins the job's cluster. Gives this node's address and the number of free GPUs."""
    service = config.serve_config()
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    with cluster.joined(service.address or "auto"):
        launcher.check_unused(service)
        total = ray.cluster_resources().get("GPU", 0)
        deadline = time.monotonic() + _RESOURCE_WAIT
        while (free := ray.available_resources().get("GPU", 0)) < total and time.monotonic() < deadline:
            time.sleep(0.5)
        if total and free < 1:
            raise ConfigError(f"ranks: all {total:g} GPUs of the cluster are in use", "ranks")
        yield ray.util.get_node_ip_address(), int(free)


@contextlib.contextmanager
def reserved(config: TrainConfig, count: int) -> Iterator[Nodes]:
    """Holds a GPU for each rank, or a CPU if the cluster has no GPUs."""
    resource = "GPU" if ray.cluster_resources().get("GPU") else "CPU"
    with contextlib.ExitStack() as stack:
        group = _reserve(config, count, resource, stack)
        share = count // group.bundle_count
        actors: list[Any] = []
        for index in range(group.bundle_count):
            options: dict[str, Any] = {"num_cpus": 0, f"num_{resource.lower()}s": share}
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group, index)
            # The name keeps a second job from starting a service of the same name while this one is loading.
            name = config.serve_config().name
            try:
                actor = ray.remote(_NodeActor).options(name=f"{name}-{index}", namespace="rlserve-ranks", **options)
                actors.append(actor.remote(captures_output=True))
            except ValueError:
                raise ConfigError(
                    f"another job has the service {name!r}: set another service.name", "service"
                ) from None
            stack.callback(ray.kill, actors[-1])
        places = _get([each.place.remote() for each in actors], "the ranks' nodes to start")
        # The first rank publishes, so it goes on the launcher's node, which is usually the head with the publisher.
        here = ray.get_runtime_context().get_node_id()
        ordered = sorted(zip(actors, places, strict=True), key=lambda each: each[1].node != here)
        nodes = [_Node(actor, place, range(i * share, (i + 1) * share)) for i, (actor, place) in enumerate(ordered)]
        yield Nodes(nodes, config)


def node_counts(count: int, sizes: list[float], step: int) -> list[int]:
    """The numbers of nodes that can hold `count` ranks, equally many on each and a multiple of `step`."""
    even = [nodes for nodes in range(1, len(sizes) + 1) if count % (nodes * step) == 0]
    return [nodes for nodes in even if sum(size >= count // nodes for size in sizes) >= nodes]


def _reserve(config: TrainConfig, count: int, resource: str, stack: contextlib.ExitStack) -> PlacementGroup:
    """Takes as few nodes as it can. They get equally many ranks, since the replicas beside them must be spread so."""
    sizes = [size for node in ray.nodes() if node["Alive"] and (size := node["Resources"].get(resource))]
    step = config.serve_config().parallel.ranks if config.replicas_beside_ranks else 1
    for nodes in (possible := node_counts(count, sizes, step)):
        with contextlib.ExitStack() as attempt:
            group = ray.util.placement_group([{resource: count // nodes}] * nodes, "STRICT_SPREAD")
            attempt.callback(ray.util.remove_placement_group, group)
            if group.wait(_RESOURCE_WAIT):
                stack.push(attempt.pop_all())
                return group
    problem = f"ranks: {count} ranks need a {resource} each, with equally many on each node"
    has = f"the cluster's nodes have {', '.join(f'{size:g}' for size in sizes) or 'none'}"
    if possible:
        raise ConfigError(f"{problem}, and {has}, but other work holds too many: free them, or lower ranks", "ranks")
    fewer = [each for each in rank_counts(config, count) if node_counts(each, sizes, step)]
    advice = f"set ranks={fewer[-1]}, or add nodes" if fewer else "add nodes"
    raise ConfigError(f"{problem}, and {has}: {advice}", "ranks")


@dataclass(frozen=True)
class _Place:
    node: str
    address: str
    gpus: list[str]


class _NodeActor(Machine):
    def place(self) -> _Place:
        context = ray.get_runtime_context()
        gpus = context.get_accelerator_ids().get("GPU", [])
        # Ray doesn't set this under RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES, nor on a node without its GPUs.
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        return _Place(context.get_node_id(), ray.util.get_node_ip_address(), gpus)

    def has_file(self, path: Path, digest: str | None) -> bool:
        deadline = time.monotonic() + _FILE_WAIT
        while _digest(path) != digest:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.5)
        return True


@dataclass
class _Node:
    actor: Any
    place: _Place
    ranks: range
    seen_alive: float = field(default_factory=time.time)

    def read(self, look: ray.ObjectRef[News]) -> News:
        try:
            news = ray.get(look)
        except ray.exceptions.ActorUnavailableError:  # it may answer again
            return News([])
        except ray.exceptions.RayActorError:
            lost = UnavailableError("its node was lost. Run the same command to resume from the last checkpoint")
            return News([Ending(rank, lost, vanished=True, when=self.seen_alive) for rank in self.ranks])
        self.seen_alive = time.time()
        return news


class Nodes:
    """Runs the ranks on several nodes, as `Machine` does on one."""

    def __init__(self, nodes: list[_Node], config: TrainConfig) -> None:
        self._nodes = nodes
        self._config = config
        self._endings: dict[int, Ending] = {}
        self._looks: dict[ray.ObjectRef[Any], _Node] = {}
        self.addresses = {rank: node.place.address for node in nodes for rank in node.ranks}

    def check_files(self, out: Path) -> None:
        """Every node must see a file that is written to the run's folder now, and the files that the config names."""
        probe = out / f".shared-{uuid.uuid4().hex}"
        with contextlib.ExitStack() as stack:
            with failing_as(StorageError, f"can't write to {out}"):
                out.mkdir(parents=True, exist_ok=True)
                probe.write_text(probe.name)
            stack.callback(probe.unlink, missing_ok=True)
            if missing := self._nodes_without(probe):
                raise ConfigError(
                    f"{out} isn't shared with the node {missing}, so checkpoints would be lost: choose an --out on a "
                    "file system that this machine and every node have at the same path",
                    "out",
                )
        for path in _inputs(self._config):
            if missing := self._nodes_without(path):
                raise ConfigError(
                    f"{path} is missing or different on the node {missing}: put it on a shared file system"
                )

    def _nodes_without(self, path: Path) -> str:
        digest = _digest(path)
        found = _get([node.actor.has_file.remote(path, digest) for node in self._nodes], f"the nodes to read {path}")
        return " or ".join(node.place.address for node, has in zip(self._nodes, found, strict=True) if not has)

    def start(self, work: bytes, variables: Mapping[str, str]) -> None:
        passed = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
        keys = secrets(name for spec in self._config.reward_specs.values() for name in key_variables(spec))
        variables = {**passed, **keys, **variables}
        calls = [
            node.actor.start.remote(work, node.ranks, node.place.address, variables, os.getcwd())
            for node in self._nodes
        ]
        _get(calls, "the ranks to start")

    def placed_config(self) -> TrainConfig:
        """The config, with the cluster's address spelt out and the replicas on the ranks' devices."""
        config = self._config
        service = config.service | {"address": ray.get_runtime_context().gcs_address}
        if config.replicas_beside_ranks:
            service["replicas"] = config.replicas_beside_ranks
            on_gpus = service.get("gpus_per_replica") != 0
            service["devices"] = [
                f"{node.place.node}/{gpu}"
                for node in self._nodes
                for gpu in (on_gpus and node.place.gpus) or ["cpu"] * len(node.ranks)
            ]
            service.setdefault("cpus_per_replica", 0)  # the ranks may hold all of a node's
        return config.model_copy(update={"service": service})

    def look(self) -> News:
        """A node whose link is cut doesn't answer until Ray declares it dead, so this doesn't wait for all of them."""
        for node in self._running():
            if node not in self._looks.values():
                self._looks[node.actor.look.remote()] = node
        stdout = stderr = b""
        for call in ray.wait(list(self._looks), num_returns=len(self._looks), timeout=1)[0]:
            news = self._looks.pop(call).read(call)
            self._endings = {each.rank: each for each in news.endings} | self._endings
            stdout, stderr = stdout + news.stdout, stderr + news.stderr
        return News(list(self._endings.values()), stdout, stderr)

    def interrupt(self) -> None:
        for node in self._running():
            node.actor.interrupt.remote()

    def kill(self) -> None:
        """Also removes the service, if the first rank had no chance to. It would hold GPU memory and block a resume."""
        calls = [node.actor.kill.remote() for node in self._running()]
        ray.wait(calls, num_returns=len(calls), timeout=10)
        if (first := self._endings.get(0)) is None or first.vanished:
            launcher.remove_abandoned(self._config.serve_config().name)

    def _running(self) -> list[_Node]:
        return [node for node in self._nodes if any(rank not in self._endings for rank in node.ranks)]


def _get(calls: list[ray.ObjectRef[Any]], what: str) -> list[Any]:
    try:
        return ray.get(calls, timeout=_CALL_SECONDS)
    except ray.exceptions.GetTimeoutError:
        raise DeadlineError(f"waited {_CALL_SECONDS:g} s for {what}") from None
    except ray.exceptions.RayError as error:
        raise RLServeError(f"a node failed while the job waited for {what}: {last_error(str(error))}") from None


def _inputs(config: TrainConfig) -> list[Path]:
    """The prompts, the user's code, and the index of a model in a folder."""
    paths = [config.prompts, config.evaluation.prompts if config.evaluation else None]
    paths += [Path(config.model, "model_index.json")]
    paths += [Path(spec.partition(":")[0]) for spec in (*config.reward_specs.values(), config.algorithm)]
    return [path for path in paths if path and path.is_absolute() and os.path.isfile(path)]


def _digest(path: Path) -> str | None:
    try:
        return file_checksum(path)
    except OSError:
        return None
