"""What the loop does for every algorithm. An engine in this process serves the jobs, so weights are exact."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from PIL import Image
from safetensors.torch import load_file

from rlserve.errors import ConfigError, RewardError, StorageError
from rlserve.lora.formats import read_adapter
from rlserve.rewards.kinds.pixels import color
from rlserve.training import loop
from rlserve.training.loop import train
from tests import toys
from tests.loading import load_denoiser
from tests.tiers import some_in_ci
from tests.training.jobs import (
    EXTRAS,
    SHIPPED,
    SMALL,
    fail_in_update,
    job,
    merged,
    metrics,
    untimed,
    weights,
    write_rows,
)

pytestmark = pytest.mark.usefixtures("clients")


@pytest.fixture
def small(sd3):
    return lambda **changes: job(sd3, **merged(SMALL, changes))


def tensors(folder):
    found = load_file(folder / "adapter_model.safetensors")
    return torch.cat([found[key].flatten() for key in sorted(found)])


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", some_in_ci(EXTRAS, "grpo", "nft"))
def test_a_resumed_run_equals_an_unbroken_one(small, algorithm, tmp_path):
    evaluation = {"prompts": write_rows(tmp_path / "held.jsonl", {"prompt": "a fox"}), "every": 3}
    common = {"steps": 4, "ema": {"decay": 0.5}, "evaluation": evaluation, "update": {"minibatches": 2}}
    config = small(algorithm=algorithm, **merged(common, EXTRAS[algorithm]))
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    train(config, whole)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_in_update(patch, 4)
        train(config, parts)
    averages = ["ema"] if algorithm in ("grpo", "guard", "art") else ["ema", "old"]
    resumed_from = parts / "checkpoints" / "step-000003"
    record = json.loads((resumed_from / "checkpoint.json").read_text())
    assert (record["format"], sorted(record["averages"])) == (4, averages)
    if algorithm in ("nft", "dpo"):
        assert len({record["digest"], *record["averages"].values()}) == 3

    train(config, parts)
    for folder in ("adapter", "ema", *(f"checkpoints/step-000004/{name}" for name in averages)):
        assert torch.equal(tensors(parts / folder), tensors(whole / folder)), folder
    for name in ("metrics.jsonl", "evaluation.jsonl"):
        assert untimed(metrics(parts, name)) == untimed(metrics(whole, name))
    assert [each["step"] for each in metrics(parts, "evaluation.jsonl")] == [0, 3, 4]
    assert (parts / "result.json").read_text() == (whole / "result.json").read_text()
    assert all(each["grad_norm"] > 0 for each in metrics(whole))


@pytest.mark.slow
def test_the_ema_is_published_under_its_own_name_and_checked_on_resuming(small, clients, tmp_path):
    train(small(ema={"decay": 0.75}), tmp_path)
    trained, ema = (
        [each.adapter.branches.buffer.view(torch.float32) for each in clients[-1].published if each.name == name]
        for name in ("policy", "policy-ema")
    )
    torch.testing.assert_close(ema[2], 0.75 * (0.75 * trained[0] + 0.25 * trained[1]) + 0.25 * trained[2])
    assert torch.equal(read_adapter(tmp_path / "ema").branches.buffer.view(torch.float32), ema[2])
    with pytest.raises(ConfigError, match=r"ema\.decay was 0\.75"):
        train(small(steps=3), tmp_path)
    checkpoint = tmp_path / "checkpoints" / "step-000002"
    shutil.copy(checkpoint / "adapter_model.safetensors", checkpoint / "ema")
    with pytest.raises(StorageError, match="damaged"):
        train(small(steps=3, ema={"decay": 0.75}), tmp_path)


@pytest.mark.slow
def test_a_run_without_averages_writes_the_newest_format_and_cant_gain_one(small, tmp_path):
    train(small(steps=1), tmp_path)
    assert json.loads((tmp_path / "checkpoints" / "step-000001" / "checkpoint.json").read_text())["format"] == 4
    for changes in ({"ema": {}}, {"algorithm": "guard"}, {"reward": {"red": "color:red"}}):
        with pytest.raises(ConfigError, match="other settings"):
            train(small(**changes), tmp_path)


@pytest.mark.slow
def test_nft_samples_from_its_old_adapter_and_evaluates_the_trained_one(small, clients, tmp_path):
    evaluation = {"prompts": write_rows(tmp_path / "held.jsonl", {"prompt": "a fox"}), "every": 1}
    config = small(algorithm="nft", nft={"decay_rate": 0.5}, evaluation=evaluation, checkpoint={"every": 1})
    train(config, out := tmp_path / "out")
    first = json.loads((out / "checkpoints" / "step-000001" / "checkpoint.json").read_text())
    samplers = [
        policy for policy, options in clients[-1].requests if "seeds" in options and not options.get("held_out")
    ]
    assert samplers[1].digest == first["averages"]["old"] != first["digest"]
    assert metrics(out, "evaluation.jsonl")[1]["digest"] == first["digest"]
    last = clients[-1].published[-1]
    assert (last.name, last.digest) == ("policy", read_adapter(out / "adapter").digest)


def scripted(images, prompts):
    """The next of `scripted.values` for the held-out prompt."""
    return [next(scripted.values)] * len(prompts) if prompts[0] == "held out" else color(images, prompts, 0)


@pytest.mark.slow
def test_the_best_checkpoint_outlives_later_ones_and_a_restart(small, tmp_path):
    evaluation = {"prompts": write_rows(tmp_path / "held.jsonl", {"prompt": "held out"}), "every": 1, "n": 2}
    options = {"reward": f"{__name__}:scripted", "evaluation": evaluation, "checkpoint": {"every": 1, "keep": 1}}
    scripted.values = iter([0.25, 0.75, 0.5, 0.625])
    for steps in (2, 3):
        train(small(steps=steps, **options), out := tmp_path / "out")
    records = metrics(out, "evaluation.jsonl")
    assert [(each["step"], each["reward"]) for each in records] == [(0, 0.25), (1, 0.75), (2, 0.5), (3, 0.625)]
    [best] = (out / "best").iterdir()
    assert best == out / json.loads((out / "result.json").read_text())["best"]
    assert read_adapter(best).digest == records[1]["digest"]
    with Image.open(out / "evaluation" / "step-000003.png") as sheet:
        sheet.verify()


@pytest.mark.slow
def test_a_job_that_failed_in_its_first_step_may_change_and_is_evaluated_again(small, tmp_path):
    evaluation = {"prompts": write_rows(tmp_path / "held.jsonl", {"prompt": "held out"})}
    options = {"steps": 1, "reward": f"{__name__}:scripted", "evaluation": evaluation}
    scripted.values = iter([1.0, 0.25, 0.5])
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_in_update(patch, 1)
        train(small(**options), out := tmp_path / "out")
    train(small(**options, seed=1), out)
    assert [each["reward"] for each in metrics(out, "evaluation.jsonl")] == [0.25, 0.5]
    assert [path.name for path in (out / "best").iterdir()] == ["step-000001"]


def from_row(images, prompts, metadata):
    assert [row["animal"] for row in metadata] == [prompt.split()[-1] for prompt in prompts]
    images.zero_()  # which must not reach the next reward
    return [row["value"] for row in metadata]


@pytest.mark.slow
def test_weighted_rewards_get_their_rows_and_are_logged_apart(small, clients, tmp_path):
    rows = [
        {"prompt": "a fox", "animal": "fox", "value": 1, "negative_prompt": "blurry"},
        {"prompt": "an owl", "animal": "owl", "value": 4},
    ]
    reward = {"row": {"spec": f"{__name__}:from_row", "weight": 0.5}, "red": "color:red"}
    prompts = write_rows(tmp_path / "rows.jsonl", *rows)
    rollout = {"negative_prompt": "dull", "guidance_scale": 2}
    train(small(steps=1, reward=reward, prompts=prompts, rollout=rollout), tmp_path / "out")
    [record] = metrics(tmp_path / "out")
    assert record["rewards"]["row"] == 2.5 and record["rewards"]["red"] != 0
    assert record["reward"] == pytest.approx(1.25 + record["rewards"]["red"])
    assert record["reward_seconds"] > 0 and record["rollout_seconds"] > 0
    _, asked = clients[-1].requests[0]
    assert dict(zip(asked["prompts"], asked["negative_prompt"], strict=True)) == {"a fox": "blurry", "an owl": "dull"}

    write_rows(tmp_path / "rows.jsonl", rows[0], rows[1] | {"value": 5})
    with pytest.raises(ConfigError, match=r"prompts\.columns was"):
        train(small(steps=2, reward=reward, prompts=prompts, rollout=rollout), tmp_path / "out")


@pytest.mark.slow
def test_a_run_that_began_without_its_rows_negatives_goes_on_without_them(small, clients, tmp_path):
    prompts = write_rows(tmp_path / "rows.jsonl", {"prompt": "a fox"})
    train(small(steps=1, prompts=prompts), out := tmp_path / "out")
    saved = json.loads((out / "run.json").read_text())
    del saved["prompts.columns"], saved["prompts.negative_prompts"]
    (out / "run.json").write_text(json.dumps(saved))
    write_rows(tmp_path / "rows.jsonl", {"prompt": "a fox", "negative_prompt": "dull"})
    train(small(steps=2, prompts=prompts), out)
    assert {asked["negative_prompt"] for _, asked in clients[-1].requests} == {None}


def test_metadata_too_large_for_a_served_reward_is_refused_before_the_first_step(small, tmp_path):
    prompts = write_rows(tmp_path / "rows.jsonl", {"prompt": "a fox"}, {"prompt": "an owl", "photo": "x" * 70_000})
    with pytest.raises(ConfigError, match=r"the other columns of 'an owl'.*limit"):
        train(small(prompts=prompts, reward={"taste": {"spec": "color:red", "replicas": 1}}), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_dpo_pairs_the_best_and_the_worst_however_large_the_weights(small, tmp_path, monkeypatch):
    seen = []
    update = loop.update
    monkeypatch.setattr(loop, "update", lambda *args: seen.append(args[3]) or update(*args))
    reward = {"red": {"spec": "color:red", "weight": 1000}}
    options = {"update": {"normalize_rewards": "separately"}, "rollout": {"same_noise": False}}
    train(small(steps=1, algorithm="dpo", reward=reward, **options), tmp_path)
    assert all(len(set(group.tolist())) == len(group) for group in seen[0])


@pytest.mark.slow
def test_a_job_starts_from_an_existing_adapter(sd3, small, clients, tmp_path):
    toys.add_lora(load_denoiser(str(sd3), torch.float32)).save_pretrained(start := tmp_path / "start")
    values = small(steps=1).model_dump(exclude_unset=True) | {"lora": {"start_from": start}}
    config = type(small())(**values)
    train(config, out := tmp_path / "out")
    digest = read_adapter(start).digest
    assert clients[-1].published[0].digest == digest != read_adapter(out / "adapter").digest
    assert clients[-1].requests[-2][0].digest == digest  # the images from before
    PeftModel.from_pretrained(load_denoiser(str(sd3), torch.float32), out / "adapter")
    train(config.model_copy(update={"steps": 2}), out)
    shutil.copy(out / "adapter" / "adapter_model.safetensors", start)
    with pytest.raises(ConfigError, match=r"lora\.start_from was"):
        train(config.model_copy(update={"steps": 3}), out)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["grpo", "nft"])
def test_the_service_sleeps_during_each_update_only(small, clients, algorithm, tmp_path, monkeypatch):
    update, states = loop.update, []
    monkeypatch.setattr(loop, "update", lambda *args: states.append(clients[-1].asleep) or update(*args))
    train(small(algorithm=algorithm, sleep=True), tmp_path / "forced")
    train(small(algorithm=algorithm), tmp_path / "on the cpu")
    assert states == [True, True, False, False]
    assert torch.equal(weights(tmp_path / "forced"), weights(tmp_path / "on the cpu"))


def test_a_failed_update_wakes_a_service_that_is_not_the_jobs_own(small, clients, tmp_path, monkeypatch):
    fail_in_update(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt):
        train(small(sleep=True, connect="auto"), tmp_path)
    assert not clients[-1].asleep


@pytest.mark.slow
def test_no_output_holds_a_rewards_password(small, tmp_path, monkeypatch, capsys):
    def refuse(*_, **__):
        raise RewardError("no answer")

    monkeypatch.setattr("rlserve.rewards.kinds.scorer.UniRlScorer.__call__", refuse)
    url = "http://user:hunter2@127.0.0.1:1/score?key=hunter2"
    for number, reward in enumerate([url, {"remote": {"spec": url, "weight": 2}}]):
        with pytest.raises(RewardError) as caught:
            train(small(reward=reward), out := tmp_path / str(number))
        saved = (out / "run.json").read_text()
        assert "127.0.0.1:1/score" in saved and "hunter2" not in saved + str(caught.value) + capsys.readouterr().out


@pytest.mark.slow
def test_tensorboard_gets_the_metrics_the_evaluations_and_the_samples(small, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    evaluation = {"prompts": write_rows(tmp_path / "held.jsonl", {"prompt": "a fox"})}
    train(small(trackers=["tensorboard"], reward={"red": "color:red"}, evaluation=evaluation), out := tmp_path / "out")
    logged = events.EventAccumulator(str(out / "tensorboard")).Reload()
    for tag, name in (("train/rewards.red", "metrics.jsonl"), ("evaluation/reward", "evaluation.jsonl")):
        expected = {each["step"]: each["reward"] for each in metrics(out, name)}
        assert {each.step: each.value for each in logged.Scalars(tag)} == pytest.approx(expected)
    assert [each.step for each in logged.Images("evaluation/samples")] == [0, 2]


@pytest.mark.slow
def test_wandb_gets_the_same_offline(small, tmp_path, monkeypatch):
    quiet = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "CONSOLE": "off"}
    folders = dict.fromkeys(("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), str(tmp_path))
    for name, value in (quiet | folders).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setattr("sys.argv", ["rlserve", "train", "job.yaml", "service.api_key=hunter2"])
    wandb = pytest.importorskip("wandb")
    evaluation = {"prompts": str(SHIPPED / "prompts.txt")}
    try:
        train(small(trackers=["wandb"], evaluation=evaluation), out := tmp_path / "out")
    finally:
        wandb.teardown()
    [run] = (out / "wandb").glob("offline-run-*")
    logged = next(run.glob("*.wandb")).read_bytes()
    for name in ("metrics.jsonl", "evaluation.jsonl"):
        assert all(repr(each["reward"]).encode() in logged for each in metrics(out, name))
    assert len(list(run.rglob("*.png"))) == 2
    assert not any(b"hunter2" in path.read_bytes() for path in run.rglob("*") if path.is_file())
