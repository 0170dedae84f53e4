"""Which key may call what. The routes run here without Ray."""

import asyncio
import subprocess
import sys

import pytest
from fastapi import APIRouter

from rlserve.serving.http.guard import Keys
from rlserve.serving.http.routes import LoadBody, build_routes
from tests.serving.http.planner import JSON, Planner


@pytest.fixture(scope="module")
def send():
    planner = Planner(api_key="full", generate_key="limited", max_body_bytes=4096)
    planner.app = build_routes(planner, Keys.of(planner.config), {})
    added = APIRouter()  # by somebody who knows nothing of the guard

    @added.get("/new")
    async def new():
        return {}

    @added.post("/new")
    async def new_with_a_body(body: LoadBody):
        return {}

    planner.app.include_router(added)

    def send(key, method, path, headers=(), **options):
        headers = dict(headers) | ({"Authorization": f"Bearer {key}"} if key else {})
        return asyncio.run(planner.send(method, path, headers=headers, **options)).status_code

    return send


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "path", "statuses"),
    [
        ("GET", "/health", [200, 200, 200]),
        ("POST", "/v1/rollouts", [401, 400, 400]),
        ("POST", "/v1/images/edits", [401, 400, 400]),
        ("POST", "/v1/videos/sync", [401, 400, 400]),
        ("POST", "/v1/load_lora_adapter", [401, 403, 400]),
        ("GET", "/new", [401, 403, 200]),
        ("GET", "/docs", [401, 403, 200]),
        ("GET", "/openapi.json", [401, 403, 200]),
        ("GET", "/missing", [401, 403, 404]),
        ("GET", "/v1/sleep", [401, 403, 405]),
    ],
)
def test_a_route_needs_the_full_key_unless_it_says_otherwise(send, method, path, statuses):
    assert [send(key, method, path) for key in (None, "limited", "full")] == statuses


@pytest.mark.parametrize(
    ("key", "path", "length", "status"),
    [
        (None, "/v1/rollouts", 10**6, 401),
        ("limited", "/v1/adapters/policy", 2, 403),
        ("full", "/v1/rollouts", 10**6, 413),
        ("full", "/v1/adapters/policy", 10**15, 413),
        ("limited", "/v1/images/edits", 10**6, 413),
        (None, "/new", 2, 401),
    ],
)
def test_a_refused_body_is_never_read(send, key, path, length, status):
    read = []

    async def body():
        read.append(True)
        yield b"{}"

    assert send(key, "POST", path, JSON | {"content-length": str(length)}, content=body()) == status
    assert not read


@pytest.mark.slow
def test_asking_for_the_status_imports_neither_torch_nor_ray():
    script = "import sys, rlserve.cli.status, rlserve.client.over_http; assert not {'torch', 'ray'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
