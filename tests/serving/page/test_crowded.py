"""The page in Chromium for a service that a lab shares: many names, several trainers, and rewards of any size."""

from dataclasses import replace

import pytest
from playwright.sync_api import expect

from rlserve.client.connection import wait_for
from rlserve.serving.publisher import actor
from tests.serving.in_process import adapter, in_process
from tests.serving.page.browsing import MARKUP, refresh
from tests.serving.page.served import answered, member, served

pytestmark = pytest.mark.slow
_AXIS = """(plot) => [...plot.querySelectorAll(".rule + text")].map(
    (text) => [text.textContent, text.getBBox().x, +text.getAttribute("y")]
)"""
REWARDS = {
    "bytes": [-1_250_000, -1_150_000],
    "tiny": [1.1e-7, 1.2e-7],
    "huge": [1e30, 3e38],
    "saturated": [0.9999999, 1.0],
    "rounding": [0.1 + 0.2, 0.3],
    "constant": [0.0, 0.0],
    "ordinary": [0.25, 0.75],
}


@pytest.fixture
def service(tmp_path, monkeypatch):
    with in_process(tmp_path, monkeypatch) as service:
        yield service


@pytest.mark.not_in_ci
def test_names_keep_their_places_while_trainers_take_turns(page, service):
    for name in ("b", "a"):
        service.publish(name, adapter(1))
    with served(service) as url:
        page.goto(url)
        expect(page.locator("#right")).to_have_value("a")
        service.publish("b", adapter(2))
        refresh(page)
        expect(page.locator("#names")).to_contain_text("b@2")
        assert page.locator("summary b").all_inner_texts() == ["a@1", "b@2"]
        options = page.locator("#right option").all_text_contents()
        assert [each for each in options if "newest" in each] == ["a, newest", "b, newest"]
        assert page.locator("#right").input_value() == "a"


def test_a_name_without_a_history_shows_its_newest_version_and_says_so(page, service, monkeypatch):
    monkeypatch.setattr(actor, "_HISTORIES", 2)
    for name in ("earlier", "upgraded", "usual"):
        for step in (1, 2):
            service.publish(name, adapter(1), step=step)
    entries = service.publisher._versions.entries
    entries["upgraded"] = replace(entries["upgraded"], log=())  # as from a state folder of format 2
    with served(service) as url:
        page.goto(url)
        expect(page.locator("summary .badge")).to_have_text(["1 unchanged"] * 3)
        for name, versions in {"earlier": ["v2"], "upgraded": ["v2"], "usual": ["v2", "v1"]}.items():
            shown = page.locator(f"details[data-key={name}]")
            assert shown.locator("td:first-child").all_text_contents() == versions
            assert ("Only the newest" in shown.text_content()) == (name != "usual")


def test_a_replica_shows_what_it_holds_and_uses(page, service, monkeypatch):
    held = [{"name": "full", "version": 3, "digest": "f"}, {"name": "style", "version": 1, "digest": "s"}]
    usage = {"weights": "f", "busy_share": 0.93, "device_bytes": 41e9, "device_total_bytes": 80e9}
    replicas = [
        {"id": "a", "state": "ready", "lag": 0, "adapters": held, **usage},
        {"id": "b", "state": "starting", "lag": 0, "adapters": []},
        {"id": "c", "state": "failed", "lag": 0, "adapters": [], "error": MARKUP},
        {"id": "d", "state": "ready", "lag": 0, "adapters": [], "silent_seconds": 12},
    ]
    monkeypatch.setattr(service.publisher._workers, "worker_status", lambda held: replicas)
    with served(service) as url:
        page.goto(url)
        expect(page.locator("#replicas tbody tr")).to_have_count(4)
        holds = page.locator("#replicas td:nth-child(3)").all_text_contents()
        assert holds == ["full@3 (on device)style@1", "nothing yet", MARKUP, "base model"]
        expect(page.locator("#replicas td:nth-child(2)")).to_have_text(["ready", "starting", "failed", "not answering"])
        expect(page.locator("#notices")).to_have_text("A worker replica hasn't answered for 12 s.")
        expect(page.locator("#figures b").first).to_have_text("1 of 2")
        expect(page.locator("#replicas tbody tr").first).to_contain_text("93%41 GB of 80 GB")


def test_an_axis_can_be_read_whatever_the_rewards_size(page, service):
    async def score():
        for version in (1, 2):
            scores = {name: [[values[version - 1]]] for name, values in REWARDS.items()}
            service.gateway.record.hear(answered(member("policy", version), **scores))

    with served(service) as url:
        wait_for(score())
        page.goto(url)
        expect(page.locator(".plot", has_text="Reward: ")).to_have_count(len(REWARDS))
        axes = {name: page.locator(f"[data-key='reward {name}']").evaluate(_AXIS) for name in REWARDS}
    for name, axis in axes.items():
        labels, lefts, heights = zip(*axis, strict=True)
        assert len(set(labels)) == len(set(heights)) == len(axis) > 1 and min(lefts) >= 0, name
