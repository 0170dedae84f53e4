"""From a request to the metrics and `rlserve status`, without Ray."""

import asyncio
import json
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from prometheus_client import CollectorRegistry, Histogram

from rlserve.cli.status import render
from rlserve.client.connection import wait_for
from rlserve.config import read_yaml
from rlserve.protocol.credentials import caller_name
from rlserve.protocol.replies import PHASES
from rlserve.serving import metrics
from rlserve.serving.metrics import MAX_CALLERS, OTHER_CALLERS, exposition
from rlserve.serving.page.record import BOUNDS, LiveRecord
from tests.local import Local
from tests.service import QUICK
from tests.serving.in_process import adapter, in_process
from tests.serving.page.served import answered
from tests.serving.scraping import RAY_SERIES, points

REPLICA = {"id": "abc", "rank": 0, "state": "ready", "device": "cuda", "lag": 0, "adapters": []}


@pytest.fixture
def status(tmp_path, monkeypatch):
    with in_process(tmp_path, monkeypatch) as service:
        service.publish("policy", adapter(1))
        yield wait_for(service.gateway.status())


@pytest.fixture
def toy(sd3, tmp_path, monkeypatch):
    with Local(sd3) as local, in_process(tmp_path, monkeypatch, local.engine) as service:
        yield service


def series(status, name, label):
    return {it.labels[label]: it.value for it in points(exposition(status).decode()) if it.name == f"rlserve_{name}"}


@pytest.mark.slow
@pytest.mark.parametrize("http", [False, True])
def test_a_batchs_phases_reach_the_metrics_and_its_travel_follows_with_the_next_request(toy, http):
    def sums():
        return series(wait_for(toy.gateway.status()), "phase_seconds_sum", "phase")

    client, before = toy.connect(http), sums()
    first, second = (client.rollout("a fox", n=2, **QUICK).timings for _ in range(2))
    assert tuple(first) == PHASES and min(first.values()) >= 0 and min(first["queue"], first["travel"]) > 0
    expected = {phase: first[phase] + second[phase] for phase in PHASES} | {"travel": first["travel"]}
    assert {phase: total - before[phase] for phase, total in sums().items()} == pytest.approx(expected, abs=1e-6)


def test_histograms_are_what_prometheus_own_client_makes(status, monkeypatch):
    registry, record = CollectorRegistry(), LiveRecord(0)
    theirs = Histogram("theirs", "", buckets=BOUNDS, registry=registry)
    for seconds in (0, 0.001, 0.3, 0.3, 1, 7, 1e5):
        theirs.observe(seconds)
        record.hear(answered()._replace(timings={"queue": seconds / 2, "denoise": seconds / 2}))
    status["timings"] = record.phase_times()
    expected = {float(it.labels["le"]): it.value for it in theirs.collect()[0].samples if "le" in it.labels}
    assert {float(le): count for le, count in series(status, "request_seconds_bucket", "le").items()} == expected
    assert series(status, "phase_seconds_sum", "phase")["queue"] == registry.get_sample_value("theirs_sum") / 2
    for_ray = {}

    def gauge(name, help, keys):
        return SimpleNamespace(set=lambda value, tags: for_ray.update({(name, frozenset(tags.items())): value}))

    monkeypatch.setattr(metrics, "Gauge", gauge)
    monkeypatch.setattr(metrics, "_PERIOD", 0)
    with pytest.raises(StopAsyncIteration):  # after one round
        asyncio.run(metrics.export_to_ray(AsyncMock(side_effect=[status])))
    assert for_ray == {
        (it.name, frozenset(it.labels.items() - {("application", status["name"])})): it.value
        for it in points(exposition(status).decode())
    }


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus")
def test_promtool_accepts_the_metrics(status):
    status["replicas"] = [REPLICA]
    done = subprocess.run(["promtool", "check", "metrics"], input=exposition(status), capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr


def test_only_the_busiest_named_callers_have_series_and_no_sample_is_lost(status):
    unnamed = [caller_name(), "10.0.0.7", "::1", ""]
    status["callers"] = [{"name": name, "samples": 1000, "waiting": 1} for name in unnamed]
    status["callers"] += [{"name": f"job{i}", "samples": i, "waiting": 1} for i in range(100)]
    queued = series(status, "caller_queued_samples", "caller")
    assert set(queued) == {OTHER_CALLERS, *(f"job{i}" for i in range(100 - MAX_CALLERS, 100))}
    assert (queued["job99"], sum(queued.values())) == (99, 4000 + sum(range(100)))
    assert sum(series(status, "caller_waiting_samples", "caller").values()) == 104
    assert render(status).endswith("\nand 94 more")


def test_status_and_metrics_show_time_memory_weights_and_callers(status):
    record = LiveRecord(0)
    for denoise in [60] + [1.5] * 100:
        record.hear(answered()._replace(timings={"queue": 0.4, "encode": 0, "denoise": denoise}))
    record.travelled([0.1])
    [policy] = status["adapters"]
    policy |= {"full": True, "durable": False, "error": "version 1 of policy is gone"}
    policy |= {"changed": 0.021, "sent_bytes": 2e9}
    usage = {"busy_share": 0.93, "device_bytes": 41.5e9, "device_total_bytes": 80e9, "weights": policy["digest"]}
    status["replicas"] = [REPLICA | usage | {"adapters": [{"name": "style", "version": 2, "digest": "0"}, policy]}]
    status |= {
        "timings": record.phase_times(),
        "bucket_bytes": 4e10,
        "callers": [{"name": "eval", "samples": 8, "waiting": 2}],
    }
    lines = [" ".join(line.split()) for line in render(status).splitlines()]
    assert "requests 2.0 s each, lately: queue 400 ms (20%), denoise 1.5 s (75%), travel 100 ms (5%)" in lines
    assert "0 abc ready cuda 93% 41.5/80.0 GB 0 0 policy@1 (on device) style@2" in lines
    assert "weights 40 GB in the object store" in lines and lines[-1] == "eval 8 2"
    notes = "full weights, 2.1% changed, 2 GB sent, not durable, version 1 of policy is gone"
    assert any(line.endswith(notes) for line in lines)
    gauges = {"replica_busy_share": 0.93, "replica_device_bytes": 41.5e9, "replica_device_limit_bytes": 80e9}
    assert {name: series(status, name, "rank")["0"] for name in gauges} == gauges
    assert series(status, "adapter_unusable", "adapter") == {"policy": 1}


def test_grafana_and_the_alerts_name_only_series_and_labels_that_exist():
    folder = Path(__file__).parents[2] / "configs/monitoring"
    labels = {f"rlserve_{each.name}": {"application", *each.labels} for each in RAY_SERIES}
    panels = json.loads((folder / "grafana.json").read_text())["panels"]
    queries = [(each["expr"], each.get("legendFormat", "")) for panel in panels for each in panel["targets"]]
    rules = read_yaml(folder / "alerts.yml")["groups"][0]["rules"]
    queries += [(each["expr"], each["annotations"]["summary"]) for each in rules if "rlserve_" in each["expr"]]
    for query, text in queries:
        known = set().union(*(labels[name] for name in re.findall(r"rlserve_\w+", query)))
        used = re.findall(r'(\w+)(?:=~?|!=)"', query) + re.findall(r"(?:{{|\$labels\.)(\w+)", text)
        used += [name for names in re.findall(r"(?:by|without) \((.*?)\)", query) for name in names.split(", ")]
        assert known and set(used) <= known, query
