"""The page in Chromium, on a toy model behind the real routes, gateway and publisher."""

import asyncio
import threading
import uuid

import pytest
import torch
from playwright.sync_api import expect

from rlserve.cli.status import render
from rlserve.client.connection import submit, wait_for
from rlserve.config import ServeConfig
from rlserve.diffusion.request import ImageRequest
from rlserve.errors import AsleepError, QueueFullError
from tests.service import QUICK, Reference, difference, eventually
from tests.serving.in_process import in_process
from tests.serving.page.browsing import MARKUP, enter_key, fits_its_width, refresh, shown, tried
from tests.serving.page.served import answered, member, served

pytestmark = pytest.mark.slow


def test_it_shows_versions_samples_and_rewards_and_compares_two_versions(page, engine, tmp_path, monkeypatch, unpaced):
    async def score():
        for version, value in ((1, 0.25), (2, 0.75)):
            service.gateway.record.hear(answered(member("policy", version), **{MARKUP: [[value]]}))

    asked = []
    page.on("request", lambda request: asked.append(request.url))
    with in_process(tmp_path, monkeypatch, engine) as service, served(service, "/lab/sd3") as url:
        page.goto(url)
        expect(page.locator("#names")).to_contain_text("Nothing is published")
        expect(page.locator("#plots")).to_contain_text("never reach the service")
        expect(page.locator("#dashboard")).to_be_hidden()

        first, second = Reference(1), Reference(2)
        for step, reference in enumerate((first, second, second)):
            policy = service.publish("policy", reference.model, step=step, keep=3)
        policy.generate(MARKUP, seeds=[2**63 - 1], **QUICK)
        wait_for(score())
        refresh(page)
        expect(page.locator("#samples .prompt")).to_have_text([MARKUP])
        assert difference(shown(page.locator("#samples img")), second.image(MARKUP, 2**63 - 1)) <= 1
        page.locator("summary").press("Enter")
        expect(page.locator("#names td:nth-child(4)")).to_have_text(["unchanged", "new", "new"])
        reward = page.locator(".plot", has_text=f"Reward: {MARKUP}")
        expect(reward).to_contain_text("policy 0.75 (v2, 1 sample)")
        reward.locator("svg").press("ArrowLeft")
        expect(reward).to_contain_text("policy 0.25 (v1, 1 sample)")

        page.get_by_role("button", name="Try").click()
        page.locator("#left").select_option("policy@1")
        page.get_by_role("button", name="Generate both").click()
        expect(page.locator(".side b")).to_have_text(["policy@1", "policy@3"])
        for side, reference in (("left", first), ("right", second)):
            assert difference(shown(page.locator(f"#{side}-result img")), reference.image(MARKUP, 2**63 - 1)) <= 1

        service.publish("policy", first.model, step=3, keep=1)
        refresh(page)
        expect(page.locator("#left option:checked")).to_have_text("policy@1 (gone)")
        expect(page.locator("#names table")).to_be_visible()  # it has stayed open
        page.locator("#right").select_option("base model")
        page.get_by_role("button", name="Generate both").click()
        expect(page.locator("#left-result .error")).to_contain_text("version 1")
        expect(page.locator("#right-result b")).to_have_text("base model")
        assert difference(shown(page.locator("#right-result img")), Reference().image(MARKUP, 2**63 - 1)) <= 1

        page.set_viewport_size({"width": 320, "height": 700})
        assert fits_its_width(page) and page.title() == "rlserve"
        assert all(each.startswith((url, "data:", "blob:")) for each in asked)


def test_it_asks_for_the_key_and_outlives_a_restart(page, tmp_path, monkeypatch):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    with in_process(tmp_path, monkeypatch, api_key="full-key", generate_key="limited", page_samples=0) as service:
        with served(service) as url:
            page.goto(url)
            for key, problem in (("wrong", "doesn't accept"), ("limited", "may only generate"), ("clé", "ASCII")):
                enter_key(page, key)
                expect(page.locator("#key-error")).to_contain_text(problem)
            enter_key(page, "full-key")
            expect(page.locator("#samples")).to_contain_text("turned off")
            page.reload()
            expect(page.locator("#connection")).to_have_text("Live")
        refresh(page)
        expect(page.locator("#connection")).to_have_text("Disconnected")
        with served(service, port=int(url.rpartition(":")[2])):
            expect(page.locator("#notices")).to_contain_text("has restarted")
            page.get_by_role("button", name="Forget key").click()
            expect(page.get_by_label("API key")).to_be_visible()
            assert page.evaluate("sessionStorage.length") == 0 and page.locator("#figures *").count() == 0
    assert not any("full-key" in each for each in asked)


@pytest.mark.not_in_ci
def test_a_plot_that_has_the_focus_may_go(page, tmp_path, monkeypatch):
    """It goes when the service comes back with another key, and when it comes back with nothing to plot."""
    with in_process(tmp_path, monkeypatch, api_key="first") as service:
        with served(service) as url:
            page.goto(url)
            enter_key(page, "first")
            focus_a_plot(page, service)
        port = int(url.rpartition(":")[2])
        with served(service, port=port):
            refresh(page)
            expect(page.locator("#plots")).to_contain_text("No request was answered")
            focus_a_plot(page, service)
        service.config = service.config.model_copy(update={"api_key": ServeConfig(model="a", api_key="second").api_key})
        with served(service, port=port):
            refresh(page)
            enter_key(page, "second")
            expect(page.locator("#connection")).to_have_text("Live")


def focus_a_plot(page, service):
    async def score():
        service.gateway.record.hear(answered(member("policy", 1), red=[[1]]))

    wait_for(score())
    refresh(page)
    page.locator("[data-key='reward red'] svg").click()


def test_pausing_keeps_every_warning(page, tmp_path, monkeypatch):
    with in_process(tmp_path, monkeypatch) as service:
        with served(service) as url:
            wait_for(service.gateway.sleep())
            page.goto(url)
            page.get_by_role("button", name="Pause").click()
            expect(page.locator("#connection")).to_have_text("Paused")
            paused_while_asleep = page.locator("#notices").inner_text()
        page.get_by_role("button", name="Resume").click()
        expect(page.locator("#connection")).to_have_text("Disconnected")
        page.get_by_role("button", name="Pause").click()
    assert page.locator("#connection").inner_text() == "Disconnected"
    assert "The page is paused" in page.locator("#notices").inner_text()
    assert "asleep" in paused_while_asleep


def test_refusals_are_counted_and_explained(page, tmp_path, monkeypatch):
    def ask(n):
        return submit(service.gateway.sample(ImageRequest(prompts="a", n=n), (), uuid.uuid4().hex))

    def refused(n, error, *notices):
        with pytest.raises(error):
            ask(n).result(60)
        refresh(page)
        for notice in notices:
            expect(page.locator("#notices")).to_contain_text(notice)
            assert notice in render(wait_for(service.gateway.status()))

    async def work(plan, version):
        while not finish.is_set():
            await asyncio.sleep(0.01)

    finish = threading.Event()
    with in_process(tmp_path, monkeypatch, max_queued_samples=4) as service, served(service) as url:
        service.work = work
        page.goto(url)
        running = ask(3)
        eventually(lambda: service.gateway.admission.queued["samples"])
        refused(2, QueueFullError, "3 samples are queued; max_queued_samples is 4")
        expect(page.locator("#figures")).to_contain_text("3waiting or running, limit 4")
        sleeping = submit(service.gateway.sleep())
        eventually(lambda: wait_for(service.gateway.status())["mode"] == "draining")
        refused(1, AsleepError, "finishing its queued work before it sleeps")
        finish.set()
        running.result(60), sleeping.result(60)
        refused(3, AsleepError, "The service is asleep", "the service is asleep; call wake first")
        expect(page.locator("#figures")).to_contain_text("0 failed, 6 refused")


def test_try_makes_the_same_picture(page, engine, tmp_path, monkeypatch, unpaced):
    with in_process(tmp_path, monkeypatch, engine) as service, served(service) as url:
        client, reference = service.connect(), Reference(1)
        client.publish("policy", reference.model, keep=2)
        client.publish("policy", Reference(2).model)
        client.publish("style", Reference(3).model)
        half = {"name": "policy", "version": 1, "scale": 0.5}
        options = {"negative_prompt": "blur\r\nfog", "flow_shift": 6, "guidance_scale": 9, **QUICK}
        client.generate("a fox", lora=half, seed=7, **options)
        page.goto(url)
        expect(page.locator("#samples figure")).to_have_count(1)
        first_settings = {name: page.locator(f"#setting-{name}").input_value() for name in ("steps", "guidance_scale")}

        image, label = tried(page, "a fox")
        scheduler = reference.pipeline.scheduler
        reference.pipeline.scheduler = type(scheduler).from_config(scheduler.config, shift=6)
        expected = reference.image("a fox", 7, scale=0.5, negative_prompt="blur\r\nfog", guidance_scale=9)
        assert difference(shown(image), expected) <= 1 and label == "policy@1 ×0.5"
        assert first_settings == {"steps": "3", "guidance_scale": "9"}

        rollouts = {
            "a jay": {"n": 2, "same_noise": True, "sampler": "cps", "noise_level": 0.9, "window": [0, 1]},
            "a cat": {"branches": [2, 2], "window": [0, 1]},
            "a dog": {"sigmas": [1, 0.8, 0.3], "lora": None},
        }
        for prompt, rollout in rollouts.items():
            batch = client.rollout(prompt, seed=1, **QUICK | {"lora": ["style", half]} | rollout)
            image, label = tried(page, prompt)  # the newest is the group's last
            assert difference(shown(image), batch.pil()[-1]) <= 1, prompt
            assert label == ("base model" if "lora" in rollout else "style@1 + policy@1 ×0.5")

        client.rollout("an elk", latents=torch.zeros(1, 4, 16, 16), **QUICK)
        refresh(page)
        expect(elk := page.locator("#samples figure", has_text="an elk")).to_have_count(1)
        assert elk.get_by_role("button").count() == 0  # the form can't hold latents
