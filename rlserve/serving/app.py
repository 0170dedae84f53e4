"""The Serve application. `serve run` and `serve deploy` import `rlserve.serving.app:build`."""

import os
import uuid
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import huggingface_hub
from ray import serve

from rlserve.config import KEY_VARIABLES, ServeConfig, parse
from rlserve.diffusion.plan import with_defaults
from rlserve.errors import ConfigError
from rlserve.protocol.messages import DenoiserFiles, ModelInfo
from rlserve.rewards import absolute_spec, check_keys, check_spec, key_variables
from rlserve.serving import autoscaling, rpc
from rlserve.serving.http.guard import Keys
from rlserve.serving.ingress import Ingress
from rlserve.serving.launch.placement import placement, replica_dtype
from rlserve.serving.publisher.actor import Publisher
from rlserve.serving.rewards.replica import RewardReplica
from rlserve.serving.worker import Worker
from rlserve.videos import require_encoder

# A replica that is scaled down gets this long to finish its shares. One that hangs keeps its GPU this long too.
_DRAIN_SECONDS = 120
# A Serve config has fields of its own for these settings. Keys are refused because the dashboard shows arguments.
_NOT_ARGUMENTS = {
    "host": "http_options.host",
    "port": "http_options.port",
    "name": "the application's name",
    "route_prefix": "the application's route_prefix",
    "address": "serve deploy --address",
    "dashboard": "ray start --include-dashboard",
    **{name: f"the variable {variable} where Ray starts" for name, variable in KEY_VARIABLES.items()},
}


def build(args: dict[str, Any]) -> serve.Application:
    """`args` are the settings of `rlserve serve`."""
    for name in args.keys() & _NOT_ARGUMENTS.keys():
        raise ConfigError(f"{name} isn't an argument in a Serve config; use {_NOT_ARGUMENTS[name]}", name)
    return bind(*read_model(parse(ServeConfig, args, "args")))


def _check_reward_specs(config: ServeConfig) -> ServeConfig:
    """The settings with each reward's file or folder as an absolute path, since replicas run in another directory."""
    rewards = {}
    for name, reward in config.rewards.items():
        try:
            spec = absolute_spec(reward.spec, os.getcwd())
            check_spec(spec)
        except ConfigError as error:
            raise ConfigError(f"rewards.{name}: {error}", "rewards") from None
        rewards[name] = reward.model_copy(update={"spec": spec})
    check_keys(each.spec for each in rewards.values())
    return config.model_copy(update={"rewards": rewards})


def read_model(config: ServeConfig) -> tuple[ServeConfig, ModelInfo]:
    """Describes the model. The settings come back with `revision` as a commit, so that every replica loads that one."""
    from rlserve.diffusion.models import check_packages, check_parallel, denoiser_files, inspect_model, resolve_revision

    config = _check_reward_specs(config)
    revision = resolve_revision(config.model, config.revision)
    check_packages(config.model, revision)
    config = config.model_copy(update={"revision": revision})
    check_parallel(config)
    profile, table = inspect_model(config.model, revision)
    if "frames" in profile.defaults:
        require_encoder()  # for POST /v1/videos/sync
    denoisers = tuple(DenoiserFiles(*each) for each in denoiser_files(config.model, revision))
    return config, ModelInfo(with_defaults(profile, config), table, denoisers)


def bind(config: ServeConfig, model_info: ModelInfo) -> serve.Application:
    keys = Keys.of(config)
    config = config.model_copy(update=dict.fromkeys(KEY_VARIABLES))
    table = model_info.table
    model_info = replace(model_info, table=replace(table, tensors=table.tensors.cast(replica_dtype(config))))
    publisher_options = {"num_cpus": 0, "resources": dict(config.publisher_resources)}

    def deployment(cls: Any, name: str, ray_actor_options: dict[str, Any], **options: Any) -> Any:
        common: dict[str, Any] = {
            "max_ongoing_requests": rpc.MAX_ONGOING,
            "request_router_config": {"request_router_class": "rlserve.serving.rpc.PreferenceRouter"},
            "max_constructor_retry_count": 2,
            "graceful_shutdown_wait_loop_s": 0.2,
            "health_check_period_s": min(2, config.stall_timeout / 2),
            "logging_config": {"enable_access_log": False},
        }
        # The Hugging Face token must go only to its own Hub, and huggingface_hub reads that address on import.
        if (endpoint := os.environ.get("HF_ENDPOINT")) and name != rpc.INGRESS:  # the ingress isn't given the token
            ray_actor_options = ray_actor_options | {"runtime_env": {"env_vars": {"HF_ENDPOINT": endpoint}}}
        return serve.deployment(cls, name=name, ray_actor_options=dict(ray_actor_options), **common | options)

    publisher = deployment(Publisher, rpc.PUBLISHER, publisher_options, graceful_shutdown_timeout_s=5)
    publisher = publisher.bind(config, model_info, uuid.uuid4().hex, secrets())
    rewards = {
        name: deployment(
            RewardReplica,
            rpc.reward_deployment(name),
            {"num_cpus": config.cpus_per_replica, "num_gpus": reward.gpus, "resources": {}},
            num_replicas=reward.replicas,
            health_check_period_s=0.5,
            # A call that holds the GIL also holds up the health check, and Serve gives up after three of those.
            health_check_timeout_s=max(30, reward.timeout / 3),
        ).bind(config, name, os.getcwd(), publisher, secrets(key_variables(reward.spec)))
        for name, reward in config.rewards.items()
    }
    workers = deployment(Worker, rpc.WORKER, **placement(config), **_scaling(config))
    workers = workers.bind(config, publisher, rewards, secrets())
    # It has one replica, so that admission needs only one count. Trajectories for Ray clients don't pass through it.
    ingress = deployment(serve.ingress()(Ingress), rpc.INGRESS, publisher_options)
    return ingress.bind(config, model_info, keys, publisher, workers, rewards)


def secrets(names: Iterable[str] = ()) -> dict[str, str]:
    """The Hugging Face token and the named keys, since a replica on a joined cluster doesn't inherit our environment.

    They travel as a constructor's argument, because Ray's dashboard shows a `runtime_env`.
    """
    values = {name: os.environ.get(name) for name in names} | {"HF_TOKEN": huggingface_hub.get_token()}
    return {name: value for name, value in values.items() if value}


def _scaling(config: ServeConfig) -> dict[str, Any]:
    if config.max_replicas is None:
        return {"num_replicas": config.replicas}
    return {
        "autoscaling_config": {
            "min_replicas": config.replicas,
            "max_replicas": config.max_replicas,
            "policy": {"policy_function": "rlserve.serving.autoscaling:follow_demand"},
            "look_back_period_s": autoscaling.LOOK_BACK,
            "upscale_delay_s": config.upscale_delay,
            "downscale_delay_s": config.downscale_delay,
        },
        "graceful_shutdown_timeout_s": _DRAIN_SECONDS,
    }
