import asyncio
import json
import time
from types import SimpleNamespace

import httpx
import pytest
from pydantic import TypeAdapter

from rlserve import cli
from rlserve.cli import main
from rlserve.protocol import replies
from rlserve.protocol.messages import WorkerReport
from rlserve.protocol.replies import WORK
from rlserve.serving.metrics import MAX_NAMES, exposition
from rlserve.serving.publisher.replicas import ReplicaTracker
from tests.service import QUICK, Reference, eventually, free_port, inside_worker
from tests.serving.scraping import RAY_SERIES, points


def scrape(service):
    found = points(httpx.get(f"{service.url}/metrics", timeout=60, trust_env=False).text)

    def total(name, **labels):
        return sum(it.value for it in found if it.name == f"rlserve_{name}" and labels.items() <= it.labels.items())

    return total


def test_metrics_count_what_happened(service, name):
    before, model = scrape(service), Reference(seed=1).model
    service.publish(name, model, step=1)
    policy = service.publish(name, model, step=2)
    httpx.post(f"{service.url}/v1/adapters/{name}", files={"weights": b"junk"}, timeout=60, trust_env=False)
    batch = policy.rollout("a fox", n=3, **QUICK)
    after = scrape(service)

    def rise(name, **labels):
        return after(name, **labels) - before(name, **labels)

    assert [rise(f"publishes_{kind}total") for kind in ("", "unchanged_", "refused_")] == [2, 1, 1]
    assert rise("samples_total", outcome="answered") == 3 and after("samples_per_second") > 0
    assert rise("request_seconds_count") == 1 and batch.timings["denoise"] > 0
    for phase in ("queue", *WORK):
        assert rise("phase_seconds_sum", phase=phase) == pytest.approx(batch.timings[phase], abs=1e-9)
    assert rise("published_bytes_total") > 0 and rise("sync_seconds_total", phase="store") > 0
    assert (after("adapter_version", adapter=name), after("adapter_unchanged", adapter=name)) == (2, 1)
    assert after("replicas", state="ready") == after("replicas_wanted") == 2
    eventually(lambda: scrape(service)("replica_adapter_version", adapter=name, rank="1") == 2)
    eventually(lambda: scrape(service)("adapter_cache_hits_total") > before("adapter_cache_hits_total"))


def test_labels_stay_bounded_and_the_newest_names_are_kept(service):
    status = service.status()
    alike = {"version": 1, "unchanged": False, "error": None, "changed": 0.02}
    status["adapters"] = [{"name": f"a{i}", "published_at": i, **alike} for i in range(500)]
    status["rewards"] = [{"name": "red", "replicas": status["replicas"]}]
    found = points(exposition(status).decode())
    assert {each.name for each in found} == {f"rlserve_{series.name}" for series in RAY_SERIES}
    names = {each.labels["adapter"] for each in found if "adapter" in each.labels}
    assert len(names) == MAX_NAMES and "a499" in names
    assert {each.labels["rank"] for each in found if "rank" in each.labels} == {"0", "1"}


def test_lag_counts_the_publishes_that_a_replica_missed():
    async def check():
        tracker = ReplicaTracker()
        stuck = WorkerReport("a", "ready", tracker.announce(publish=True), [], {})
        for publish in (True, False, True):
            tracker.announce(publish)
        assert (tracker.lag(stuck), tracker.lag(stuck._replace(cursor=tracker.cursor))) == (2, 0)

    asyncio.run(check())


def test_status_shows_replicas_versions_and_throughput(service, name, capsys):
    policy = service.publish(name, Reference(seed=1).model, step=40)
    assert main(["status", "--url", f"{service.url}/v1/"]) == 0
    text = capsys.readouterr().out
    assert text.count(" ready ") == 2 and "/s over the last minute" in text
    assert [name, "1", "40", policy.digest[:12]] in [line.split()[:4] for line in text.splitlines()]
    assert main(["status", "--url", service.url, "--json"]) == 0
    status = json.loads(capsys.readouterr().out)
    assert TypeAdapter(replies.Status).validate_python(status) == status


def test_a_replicas_fallback_shows_in_the_status_and_a_metric(service, name, capsys):
    assert scrape(service)("replica_fallbacks") == 0
    inside_worker("rlserve", lambda engine: engine.executor.on_fallback("it runs eagerly"))
    try:
        service.publish(name, Reference(seed=1).model)  # which the replicas answer with a report
        eventually(lambda: scrape(service)("replica_fallbacks") == 1)
        assert main(["status", "--url", service.url]) == 0
        assert capsys.readouterr().out.count(": it runs eagerly\n") == 1
    finally:
        inside_worker("rlserve", lambda engine: setattr(engine.executor, "fallbacks", ()))


def test_status_says_when_nothing_answers_and_watch_goes_on(monkeypatch, capsys):
    url, pauses = f"http://127.0.0.1:{free_port()}", []
    assert main(["status", "--url", url]) == 1
    assert f"can't reach rlserve at {url}" in capsys.readouterr().err

    def pause(seconds):
        pauses.append(seconds)
        if len(pauses) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(cli.status, "time", SimpleNamespace(sleep=pause, time=time.time))
    assert main(["status", "--url", url, "--watch", "--json"]) == 0
    assert [json.loads(line)["error"]["code"] for line in capsys.readouterr().out.splitlines()] == ["unavailable"] * 2
