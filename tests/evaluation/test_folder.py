"""Which runs an evaluation's folder lets continue."""

import json
from dataclasses import dataclass

import pytest
from PIL import Image

from rlserve.errors import ConfigError
from rlserve.evaluation.folder import Column, Folder, Task

TASK = ("a/model", ["a fox"], [], True, 2, 0, [], {"steps": 3})


@pytest.fixture
def begun(tmp_path):
    folder, image = Folder(tmp_path, Task(*TASK)), Image.new("RGB", (4, 4))
    image.info.update(seed=0, lora=None, version=None, digest=None)
    folder.begin([Column()])
    folder.save(Column(), 0, image, {})
    return folder


def test_run_json_has_a_format(begun):
    path = begun.path / "run.json"
    run = json.loads(path.read_text())
    assert run.pop("format") == 1
    path.write_text(json.dumps(run))
    assert begun.earlier_columns() == [Column()]
    path.write_text(json.dumps(run | {"format": 2}))
    with pytest.raises(ConfigError, match="has format 2"):
        begun.earlier_columns()


def test_a_field_that_the_folder_predates_may_only_be_at_its_default(begun):
    @dataclass(frozen=True)
    class LaterTask(Task):
        frames: int = 1

    assert Folder(begun.path, LaterTask(*TASK)).earlier_columns() == [Column()]
    with pytest.raises(ConfigError, match="differs in frames"):
        Folder(begun.path, LaterTask(*TASK, frames=5)).earlier_columns()


def made_by(base_checksum):
    image = Image.new("RGB", (4, 4))
    image.info.update(seed=0, lora=None, version=None, digest=None, base_checksum=base_checksum)
    return image


def test_a_run_does_not_resume_under_other_base_weights(tmp_path):
    task = Task("lab/model", ["a fox", "a jay"], [], True, 1, 0, [], {})
    Folder(tmp_path, task).save(Column(), 0, made_by("9:1"), {})
    resumed = Folder(tmp_path, task)
    resumed.load(Column())
    with pytest.raises(ConfigError, match="other base weights"):
        resumed.save(Column(), 1, made_by("9:2"), {})
    resumed.save(Column(), 1, made_by("9:1"), {})
    assert list(resumed.load(Column())) == [0, 1]
