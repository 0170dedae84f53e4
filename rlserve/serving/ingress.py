"""The ingress deployment. It sets up one gateway, and offers it both over HTTP and to Ray clients."""

from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

import ray
from fastapi import FastAPI
from ray import serve

from rlserve.config import ServeConfig
from rlserve.protocol.api import IngressApi, PublisherApi, WorkerApi
from rlserve.protocol.messages import ModelInfo
from rlserve.protocol.replies import PROTOCOL, ServiceInfo
from rlserve.serving import rpc
from rlserve.serving.gateway import Gateway
from rlserve.serving.http.guard import Keys, check_exposure
from rlserve.serving.http.routes import build_routes
from rlserve.serving.launch.cluster import session
from rlserve.serving.metrics import export_to_ray
from rlserve.serving.ray_internals import direct, http_address, keep_replica_private, routable_replicas, route_prefixes
from rlserve.serving.rewards.caller import reward_callers
from rlserve.waiting import spawn


class Ingress:
    async def __init__(  # type: ignore[misc]
        self,
        config: ServeConfig,
        model_info: ModelInfo,
        keys: Keys,
        publisher: Any,
        workers: Any,
        rewards: dict[str, Any],
    ) -> None:
        keep_replica_private()
        host, port = http_address() or (config.host, config.port)
        check_exposure(host, config, keys)
        name = serve.get_replica_context().app_name  # a Serve config has its own fields for these two
        config = config.model_copy(update={"name": name, "route_prefix": route_prefixes().get(name) or "/"})
        self._keys = keys
        self._gateway = Gateway(
            config,
            model_info,
            rpc.stub(PublisherApi, direct(publisher)),
            rpc.stub(WorkerApi, workers),
            partial(routable_replicas, workers),
            reward_callers(config, rewards),
        )
        # Ray clients call the gateway's own methods. They get errors as values, while the HTTP routes need them raised.
        self.sample = rpc.returning_errors(self._gateway.sample)
        self.reward = rpc.returning_errors(self._gateway.reward)
        self.sleep = rpc.returning_errors(self._gateway.sleep)
        self.wake = rpc.returning_errors(self._gateway.wake)
        self.status = rpc.returning_errors(self._gateway.status)
        self._info = ServiceInfo(
            protocol=PROTOCOL,
            name=config.name,
            model=config.model,
            url=_url_of(host, port, config.route_prefix),
            session=session(),
            profile=asdict(model_info.profile),
            table=model_info.table.to_json(),
            lease_seconds=config.lease_seconds,
            request_timeout=config.request_timeout,
            max_adapter_bytes=config.max_adapter_bytes,
            max_body_bytes=config.max_body_bytes,
            max_pixels=config.max_pixels,
            max_input_pixels=config.max_input_pixels,
            group_rewards=[name for name, reward in config.rewards.items() if reward.per_group],
        )
        spawn(export_to_ray(self._gateway.status))
        spawn(self._gateway.record.watch_queue(self._gateway.admission))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_routes(self._gateway, self._keys, self._info)

    async def info(self) -> ServiceInfo:
        return self._info


def _url_of(host: str, port: int, route_prefix: str) -> str:
    if host in ("0.0.0.0", "::"):
        heads = (node for node in ray.nodes() if node["Alive"] and "node:__internal_head__" in node["Resources"])
        host = next(heads)["NodeManagerAddress"]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}{route_prefix.rstrip('/')}"


if TYPE_CHECKING:
    _: type[IngressApi] = Ingress  # so that mypy checks it against the API
