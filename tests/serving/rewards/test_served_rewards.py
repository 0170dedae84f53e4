"""Rewards as Serve deployments. The rules of batching and retrying are in test_reward_rules.py."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import torch
from PIL import Image
from pydantic import TypeAdapter

import rlserve
from rlserve.cli import main
from rlserve.errors import AsleepError, ConfigError, DeadlineError, InvalidRequestError, NotFoundError, RewardError
from rlserve.protocol import replies
from tests.rewards.servers import scoring, serving
from tests.service import QUICK, Reference, eventually, inside_worker, kill
from tests.serving.rewards.steered_reward import expected

pytestmark = pytest.mark.slow
APP = "rewarded"
PROMPTS = ["a", "bb", "a"]
ROWS = [{"offset": 10}, {}, {"offset": 20}]
NOISE = torch.randint(256, (5, 3, 64, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def served(launch, sd3):
    rewards = {"steered": {"spec": "steered_reward:Steered", "batch_size": 3, "timeout": 8}, "red": "color:red"}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(Path(__file__).parent)
        patch.setenv("HF_TOKEN", "hf_set_after_the_cluster_started")
        client = launch(sd3, name=APP, rewards=rewards, max_body_bytes=50_000, cpus_per_replica=0)
    with client:
        yield client


@pytest.fixture(params=["ray", "http"])
def client(request, served):
    if request.param == "ray":
        yield served
    else:
        with rlserve.connect(served.url) as client:
            yield client


def check(batch):
    rows = batch.prompt_index.tolist()
    wanted = expected(batch.images, [batch.prompts[p] for p in rows], [batch.metadata[p] for p in rows])
    assert batch.rewards["steered"].dtype == torch.float32 and torch.equal(batch.rewards["steered"], wanted.float())


def steer(tmp_path, do, times):
    return {"do": do, "times": times, "log": str(tmp_path / "log")}


def rollout(client, row, **options):
    return client.rollout("a", n=2, metadata=[row], rewards=["steered"], **QUICK, **options)


def replicas(client):
    return next(each["replicas"] for each in client.status()["rewards"] if each["name"] == "steered")


def test_served_scores_are_the_function_of_the_returned_images(client, name):
    policy = client.publish(name, Reference(1).model)
    asked = {"n": 4, "seed": 0, "metadata": ROWS, "rewards": ["steered", "red"], **QUICK}
    check(batch := policy.rollout(PROMPTS, **asked))
    channels = batch.images.float().mean(dim=(2, 3)) / 255
    torch.testing.assert_close(batch.rewards["red"], channels[:, 0] - channels[:, 1:].mean(dim=1))
    groups = list(policy.stream(PROMPTS, **asked))
    assert sorted(group.positions[0] for group in groups) == [0, 1, 2]
    for group in groups:
        check(group)
    bare = policy.rollout(PROMPTS, images=False, **asked)
    assert bare.images is None
    torch.testing.assert_close(bare.rewards, batch.rewards, atol=0.05, rtol=0)


def test_a_draft_of_a_stack_has_the_full_rollouts_steps_and_the_rewards_of_its_own_images(client, name):
    stack = [client.publish(f"{name}-{seed}", Reference(seed).model) for seed in (1, 2)]
    asked = QUICK | {"lora": stack, "steps": 3, "window": [0], "branches": [2], "seed": 0, "rewards": ["steered"]}
    full, [draft] = client.rollout("a", **asked), client.stream("a", draft=True, **asked)
    check(draft)
    torch.testing.assert_close(draft.states, full.states, rtol=0, atol=1e-4)
    assert draft.settings.draft and (draft.final_latents - full.final_latents).abs().max() > 1e-2
    assert client.status()["draft"] == {"stride": 2, "guided_steps": None}


def test_the_launchers_hub_token_reaches_replicas_on_a_cluster_that_it_joined(served):
    assert inside_worker(APP, lambda _: os.environ.get("HF_TOKEN")) == "hf_set_after_the_cluster_started"


def test_any_images_are_scored_in_order_though_they_exceed_one_body(client):
    prompts, rows = ["a" * i for i in range(5)], [{"offset": 7 * i} for i in range(5)]
    assert torch.equal(client.reward("steered", NOISE, prompts, rows), expected(NOISE, prompts, rows).float())
    mixed = [Image.new("L", (3, 5), 9), NOISE[0], Image.new("RGBA", (3, 5), (0, 0, 0, 0))]
    assert client.reward("steered", mixed, [""] * 3).tolist() == [9, NOISE[0].double().mean().float(), 255]
    for unknown in ("blue", "color:blue", "../sleep"):
        with pytest.raises(NotFoundError):
            client.reward(unknown, NOISE[:1], ["a"])


@pytest.mark.parametrize(
    ("do", "cause"),
    [
        ("raise", "out of ink"),
        ("nan", "NaN"),
        pytest.param("hang", "didn't return within 8 s", marks=[pytest.mark.slow, pytest.mark.not_in_ci]),
        pytest.param("die", "lost the Reward-steered replica", marks=[pytest.mark.slow, pytest.mark.not_in_ci]),
    ],
)
def test_a_reward_that_always_fails_fails_the_request_by_name(served, tmp_path, do, cause):
    with pytest.raises(RewardError, match=f"reward steered failed 3 times.*{cause}"):
        rollout(served, steer(tmp_path, do, 99))
    assert (tmp_path / "log").read_text() == "xxx"
    check(rollout(served, {}))


@pytest.mark.parametrize("do", ["raise", "nan", *(pytest.param(do, marks=pytest.mark.slow) for do in ("hang", "die"))])
def test_a_reward_that_fails_once_is_retried(served, tmp_path, do):
    check(rollout(served, steer(tmp_path, do, 1)))
    assert (tmp_path / "log").read_text() == "xx"


def test_a_declined_image_is_nan_only_in_a_rollout_that_allows_it(client, tmp_path, name):
    rows = [steer(tmp_path, "decline", 99), {}]
    with pytest.raises(RewardError, match=r"reward steered.*returned None"):
        rollout(client, rows[0])
    asked = {"n": 2, "metadata": rows, "rewards": ["steered"], "allow_unscored": True, **QUICK}
    batch = client.rollout(["a", "b"], **asked)
    assert batch.rewards["steered"].isnan().tolist() == [True, True, False, False]
    check(batch[2:])
    groups = client.publish(name, Reference(1).model).stream(["a", "b"], **asked)
    assert {group.prompts[0]: group.rewards["steered"].isnan().all() for group in groups} == {"a": True, "b": False}


@pytest.mark.not_in_ci
def test_a_scoring_servers_key_reaches_its_replica_on_a_joined_cluster(launch, sd3, monkeypatch):
    monkeypatch.setenv("SCORER_KEY", "set after the cluster started")
    with serving() as server:
        server.answer = scoring
        rewards = {"remote": f"{server.url}#key_env=SCORER_KEY"}
        with launch(sd3, rewards=rewards, cpus_per_replica=0) as client:
            assert client.reward("remote", NOISE[:1], ["a"]).tolist() == [255]
    assert {key for _, key, _ in server.requests} == {"Bearer set after the cluster started"}


@pytest.mark.not_in_ci
def test_a_frozen_replica_is_left_before_serve_replaces_it(launch, sd3):
    rewards = {"red": {"spec": "color:red", "replicas": 2, "timeout": 5}}
    with launch(sd3, name="frozen-reward", rewards=rewards, cpus_per_replica=0) as client:
        wanted = client.reward("red", NOISE[:1], ["a"])
        frozen = client.status()["rewards"][0]["replicas"][0]["pid"]
        os.kill(frozen, signal.SIGSTOP)
        try:
            for _ in range(12):  # Serve's three health checks take 90 s, so it can't be what meets these deadlines
                assert torch.equal(client.reward("red", NOISE[:1], ["a"], timeout=40), wanted)
                assert client.rollout("a", rewards=["red"], timeout=40, **QUICK).rewards["red"].isfinite().all()
        finally:
            os.kill(frozen, signal.SIGCONT)


def test_bad_input_is_not_retried(client, tmp_path):
    with pytest.raises(InvalidRequestError, match=r"steered.*metadata lacks 'absent'"):
        rollout(client, steer(tmp_path, "lack", 99))
    assert (tmp_path / "log").read_text() == "x"


def test_a_deadline_names_the_reward_and_a_sleep_waits_for_scoring(served, tmp_path):
    row = steer(tmp_path, "hang", 1)
    with ThreadPoolExecutor(1) as pool:
        scoring = pool.submit(served.reward, "steered", NOISE[:1], ["a"], [row])
        eventually((tmp_path / "log").exists)
        with pytest.raises(DeadlineError, match="reward steered"):
            rollout(served, row, timeout=1)
        with pytest.raises(DeadlineError, match="stays awake"):
            served.sleep(timeout=0.5)
        (tmp_path / "log.go").touch()
        assert torch.equal(scoring.result(), expected(NOISE[:1], ["a"], [row]).float())
    check(rollout(served, {}))
    assert (tmp_path / "log").read_text() == "x"  # the abandoned rollout's images never reached the reward


def test_rewards_sleep_and_wake_with_the_rest(client):
    def moves():
        return client.reward("steered", NOISE[:1], ["a"], [{"moves": 1}]).item()

    before = moves()
    client.sleep()
    try:
        assert [each["state"] for each in replicas(client)] == ["asleep"]
        with pytest.raises(AsleepError):
            moves()
    finally:
        client.wake()
    assert [each["state"] for each in replicas(client)] == ["ready"]
    assert moves() == before + 2


def test_status_and_metrics_show_the_rewards(served, capsys):
    served.reward("red", NOISE[:2], ["a", "b"])
    eventually(lambda: served.status()["rewards"][1]["replicas"][0]["counts"]["images"] >= 2)
    status = served.status()
    assert TypeAdapter(replies.Status).validate_python(status) == status
    [steered], [red] = (reward["replicas"] for reward in status["rewards"])
    assert steered["digest"] and red["digest"] is None
    assert main(["status", "--url", served.url]) == 0
    row = capsys.readouterr().out.splitlines()[-1].split()
    assert row[:4] + row[-1:] == ["red", "0", "ready", "cpu", "color:red"]
    images = status["rewards"][1]["replicas"][0]["counts"]["images"]
    text = httpx.get(f"{served.url}/metrics", timeout=60, trust_env=False).text
    assert f'rlserve_reward_images_total{{application="{APP}",rank="0",reward="red"}} {images}.0' in text


def test_a_rewards_gpus_are_counted(launch, sd3):
    with pytest.raises(ConfigError, match="the rewards' replicas need 2 more, and the cluster has 0 free"):
        launch(sd3, rewards={"red": {"spec": "color:red", "gpus": 1, "replicas": 2}})


@pytest.mark.not_in_ci
def test_a_replica_that_starts_during_a_sleep_loads_on_waking(served):
    served.sleep()
    try:
        dead = kill(APP, "Reward-steered")
        eventually(lambda: [(each["state"], each["pid"] == dead) for each in replicas(served)] == [("asleep", False)])
    finally:
        served.wake()
    assert served.reward("steered", NOISE[:1], ["a"], [{"moves": 1}]).item() == 1


def test_killing_a_reward_replica_under_load_loses_and_misaligns_no_score(served):
    stop, batches = threading.Event(), []

    def load():
        while not stop.is_set():
            batches.append(served.rollout(PROMPTS, n=2, metadata=ROWS, rewards=["steered"], **QUICK))

    def wait_for_more():
        target = len(batches) + 6
        eventually(lambda: len(batches) >= target or any(each.done() for each in callers), 200)

    with ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(load) for _ in range(3)]
        try:
            wait_for_more()
            kill(APP, "Reward-steered")
            wait_for_more()
        finally:
            stop.set()
    assert [each.exception() for each in callers] == [None] * 3
    for batch in batches:
        check(batch)


@pytest.mark.not_in_ci
def test_a_reward_that_cannot_load_fails_the_start_by_name(launch, sd3):
    with pytest.raises(ConfigError, match="Reward-lost failed to start: can't load the reward no_such_module:score"):
        launch(sd3, rewards={"lost": "no_such_module:score"})
