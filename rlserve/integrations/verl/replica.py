"""The replica that verl's driver holds. All of a job's replicas stand for one service, which balances its own load."""

import logging
from typing import Any
from weakref import WeakKeyDictionary

import ray
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.replica import RolloutMode, RolloutReplica

from rlserve import devices
from rlserve.errors import ConfigError, DeadlineError
from rlserve.integrations.verl.job import read_job, with_rewards
from rlserve.integrations.verl.plugin import NAME
from rlserve.integrations.verl.server import Server, server_name
from rlserve.serving.ray_internals import run_in_actor

_CONCURRENCY = 1 << 16  # more than a step's samples, so that an abort never queues behind them
_devices: WeakKeyDictionary[Any, list[str]] = WeakKeyDictionary()  # asked once, not once for each replica


def _device_of(_worker: Any) -> str:
    """Runs in a trainer rank."""
    context = ray.get_runtime_context()
    held = {kind: ids for kind, ids in context.get_accelerator_ids().items() if ids}
    if other := held.keys() - {"GPU"}:
        raise ConfigError(f"rlserve can share GPUs, and this trainer runs on {', '.join(other)}")
    return f"{context.get_node_id()}/{held['GPU'][0] if held and devices.has_gpu() else 'cpu'}"


def _devices_of(worker_group: Any, timeout: float) -> list[str]:
    if worker_group not in _devices:
        asking = [run_in_actor(rank, _device_of) for rank in worker_group.workers]
        try:
            _devices[worker_group] = ray.get(asking, timeout=timeout)
        except ray.exceptions.GetTimeoutError:
            raise DeadlineError(f"waited {timeout:g} s for the trainer's ranks to name their devices") from None
    return _devices[worker_group]


class VerlReplica(RolloutReplica):
    def __init__(self, replica_rank: int, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(replica_rank, config, *args, **kwargs)
        if self.is_reward_model or getattr(self, "is_teacher_model", False):
            raise ConfigError("rlserve samples from the policy; it can't serve a reward model or a teacher")
        job = read_job(self.config, omega_conf_to_dataclass(self.model_config))
        # verl hands a replica only the rollout's section, but that is still a node of the job's whole configuration.
        self._job = with_rewards(job, config._get_root() if hasattr(config, "_get_root") else {})
        self._shared: list[str] = []

    async def init_hybrid(self, worker_group: Any) -> None:
        if self._job.shares_gpus:
            self._shared = _devices_of(worker_group, self._job.options.sync_timeout)
        await super().init_hybrid(worker_group)
        if self._job.own_gpus:
            # verl-omni makes hybrid replicas beside the standalone ones. Pausing these must not pause the one service.
            self.servers: list[Any] = []

    async def init_colocated(self, resource_pool: Any) -> None:
        raise ConfigError("rlserve shares the trainer's worker group or has GPUs of its own, not a resource pool")

    async def init_standalone(self) -> None:
        """verl would reserve GPUs for workers that receive weights. The service places and feeds its own replicas."""
        if (backend := self.config.checkpoint_engine.backend) != NAME:
            raise ConfigError(f"set actor_rollout_ref.rollout.checkpoint_engine.backend={NAME}, not {backend}")
        self.rollout_mode = RolloutMode.STANDALONE
        await self.launch_servers()

    async def launch_servers(self) -> None:
        # Detached, so that it is still there to stop the service when the job has died.
        actor: Any = ray.remote(Server)
        server = actor.options(
            name=server_name(), get_if_exists=True, lifetime="detached", num_cpus=0, max_concurrency=_CONCURRENCY
        ).remote(self._job)
        url = await server.start.remote(self._shared, [server.wait_forever.remote()])
        self.servers = [server]
        self._server_handle = server
        self._server_address = f"{url.partition('://')[2]}#{self.replica_rank}"  # verl's balancer keys on it
        if self.config.checkpoint_engine.backend == NAME:
            self.workers = [server]
        if self.replica_rank == 0:
            logging.getLogger(NAME).warning("rlserve serves %r at %s", self._job.options.adapter, url)
