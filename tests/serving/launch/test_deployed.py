"""`serve deploy` of the laptop config, seen through Prometheus, Chromium and schemathesis."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import ray
import yaml
from playwright.sync_api import expect, sync_playwright
from ray import serve

import rlserve
from rlserve.cli import main
from rlserve.config import KEY_VARIABLES, TOKEN_PATH, read_yaml
from rlserve.protocol.replies import PHASES
from rlserve.serving.launch.cluster import private
from tests.service import QUICK, Reference, decoded, difference, eventually, free_port
from tests.serving.scraping import RAY_SERIES

pytestmark = [pytest.mark.slow, pytest.mark.own_ray]
CONFIGS = Path(__file__).parents[3] / "configs"
PROGRAMS = Path(sys.executable).parent
SMALL = {"threads": 1, "max_samples": 8, "max_pixels": 64 * 64, "max_steps": 8, "max_prompt_length": 256}


def get(url, **params):
    return httpx.get(url, params=params, timeout=60, trust_env=False)


def token():
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH", TOKEN_PATH)).expanduser()
    return os.environ.get("RAY_AUTH_TOKEN") or path.read_text().strip()


@pytest.fixture(scope="module")
def dashboard():
    with pytest.MonkeyPatch.context() as patch:
        for variable in KEY_VARIABLES.values():
            patch.delenv(variable, raising=False)
        with private(dashboard=True, num_cpus=4, object_store_memory=200 << 20) as address:
            yield f"http://{address}"
            serve.context._disconnect()


@pytest.fixture(scope="module")
def deploy(dashboard, sd3, tmp_path_factory):
    def deploy(host):
        config, file = read_yaml(CONFIGS / "serve/laptop.yaml"), tmp_path_factory.mktemp("serve") / "laptop.yaml"
        config["http_options"] = {"host": host or config["http_options"]["host"], "port": (port := free_port())}
        config["applications"][0]["args"] |= {"model": str(sd3), **SMALL}
        file.write_text(yaml.safe_dump(config))
        subprocess.run([PROGRAMS / "serve", "deploy", file, "--address", dashboard], check=True, timeout=200)

        def settled():
            status = serve.status().applications["rlserve"]
            return status.status in ("RUNNING", "DEPLOY_FAILED") and status

        return eventually(settled, 400), f"http://127.0.0.1:{port}"

    return deploy


@pytest.fixture(scope="module")
def refusal(deploy):
    """Serve keeps the first host that it is given, so this comes first and then stops Serve."""
    status, _ = deploy("0.0.0.0")
    serve.shutdown()
    return status


@pytest.fixture(scope="module")
def deployed(deploy, refusal):
    status, url = deploy(None)
    assert status.status == "RUNNING", status
    with rlserve.connect(url) as client:
        client.publish("policy", Reference(seed=1).model).generate("a fox", **QUICK)
        yield client


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=offline)
        yield browser.new_page(viewport={"width": 1400, "height": 900})
        browser.close()


@pytest.mark.not_in_ci
def test_deploying_beyond_loopback_without_a_key_fails(refusal):
    assert refusal.status == "DEPLOY_FAILED"
    assert "set RLSERVE_API_KEY" in refusal.deployments["Ingress"].message


def test_the_laptop_config_serves_an_image(deployed):
    body = {"prompt": "a fox", "model": "policy", "seed": 3, "num_inference_steps": 3, "max_sequence_length": 16}
    reply = httpx.post(f"{deployed.url}/v1/images/generations", json=body, timeout=120, trust_env=False).json()
    assert difference(decoded(reply["data"][0]), Reference(seed=1).image("a fox", 3)) <= 1


@contextlib.contextmanager
def prometheus(url, folder):
    config, address = read_yaml(CONFIGS / "monitoring/prometheus.yml"), f"127.0.0.1:{free_port()}"
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config["rule_files"] = [str(CONFIGS / "monitoring" / each) for each in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [url.removeprefix("http://")]}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]

    def query(expression):
        with contextlib.suppress(httpx.ConnectError, json.JSONDecodeError):  # it is starting
            return get(f"http://{address}/api/v1/query", query=expression).json()["data"]["result"]

    with subprocess.Popen(["prometheus", *flags], cwd=folder) as process:
        try:
            yield query
        finally:
            process.terminate()


@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Prometheus")
def test_prometheus_finds_a_series_for_every_query(deployed, tmp_path):
    board = (CONFIGS / "monitoring/grafana.json").read_text()
    board = json.loads(board.replace("$application", "rlserve").replace("$__rate_interval", "1m"))
    panels = [target["expr"] for panel in board["panels"] for target in panel["targets"]]
    alerts = [rule["expr"] for rule in read_yaml(CONFIGS / "monitoring/alerts.yml")["groups"][0]["rules"]]
    # A healthy service meets no alert's condition; with `bool`, a comparison keeps its series either way.
    conditions = [re.sub(r" (==|<|>) ", r" \1 bool ", each) for each in alerts]
    variable = re.fullmatch(r"label_values\((\w+), (\w+)\)", board["templating"]["list"][1]["query"])
    with prometheus(deployed.url, tmp_path) as query:
        eventually(lambda: query("count_over_time(rlserve_asleep[1m]) > 1"))
        assert [each for each in (*panels, *conditions) if not query(each)] == []
        # A quantile or a mean of no requests is NaN, which Grafana doesn't draw.
        for _ in range(2):  # the second reports the travel of the first
            deployed.generate("a fox", **QUICK)
        timed = [each for each in panels if re.search("(phase|request)_seconds", each)]
        eventually(lambda: all(float(found["value"][1]) >= 0 for each in timed for found in query(each)), 30)
        assert {found["metric"]["phase"] for found in query(timed[0])} == set(PHASES)
        assert query(variable[1])[0]["metric"][variable[2]] == "rlserve"
        assert query('ALERTS{alertstate="firing"}') == []


def test_the_ray_dashboard_shows_the_application_healthy(deployed, dashboard, page, tmp_path):
    page.goto(f"{dashboard}/#/serve")
    page.locator("input[type=password]").fill(token())
    page.keyboard.press("Enter")
    for name, state in {"rlserve": "RUNNING", **dict.fromkeys(("Ingress", "Publisher", "Worker"), "HEALTHY")}.items():
        row = page.get_by_role("row").filter(has=page.get_by_role("link", name=name, exact=True))
        expect(row).to_contain_text(state, timeout=60_000)
    page.screenshot(path=tmp_path / "dashboard.png")


def test_the_comparison_page_renders_and_prompts_stay_text(deployed, page, tmp_path):
    prompts = ["a red fox in the snow", '<img src=x> <script>document.title = "ran"</script> & café']
    (tmp_path / "p.txt").write_text("\n".join(prompts), encoding="utf-8")
    words = ["--prompts", str(tmp_path / "p.txt"), "--lora", "policy", "-n", "2", "--reward", "color:red"]
    assert main(["generate", *words, "--steps", "3", "--out", str(tmp_path / "out"), "--url", deployed.url]) == 0
    page.goto((tmp_path / "out/index.html").as_uri())
    eventually(lambda: page.evaluate("[...document.images].map(image => image.naturalWidth)") == [32] * 8)
    assert (page.locator("#samples tbody th").all_inner_texts(), page.title()) == (prompts, "base · policy@1")
    page.screenshot(path=tmp_path / "comparison.png")


def test_ray_exports_every_series(deployed):
    url = f"http://127.0.0.1:{ray.nodes()[0]['MetricsExportPort']}/metrics"
    wanted = {series.name for series in RAY_SERIES if "reward" not in series.labels}  # this service has no reward
    wanted.remove("adapter_changed_share")  # nor any full weights

    def text():
        reply = httpx.get(url, headers={"Authorization": f"Bearer {token()}"}, timeout=60, trust_env=False)
        return reply.raise_for_status().text

    def exported():
        return set(re.findall(r"^ray_rlserve_(\w+){", text(), re.MULTILINE))

    def timed_requests():
        return float(re.search(r'^ray_rlserve_request_seconds_bucket{.*le="\+Inf".*} (\S+)', text(), re.MULTILINE)[1])

    with contextlib.suppress(AssertionError):  # the comparison below says what is missing
        eventually(lambda: exported() == wanted, 45)
    assert exported() == wanted
    eventually(lambda: timed_requests() == deployed.status()["timings"]["total"]["count"] > 0, 45)


def test_schemathesis_finds_no_500_and_no_reply_outside_the_schema(deployed, tmp_path):
    """Last, since it removes adapters. A 504 is right for the tiny timeouts that it sends."""
    (tmp_path / "schemathesis.toml").write_text('[checks.not_a_server_error]\nexpected-statuses = ["2xx", "4xx", 504]')
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    flags = f"--checks {checks} --phases examples,fuzzing --seed 1 --max-examples 15 --exclude-path /v1/sleep"
    flags += " --suppress-health-check all"  # they judge its generator and the clock, not the service
    command = [PROGRAMS / "schemathesis", "run", f"{deployed.url}/openapi.json", *flags.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=500)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert get(f"{deployed.url}/health").status_code == 200
