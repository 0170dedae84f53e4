"""The real routes, on a gateway that only plans."""

import asyncio
from types import SimpleNamespace

import httpx

from rlserve.config import ServeConfig
from rlserve.diffusion.plan import make_plan
from rlserve.errors import BusyError
from rlserve.lora.table import LayerTable
from rlserve.serving.admission import Admission
from rlserve.serving.http import routes
from rlserve.serving.http.guard import Keys
from tests.diffusion.plans import PROFILE

JSON = {"content-type": "application/json"}


class Planner:
    """A gateway that plans a request and then has no room for it, so a 429 means that the request was valid."""

    def __init__(self, profile=PROFILE, **settings):
        self.config = ServeConfig(model="toy", **settings)
        self.admission = Admission(self.config)
        self.model_info = SimpleNamespace(table=LayerTable({}), profile=profile)
        self.app = routes.build_routes(self, Keys(None, None), {})

    async def sample(self, request, *_, **__):
        self.plan = make_plan(request, self.model_info.profile, self.config)
        raise BusyError("planned")

    async def status(self, timeout):
        return {"mode": "awake", "replicas": [{"state": "ready"}]}

    async def send(self, method, path, **options):
        transport = httpx.ASGITransport(self.app, raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
            return await http.request(method, path, **options)

    def post(self, path="/v1/rollouts", **options):
        return asyncio.run(self.send("POST", path, **options))
