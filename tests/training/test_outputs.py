"""A run's folder, and jobs that stop and run again. An engine in this process serves them, so weights are exact."""

import contextlib
import io
import itertools
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from diffusers import DiffusionPipeline
from peft import PeftModel

from rlserve.algorithms.grpo import Grpo
from rlserve.cli import main
from rlserve.errors import ConfigError, StorageError, UnavailableError
from rlserve.rewards.kinds import pixels
from rlserve.training import checkpoints
from rlserve.training.config import TrainConfig
from rlserve.training.curriculum import Curriculum
from rlserve.training.loop import train
from rlserve.training.ranks import Ranks
from rlserve.training.run import Run
from tests import toys
from tests.training.jobs import job, metrics, settings, weights
from tests.training.local_service import LocalClient, serving_locally

JOB = {"steps": 4, "rollout": {"groups": 1, "n": 2, "steps": 2}, "update": {"minibatches": 2}, "grid": {"images": 1}}


@pytest.fixture(scope="module", autouse=True)
def local_service(sd3):
    with pytest.MonkeyPatch.context() as patch, serving_locally(sd3, patch):
        yield


@pytest.fixture(scope="module")
def config(sd3):
    return job(sd3, **JOB)


@pytest.fixture(scope="module")
def unbroken(config, tmp_path_factory):
    train(config, out := tmp_path_factory.mktemp("unbroken"))
    return out


@pytest.fixture
def finished(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "finished")


def fail(patch, owner, name, call, failure):
    """Raises `failure`, or sends it if it is a signal, before that call of the function."""
    function, calls = getattr(owner, name), itertools.count(1)

    def failing(*args, **kwargs):
        if next(calls) == call:
            if not isinstance(failure, signal.Signals):
                raise failure
            signal.raise_signal(failure)
        return function(*args, **kwargs)

    patch.setattr(owner, name, failing)


def saved_steps(out):
    return list(checkpoints.saved(out / "checkpoints"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "call", "failure"),
    [
        pytest.param("reward", 4, signal.SIGINT, marks=pytest.mark.not_in_ci),
        ("reward", 4, signal.SIGHUP),
        pytest.param("reward", 4, ZeroDivisionError(), marks=pytest.mark.not_in_ci),
        ("service", 4, UnavailableError("no replica")),
        ("update", 8, signal.SIGTERM),  # the step's first minibatch has already changed the weights
    ],
)
def test_a_failure_in_step_4_leaves_step_3(sd3, config, unbroken, tmp_path, capsys, where, call, failure):
    places = {"reward": (pixels, "color"), "service": (LocalClient, "stream"), "update": (Grpo, "loss")}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(settings(sd3, **JOB)))
    out = tmp_path / "out"
    with pytest.MonkeyPatch.context() as patch:
        fail(patch, *places[where], call, failure)
        handler = signal.signal(signal.SIGHUP, lambda *_: pytest.fail("SIGHUP would have ended the process"))
        try:
            assert main(["train", str(tmp_path / "job.yaml"), "--out", str(out)]) != 0
        finally:
            signal.signal(signal.SIGHUP, handler)
    assert saved_steps(out) == [3]
    assert f"Step 3 is saved in {out / 'checkpoints' / 'step-000003'}" in capsys.readouterr().err
    train(config, out)
    assert torch.equal(weights(out), weights(unbroken))
    assert [each["reward"] for each in metrics(out)] == [each["reward"] for each in metrics(unbroken)]


@pytest.mark.slow
def test_a_job_under_nohup_outlives_its_terminal(sd3, tmp_path, monkeypatch):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(settings(sd3, **JOB | {"steps": 1})))
    fail(monkeypatch, pixels, "color", 1, signal.SIGHUP)
    window, terminal = os.openpty()
    os.close(window)
    handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with open(terminal, "wb", buffering=0) as closed, contextlib.redirect_stdout(io.TextIOWrapper(closed)):
        try:
            assert main(["train", str(tmp_path / "job.yaml"), "--out", str(tmp_path / "out")]) == 0
        finally:
            signal.signal(signal.SIGHUP, handler)
    assert (tmp_path / "out" / "result.json").exists()


def test_an_interrupt_during_the_last_save_does_not_lose_it(config, tmp_path, monkeypatch):
    fail(monkeypatch, LocalClient, "stream", 2, UnavailableError("no replica"))
    fail(monkeypatch, checkpoints, "save_file", 1, KeyboardInterrupt())
    with pytest.raises(UnavailableError):
        train(config, tmp_path)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000001"]


def test_a_full_disk_at_the_last_save_does_not_hide_the_first_error(config, tmp_path, monkeypatch, caplog):
    fail(monkeypatch, LocalClient, "stream", 2, UnavailableError("no replica"))
    fail(monkeypatch, checkpoints, "save_file", 1, OSError(28, "No space left on device"))
    with pytest.raises(UnavailableError):
        train(config, tmp_path)
    assert "No space left" in caplog.text and not any((tmp_path / "checkpoints").iterdir())


@pytest.mark.slow
def test_steps_that_a_kill_left_without_a_checkpoint_run_again(config, unbroken, finished):
    (finished / "result.json").unlink()
    (finished / "checkpoints" / "step-000004").rename(finished / "checkpoints" / ".partial")
    train(config, finished)
    assert metrics(finished, "metrics.discarded.jsonl") == metrics(unbroken) and len(metrics(finished)) == 4
    assert [path.name for path in (finished / "checkpoints").iterdir()] == ["step-000004"]


@pytest.mark.slow
@pytest.mark.parametrize("content", ["", '{"steps": 4, "dig'])
def test_a_result_that_was_cut_short_is_finished_by_a_rerun(config, unbroken, finished, content):
    (finished / "result.json").write_text(content)
    (finished / "adapter" / "README.md").write_text("the user's")
    train(config, finished)
    assert (finished / "result.json").read_text() == (unbroken / "result.json").read_text()
    assert (finished / "adapter" / "README.md").exists()


@pytest.mark.slow
def test_no_output_is_overwritten_in_place(config, finished, tmp_path):
    """A hard link keeps the old content of a file that is replaced, and shares that of one that is overwritten."""
    (finished / "result.json").unlink()
    outputs = [finished / "reward.png", finished / "before_after.png", *(finished / "adapter").iterdir()]
    for path in outputs:
        path.write_text("old")
        (tmp_path / path.name).hardlink_to(path)
    train(config, finished)
    for path in outputs:
        assert (tmp_path / path.name).read_bytes() == b"old" != path.read_bytes(), path


@pytest.mark.slow
def test_a_result_appears_whole_or_not_at_all(config, finished, monkeypatch):
    write_bytes = Path.write_bytes

    def fill_the_disk(path, data):
        if "result.json" in path.name:
            write_bytes(path, data[:5])
            raise OSError(28, "No space left on device")
        return write_bytes(path, data)

    (finished / "result.json").unlink()
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(StorageError, match="No space left"):
        train(config, finished)
    assert not list(finished.glob("*result.json*"))


@pytest.mark.slow
def test_diffusers_loads_the_runs_folder_at_full_strength(sd3, unbroken):
    def image(pipeline):
        generator = torch.Generator().manual_seed(0)
        options = {"num_inference_steps": 2, "max_sequence_length": 8, "output_type": "np", "generator": generator}
        return pipeline("a fox", **options).images[0] * 255

    loaded, trained = (DiffusionPipeline.from_pretrained(sd3) for _ in range(2))
    base = image(loaded)
    loaded.load_lora_weights(unbroken)
    PeftModel.from_pretrained(trained.transformer, unbroken / "adapter")
    assert np.abs(image(loaded) - image(trained)).max() < 0.1 and np.abs(image(loaded) - base).max() > 2


@pytest.mark.slow
def test_an_adapter_that_diffusers_cant_load_still_finishes_its_run(tmp_path, monkeypatch, capsys):
    model, out = toys.save("unet", tmp_path / "model"), tmp_path / "out"
    values = {"model": str(model), "reward": "color:red", "steps": 1, "rollout": JOB["rollout"], "grid": JOB["grid"]}
    with serving_locally(model, monkeypatch):
        train(TrainConfig(**values), out)
    assert "No pytorch_lora_weights.safetensors was written" in capsys.readouterr().out
    assert (out / "result.json").exists() and not list(out.glob("*.safetensors"))


def test_a_folder_with_somebody_elses_adapter_is_left_alone(config, tmp_path):
    (tmp_path / "pytorch_lora_weights.safetensors").write_text("somebody's")
    with pytest.raises(ConfigError, match="holds pytorch_lora_weights"):
        train(config, tmp_path)


def reopen(config, out, change=None):
    """Opens the folder after `change` has edited its run.json."""
    saved = json.loads((out / "run.json").read_text())
    (out / "run.json").write_text(json.dumps(change(saved) if change else saved))
    with Run(config, Curriculum(config), out, Ranks()) as run:
        return run


def without(*keys):
    return lambda saved: {key: value for key, value in saved.items() if key not in keys}


def test_run_json_has_a_format(config, finished):
    assert json.loads((finished / "run.json").read_text())["format"] == 1
    assert reopen(config, finished, without("format")).finished
    with pytest.raises(ConfigError, match="has format 2"):
        reopen(config, finished, lambda saved: saved | {"format": 2})


def test_a_run_whose_kl_changes_scale_is_told(sd3, tmp_path, capsys):
    config = job(sd3, rollout={"sampler": "cps"}, update={"kl": 0.1})
    with Run(config, Curriculum(config), tmp_path, Ranks()):
        (tmp_path / "metrics.jsonl").touch()
    reopen(config, tmp_path)
    assert not capsys.readouterr().out
    reopen(config, tmp_path, without("format"))
    assert "update.kl weighs more" in capsys.readouterr().out


def test_a_setting_that_the_folder_predates_may_only_be_at_its_default(sd3, config, finished):
    assert reopen(config, finished, without("seed", "update.clip_range", "lora.init")).finished
    with pytest.raises(ConfigError, match="seed was unset, now 1"):
        reopen(job(sd3, **JOB, seed=1), finished)


def test_dropping_a_section_is_a_change_of_settings(sd3, tmp_path):
    windowed, plain = job(sd3, rollout={"window_schedule": {"kind": "random", "size": 1}}), job(sd3)
    with Run(windowed, Curriculum(windowed), tmp_path, Ranks()):
        (tmp_path / "metrics.jsonl").touch()
    with pytest.raises(ConfigError, match=r"window_schedule\.kind was random"):
        Run(plain, Curriculum(plain), tmp_path, Ranks()).__enter__()
