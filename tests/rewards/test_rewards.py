import sys

import pytest
import torch

from rlserve.errors import ConfigError
from rlserve.rewards import load_reward

OWN = """
def brightness(images, prompts):
    return [float(image.float().mean()) + len(prompt) for image, prompt in zip(images, prompts)]
def one(images, prompts):
    return 1.0
def text(images, prompts):
    return prompts
def nan(images, prompts):
    return [float("nan")] * len(images)
def unary(images):
    return images
"""


def plain(*colours):
    return torch.tensor(colours, dtype=torch.uint8)[:, :, None, None].expand(-1, 3, 16, 16)


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    (tmp_path / "own_rewards.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    yield
    sys.modules.pop("own_rewards", None)


def test_colour_is_one_channel_minus_the_mean_of_the_others():
    images = plain((255, 0, 0), (0, 255, 255), (90, 90, 90), (0, 255, 0))
    assert load_reward("color:red")(images, [""] * 4).tolist() == pytest.approx([1, -1, 0, -0.5], abs=1e-6)
    assert load_reward("color:green")(images, [""] * 4).tolist() == pytest.approx([-0.5, 0.5, 0, 1], abs=1e-6)


def test_a_plain_image_compresses_better_than_noise():
    noise = torch.randint(256, (1, 3, 16, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    flat, noisy = load_reward("compressibility")(torch.cat([plain((9, 9, 9)), noise]), ["", ""])
    assert noisy < flat < 0


@pytest.mark.parametrize(("label", "index"), [("Tabby cat", 0), ("crane, machine", 2), ("1", 1)])
def test_a_classifier_gives_the_probability_of_its_label(classifier, label, index):
    folder, model = classifier
    images = plain((255, 0, 0), (10, 200, 90))
    expected = model(images[:, :, :8, :8] / 127.5 - 1).logits.softmax(dim=1)[:, index]
    torch.testing.assert_close(load_reward(f"classifier:{folder / 'whole'}:{label}")(images, ["", ""]), expected)


@pytest.mark.parametrize(
    ("ending", "message"),
    [("whole:dog", "no labels"), ("whole:crane", "1 = crane, bird; 2 = crane"), ("backbone:0", "no trained image")],
)
def test_a_classifier_that_cannot_give_the_label_is_refused(classifier, ending, message):
    with pytest.raises(ConfigError, match=message):
        load_reward(f"classifier:{classifier[0] / ending}")


def test_a_function_is_found_in_the_current_directory(own_module):
    assert load_reward("own_rewards:brightness")(plain((3, 3, 3), (0, 0, 0)), ["", "ab"]).tolist() == [3, 2]


@pytest.mark.parametrize(
    "spec", ["red", "color", "color:pink", "classifier:x", "no_such_module:f", "own_rewards:f", "own_rewards:unary"]
)
def test_a_bad_name_is_refused(own_module, spec):
    with pytest.raises(ConfigError, match="reward"):
        load_reward(spec)


@pytest.mark.parametrize(("name", "message"), [("one", "each of 2"), ("text", "each of 2"), ("nan", "NaN")])
def test_a_bad_result_is_refused(own_module, name, message):
    with pytest.raises(ConfigError, match=message):
        load_reward(f"own_rewards:{name}")(plain((0, 0, 0), (1, 1, 1)), ["a", "b"])


def test_a_built_in_reward_averages_eight_frames_of_a_video():
    videos = torch.zeros(2, 15, 3, 4, 4, dtype=torch.uint8)
    videos[0, ::2, 0] = 255  # red in the frames that are looked at
    videos[1, -1, 0] = 255
    assert load_reward("color:red")(videos, ["a", "b"]).tolist() == [1, 1 / 8]
    assert load_reward("color:red")(videos[:, -2:], ["a", "b"]).tolist() == [0.5, 0.5]
