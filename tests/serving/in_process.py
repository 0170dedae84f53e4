"""The real client, gateway and publisher in one process. Stand-ins replace Serve's handles and the workers."""

import asyncio
import contextlib
import uuid
from dataclasses import replace
from types import SimpleNamespace

import httpx
import numpy as np
import torch
import uvicorn

from rlserve.client import over_ray
from rlserve.client.client import Client
from rlserve.client.connection import Connection, submit, wait_for
from rlserve.client.over_http import HttpTransport
from rlserve.config import ServeConfig
from rlserve.diffusion.models import denoiser_files
from rlserve.lora.formats import read_adapter
from rlserve.lora.runtime import Scaled
from rlserve.lora.table import LayerTable
from rlserve.protocol.api import IngressApi, PublisherApi
from rlserve.protocol.messages import (
    DenoiserFiles,
    ModelInfo,
    ProbeReply,
    ShareReply,
    ShareSummary,
    open_buckets,
    pack,
    unpack,
)
from rlserve.serving import rpc
from rlserve.serving.gateway import Gateway
from rlserve.serving.http.guard import Keys
from rlserve.serving.http.routes import build_routes
from rlserve.serving.publisher import actor as publisher
from rlserve.serving.publisher import resident
from rlserve.serving.worker import Summariser, stamped
from tests.diffusion.plans import PROFILE
from tests.service import eventually

TABLE = LayerTable({"x": (64, 64)})


def adapter(value, dtype=torch.float32, rank=2):
    tensors = {"x.lora_A.weight": torch.full((rank, 64), float(value)), "x.lora_B.weight": torch.ones(64, rank)}
    config = {"r": rank, "lora_alpha": 2 * rank, "target_modules": ["x"]}
    return read_adapter({key: tensor.to(dtype) for key, tensor in tensors.items()}, config=config)


class Handle:
    """As with Ray, a call that was sent arrives when its target runs again, even if the caller has given up."""

    def __init__(self):
        self.target = None
        self.running = asyncio.Event()
        self.running.set()
        self.delay = 0

    def __getattr__(self, method):
        async def deliver(*args):
            await self.running.wait()
            await asyncio.sleep(self.delay)
            return await getattr(self.target, method)(*args)

        return SimpleNamespace(remote=lambda *args: asyncio.shield(asyncio.ensure_future(deliver(*args))))


class Service:
    def __init__(self, config, engine):
        self.config = config
        self.engine = engine
        self.model_info = (
            ModelInfo(engine.profile, engine.executor.manager.table) if engine else ModelInfo(PROFILE, TABLE)
        )
        if config.model != "toy":
            denoisers = tuple(DenoiserFiles(*each) for each in denoiser_files(config.model))
            self.model_info = replace(self.model_info, denoisers=denoisers)
        self.store_bytes = 1 << 30
        self.handle = Handle()
        self.session = uuid.uuid4().hex
        self.work = lambda plan, version: asyncio.sleep(0)  # what a worker does before it answers with its version

    async def start(self):
        summariser = Summariser("toy", self.config)

        async def run(plan, weights, prefer, demand):
            version = weights[-1][0] if weights else None
            await self.work(plan, version)
            if not self.engine:
                return ShareReply(version, ShareSummary("toy", {}, {}))
            piece = await self.sample(plan, weights)
            return ShareReply(piece, summariser.summarise(unpack([piece])))

        await self.restart_publisher()
        workers = SimpleNamespace(run=run, probe=lambda prefer: asyncio.sleep(0, ProbeReply("toy", True)))
        self.gateway = Gateway(
            self.config, self.model_info, rpc.stub(PublisherApi, self.handle), workers, lambda: ["toy"]
        )

    async def sample(self, plan, weights):
        stack = tuple([Scaled(await self.fetch(version), scale) for version, scale in weights])
        batch = await asyncio.wrap_future(self.engine.submit(plan, stack))
        return pack(stamped(batch, weights))

    async def fetch(self, version):
        calls = rpc.stub(PublisherApi, self.handle)
        [packed] = await calls.fetch(version, None)
        buckets = await calls.fetch_buckets(version, [], {}) if version.whole_tensors else []
        return packed.open(version.digest, open_buckets(buckets, {}))

    def publish(self, name, model, **options):
        return self.connect().publish(name, model, **options)

    async def restart_publisher(self):
        if self.handle.target:
            self.publisher._store.close()
        self.publisher = self.handle.target = object.__new__(publisher.Publisher)
        await self.publisher.__init__(self.config, self.model_info, self.session)
        self.publisher._workers._started -= 60  # there is no worker to wait for

    def connect(self, http=False):
        if http:
            transport = HttpTransport("http://127.0.0.1", None)
            routes = httpx.ASGITransport(build_routes(self.gateway, Keys.of(self.config), {}))
            transport._http = httpx.AsyncClient(transport=routes, base_url="http://127.0.0.1")
        else:
            ingress = Handle()
            ingress.target = self.gateway
            transport = over_ray.RayTransport(rpc.stub(IngressApi, ingress), rpc.stub(PublisherApi, self.handle))
        return Client(Connection(transport, self.info(), None))

    def info(self):
        info = {"url": "http://toy", "name": "toy", "model": "toy", "session": self.session, "profile": {}}
        info["group_rewards"] = [name for name, reward in self.config.rewards.items() if reward.per_group]
        info["table"] = self.model_info.table.to_json()
        return info | self.config.model_dump(exclude=set(info))

    @contextlib.contextmanager
    def listening(self, info=None):
        """Serves the routes on a port of this host, for other processes. Gives the URL."""
        routes = build_routes(self.gateway, Keys.of(self.config), info or {})
        server = uvicorn.Server(uvicorn.Config(routes, port=0, log_config=None, lifespan="off"))
        serving = submit(server.serve())
        eventually(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
        finally:
            server.should_exit = server.force_exit = True
            serving.result()

    @contextlib.contextmanager
    def paused(self):
        async def change(method):
            method()

        wait_for(change(self.handle.running.clear))
        try:
            yield
        finally:
            wait_for(change(self.handle.running.set))


@contextlib.contextmanager
def in_process(folder, monkeypatch, engine=None, **settings):
    """With an `engine`, the workers give its samples. Full weights also need its folder as `model`."""

    async def tasks():
        return asyncio.all_tasks() - {asyncio.current_task()}

    async def stop():
        for task in await tasks() - before:
            task.cancel()

    monkeypatch.setattr(publisher, "keep_replica_private", lambda: None)
    monkeypatch.setattr(publisher, "session", lambda: "session")
    monkeypatch.setattr(resident, "smallest_store", lambda nodes: service.store_bytes)
    monkeypatch.setattr(rpc, "_require_ray", lambda: None)
    monkeypatch.setattr(
        rpc, "put", lambda value: asyncio.sleep(0, value.copy() if isinstance(value, np.ndarray) else value)
    )
    service = Service(
        ServeConfig(**{"model": "toy"} | settings, state_dir=folder / "state", lora_dirs=[folder]), engine
    )
    before = wait_for(tasks())
    wait_for(service.start())
    try:
        yield service
    finally:
        wait_for(stop())
        service.publisher._store.close()
