"""The page in Chromium while `rlserve train` runs on its own Ray, is stopped, and resumes."""

import contextlib
import os
import re
import subprocess
import sys

import pytest
import yaml
from playwright.sync_api import expect

from tests.service import eventually, free_port
from tests.serving.page.browsing import enter_key, fits_its_width
from tests.training.jobs import SHAPES

pytestmark = [pytest.mark.slow, pytest.mark.not_in_ci, pytest.mark.own_ray]
KEY = "page-key-51c0de"


@contextlib.contextmanager
def training(folder):
    """Gives what it has printed once its service is up."""
    command = [sys.executable, "-m", "rlserve", "train", folder / "job.yaml", "--out", folder / "run"]
    environment = os.environ | {"RLSERVE_API_KEY": KEY, "PYTHONUNBUFFERED": "1"}
    with (log := folder / "log").open("w") as output:
        trainer = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        eventually(lambda: "Dashboard" in log.read_text() or trainer.poll() is not None, 400)
        assert trainer.poll() is None, log.read_text()
        yield log.read_text()
    finally:
        trainer.terminate()
        try:
            trainer.wait(120)
        finally:
            trainer.kill()


def newest(page):
    return int(page.locator("[data-key=policy] summary b").inner_text().partition("@")[2])


def test_the_page_follows_a_run_with_a_key_and_through_a_restart(page, tmp_path):
    job = yaml.safe_load((SHAPES / "grpo.yaml").read_text())
    job["service"] |= {"port": free_port(), "route_prefix": "/shapes", "dashboard": True}
    job["service"]["state_dir"] = str(tmp_path / "state")
    job["reward"] = {"follows_prompt": {"spec": f"{SHAPES}/pictures.py:follows_prompt", "replicas": 1}}
    job |= {"model": str(SHAPES / "model"), "prompts": str(SHAPES / "train.jsonl"), "steps": 10_000}
    del job["evaluation"]
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    reward = page.locator(".plot", has_text="Reward: follows_prompt")

    with training(tmp_path) as printed:
        page.goto(re.search(r"Live page +(\S+)/", printed)[1])  # without its last slash
        enter_key(page, KEY)
        expect(page.locator("#dashboard")).to_have_attribute("href", re.search(r"Dashboard +(\S+)", printed)[1])
        expect(reward).to_contain_text(re.compile(r"policy [\d.]+ \(v([3-9]|\d\d+), \d+ samples"))
        expect(page.locator("#replicas")).to_contain_text(re.compile(r"ready.*policy@\d+.*the reward follows_prompt"))
        expect(page.locator("[data-key=phases]")).to_contain_text(re.compile(r"denoise [\d.]+ ms|denoise [1-9]"))
        sample = page.locator("#samples figure", has_text="policy@").first
        expect(sample).to_contain_text(re.compile(r"^a \w+ \w+ at the .*follows_prompt [01]"))
        sample.get_by_role("button", name="Try").dispatch_event("click")  # it may be moving
        page.locator("#right").select_option("policy")
        page.get_by_role("button", name="Generate both").click()
        expect(page.locator(".side b")).to_have_text(["base model", re.compile(r"policy@\d+")])
        for name, width in (("narrow", 390), ("desktop", 1280)):
            page.set_viewport_size({"width": width, "height": 900})
            page.screenshot(path=tmp_path / f"{name}.png", full_page=True)
            assert fits_its_width(page)

    expect(page.locator("#connection")).to_have_text("Disconnected")
    before = newest(page)

    with training(tmp_path):
        expect(page.locator("#notices")).to_contain_text("has restarted")
        eventually(lambda: newest(page) > before)
        expect(reward).to_contain_text(re.compile(r"policy [\d.]+ \(v"))
        assert int(re.search(r"policy [\d.]+ \(v(\d+)", reward.inner_text())[1]) >= before
