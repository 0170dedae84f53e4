"""The page and `rlserve status` for one real service, whose reward and worker fail in every way."""

import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect

from rlserve.cli.status import render
from rlserve.errors import RewardError
from rlserve.training.curriculum import Curriculum
from tests.service import QUICK, Reference, eventually, kill, replicas
from tests.serving.page.browsing import fits_its_width
from tests.serving.rewards import steered_reward
from tests.training.jobs import SHIPPED, job

pytestmark = pytest.mark.slow
APP = "troubled"


@pytest.fixture(scope="module")
def folder(sd3, tmp_path_factory):
    folder = tmp_path_factory.mktemp(APP)
    shutil.copytree(sd3, folder / "model")
    shutil.copy(Path(steered_reward.__file__), folder / "reward.py")
    return folder


@pytest.fixture(scope="module")
def client(launch, folder):
    rewards = {"steered": {"spec": f"{folder}/reward.py:Steered", "timeout": 6}}
    with launch(folder / "model", name=APP, rewards=rewards, cpus_per_replica=0) as client:
        yield client


@pytest.fixture
def says(page, client):
    """Waits for a notice on the page, and for the same from `rlserve status`."""

    def says(pattern):
        expect(page.locator("#notices")).to_contain_text(re.compile(pattern), timeout=90_000)
        assert re.search(pattern, render(client.status()))

    page.goto(f"{client.url}/")
    expect(page.locator("#connection")).to_have_text("Live")
    return says


def figure(page, name):
    return page.locator("#figures > div", has=page.get_by_text(name, exact=True)).locator("dd")


def steer(client, log, action, times):
    metadata = [{"do": action, "times": times, "log": str(log)}]
    return client.rollout("a", rewards="steered", metadata=metadata, timeout=300, **QUICK)


def test_a_reward_that_raises(page, client, says, tmp_path):
    with pytest.raises(RewardError):
        steer(client, tmp_path / "log", "raise", 100)
    says("The reward steered is failing: .*out of ink")
    says("A request failed .* the reward steered failed 3 times")
    expect(page.locator("#replicas tr", has_text="steered")).to_contain_text(re.compile("failing.*3 failed calls"))
    expect(figure(page, "Reward replicas ready")).to_have_text("0 of 10 lost, 3 failed calls")
    expect(page.locator("[data-key=rewards]")).to_contain_text("The reward steered is failing.")
    steer(client, tmp_path / "log", "raise", 0)
    expect(figure(page, "Reward replicas ready")).to_contain_text("1 of 1")


def test_held_out_samples_have_a_curve_of_their_own(page, client, says, folder):
    policy = client.publish("policy", Reference(1).model)
    curriculum = Curriculum(job(folder / "model", evaluation={"prompts": str(SHIPPED / "prompts.txt")}))
    requests = {"policy": [curriculum.rollout(0)], "policy, held out": list(curriculum.evaluation())}
    for name, each in requests.items():
        scores = torch.cat([policy.rollout(**options, rewards="steered").rewards["steered"] for options in each])
        reading = f"{name} {scores.double().mean():,.0f} (v1, {len(scores)} samples)"
        expect(page.locator("[data-key='reward steered']")).to_contain_text(reading)


def test_a_reward_that_hangs(page, client, says, tmp_path):
    with ThreadPoolExecutor() as pool:
        rollout = pool.submit(steer, client, tmp_path / "log", "hang", 1)
        expect(page.locator("#notices")).to_contain_text(
            re.compile(r"steered has been in one call for \d+ s; its time")
        )
        says("A replica of the reward steered was lost .* didn't return within 6 s")
        rollout.result()
    expect(figure(page, "Reward replicas ready")).to_contain_text("1 of 11 lost")


def test_a_worker_that_freezes(page, client, says):
    [worker] = replicas(APP, "Worker")
    os.kill(worker["pid"], signal.SIGSTOP)
    try:
        says("A worker replica hasn't answered for")
        expect(figure(page, "Replicas ready")).to_contain_text("0 of 1")
    finally:
        os.kill(worker["pid"], signal.SIGCONT)
    expect(figure(page, "Replicas ready")).to_contain_text("1 of 1")


def test_replicas_that_die_and_cannot_start_again(page, client, says, folder, tmp_path):
    eventually(lambda: [each["state"] for each in client.status()["rewards"][0]["replicas"]] == ["ready"])
    for name in ("model", "reward.py"):
        (folder / name).rename(tmp_path / name)
    kill(APP, "Worker")
    kill(APP, "Reward-steered")
    expect(figure(page, "Replicas ready")).to_contain_text("0 of 11 lost")
    says(r"A worker replica was lost [^:]+: \w+ died")
    says(r"A replica of the reward steered was lost [^:]+: \w+ died")
    says(f"A new worker replica can't start: .*{re.escape(str(folder / 'model'))}")
    says(r"A new replica of the reward steered can't start: .*reward\.py")
    expect(figure(page, "Replicas ready")).to_contain_text("0 of 11 lost")
    expect(figure(page, "Reward replicas ready")).to_contain_text("0 of 1")
    assert "replicas   0 of 1 ready; 1 lost" in render(client.status())
    page.set_viewport_size({"width": 390, "height": 900})
    eventually(lambda: fits_its_width(page))

    for name in ("model", "reward.py"):
        (tmp_path / name).rename(folder / name)
    expect(figure(page, "Replicas ready")).to_contain_text("1 of 11 lost", timeout=90_000)
    expect(page.locator("#notices")).not_to_contain_text("can't start", timeout=90_000)
