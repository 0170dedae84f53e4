"""Rows that a reward can't score, found before a job starts, and images that it declines."""

import pytest
import torch

from rlserve import rewards
from rlserve.errors import ConfigError, RewardValueError
from rlserve.rewards import load_reward

IMAGES = torch.zeros(2, 3, 4, 4, dtype=torch.uint8)


def wanted(images, prompts, metadata):
    return [row["wanted"] for row in metadata]


@pytest.mark.parametrize("bad", ["a plain door", 'replace "OPEN" with "SHUT"'])
def test_one_row_without_an_ocr_target_is_named(bad):
    prompts = ['it says "OPEN"', bad, 'it says "SHUT"']
    with pytest.raises(ConfigError, match=f"the row '{bad}' can't be scored"):
        rewards.check_rows("ocr", prompts, [{}] * 3)
    rewards.check_rows("ocr", prompts, [{}, {"text": "SHUT"}, {}])
    rewards.check_rows("compressibility", prompts, [{}] * 3)


def test_one_row_without_a_column_that_the_users_code_reads_is_named():
    reward = load_reward(spec := f"{__name__}:wanted")
    with pytest.raises(ConfigError, match=r"the row 'b' can't be scored.*lacks 'wanted'"):
        rewards.check_rows(spec, "abc", [{"wanted": 1}, {"watned": 1}, {"wanted": 2}], reward)
    rewards.check_rows(spec, "ab", [{"wanted": 1}, {"wanted": "fails on a blank image", "note": "x"}], reward)
    rewards.check_rows(spec, "ab", [{"wanted": 1}, {"wanted": 2}], lambda *_: pytest.fail("rows alike need no trial"))


def test_none_declines_an_image_and_nan_stays_an_error():
    reward = load_reward(f"{__name__}:wanted")
    scores = reward(IMAGES, ["a", "b"], [{"wanted": None}, {"wanted": 0.1}], allow_unscored=True)
    assert scores[0].isnan() and scores[1].item() == 0.1
    with pytest.raises(RewardValueError, match="NaN"):
        reward(IMAGES, ["a", "b"], [{"wanted": None}, {"wanted": float("nan")}], allow_unscored=True)
