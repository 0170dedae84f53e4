"""A service without a key refuses what a foreign web page can make a browser send. It runs on loopback, without Ray."""

import asyncio

import httpx
import pytest

from rlserve.lora.formats import peft_files
from rlserve.serving.http.guard import Keys
from tests.serving.http.planner import Planner
from tests.serving.in_process import adapter, in_process
from tests.serving.page.served import served

FOREIGN = "elsewhere.example"


@pytest.mark.slow
def test_a_foreign_page_changes_nothing_and_reads_nothing(tmp_path, monkeypatch):
    with (
        in_process(tmp_path, monkeypatch) as service,
        served(service, "/app") as url,
        httpx.Client(base_url=url, trust_env=False) as http,
    ):
        policy = (client := service.connect()).publish("policy", adapter(1))
        form = dict(zip(("weights", "config"), peft_files(adapter(2)), strict=True))
        origin = {"Origin": f"https://{FOREIGN}"}
        assert http.post("/v1/adapters/policy", files=form, headers=origin).status_code == 403
        assert http.post("/v1/sleep", headers=origin).status_code == 403
        assert (client.policy("policy"), client.status()["mode"]) == (policy, "awake")

        paths = http.get("/openapi.json").json()["paths"]
        routes = [(method, path) for path, methods in paths.items() for method in methods]
        routes += [("get", path) for path in ("/", "/live/state", "/docs", "/openapi.json", "/unknown")]
        for headers in (origin, {"Host": FOREIGN}):
            answered = {
                path
                for method, path in routes
                if http.request(method, path.replace("{name}", "health"), headers=headers).status_code != 403
            }
            assert answered == {"/health"}

        own = {"Origin": url.removesuffix("/app")}
        assert http.post("/v1/adapters/policy", files=form, headers=own).json()["version"] == 2


@pytest.fixture(scope="module")
def planner():
    return Planner()


PROXY = {"allowed_hosts": ["rl.example.org", "*.lab.example.org"]}
OPEN = {"allow_unauthenticated": True}
KEYED = {"api_key": "key"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "headers", "allowed"),
    [
        # Forwarded ports, and a container that reaches its host.
        ({}, {"Host": "localhost:9000", "Origin": "http://localhost:9000"}, True),
        ({}, {"Host": "[::1]:9000", "Origin": "http://[::1]:9000"}, True),
        ({}, {"Host": "192.0.2.7:8000"}, True),
        ({}, {"Host": "host.docker.internal:8000"}, True),
        # Other pages on this machine, sandboxed ones, and names that only look like ours.
        ({}, {"Host": "localhost:8000", "Origin": "http://localhost:3000", "Sec-Fetch-Site": "same-site"}, False),
        ({}, {"Origin": "null"}, False),
        ({}, {"Host": f"localhost.{FOREIGN}"}, False),
        ({}, {"Host": f"127.0.0.1.{FOREIGN}"}, False),
        ({}, {"Host": f"localhost:8000@{FOREIGN}"}, False),
        ({}, {"Host": FOREIGN, "Origin": f"http://{FOREIGN}", "Sec-Fetch-Site": "same-origin"}, False),
        ({}, {"Host": FOREIGN, "X-Forwarded-Host": "localhost"}, False),
        # Proxies that keep Host, and that replace it.
        (PROXY, {"Host": "RL.example.org", "Origin": "https://rl.example.org"}, True),
        (PROXY, {"Origin": "https://a.lab.example.org:8443"}, True),
        ({}, {"Origin": "https://rl.example.org", "Sec-Fetch-Site": "same-origin"}, True),
        (PROXY, {"Host": "rl.example.org", "Origin": f"https://rl.example.org.{FOREIGN}"}, False),
        # A network's own names.
        (OPEN, {"Host": "rlserve:8000"}, True),
        (OPEN, {"Host": "rlserve-serve-svc.default.svc.cluster.local.:8000"}, True),
        (OPEN, {"Host": FOREIGN}, False),
        (OPEN, {"Host": "rlserve:8000", "Origin": f"http://{FOREIGN}"}, False),
        ({}, {"Host": "some-printer"}, False),
        # The shipped Docker and KubeRay configs have a key.
        (KEYED, {"Host": "rlserve:8000"}, True),
        (KEYED, {"Host": "rlserve-serve-svc.default:8000", "Origin": "https://rl.example.org"}, True),
        (KEYED | PROXY, {"Host": FOREIGN}, False),
    ],
)
def test_which_names_and_pages_may_call(planner, settings, headers, allowed):
    config = planner.app.state.config = type(planner.config)(model="toy", **settings)
    planner.app.state.keys = Keys.of(config)
    sending = planner.send(
        "POST", "/v1/rollouts", json={"prompts": "a"}, headers=headers | {"Authorization": "Bearer key"}
    )
    reply = asyncio.run(sending)
    assert reply.status_code == (429 if allowed else 403)
    assert allowed or "allowed_hosts" in reply.text
