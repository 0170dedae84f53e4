"""What scoring servers get for edits and videos, in UniRL's JSON and Flow-Factory's, and the example server."""

import runpy
import sys
import threading
from types import SimpleNamespace
from wsgiref.simple_server import make_server

import numpy as np
import pytest
import torch
from PIL import Image

from rlserve.errors import RewardError
from rlserve.rewards import load_reward
from tests.checkout import ROOT
from tests.rewards.servers import as_unirl, decoded, scoring, serving

IMAGES = torch.tensor([10, 50], dtype=torch.uint8)[:, None, None, None].expand(-1, 3, 16, 16)
VIDEOS = torch.stack([IMAGES + 10 * frame for frame in range(10)], dim=1)
PROMPTS = ["a", "b"]


def grey(level):
    return Image.new("RGB", (16, 16), (level,) * 3)


@pytest.fixture
def server():
    with serving() as server:
        server.answer = as_unirl
        yield server


def test_unirl_gets_the_first_source_and_then_the_edit(server):
    reward = load_reward(f"{server.url}#reward=editreward&metric=edit_following")
    values, _, outputs = reward.scores(IMAGES, PROMPTS, None, [[grey(7)], [grey(70), grey(200)]])
    assert values.tolist() == [-3, -20]
    assert {key: each.tolist() for key, each in outputs.items()} == {"edit_quality": [10, 50]}
    assert [turn["text"] for turn in server.requests[0][2]["requests"][1]["history"]] == ["b", "b"]
    with pytest.raises(RewardError, match="score is null"):
        reward(IMAGES, PROMPTS)


@pytest.mark.parametrize(("option", "fps"), [("", 16), ("&fps=24", 24)])
def test_unirl_gets_a_whole_video_as_mp4(server, option, fps):
    values, _, outputs = load_reward(f"{server.url}#reward=videoalign&metric=motion{option}").scores(VIDEOS, PROMPTS)
    assert values.tolist() == pytest.approx([90, 90], abs=2)  # H.264 is lossy
    assert (outputs["frames"].tolist(), outputs["fps"].tolist()) == ([10, 10], [fps, fps])


def test_a_server_for_images_can_score_a_videos_frames(server):
    server.answer = scoring
    assert load_reward(f"{server.url}#video=frames")(VIDEOS, PROMPTS).tolist() == [55, 95]
    assert len(server.requests) == 8


def test_other_metrics_never_replace_the_score_or_fail_it(server):
    metrics = {"score": 1, "reward": 2, "two words": 3, "huge": float("inf"), "flag": True, "kept": 4}
    server.answer = lambda path, body: {"results": [{"a": metrics}, {"a": {"score": 5}}]}
    values, _, outputs = load_reward(f"{server.url}#metric=score").scores(IMAGES, PROMPTS)
    assert values.tolist() == [1, 5]
    assert {key: each.nan_to_num(-1).tolist() for key, each in outputs.items()} == {"kept": [4, -1]}


def levels(pngs):
    return pngs and [int(decoded(each).max()) if isinstance(each, str) else levels(each) for each in pngs]


def test_flow_factory_gets_images_sources_and_frames(server):
    server.answer = lambda path, body: {"rewards": [0.1, 2]}
    reward = load_reward(f"flow-factory:{server.url}")
    assert reward(IMAGES, PROMPTS, input_images=[[grey(7)], [grey(70), grey(200)]]).tolist() == [0.1, 2]
    reward(VIDEOS[:, :2], PROMPTS)
    assert [(path, body.pop("prompt")) for path, _, body in server.requests] == [("/compute", PROMPTS)] * 2
    edits, videos = ({key: levels(each) for key, each in body.items() if each} for _, _, body in server.requests)
    assert edits == {"image": [10, 50], "condition_images": [[7], [70, 200]]}
    assert videos == {"video": [[10, 20], [50, 60]]}


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ({"error": "out of memory", "rewards": [0, 0]}, "out of memory"),
        ({"rewards": [1]}, "1 rewards for 2 images"),
        ({"rewards": [1, "2"]}, "not the JSON expected"),
        ({"rewards": [1, None]}, "no score for image 1"),
    ],
)
def test_a_bad_reply_from_flow_factory_is_an_error(server, reply, message):
    server.answer = lambda path, body: reply
    with pytest.raises(RewardError, match=message):
        load_reward(f"flow-factory:{server.url}")(IMAGES, PROMPTS)


def test_the_example_puts_genevals_function_behind_json(monkeypatch):
    def geneval(images, rows, only_strict):
        assert rows == [{"tag": "counting", "prompt": "a"}, {"tag": "colors", "prompt": "b"}] and not only_strict
        return [np.float32(np.max(image)) for image in images], [1.0, 1.0], [0.0, 1.0], {}, {}

    monkeypatch.setitem(sys.modules, "reward_server.gen_eval", SimpleNamespace(load_geneval=lambda: geneval))
    with make_server("127.0.0.1", 0, runpy.run_path(ROOT / "examples/geneval_json.py")["create_app"]()) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        reward = load_reward(f"http://127.0.0.1:{server.server_port}#metric=score")
        values, _, outputs = reward.scores(IMAGES, PROMPTS, [{"tag": "counting"}, {"tag": "colors"}])
    assert values.tolist() == [10, 50]
    assert {key: each.tolist() for key, each in outputs.items()} == {"accuracy": [1, 1], "strict_accuracy": [0, 1]}
