"""Whole jobs on the shared service."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from PIL import Image

from rlserve.errors import ConfigError, ConflictError
from rlserve.lora.formats import read_adapter
from rlserve.protocol.replies import PHASES
from rlserve.rewards.kinds.pixels import color
from rlserve.training.curriculum import Curriculum
from rlserve.training.loop import train
from rlserve.training.ranks import Ranks
from rlserve.training.run import Run
from rlserve.training.service import open_service
from tests import toys
from tests.loading import load_denoiser
from tests.training.jobs import job, metrics, weights


def hooked(images, prompts):
    """A reward that lets a test act in the middle of a job."""
    hooked.action()
    return color(images, prompts, 0)


HOOKED = f"{__name__}:hooked"


@pytest.mark.slow
def test_a_small_sd3_learns_a_reward(service, sd3, name, tmp_path, capsys):
    steps = 10
    quick = {"lora": {"targets": ["norm_out.linear", "proj_out"]}, "update": {"learning_rate": 0.03}}
    config = job(sd3, connect="auto", name=name, steps=steps, rollout={"n": 8}, **quick)
    train(config, tmp_path)
    records, result = metrics(tmp_path), json.loads((tmp_path / "result.json").read_text())
    assert [each["step"] for each in records] == [each["version"] for each in records] == list(range(1, steps + 1))
    assert max(each["log_prob_gap"] for each in records) <= 1e-5
    assert records[-1]["reward"] > records[0]["reward"] + 0.05, records
    assert result["reward_after"] > result["reward_before"] + 0.05
    trained = PeftModel.from_pretrained(load_denoiser(str(sd3), torch.float32), tmp_path / "adapter")
    assert read_adapter(trained).digest == service.policy(name).digest == result["digest"]
    for picture in ("reward.png", "before_after.png"):
        with Image.open(tmp_path / picture) as image:
            image.verify()
    said = capsys.readouterr().out
    assert f"Live page  {service.url}/" in said and "0:00:00 left" in said
    assert all(each["phase_seconds"].keys() == set(PHASES) and each["phase_seconds"]["denoise"] > 0 for each in records)


@pytest.mark.slow
def test_a_job_trains_on_top_of_a_frozen_adapter_and_resumes(service, sd3, name, tmp_path, caplog):
    toys.add_lora(load_denoiser(str(sd3), torch.float32)).save_pretrained(under := tmp_path / "under")
    options = {"connect": service.url, "name": name, "lora": {"under": str(under)}, "update": {"kl": 0.1}, "ema": {}}
    for steps in (1, 2):
        train(job(sd3, steps=steps, **options), out := tmp_path / "out")
    first, second = metrics(out)
    assert max(first["log_prob_gap"], second["log_prob_gap"]) <= 1e-5 and "differ" not in caplog.text
    assert first["kl"] == 0 < second["kl"]  # the reference has the frozen adapter too
    assert service.policy(f"{name}-under").digest == read_adapter(under).digest
    assert service.policy(name).digest == read_adapter(out / "adapter").digest
    shutil.rmtree(under)
    toys.add_lora(load_denoiser(str(sd3), torch.float32), seed=1).save_pretrained(under)
    with pytest.raises(ConfigError, match=r"lora\.under was"):
        train(job(sd3, steps=3, **options), out)


@pytest.mark.slow
def test_an_interrupted_job_resumes_to_the_same_weights(service, sd3, name, tmp_path, capsys):
    options = {"connect": service.url, "name": name, "reward": HOOKED, "checkpoint": {"every": 2}}
    config, whole, parts = job(sd3, steps=4, **options), tmp_path / "whole", tmp_path / "parts"
    hooked.action = lambda: None
    train(config, whole)

    def interrupt():
        if (parts / "metrics.jsonl").exists() and len(metrics(parts)) == 3:
            raise KeyboardInterrupt

    hooked.action = interrupt
    with pytest.raises(KeyboardInterrupt):
        train(config, parts)
    hooked.action = lambda: None
    train(config, parts)
    assert f"Resuming from {parts / 'checkpoints' / 'step-000003'}" in capsys.readouterr().out
    assert [each["step"] for each in metrics(parts)] == [1, 2, 3, 4]
    assert not (parts / "metrics.discarded.jsonl").exists()
    # A replica's batches form as requests arrive, which changes the rounding. One step moves a weight by 1e-2.
    torch.testing.assert_close(weights(parts), weights(whole), rtol=0, atol=1e-3)

    before = {path: path.read_bytes() for path in parts.rglob("*.*")}
    train(config, parts)
    assert "has finished" in capsys.readouterr().out
    with pytest.raises(ConfigError, match="seed was 0, now 1"):
        train(job(sd3, steps=5, seed=1, **options), parts)
    with pytest.raises(ConfigError, match="at step 4"):
        train(job(sd3, steps=3, **options), parts)
    assert before == {path: path.read_bytes() for path in parts.rglob("*.*")}
    train(job(sd3, steps=5, **options), parts)
    assert [each["step"] for each in metrics(parts)] == [1, 2, 3, 4, 5]


def test_a_later_rank_is_the_same_caller_as_the_first(service, sd3, monkeypatch):
    def on_first(work):
        with monkeypatch.context() as first_rank:
            first_rank.setenv("RLSERVE_CALLER", "the-first-rank")
            return work()

    with open_service(job(sd3, connect=service.url), SimpleNamespace(on_first=on_first)) as client:
        assert client._connection.caller == "the-first-rank"


@pytest.mark.slow
def test_sampling_ahead_stays_within_the_bound(service, sd3, name, tmp_path):
    train(job(sd3, connect="auto", name=name, steps=4, rollout={"staleness": 1}), tmp_path)
    assert [(each["version"], each["staleness"]) for each in metrics(tmp_path)] == [(1, 0), (1, 1), (2, 1), (3, 1)]


def test_another_publisher_on_the_name_stops_the_job(service, sd3, name, tmp_path):
    hooked.action = lambda: service.publish(name, toys.add_lora(load_denoiser(str(sd3), torch.float32)))
    with pytest.raises(ConflictError):
        train(job(sd3, connect="auto", name=name, reward=HOOKED, rollout={"groups": 1}), tmp_path)


def test_a_service_of_another_dtype_stops_the_job(service, sd3, name, tmp_path):
    with pytest.raises(ConfigError, match="service's dtype is float32"):
        train(job(sd3, connect="auto", name=name, dtype="bfloat16"), tmp_path)


@pytest.mark.slow
def test_a_folder_that_is_in_use_or_holds_other_results_is_left_alone(sd3, tmp_path):
    config = job(sd3)
    opening = (config, Curriculum(config), tmp_path, Ranks())
    with Run(*opening), pytest.raises(ConfigError, match="another run is writing"):
        Run(*opening).__enter__()
    (tmp_path / "run.json").unlink()
    (tmp_path / "metrics.jsonl").write_text("somebody's")
    with pytest.raises(ConfigError, match=r"holds metrics\.jsonl"):
        Run(*opening).__enter__()
    assert (tmp_path / "metrics.jsonl").read_text() == "somebody's"
