"""Overrides, paths relative to a config, and the rows of prompt files."""

import datetime
import json
import re
import shutil
from operator import attrgetter

import pytest
import yaml

from rlserve.cli import main
from rlserve.config import ServeConfig
from rlserve.errors import ConfigError
from rlserve.training import launch
from rlserve.training.config import TrainConfig, load_config
from rlserve.training.curriculum import Curriculum
from rlserve.training.resuming import SavedSettings
from tests.training.jobs import job, leaves


@pytest.fixture
def file(tmp_path, monkeypatch):
    """A config in a folder beside the working directory."""
    for folder in ("here", "project/model", "project/org/model"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    values = {"model": "model", "reward": "mine.py:score", "steps": 1, "update": {"kl": 0.5}}
    (path := tmp_path / "project" / "job.yaml").write_text(yaml.safe_dump(values))
    return path


@pytest.mark.parametrize("place", range(4))
def test_overrides_may_stand_on_either_side_of_out(file, monkeypatch, place):
    jobs = []
    monkeypatch.setattr(launch, "run_job", lambda *args: jobs.append(args))
    words = [str(file), "update.learning_rate=1e-3", "rollout.window=[0, 2]"]
    assert main(["train", *words[:place], "--out", "there", *words[place:]]) == 0
    [(config, out)] = jobs
    assert (config.update.learning_rate, config.update.kl, config.rollout.window) == (1e-3, 0.5, (0, 2))
    assert out.name == "there"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("steps", "KEY=VALUE"),
        ("update..kl=1", "KEY=VALUE"),
        ("update.lr=1", "did you mean learning_rate"),
        ("steps.every=1", "steps is one value"),
        ("service.api_key=[hunter2", "isn't YAML"),
    ],
)
def test_a_bad_override_is_refused(file, override, message):
    with pytest.raises(ConfigError, match=message) as caught:
        load_config(file, [override])
    assert "hunter2" not in str(caught.value)


def test_every_path_is_relative_to_the_config(file):
    """A new setting whose type is a path joins this test by itself."""
    fields = dict(leaves(TrainConfig)) | dict(leaves(ServeConfig, "service."))
    paths = [name for name, field in fields.items() if re.search(r"\bPath\b", str(field.annotation))]
    assert {"prompts", "lora.under", "service.state_dir", "service.lora_dirs"} <= set(paths)
    for name in paths:
        config = load_config(file, [f"{name}={['there'] if name.endswith('dirs') else 'there'}"])
        found = attrgetter(name.removeprefix("service."))(config.serve_config() if "service." in name else config)
        assert found in (file.parent / "there", (file.parent / "there",)), name
    assert (config.model, config.reward) == (str(file.parent / "model"), f"{file.parent}/mine.py:score")


def test_a_model_beside_the_config_is_never_taken_for_a_hub_id(file):
    for written in ("org/model", "./org/model"):
        assert load_config(file, [f"model={written}"]).model == str(file.parent / "org" / "model")
    assert load_config(file, ["model=org/other"]).model == "org/other"


@pytest.mark.parametrize(
    ("override", "name"),
    [
        ("model=./twice", "twice"),
        ("reward=classifier:twice:cat", "twice"),
        ("reward=twice:score", "twice.py"),
        ("service.state_dir=twice", "twice"),
        ("service.lora_path=twice", "twice"),
    ],
)
def test_a_path_with_two_meanings_is_refused(file, tmp_path, monkeypatch, override, name):
    (tmp_path / "here" / name).mkdir()
    load_config(file, [override])
    (file.parent / name).mkdir()
    with pytest.raises(ConfigError, match=f"{file.parent / name}, beside the config, or {tmp_path / 'here' / name}"):
        load_config(file, [override])
    monkeypatch.chdir(file.parent)
    load_config(file, [override])


def test_a_run_knows_its_model_by_the_whole_path_too(file, tmp_path):
    (tmp_path / "here" / "theirs").mkdir()
    began, now = (load_config(file, [f"model={each}"]) for each in ("theirs", tmp_path / "here" / "theirs"))
    saved = SavedSettings(began, Curriculum(began), None).values
    assert saved["model"] == "theirs" and not SavedSettings(now, Curriculum(now), None).changes_from(saved, file)


def test_a_moved_project_has_the_same_saved_settings(file, tmp_path):
    moved = shutil.copytree(file.parent, tmp_path / "moved") / file.name
    first, second = (SavedSettings(each, Curriculum(each), None).values for each in map(load_config, (file, moved)))
    assert first == second and first["reward"] == "mine.py:score"


def test_a_reward_with_replicas_joins_the_services_own(file):
    config = load_config(
        file, ["reward={a: {spec: mine.py:score, replicas: 2}, b: {weight: 2}, c: ocr}", "service.rewards.b=color:red"]
    )
    served = config.serve_config().rewards
    assert {name: (each.spec, each.replicas) for name, each in served.items()} == {
        "a": (f"{file.parent}/mine.py:score", 2),
        "b": ("color:red", 1),
    }


def test_parquets_values_become_json(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    row = {"prompt": "a fox", "day": datetime.date(2020, 1, 2), "raw": b"\xff", "sizes": [1.5, float("nan")]}
    parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "rows.parquet")
    metadata = Curriculum(job("model", prompts=tmp_path / "rows.parquet")).rollout(0)["metadata"]
    assert metadata[0] == {"day": "2020-01-02", "raw": "_w==", "sizes": [1.5, None]}


def test_rows_without_a_negative_prompt_beside_rows_with_one(tmp_path, caplog):
    rows = [{"prompt": "a fox", "negative_prompt": [{"role": "user", "content": "dull"}]}, {"prompt": "an owl"}]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    curriculum = Curriculum(job("model", prompts=tmp_path / "rows.json"))
    assert [row.negative_prompt for row in curriculum.rows] == ["dull", ""] and "1 rows have no" in caplog.text
    curriculum.drop_row_negatives()
    assert curriculum.rollout(0)["negative_prompt"] is None

    (tmp_path / "rows.json").write_text(json.dumps([{"prompt": "an owl", "negative_prompt": 3}]))
    with pytest.raises(ConfigError, match="must be text"):
        Curriculum(job("model", prompts=tmp_path / "rows.json"))
