"""What stops a job that would learn the wrong thing, and what a resumed run keeps of the way it began."""

import dataclasses
import json
import shutil

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from rlserve.diffusion.models import identify_model
from rlserve.errors import ConfigError, RLServeError
from rlserve.rewards.identity import reward_digest
from rlserve.training import checkpoints
from rlserve.training.loop import train
from rlserve.training.ranks import Ranks
from rlserve.training.sections import UpdateSettings
from rlserve.training.service import open_service
from tests import toys
from tests.training.jobs import job, merged, metrics, write_rows
from tests.training.local_service import LocalClient, serving_locally

pytestmark = pytest.mark.usefixtures("clients")

SMALL = {
    "steps": 1,
    "rollout": {"groups": 1, "n": 2, "steps": 2, "same_noise": False, "height": 16, "width": 16},
    "grid": {"images": 1},
}


@pytest.fixture
def small(sd3):
    return lambda model=sd3, **changes: job(model, **merged(SMALL, changes))


def with_other_weights(model, folder, network):
    [file] = (shutil.copytree(model, folder) / network).glob("*.safetensors")
    save_file({key: 1.5 * value for key, value in load_file(file).items()}, file, {"format": "pt"})
    return folder


def as_released(out, **changes):
    """Leaves the run's folder with only what an earlier rlserve wrote."""
    saved = json.loads((out / "run.json").read_text())
    saved.pop("prompts.negative_prompts", None)
    (out / "run.json").write_text(json.dumps(saved | changes))
    (out / "rewards.json").unlink(missing_ok=True)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["grpo", "nft"])
def test_another_lora_dtype_does_not_hide_other_weights(sd3, small, algorithm, tmp_path, monkeypatch):
    other = with_other_weights(sd3, tmp_path / "other", "transformer")
    with serving_locally(other, monkeypatch, lora_dtype="bfloat16"), pytest.raises(ConfigError, match="base weights"):
        train(small(algorithm=algorithm), tmp_path / "out")


def test_a_running_service_with_another_text_encoder_is_refused(sd3, small, tmp_path, monkeypatch):
    other = with_other_weights(sd3, tmp_path / "other", "text_encoder")

    class Running(LocalClient):
        __enter__, __exit__ = (lambda self: self), (lambda *_: None)

        def status(self):
            return {"model": "theirs", "weights_digest": identify_model(str(other)).weights}

    monkeypatch.setattr("rlserve.connect", lambda *_, **__: Running(None), raising=False)
    with open_service(small(other, connect="auto"), Ranks()):
        pass
    with pytest.raises(ConfigError, match="has other weights"), open_service(small(connect="auto"), Ranks()):
        pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "gap", "from_step", "stops"),
    [
        ("grpo", 3e-4, 0, False),
        ("grpo", 3e-3, 0, True),
        ("guard", 3e-4, 0, True),
        ("nft", 0.2, 0, True),
        ("grpo", 3e-3, 1, True),
    ],
)
def test_a_gap_far_above_the_clip_range_stops_the_job(small, algorithm, gap, from_step, stops, tmp_path, monkeypatch):
    rollout = LocalClient.rollout

    def shifted(self, prompts, lora, **options):
        batch = rollout(self, prompts, lora, **options)
        return dataclasses.replace(batch, log_probs=batch.log_probs + gap * bool(lora and lora.step >= from_step))

    monkeypatch.setattr(LocalClient, "rollout", shifted)
    config = small(algorithm=algorithm, steps=from_step + 1)
    if stops:
        with pytest.raises(RLServeError, match=rf"log-probs differ .* by {gap:.1e}"):
            train(config, tmp_path)
    else:
        train(config, tmp_path)
    assert max(checkpoints.saved(tmp_path / "checkpoints"), default=0) == from_step + (not stops)


def test_each_algorithm_has_the_clip_range_of_its_recipe(small):
    for algorithm, expected in {"grpo": 1e-4, "guard": 2e-6, "awm": 1}.items():
        assert small(algorithm=algorithm).update.clip_range == expected
        assert small(algorithm=algorithm, update={"clip_range": 1e-4}).update.clip_range == 1e-4
    assert UpdateSettings().clip_range == 1e-4


@pytest.mark.slow
def test_awm_clips_nothing_by_default_and_an_earlier_run_keeps_its_range(small, tmp_path):
    options = {"algorithm": "awm", "update": {"minibatches": 2}}
    train(small(**options), tmp_path)
    as_released(tmp_path, **{"update.clip_range": 1e-4})
    train(small(**options, steps=2), tmp_path)
    assert [each["clip_fraction"] > 0 for each in metrics(tmp_path)] == [False, True]
    with pytest.raises(ConfigError, match=r"clip_range was 0\.0001, now 1"):
        train(small(algorithm="awm", update={"minibatches": 2, "clip_range": 1}, steps=3), tmp_path)


@pytest.mark.slow
def test_a_changed_reward_is_refused_unless_the_user_allows_it(small, tmp_path):
    (file := tmp_path / "mine.py").write_text("def score(images, prompts):\n    return range(len(images))\n")
    evaluation = {"prompts": write_rows(tmp_path / "held.jsonl", {"prompt": "a fox"})}
    options, out = {"reward": f"{file}:score", "evaluation": evaluation}, tmp_path / "out"
    train(small(**options), out)
    as_released(out)
    train(small(**options, steps=2), out)
    file.write_text(file.read_text().replace("range(", "range(40, 40 + "))
    with pytest.raises(ConfigError, match=r"has changed.*allow_changed_reward=true"):
        train(small(**options, steps=3), out)
    assert len(metrics(out)) == 2 and (out / "result.json").exists()

    train(small(**options, steps=3, allow_changed_reward=True), out)
    train(small(**options, steps=4), out)
    # Scores from before the change don't compete with those after it.
    assert [list(checkpoints.saved(out / each)) for each in ("best-until-step-000002", "best")] == [[0], [3]]


def test_a_rewards_digest_follows_its_own_files_and_no_others(tmp_path, monkeypatch):
    files = {
        "digested.py": "import json, helper\nfrom package import part\ndef score(): import late",
        "helper.py": "import digested",
        "late.py": "",
        "package/__init__.py": "",
        "package/part.py": "from . import sibling",
        "package/sibling.py": "",
        "unused.py": "",
        "clip/config.json": "{}",
        "clip/model.safetensors": "",
    }
    for name, text in files.items():
        (path := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    specs = ["digested.py:score", "digested:score", "clip:./clip", "classifier:clip:cat"]
    monkeypatch.chdir(tmp_path / "project")
    before = list(map(reward_digest, specs))
    monkeypatch.chdir(shutil.copytree(tmp_path / "project", tmp_path / "moved"))
    assert list(map(reward_digest, specs)) == before and reward_digest("color:red") is None
    for name, text in files.items():
        (tmp_path / "moved" / name).write_text(text + "\nscale = 2")
        code, model = name.endswith(".py") and name != "unused.py", name.startswith("clip/")
        assert [reward_digest(spec) != old for spec, old in zip(specs, before, strict=True)] == [code] * 2 + [model] * 2
        (tmp_path / "moved" / name).write_text(text)


@pytest.mark.slow
def test_a_job_counts_the_prompts_that_are_cut_short(small, tmp_path, capsys):
    long = {"prompt": "a fox " * 20}
    rows = write_rows(tmp_path / "rows.jsonl", {"prompt": "a fox"}, long, long, {"prompt": "an owl"})
    held_out = {"prompts": write_rows(tmp_path / "held.jsonl", {"prompt": "a cat"})}
    train(small(prompts=rows, evaluation=held_out), tmp_path / "out")
    [line] = [line for line in capsys.readouterr().out.splitlines() if "cut short" in line]
    assert line.startswith("2 of 4 prompts are cut short, such as 'a fox a fox")


@pytest.mark.slow
def test_a_model_without_input_images_refuses_them_except_in_a_run_that_began_so(small, tmp_path, monkeypatch):
    Image.new("RGB", (16, 16)).save(tmp_path / "fox.png")
    rows = write_rows(tmp_path / "rows.jsonl", {"prompt": "a fox", "image": "fox.png"})
    for changes in ({"prompts": rows}, {"evaluation": {"prompts": rows}}):
        with pytest.raises(ConfigError, match="image"):
            train(small(**changes), tmp_path / "out")
    options = {"prompts": rows, "evaluation": {"prompts": rows}}
    with monkeypatch.context() as released:
        released.setattr("rlserve.training.preflight.refuse_pictures", lambda *_: None)
        train(small(**options), tmp_path / "out")
    train(small(**options, steps=2), tmp_path / "out")
    assert len(metrics(tmp_path / "out")) == 2


@pytest.mark.slow
def test_a_header_in_capitals_is_read_except_in_a_run_that_began_without_it(small, clients, tmp_path):
    (rows := tmp_path / "rows.csv").write_text("prompt,NEGATIVE_PROMPT\na fox,dull\n")
    options = {"prompts": str(rows), "rollout": {"guidance_scale": 2}}
    train(small(**options), out := tmp_path / "out")
    assert clients[-1].requests[0][1]["negative_prompt"] == ["dull"]
    as_released(out)
    train(small(**options, steps=2), out)
    assert clients[-1].requests[0][1]["negative_prompt"] is None


@pytest.mark.slow
@pytest.mark.parametrize("guidance", [{"true_cfg_scale": 4}, {"negative_prompt": "dull"}])
def test_an_earlier_run_whose_guidance_did_nothing_goes_on_unguided(small, guidance, tmp_path, monkeypatch):
    model, out = toys.save("flux", tmp_path / "model"), tmp_path / "out"
    with serving_locally(model, monkeypatch):
        train(small(model, rollout={"true_cfg_scale": 1}, steps=2), tmp_path / "unguided")
        train(small(model, rollout={"true_cfg_scale": 1}), out)
        as_released(out, **{"rollout.true_cfg_scale": None} | {f"rollout.{k}": v for k, v in guidance.items()})
        train(small(model, rollout=guidance, steps=2), out)
    assert metrics(out)[1]["reward"] == metrics(tmp_path / "unguided")[1]["reward"]


@pytest.mark.slow
def test_a_job_gives_every_sample_a_seed_of_its_own(small, clients, tmp_path):
    train(small(steps=2), tmp_path)
    first, second = (options for _, options in clients[-1].requests if options["window"] != [])
    assert "seed" not in first and len({*first["seeds"], *second["seeds"]}) == 4


seen_counts = []


def counting(images, prompts, metadata):
    seen_counts.append(metadata[0]["count"])
    return images.float().mean(dim=(1, 2, 3))


@pytest.mark.slow
def test_a_tables_numbers_reach_a_reward_but_a_run_that_began_with_text_keeps_text(small, tmp_path):
    (rows := tmp_path / "rows.csv").write_text("prompt,count\na fox,3\n")
    options = {"prompts": str(rows), "evaluation": {"prompts": str(rows)}, "reward": f"{__name__}:counting"}
    for steps in (1, 2):
        train(small(**options, steps=steps), tmp_path / "new")
    assert set(seen_counts) == {3}

    seen_counts.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rlserve.prompts._with_numbers", lambda path, rows: rows)
        train(small(**options), out := tmp_path / "old")
    saved = json.loads((out / "run.json").read_text())
    del saved["prompts.numbers"]
    (out / "run.json").write_text(json.dumps(saved))
    for steps in (2, 3):
        train(small(**options, steps=steps), out)
    assert set(seen_counts) == {"3"} and len(metrics(out)) == 3
