"""The rewards in examples/rewards, the evaluation's own reward, and refilling."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlserve.errors import ConfigError
from rlserve.training import loop
from rlserve.training.config import load_config
from rlserve.training.curriculum import Curriculum
from rlserve.training.rollouts import RewardMix
from tests import toys
from tests.toys.case import picture
from tests.training import several
from tests.training.jobs import SHAPES, job, metrics, weights, write_rows
from tests.training.local_service import serving_locally

SMALL = ["rollout.groups=2", "rollout.n=3", "rollout.steps=2", "grid.images=2", "steps=2"]
# Added to the copy of an example, to record what its reward is called with.
RECORDING = """

def recorded(images, prompts, input_images):
    import json
    with open(__file__ + ".calls", "a") as file:
        print(json.dumps([prompts, [[each.size for each in own] for own in input_images]]), file=file)
    return brighter(images, prompts, input_images) if "brighter" in globals() else win_rate(images, prompts)
"""


@pytest.fixture(scope="module")
def two_ranks():
    with several.RankPool(2) as pool:
        yield pool


@pytest.fixture(params=["pairwise", pytest.param("edit", marks=pytest.mark.not_in_ci)])
def example(request, tmp_path):
    """The example's name, its config in a folder of the user's, and overrides that make it small."""
    folder, name = shutil.copytree(SHAPES.parent / "rewards", tmp_path / "mine" / "rewards"), request.param
    with open(folder / f"{name}.py", "a") as file:
        file.write(RECORDING)
    if name == "pairwise":
        (folder.parent / "shapes").symlink_to(SHAPES)
        return name, folder / "pairwise.yaml", [*SMALL, "reward.wins.spec=pairwise.py:recorded"]
    picture(0, 16, 16).save(folder / "a.png")
    picture(1, 8, 24).save(folder / "b.png")
    write_rows(folder / "edit.jsonl", {"prompt": "a", "image": "a.png"}, {"prompt": "b", "image": "b.png"})
    toy = [f"model={toys.save('kontext', tmp_path / 'kontext')}", "rollout.height=16", "rollout.width=16"]
    toy += ["rollout.max_sequence_length=8", "lora.rank=4", "dtype=float32", "reward.bright=edit.py:recorded"]
    return name, folder / "edit.yaml", [*SMALL, *toy]


def assert_right_calls(name, file, out):
    calls = [json.loads(line) for line in file.with_suffix(".py.calls").read_text().splitlines()]
    assert [each["step"] for each in metrics(out)] == [1, 2] and all(each["grad_norm"] > 0 for each in metrics(out))
    if name == "pairwise":
        assert all(prompts == prompts[:1] * 3 for prompts, _ in calls)
        assert all(each["reward"] == pytest.approx(0.5) and "wins/redness" in each["outputs"] for each in metrics(out))
        assert all(abs(each["reward"]) < 0.4 for each in metrics(out, "evaluation.jsonl"))
        assert json.loads((out / "result.json").read_text())["reward_after"] is None
    else:
        sizes = {"a": [[16, 16]], "b": [[24, 8]]}
        assert all(inputs == [sizes[prompt] for prompt in prompts] for prompts, inputs in calls)
        for each in metrics(out):
            assert each["reward"] == pytest.approx(each["outputs"]["bright/gain"] - each["outputs"]["bright/damage"])


def assert_same_run(found, expected):
    for ours, theirs in zip(metrics(found), metrics(expected), strict=True):
        assert ours["outputs"] == pytest.approx(theirs["outputs"], abs=1e-4)
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-3)
        assert ours.get("refilled") == theirs.get("refilled")


@pytest.mark.slow
def test_an_example_resumed_on_two_ranks_learns_what_one_rank_does(example, two_ranks, tmp_path):
    name, file, overrides = example
    several.train(load_config(file, overrides), tmp_path / "one")
    for steps in (1, 2):
        two_ranks.run(several.train, load_config(file, [*overrides, f"steps={steps}"]), tmp_path / "two")
    assert_same_run(tmp_path / "two", tmp_path / "one")
    assert_right_calls(name, file, tmp_path / "two")


@pytest.mark.own_ray
@pytest.mark.slow
@pytest.mark.not_in_ci
def test_the_command_runs_an_example_on_two_ranks_and_resumes_with_the_reward_served(example, tmp_path):
    name, file, overrides = example
    served = {  # a batch_size below the size of a group, and more replicas than a rank has groups
        "pairwise": {"reward.wins.batch_size": 2, "service.replicas": 2},
        "edit": {"reward.bright": "{spec: 'edit.py:recorded', replicas: 1}"},
    }
    chosen = dict(each.split("=") for each in overrides) | {"ranks": 2, "service.replicas": 1}
    chosen |= {"service.dashboard": False, "service.deterministic": True}
    for more in ({"steps": 1}, served[name]):
        words = ["train", str(file), "--out", str(tmp_path / "two"), *(f"{k}={v}" for k, v in (chosen | more).items())]
        subprocess.run([sys.executable, "-m", "rlserve", *words], check=True, timeout=600)
    assert_right_calls(name, file, tmp_path / "two")
    several.train(load_config(file, overrides), tmp_path / "one")
    assert_same_run(tmp_path / "two", tmp_path / "one")


def by_row(images, prompts, metadata):
    """Only some rows' samples differ in their reward."""
    varied = [float(row["varied"]) for row in metadata]
    return {"reward": images[:, 0].double().mean(dim=(1, 2)) * torch.tensor(varied), "varied": varied}


def held_out_only(images, prompts, metadata):
    return [row["score"] for row in metadata]


def refilling(model, folder, **changes):
    rows = write_rows(folder / "rows.jsonl", *({"prompt": f"fox {i}", "varied": i % 3 == 0} for i in range(12)))
    rollout = {"groups": 4, "n": 2, "steps": 2, "refill": 2} | changes.pop("rollout", {})
    return job(model, reward=f"{__name__}:by_row", prompts=rows, rollout=rollout, grid={"images": 1}, **changes)


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(1, 4), st.integers(0, 20))
def test_refills_draw_new_prompts_and_seeds_whatever_else_is_drawn(seed, groups, step):
    config = job("model", seed=seed, rollout={"groups": groups, "refill": 3})
    rounds = [Curriculum(config).rollout(step, range(groups), refill) for refill in range(4)]
    assert rounds[0] == Curriculum(job("model", seed=seed, rollout={"groups": groups})).rollout(step)
    later = [prompt for each in rounds[1:] for prompt in each["prompts"]]
    assert len(set(later)) == len(later) and set(later).isdisjoint(rounds[0]["prompts"])
    assert len({seed for each in rounds for seed in each["seeds"]}) == 4 * groups * 4
    last = Curriculum(config).rollout(step, [groups - 1], 2)
    assert (last["prompts"], last["seeds"]) == (rounds[2]["prompts"][-1:], rounds[2]["seeds"][-4:])


@pytest.mark.slow
@pytest.mark.parametrize("rollout", [{}, {"branches": [2], "staleness": 1}])
def test_groups_of_equal_rewards_are_replaced(sd3, rollout, tmp_path, monkeypatch):
    update, trained = loop.update, []
    monkeypatch.setattr(loop, "update", lambda *args: trained.append(args[2:4]) or update(*args))
    config = refilling(sd3, tmp_path, rollout=rollout)
    with serving_locally(sd3, monkeypatch) as clients:
        loop.train(config, tmp_path / "out")
    sampled = 0
    for step, (record, (batch, advantages)) in enumerate(zip(metrics(tmp_path / "out"), trained, strict=True)):
        rounds = [Curriculum(config).rollout(step, range(4), refill) for refill in range(3)]
        varied = [[each["metadata"][group]["varied"] for each in rounds] for group in range(4)]
        kept = [own.index(True) if True in own else 0 for own in varied]
        expected = {group: rounds[refill]["prompts"][group] for group, refill in enumerate(kept)}
        assert {int(each.positions[0]): each.prompts[0] for each in batch.groups()} == expected
        assert advantages.flatten(1).any(dim=1).tolist() == [
            True in varied[each.positions[0]] for each in batch.groups()
        ]
        assert record["refilled"] == sum(map(bool, kept)) > 0
        assert record["outputs"] == {"reward/varied": sum(own[0] for own in varied) / 4}
        sampled += sum(own.index(True) + 1 if True in own else 3 for own in varied)
    assert sum(len(options["prompts"]) for _, options in clients[0].requests if "n" in options) == sampled


@pytest.mark.slow
@pytest.mark.not_in_ci
def test_refilling_is_the_same_on_two_ranks_and_across_a_resume(sd3, two_ranks, tmp_path):
    several.train(refilling(sd3, tmp_path), tmp_path / "one")
    for steps in (1, 2):
        two_ranks.run(several.train, refilling(sd3, tmp_path, steps=steps), tmp_path / "two")
    assert_same_run(tmp_path / "two", tmp_path / "one")
    assert (weights(tmp_path / "two") - weights(tmp_path / "one")).square().mean().sqrt() <= 1e-4
    with pytest.raises(ConfigError, match=r"rollout\.refill was 2, now 1"):
        several.train(refilling(sd3, tmp_path, rollout={"refill": 1}), tmp_path / "one")


@pytest.mark.slow
def test_each_prompt_file_is_scored_by_its_own_reward(sd3, tmp_path):
    def train(reward, **changes):
        evaluation = {"prompts": held_out, "reward": reward}
        several.train(refilling(sd3, tmp_path, evaluation=evaluation, steps=1, **changes), tmp_path / "out")

    held_out = write_rows(tmp_path / "held.jsonl", {"prompt": "a", "score": 3}, {"prompt": "b", "score": 4})
    train({"mine": {"spec": f"{__name__}:held_out_only", "weight": 2}})
    for record in metrics(tmp_path / "out", "evaluation.jsonl"):
        assert (record["reward"], record["rewards"]) == (7, {"mine": 3.5})
    assert json.loads((tmp_path / "out/rewards.json").read_text()).keys() == {"reward", "evaluation.mine"}
    with pytest.raises(ConfigError, match=r"other settings \(evaluation\.reward"):
        train("color:red")
    with pytest.raises(ConfigError, match="the row 'b' can't be scored"):
        train(None)


def test_served_rewards_of_the_evaluation_join_the_jobs_service():
    wins, red = {"spec": "mine.py:wins", "per_group": True, "replicas": 2}, {"spec": "color:red", "replicas": 1}
    config = job("model", reward={"wins": wins}, evaluation={"reward": {"red": red}})
    assert config.service_settings()["rewards"] == {"wins": wins, "red": red}
    for evaluation, message in [
        ({}, r"reward\.wins has per_group.*raise evaluation\.n"),
        ({"reward": {"wins": wins}}, r"evaluation\.reward\.wins has per_group"),
        ({"reward": {"wins": red}}, r"evaluation\.reward\.wins differs from reward\.wins"),
        ({"reward": {"red": {}}}, r"evaluation\.reward\.red needs a spec"),
    ]:
        with pytest.raises(ConfigError, match=message):
            job("model", reward={"wins": wins}, evaluation=evaluation)


def test_a_running_services_reward_needs_groups_only_if_the_service_says_so():
    def grid_rewards(entry, group_rewards):
        config = job("model", reward={"wins": entry}, connect="auto")
        status = {"rewards": [{"name": "wins", "spec": "mine.py:wins", "replicas": []}]}
        mix, curriculum = RewardMix(config, torch.device("cpu")), Curriculum(config)
        mix.check_service(
            SimpleNamespace(status=lambda: status, group_rewards=group_rewards, reward=pytest.fail), curriculum
        )
        assert mix.request(curriculum.rollout(0), images=False)["rewards"] == ["wins"]
        return mix.request(curriculum.grid(), images=True).get("rewards")

    assert grid_rewards({}, []) == ["wins"] and grid_rewards({}, ["wins"]) is None
    with pytest.raises(ConfigError, match=r"reward\.wins has per_group, and the service's reward doesn't"):
        grid_rewards({"per_group": True}, [])
