"""What a reward's function gets and may give: input images and named outputs."""

import math

import pytest
import torch
from PIL import Image

from rlserve.errors import InvalidRequestError, RewardValueError
from rlserve.rewards import Reward, load_reward

IMAGES, PROMPTS = torch.zeros(2, 3, 4, 4, dtype=torch.uint8), ["a", "b"]
ROWS = [{"extra": 10}, {"extra": 20}]


def widths(images, prompts, input_images):
    found = [sum(each.width for each in own) for own in input_images]
    for own in input_images:
        for each in own:
            each.thumbnail((1, 1))
    return found


def third(images, prompts, rows, input_images):
    return [row["extra"] + width for row, width in zip(rows, widths(images, prompts, input_images), strict=True)]


def reordered(images, prompts, input_images, metadata):
    return third(images, prompts, metadata, input_images)


class Module(torch.nn.Module):
    def forward(self, images, prompts, *, metadata=None, input_images=None):
        return third(images, prompts, metadata, input_images)


@pytest.mark.parametrize(
    ("name", "expected"), [("widths", [5, 12]), ("third", [15, 32]), ("reordered", [15, 32]), ("Module", [15, 32])]
)
def test_a_function_gets_its_own_copies_of_the_input_images(name, expected):
    shared = Image.new("RGB", (5, 5))
    inputs = [[shared], [shared, Image.new("RGB", (7, 3))]]
    assert load_reward(f"{__name__}:{name}")(IMAGES, PROMPTS, ROWS, input_images=inputs).tolist() == expected
    assert shared.size == (5, 5)


def test_input_images_are_a_list_for_each_image():
    reward, picture = load_reward(f"{__name__}:widths"), Image.new("RGB", (5, 5))
    assert reward(IMAGES, PROMPTS).tolist() == [0, 0]
    for inputs in ([[picture]], [picture, picture]):
        with pytest.raises(InvalidRequestError, match="a list for each of 2 images"):
            reward(IMAGES, PROMPTS, input_images=inputs)


def giving(result):
    return Reward("mine", lambda *_: result, built_in=False)


def test_named_outputs_may_have_gaps_and_an_unscored_image_has_none():
    result = {"reward": [1, 2], "a.b": torch.tensor([3.0, 4.0]), "gap": [None, 5], "empty": [math.nan, None]}
    assert giving(result)(IMAGES, PROMPTS).tolist() == [1, 2]
    found = giving(result).outputs("r", IMAGES, PROMPTS)
    assert {key: each.nan_to_num(-1).tolist() for key, each in found.items()} == {
        "r": [1, 2],
        "r/a.b": [3, 4],
        "r/gap": [-1, 5],
    }
    found = giving(result | {"reward": [1, None]}).outputs("r", IMAGES, PROMPTS, allow_unscored=True)
    assert {key: each.nan_to_num(-1).tolist() for key, each in found.items()} == {"r": [1, -1], "r/a.b": [3, -1]}


def test_a_videos_outputs_are_means_over_its_frames():
    videos = torch.arange(3, dtype=torch.uint8)[None, :, None, None, None].expand(2, 3, 3, 4, 4)
    reward = giving(None)
    reward._scorer = lambda images, *_: {"reward": images[:, 0, 0, 0], "square": images[:, 0, 0, 0] ** 2}
    assert reward.outputs("r", videos, PROMPTS)["r/square"].tolist() == pytest.approx([5 / 3] * 2)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"score": [1, 2]}, r"gave \['score'\]: it must give the score under the key 'reward'"),
        ({"reward": [1, 2], 3: [1, 2]}, "other keys of up to 64"),
        ({"reward": [1, 2], "<b>": [1, 2]}, "other keys of up to 64"),
        ({"reward": [1, math.nan]}, "gave NaN"),
        ({"reward": [1, 2], "mean": 1.5}, "the output 'mean' of the reward mine must give one number for each of 2"),
        ({"reward": [1, 2], "why": ["dark", "flat"]}, "the output 'why'"),
        ({"reward": [1, 2], "ratio": [1, math.inf]}, "the output 'ratio' of the reward mine gave infinity"),
    ],
)
def test_other_results_are_refused(result, message):
    with pytest.raises(RewardValueError, match=message):
        giving(result)(IMAGES, PROMPTS)
