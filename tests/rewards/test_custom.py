"""A user's own functions and classes."""

import functools
import sys

import pytest
import torch

from rlserve.errors import ConfigError, InvalidRequestError, RewardError
from rlserve.rewards import absolute_spec, load_reward

IMAGES = torch.zeros(2, 3, 4, 4, dtype=torch.uint8)
PROMPTS = ["a", "b"]
METADATA = [{"value": 3}, {"value": 4}]


def required(images, prompts, rows):
    return [row["value"] for row in rows]


def optional(images, prompts, metadata=None):
    return required(images, prompts, metadata)


def by_keyword(images, prompts, scale=1, *, metadata):
    return [scale * row["value"] for row in metadata]


def scaled(images, prompts, scale=7):
    return [scale] * len(images)


def variadic(*arguments, **keywords):
    return [len(arguments), len(keywords)]


bound = functools.partial(optional, metadata=[{"value": 8}, {"value": 9}])


class Network(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, device=device))

    def forward(self, images, prompts, metadata):
        if self.total.is_meta:
            return [-1, -1]
        return self.total.add_(torch.tensor(required(images, prompts, metadata)))


class Plain:
    def __call__(self, images, prompts):
        return [5, 6]


class NeedsArguments:
    def __init__(self, path):
        self.path = path


def broken(images, prompts, metadata):
    return {}["value"]


def not_finite(images, prompts):
    return [0, float("inf")]


def own(name):
    return load_reward(f"{__name__}:{name}")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current directory. What a test imports from it is forgotten."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield tmp_path
    for name in set(sys.modules) - before:
        if str(tmp_path) in str(vars(sys.modules[name]).get("__file__")):
            del sys.modules[name]


def write(path, value, imports=""):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"{imports}\ndef score(images, prompts):\n    return [{value}] * len(images)\n")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, [3, 4]) for name in ("required", "optional", "by_keyword", "Network")),
        ("scaled", [7, 7]),
        ("variadic", [2, 0]),
        ("bound", [8, 9]),
        ("Plain", [5, 6]),
    ],
)
def test_metadata_goes_only_to_code_that_asks_for_it(name, expected):
    assert own(name).to("cpu")(IMAGES, PROMPTS, METADATA).tolist() == expected


def test_a_class_is_built_once_and_moved():
    reward = own("Network")
    first, second = reward(IMAGES, PROMPTS, METADATA), reward(IMAGES, PROMPTS, METADATA)
    assert (first.tolist(), second.tolist()) == ([3, 4], [6, 8])
    assert reward.to("meta")(IMAGES, PROMPTS, METADATA).tolist() == [-1, -1]
    assert load_reward(f"{__name__}:Network", "meta")(IMAGES, PROMPTS, METADATA).tolist() == [-1, -1]


def test_a_class_that_cannot_be_built_is_refused():
    with pytest.raises(ConfigError, match=r"NeedsArguments.*'path'"):
        own("NeedsArguments")


@pytest.mark.parametrize("metadata", [None, [{"value": 1}, {}]])
def test_missing_metadata_is_the_callers_error(metadata):
    with pytest.raises(InvalidRequestError, match=r"required.*metadata lacks 'value'") as caught:
        own("required")(IMAGES, PROMPTS, metadata)
    assert not isinstance(caught.value, RewardError)


def test_a_failure_names_the_reward_the_cause_and_the_place():
    with pytest.raises(RewardError, match=r":broken failed: KeyError: 'value' \(.*test_custom.py, line") as caught:
        own("broken")(IMAGES, PROMPTS, METADATA)
    assert isinstance(caught.value.__cause__, KeyError)
    assert not isinstance(caught.value, InvalidRequestError)


def test_a_bad_value_is_both_a_reward_error_and_a_config_error():
    with pytest.raises(RewardError, match="not_finite gave NaN or infinity") as caught:
        own("not_finite")(IMAGES, PROMPTS)
    assert isinstance(caught.value, ConfigError)


@pytest.mark.parametrize("module", ["clip", "pickscore", "ocr", "judge", "scorer", "custom", "https", "my-rewards"])
def test_a_module_may_share_its_name_with_a_kind(folder, module):
    write(folder / f"{module}.py", 2)
    assert load_reward(f"{module}:score")(IMAGES, PROMPTS).tolist() == [2, 2]


def test_a_module_called_py_is_no_file(folder):
    write(folder / "own_package/py.py", 2)
    (folder / "own_package/__init__.py").touch()
    assert load_reward(absolute_spec("own_package.py:score", folder))(IMAGES, PROMPTS).tolist() == [2, 2]


def test_files_of_one_name_stay_apart_and_import_their_neighbours(folder, monkeypatch):
    write(folder / "a/reward.py", 1)
    write(folder / "b/reward.py", "VALUE", imports="from own_neighbour import VALUE")
    (folder / "b/own_neighbour.py").write_text("VALUE = 2")
    anchored = absolute_spec("b/reward.py:score", ".")
    monkeypatch.chdir(folder / "a")
    assert [load_reward(spec)(IMAGES, PROMPTS)[0] for spec in ("reward.py:score", anchored)] == [1, 2]


def test_a_file_that_fails_to_load_can_be_mended(folder):
    with pytest.raises(ConfigError, match=r"FileNotFoundError.*reward\.py"):
        load_reward("reward.py:score")
    write(folder / "reward.py", 1)
    assert load_reward("reward.py:score")(IMAGES, PROMPTS).tolist() == [1, 1]
