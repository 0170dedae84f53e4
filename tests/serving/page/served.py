"""The in-process service behind a real HTTP server on loopback, and made-up answers for its record."""

import contextlib
import socket

import uvicorn

from rlserve.client.connection import submit
from rlserve.config import ServeConfig
from rlserve.diffusion.plan import make_plan
from rlserve.diffusion.request import ImageRequest
from rlserve.protocol.messages import ShareSummary, Version
from rlserve.serving.http.guard import Keys
from rlserve.serving.http.routes import build_routes
from rlserve.serving.page.record import Answered, LiveRecord
from tests.diffusion.plans import PROFILE
from tests.service import eventually


@contextlib.contextmanager
def served(service, prefix="", port=0):
    """Gives the address. As under Serve, the prefix is both in the path and the root_path."""
    service.gateway.record = LiveRecord(service.config.page_samples)  # as in an ingress that has just started
    routes = build_routes(service.gateway, Keys.of(service.config), {})

    async def app(scope, receive, send):
        await routes(scope | {"root_path": prefix}, receive, send)

    server = uvicorn.Server(uvicorn.Config(app, lifespan="on", log_config=None, timeout_graceful_shutdown=5))
    with socket.create_server(("127.0.0.1", port)) as listener:
        watching = submit(service.gateway.record.watch_queue(service.gateway.admission))
        running = submit(server.serve([listener]))
        try:
            eventually(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}{prefix}"
        finally:
            watching.cancel()
            server.should_exit = True
            running.result(30)


def member(name, version, scale=1.0, published_at=0.0):
    return Version(name, "0" * 32, 1, 1, version=version, published_at=published_at), scale


def answered(*weights, previews=(), **rewards):
    """A request of four samples. Each reward has a list of scores for each share."""
    request = ImageRequest(prompts="a", seeds=[2**63 - 1, 1, 2, 3])
    plan = make_plan(request, PROFILE, ServeConfig(model="toy"))
    previews = [each._replace(group=plan.samples[0].group.id) for each in previews]
    summaries = [ShareSummary("a", {}, {name: scores}) for name, shares in rewards.items() for scores in shares]
    summaries.append(ShareSummary("b", {}, {}, tuple(previews)))
    return Answered(request, plan, weights, summaries, timings={"queue": 0.25, "denoise": 0.5})
