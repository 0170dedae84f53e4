import json
import os
from pathlib import Path

import httpx
import pytest
import ray
from ray import serve

from rlserve.cli import main
from rlserve.config import ServeConfig
from rlserve.errors import ConfigError
from rlserve.serving.http.guard import Keys, check_exposure
from tests.service import Reference, eventually

pytestmark = pytest.mark.slow
FULL, LIMITED = "full-key-4f9a1c", "generate-key-77b2e0"
IMAGE = {"prompt": "a fox", "num_inference_steps": 2, "max_sequence_length": 16}


@pytest.fixture(scope="module")
def guarded(launch, sd3, lora_dir):
    with launch(sd3, api_key=FULL, generate_key=LIMITED, lora_dirs=[lora_dir], max_body_bytes=4096) as client:
        client.publish("policy", Reference(seed=1).model)
        yield client


@pytest.fixture(scope="module")
def call(guarded):
    with httpx.Client(base_url=guarded.url, timeout=120, trust_env=False) as http:

        def call(key, method, path, headers=(), **options):
            authorization = {"Authorization": f"Bearer {key}"} if key else {}
            return http.request(method, path, headers=authorization | dict(headers), **options)

        yield call


@pytest.fixture(scope="module")
def routes(call):
    paths = call(FULL, "GET", "/openapi.json").json()["paths"]
    listed = [(method.upper(), path) for path, methods in paths.items() for method in methods]
    return [*listed, *(("GET", path) for path in ("/docs", "/openapi.json", "/", "/live/page.js", "/live/state"))]


def filled(path):
    return path.format(name="policy", model="policy", key="0" * 32)


def logs():
    folder = Path(ray._private.worker._global_node.get_logs_dir_path())
    return "".join(each.read_text(errors="replace") for each in folder.rglob("*") if each.is_file())


def test_every_route_but_health_and_the_pages_files_needs_the_key(call, routes):
    for key in (None, FULL[:-1]):
        statuses = {path: call(key, method, filled(path)).status_code for method, path in routes}
        assert {path: status for path, status in statuses.items() if status != 401} == dict.fromkeys(
            ("/health", "/", "/live/page.js"), 200
        )


def test_the_second_key_may_only_generate(call, routes, lora_dir):
    assert {(method, path) for method, path in routes if call(LIMITED, method, filled(path)).status_code != 403} == {
        ("POST", "/v1/images/generations"),
        ("POST", "/v1/images/edits"),
        ("POST", "/v1/videos/sync"),
        ("POST", "/v1/images/batches"),
        ("POST", "/v1/rollouts"),
        ("POST", "/v1/rewards/{name}"),
        ("GET", "/v1/models"),
        ("GET", "/v1/models/{model}"),
        ("GET", "/v1/service"),
        ("GET", "/v1/adapters/{name}"),
        ("PUT", "/v1/adapters/{name}/holds/{key}"),
        ("DELETE", "/v1/adapters/{name}/holds/{key}"),
        ("GET", "/health"),
        ("GET", "/"),
        ("GET", "/live/page.js"),
    }
    by_path = {"lora": {"name": "policy", "path": str(lora_dir)}}
    assert call(LIMITED, "POST", "/v1/images/generations", json=IMAGE | by_path).status_code == 403
    assert call(LIMITED, "POST", "/v1/rollouts", json={"prompts": "a fox"} | by_path).status_code == 403


def test_the_commands_take_their_key_from_the_environment(guarded, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("RLSERVE_API_KEY", LIMITED)
    words = ["a fox", "--lora", "policy", "--steps", "2", "--out", str(tmp_path)]
    assert main(["generate", *words, "--url", guarded.url]) == 0
    assert main(["status", "--url", guarded.url]) == 1
    assert "may only generate" in capsys.readouterr().err
    assert main(["status", "--url", guarded.url, "--api-key", FULL]) == 0


def test_a_large_body_is_refused_even_in_chunks(call):
    body = json.dumps(IMAGE | {"prompt": "a" * 5000}).encode()
    for content in (body, iter([body[:3000], body[3000:]])):
        reply = call(FULL, "POST", "/v1/images/generations", {"content-type": "application/json"}, content=content)
        assert (reply.status_code, reply.json()["error"]["code"]) == (413, "too_large")


@pytest.mark.parametrize("name", ["../up", "..", ".hidden", "a/b", "a\n", 'a"}', "a" * 129])
def test_a_name_cant_leave_the_state_folder_or_break_a_line(call, lora_dir, name):
    reply = call(FULL, "POST", "/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(lora_dir)})
    assert reply.status_code == 400 and "can't name an adapter" in reply.json()["error"]["message"]


def test_logs_have_publishes_and_request_ids_and_no_key(call):
    request_id = call(LIMITED, "POST", "/v1/sleep").headers["x-request-id"]
    eventually(lambda: f'"event": "error", "request_id": "{request_id}", "status": 403' in logs())
    text = logs()
    assert '{"event": "publish", "name": "policy", "version": 1, ' in text
    dashboard = json.dumps(serve.context._get_global_client().get_serve_details(), default=str)
    shown = text + dashboard + call(FULL, "GET", "/v1/service").text + call(FULL, "GET", "/metrics").text
    assert FULL not in shown and LIMITED not in shown


def test_listening_beyond_loopback_needs_a_key_or_consent(monkeypatch):
    def check(host, **settings):
        check_exposure(host, config := ServeConfig(model="org/model", **settings), Keys.of(config))

    monkeypatch.setattr(os, "environ", {})
    for host in ("0.0.0.0", "::", "", "rollouts.internal"):
        with pytest.raises(ConfigError, match="RLSERVE_API_KEY"):
            check(host)
        check(host, api_key=FULL)
        check(host, allow_unauthenticated=True)
    for host in ("127.0.0.1", "::1", "localhost"):
        check(host)
    with pytest.raises(ConfigError, match="needs an api_key"):
        check("0.0.0.0", generate_key=LIMITED)
    os.environ["RLSERVE_API_KEY"] = FULL
    check("0.0.0.0")
