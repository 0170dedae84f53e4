"""Jobs on several ranks, against the same job on one. The ranks are CPU processes over gloo."""

import contextlib
import functools
import json
import os
import shutil

import pytest
import torch
from diffusers import SD3Transformer2DModel
from safetensors.torch import load_file

from rlserve.errors import RewardError, StorageError, UnavailableError
from rlserve.training import checkpoints
from rlserve.training.compiled import ExactBlocks
from rlserve.training.config import load_config
from rlserve.training.ranks import OtherRankError
from tests import toys
from tests.training import several
from tests.training.jobs import EXTRAS, SHAPES, job, merged, metrics, write_rows

pytestmark = pytest.mark.slow
NOT_IN_CI = pytest.mark.not_in_ci
SMALL = {"shard": True, "rollout": {"groups": 4, "n": 2, "steps": 2, "same_noise": False}, "grid": {"images": 1}}
VIDEO = {"height": 16, "width": 16, "frames": 5, "steps": 5, "flow_shift": 2.0}  # each denoiser takes recorded steps


@pytest.fixture(scope="module")
def pools():
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda count: stack.enter_context(several.RankPool(count)))


@pytest.fixture
def train(pools):
    def train(ranks, config, out, *others):
        return [several.train(config, out)] if ranks == 1 else pools(ranks).run(several.train, config, out, *others)

    return train


def small(model, *changes):
    values = SMALL
    for each in changes:
        values = merged(values, each)
    return job(model, **values)


def tensors(folder, pattern):
    """One vector of all the tensors in the files that match, however they are divided among those."""
    found = {(path.parent, key): each for path in folder.glob(pattern) for key, each in load_file(path).items()}
    return torch.cat([found[key].flatten().float() for key in sorted(found) if not key[1].endswith("/step")])


def assert_same_run(found, expected, config):
    for ours, theirs in zip(metrics(found), metrics(expected), strict=True):
        assert ours.keys() == theirs.keys() and ours.get("log_prob_gap", 0) <= 1e-5
        assert ours["reward"] == pytest.approx(theirs["reward"], abs=1e-4)
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-3)
    assert any(each["grad_norm"] > 0 for each in metrics(found))
    last = f"checkpoints/step-{config.steps:06d}"
    moments = [tensors(out / last, "optimizer*.safetensors") for out in (found, expected)]
    assert (moments[0] - moments[1]).norm() <= 1e-3 * moments[1].norm()
    # AdamW moves each weight by about the learning rate in a step.
    pattern = "**/diffusion*.safetensors" if config.full else "**/adapter_model.safetensors"
    difference = tensors(found, pattern) - tensors(expected, pattern)
    assert difference.square().mean().sqrt() <= 0.01 * config.update.learning_rate


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_gradient_is_clipped_to_its_norm_over_all_ranks(train, sd3, ranks, tmp_path):
    train(ranks, small(sd3, {"steps": 1, "update": {"max_grad_norm": 1e-4}}), tmp_path)
    state = load_file(tmp_path / "checkpoints/step-000001/optimizer.safetensors")
    # After one step, AdamW's first moment is a tenth of the gradient.
    clipped = torch.cat([10 * each.flatten() for key, each in state.items() if key.endswith("/exp_avg")])
    assert metrics(tmp_path)[0]["grad_norm"] > 2e-4 and clipped.norm() == pytest.approx(1e-4, rel=1e-2)


def red_foxes(images, prompts):
    return images[:, 0].float().mean(dim=(1, 2)) * torch.tensor(["fox" in prompt for prompt in prompts])


def test_ranks_that_skip_unequally_many_samples_learn_what_one_does(train, sd3, tmp_path):
    """Only one rank has a group whose rewards differ. The second step's evaluation runs beside its update."""
    prompts = write_rows(tmp_path / "rows.jsonl", *({"prompt": each} for each in ("a fox", "an owl", "a jay", "a bee")))
    options = {"prompts": prompts, "reward": f"{__name__}:red_foxes", "update": {"micro_batch_size": 1}}
    overlapped = {"evaluation": {"prompts": prompts, "every": 1}, "checkpoint": {"every": 1}, "ema": {}}
    config = small(sd3, options, overlapped)
    for ranks in (1, 2):
        train(ranks, config, tmp_path / str(ranks))
    assert_same_run(tmp_path / "2", tmp_path / "1", config)
    first, second = ([each["reward"] for each in metrics(tmp_path / at, "evaluation.jsonl")] for at in "12")
    assert len(first) == 3 and first == pytest.approx(second, abs=1e-2)


def second_rank_runs_eagerly(patch):
    if os.environ["RANK"] == "1":
        patch.setattr(ExactBlocks, "_prove", lambda *_: False)
    else:
        prove = ExactBlocks._prove
        patch.setattr(ExactBlocks, "_prove", lambda *args: prove(*args) or pytest.fail("a block ran uncompiled"))


@NOT_IN_CI
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_compiled_rank_and_one_that_fell_back_learn_what_one_does(train, full, checkpointing, tmp_path):
    """Nothing uses the text output of Qwen-Image's last block, and compiled code gives those weights zeros."""
    rollout = {"groups": 2, "height": 16, "width": 16, "max_sequence_length": 16, "guidance_scale": None}
    model, options = toys.save("qwen", tmp_path / "model"), {"full": full, "rollout": rollout}
    train(1, config := small(model, options), tmp_path / "1")
    compiled = small(model, options, {"update": {"compile": True, "gradient_checkpointing": checkpointing}})
    train(2, compiled, tmp_path / "2", second_rank_runs_eagerly)
    for ours, theirs in zip(metrics(tmp_path / "2"), metrics(tmp_path / "1"), strict=True):
        assert ours["log_prob_gap"] <= 1e-5 and ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-3)
    pattern = "weights/*/*.safetensors" if full else "adapter/adapter_model.safetensors"
    difference = tensors(tmp_path / "2", pattern) - tensors(tmp_path / "1", pattern)
    assert difference.square().mean().sqrt() <= 0.01 * config.update.learning_rate


@pytest.mark.parametrize(
    ("algorithm", "full", "counts"),
    [
        ("nft", False, [2]),
        *(pytest.param(name, full, [2, 4], marks=NOT_IN_CI) for name in EXTRAS for full in (False, True)),
    ],
)
def test_two_and_four_ranks_learn_what_one_does(train, sd3, algorithm, full, counts, tmp_path):
    rows = [{"prompt": prompt} for prompt in ("a fox", "an owl", "a hare")]  # one of four ranks gets none
    evaluation = {"prompts": write_rows(tmp_path / "held.jsonl", *rows), "n": 2}
    update = {"update": {} if algorithm in ("dpo", "art") else {"kl": 0.1}}
    options = {"algorithm": algorithm, "full": full, "ema": {}, "evaluation": evaluation, "grid": {"images": 2}}
    config = small(sd3, options, update, EXTRAS[algorithm])
    train(1, config, one := tmp_path / "1")
    for ranks in counts:
        asked = train(ranks, config, out := tmp_path / str(ranks))
        assert_same_run(out, one, config)
        assert asked == [[row["prompt"] for row in rows[rank::ranks]] * 2 for rank in range(ranks)]
        first, last = ([each["reward"] for each in metrics(at, "evaluation.jsonl")] for at in (out, one))
        assert first[0] == last[0] and first[1] == pytest.approx(last[1], abs=1e-4)
        assert len({(at / "evaluation" / "step-000000.png").read_bytes() for at in (out, one)}) == 1


@pytest.mark.parametrize(
    ("trained", "counts"),
    [
        pytest.param({"full": True}, [1, 2], id="full on fewer"),
        pytest.param({"full": True}, [2, 4], id="full on more", marks=NOT_IN_CI),
        pytest.param({"lora": {"rank": 3, "modules_to_save": ["norm_out"]}}, [1, 2, 4], id="adapter", marks=NOT_IN_CI),
    ],
)
def test_a_run_saved_on_two_ranks_resumes_on_one_two_and_four(train, sd3, trained, counts, tmp_path):
    config = small(sd3, trained, {"ema": {}, "update": {"kl": 0.1}})
    train(2, config, whole := tmp_path / "whole")
    train(2, config.model_copy(update={"steps": 1}), start := tmp_path / "start")
    assert json.loads((start / "checkpoints" / "step-000001" / "checkpoint.json").read_text())["format"] == 4
    assert {path.suffix for path in (start / "checkpoints").rglob("*.*")} == {".json", ".safetensors"}
    for ranks in counts:
        train(ranks, config, out := shutil.copytree(start, tmp_path / str(ranks)))
        shutil.rmtree(out / "checkpoints" / "step-000001")
        assert_same_run(out, whole, config)
    assert (tmp_path / "2" / "result.json").read_text() == (whole / "result.json").read_text()
    if config.full:
        opened = SD3Transformer2DModel.from_pretrained(whole / "weights", subfolder="transformer")
        values = torch.cat([each.flatten() for _, each in sorted(opened.state_dict().items())])
        assert torch.equal(values, tensors(whole / "weights", "*/*.safetensors"))
        assert (
            json.loads((whole / "weights/transformer/config.json").read_text())["_class_name"] == type(opened).__name__
        )
        next((start / "checkpoints" / "step-000001").glob("optimizer-*")).unlink()
        with pytest.raises(StorageError, match="damaged"):
            train(2, config, start)


@NOT_IN_CI
@pytest.mark.parametrize(
    "trained",
    [
        {"full": True},
        {"lora": {"modules_to_save": ["norm_out"]}, "update": {"gradient_checkpointing": True}},
        {},
    ],
    ids=["full", "modules", "adapter"],
)
def test_bfloat16_has_no_gap(train, sd3, trained, tmp_path):
    config = small(sd3, trained, {"dtype": "bfloat16", "ema": {}, "update": {"kl": 0.1}})
    for ranks, steps in ((2, 2), (4, 3)):
        train(ranks, config.model_copy(update={"steps": steps}), tmp_path)
    assert [(each["log_prob_gap"], each["kl"] > 0) for each in metrics(tmp_path)] == [(0, False), (0, True), (0, True)]


@pytest.mark.parametrize(
    ("kind", "full"),
    [
        pytest.param(kind, full, marks=[] if (kind, full) == ("wan-a14b", True) else NOT_IN_CI)
        for kind in ("sd3", "flux", "qwen", "zimage", "sdxl", "unet", "flux2", "qwen21", "wan-a14b", "wan-first-last")
        for full in (False, True)
    ],
)
def test_a_sharded_model_has_the_log_probs_and_gradients_of_a_plain_one(pools, kind, full, tmp_path):
    """In bfloat16, with guidance, where Wan keeps some layers in float32."""
    case = toys.cases().get(kind)
    options = {"steps": 4, "height": 16, "width": 16} | (case.options | case.guided if case else {})
    options |= {"true_cfg_scale": 2, "negative_prompt": "dull"} if kind == "qwen" else {}
    options = {"steps": 3} if kind == "unet" else {key: value for key, value in options.items() if value is not None}
    trained = {"full": True} if full else {"lora": {"rank": 3, "targets": ["to_q", "to_v"]}}
    config = job(toys.save(kind, tmp_path), dtype="bfloat16", **trained, update={"gradient_checkpointing": full})
    for gap, found, expected in pools(2).run(several.gradients, config, options):
        assert gap == 0 and found.keys() == expected.keys()
        ours, theirs = (torch.cat([each[name].flatten() for name in expected]) for each in (found, expected))
        # A plain model adds up the gradients of one loss's calls in bfloat16.
        assert (ours - theirs).norm() <= 1e-2 * theirs.norm() and theirs.any()


RANDOM = {"rollout": {"window_schedule": {"kind": "random", "size": 1}}}
TREE = {"rollout": {"branches": [2, 2], "n": 4, "window": [1, 2], "groups": 2}}


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param(RANDOM | {"lora": {"denoisers": ["transformer_2"]}}, id="one denoiser", marks=NOT_IN_CI),
        pytest.param(RANDOM, id="random windows", marks=NOT_IN_CI),
        pytest.param(RANDOM | {"shard": False}, id="not sharded", marks=NOT_IN_CI),
        pytest.param(
            {"algorithm": "dpo", "full": ["transformer"], "dpo": {"logit_mean": 1}}, id="dpo", marks=NOT_IN_CI
        ),
        pytest.param(TREE | {"full": True}, id="trees", marks=NOT_IN_CI),
    ],
)
def test_ranks_whose_samples_need_different_denoisers(train, changes, tmp_path):
    config = small(toys.save("wan-a14b", tmp_path / "model"), {"rollout": VIDEO}, changes)
    for ranks in (1, 2):
        train(ranks, config, tmp_path / str(ranks))
    assert_same_run(tmp_path / "2", tmp_path / "1", config)


@NOT_IN_CI
def test_batched_passes_under_a_frozen_adapter_and_with_drawn_steps_of_trees(train, sd3, tmp_path):
    toys.add_lora(SD3Transformer2DModel.from_pretrained(sd3, subfolder="transformer")).save_pretrained(tmp_path / "a")
    update = {"kl": 0.1, "step_fraction": 0.5, "micro_batch_size": 1, "minibatches": 2}
    rollout = {"steps": 4, "groups": 4, "guidance_scale": 2}
    config = small(
        sd3, TREE, {"steps": 3, "rollout": rollout, "lora": {"under": str(tmp_path / "a")}, "update": update}
    )
    train(2, config, tmp_path / "out", None, False)
    assert all(each["log_prob_gap"] <= 1e-5 and each["grad_norm"] > 0 for each in metrics(tmp_path / "out"))


@pytest.mark.parametrize(
    ("full", "where", "errors", "saved"),
    [
        (True, "reward", [RewardError, RewardError], [1]),
        pytest.param(True, "update", [OtherRankError, torch.OutOfMemoryError], [], marks=NOT_IN_CI),
        pytest.param(False, "death", [OtherRankError, type(None)], [1], marks=NOT_IN_CI),
        pytest.param(True, "publish", [UnavailableError, UnavailableError], [1], marks=NOT_IN_CI),
        pytest.param(True, "interrupt", [KeyboardInterrupt, KeyboardInterrupt], [1], marks=NOT_IN_CI),
        pytest.param(True, "death", [OtherRankError, type(None)], [], marks=NOT_IN_CI),
        pytest.param(False, "update", [OtherRankError, torch.OutOfMemoryError], [1], marks=NOT_IN_CI),
    ],
)
def test_what_a_failed_rank_costs(train, sd3, full, where, errors, saved, tmp_path):
    config, fault = (
        small(sd3, {"full": full}),
        functools.partial(several.fail_in_step_2, where, int(where != "publish")),
    )
    with several.RankPool(2) as pool:
        assert [type(each) for each in pool.outcomes(several.train, config, tmp_path, fault)] == errors
    assert list(checkpoints.saved(tmp_path / "checkpoints")) == saved
    train(1, config, tmp_path)
    assert [each["step"] for each in metrics(tmp_path)] == [1, 2]


@NOT_IN_CI
def test_a_wait_outlasts_a_busy_rank_but_not_a_silent_one():
    with several.RankPool(2) as pool:
        assert pool.run(several.wait_for_the_second, "busy") == [[True, "done"]] * 2
        with pytest.raises(OtherRankError, match="silent for 3 s"):
            raise pool.outcomes(several.wait_for_the_second, "frozen", of=[0])[0]


@NOT_IN_CI
@pytest.mark.parametrize(("name", "ranks"), [("grpo", 2), ("full", 4)])
def test_the_shapes_example_learns(train, name, ranks, tmp_path):
    train(ranks, load_config(SHAPES / f"{name}.yaml", ["shard=true"]), tmp_path, None, False)
    rewards = [each["reward"] for each in metrics(tmp_path, "evaluation.jsonl")]
    print(rewards)
    assert rewards[-1] - rewards[0] >= 0.25
    assert max(each["log_prob_gap"] for each in metrics(tmp_path)) <= 1e-5
