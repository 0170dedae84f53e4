"""What workers and the ingress keep for the page."""

import io
import json
import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from rlserve.config import ServeConfig
from rlserve.protocol.messages import MAX_PREVIEW_PROMPT, Preview
from rlserve.serving import worker
from rlserve.serving.page.record import MAX_CURVES, MAX_VERSIONS, POINTS, LiveRecord, Timeline
from rlserve.serving.worker import PREVIEW_SIDE, Summariser
from tests.local import Local
from tests.service import QUICK
from tests.serving.page.served import answered, member

CONFIG = ServeConfig(model="toy")
PREVIEW = Preview(b"", "image/png", "a", "", 2**63 - 1, 2**63 - 1, {"red": math.nan})


@pytest.fixture(scope="module")
def batch(sd3):
    with Local(sd3) as local:
        return replace(local.rollout(list("abcd"), n=2, seed=0, **QUICK), rewards={"red": torch.arange(8.0)})


def pixels(preview):
    return np.asarray(Image.open(io.BytesIO(preview.file)))


@pytest.mark.slow
def test_a_preview_is_its_sample_with_its_prompt_seed_and_score(batch, unpaced):
    previews = Summariser("replica", CONFIG).summarise(batch).previews
    assert [each.prompt for each in previews] == list("abcd")
    for place, preview in zip((0, 2, 4, 6), previews, strict=True):
        assert np.array_equal(pixels(preview), batch.pil()[place])
        assert (preview.seed, preview.rewards) == (batch.seeds[place], {"red": place})
        assert (preview.group, preview.noise_seed) == (batch.group_ids[place // 2], batch.noise_seeds[place])


def test_a_large_video_gives_its_middle_frame_small(batch, unpaced):
    videos = torch.zeros(1, 3, 3, 480, 832, dtype=torch.uint8)
    videos[:, 1, 0] = 200
    [preview] = Summariser("replica", CONFIG).summarise(replace(batch[0], images=None, videos=videos)).previews
    height, width, _ = pixels(preview).shape
    assert PREVIEW_SIDE / 2 <= width <= PREVIEW_SIDE and width / height == pytest.approx(832 / 480, abs=0.02)
    assert pixels(preview).mean((0, 1)) == pytest.approx([200, 0, 0], abs=3)


def test_ids_and_long_prompts_become_bounded_text(batch, unpaced):
    prompts = [[5, 6], {"clip": [1], "t5": [2, 3]}, "x" * 10**5, list(range(10**4))]
    previews = Summariser("replica", CONFIG).summarise(replace(batch, prompts=prompts)).previews
    assert [each.prompt for each in previews[:2]] == ["token ids 5 6", "clip token ids 1; t5 token ids 2 3"]
    assert all(len(each.prompt) <= MAX_PREVIEW_PROMPT and each.prompt.endswith("…") for each in previews[2:])


@pytest.mark.parametrize(("page_samples", "shown"), [(24, "abcd"), (1, "a"), (0, "")])
def test_a_batch_without_images_shows_those_that_were_scored(batch, unpaced, page_samples, shown):
    summariser, passed_on, frames = Summariser("replica", ServeConfig(model="toy", page_samples=page_samples)), [], {}
    on_group = summariser.keeping_frames(lambda indices, images: passed_on.extend(indices), frames)
    for first in (0, 2, 4, 6):
        on_group([first, first + 1], batch.images[first : first + 2])
    summary = summariser.summarise(replace(batch, images=None), frames)
    assert passed_on == summary.rewards["red"] == list(range(8))
    assert [each.prompt for each in summary.previews] == list(shown)
    assert all(np.array_equal(pixels(each), batch.pil()[2 * i]) for i, each in enumerate(summary.previews))
    assert len(summariser.summarise(batch).previews) == len(shown)


def test_a_fast_worker_makes_two_previews_a_second(batch, monkeypatch):
    summariser = Summariser("replica", CONFIG)
    made = 0
    for tick in range(1000):
        monkeypatch.setattr(worker, "time", SimpleNamespace(monotonic=lambda now=tick / 100: now))
        made += len(summariser.summarise(batch).previews)
    assert made == 20


@given(st.lists(st.tuples(st.floats(0, 20), st.integers(1, 512), st.floats(0, 100)), max_size=12))
def test_throughput_adds_up_to_the_samples(requests):
    timeline, now = Timeline(300), 0.0
    for wait, samples, seconds in requests:
        timeline.answered(now := now + wait, samples, {"denoise": seconds})
    assert 5 * sum(each["samples_per_second"] for each in timeline.points(295)) == pytest.approx(
        sum(samples for _, samples, _ in requests)
    )


def test_a_long_request_is_a_level_and_phases_and_the_queue_are_means():
    timeline = Timeline(300)
    timeline.answered(22.5, 200, {"queue": 4, "denoise": 16})
    timeline.answered(23, 5, {"denoise": 2})
    timeline.read_queue(21, 200)
    timeline.read_queue(24, 0)
    points = timeline.points(25)[:5]
    assert [each["samples_per_second"] for each in points] == [5, 10, 10, 10, 6]
    assert [each["queued"] for each in points] == [None] * 4 + [100]
    assert points[4]["seconds"] == {"queue": 2, "encode": 0, "denoise": 9, "decode": 0, "reward": 0}


def test_rewards_are_means_by_name_and_version_and_a_stack_counts_for_its_latest_member():
    record = LiveRecord(0)
    record.hear(answered(member("policy", 2), red=[[1, 2], [3, math.nan]], blue=[[math.inf]]))
    record.hear(answered(member("policy", 1), red=[[0]]))
    record.hear(answered(member("policy", 2), red=[[6]]))
    record.hear(answered(red=[[-1]]))
    record.hear(answered(member("policy", 7, published_at=9), member("style", 1, 0.5), red=[[4]]))
    assert {(each["reward"], each["name"]): each["points"] for each in record.view("5m")["curves"]} == {
        ("red", "policy"): [[1, 0, 1], [2, 3, 4]],
        ("red", "base model"): [[0, -1, 1]],
        ("red", "policy with style ×0.5"): [[7, 4, 1]],
    }


@pytest.mark.slow
def test_nothing_grows_and_the_newest_stays():
    now = 0
    record = LiveRecord(3)
    record._now = lambda: now
    for version in range(1, 1001):
        now += 100
        for timeline in record._timelines.values():
            timeline.read_queue(now, 1)
        record.hear(answered(member("policy", version), red=[[1]], previews=[PREVIEW]))
        record.hear(answered(member(f"scratch-{version}", 1), red=[[1]]))
    view = json.loads(json.dumps(record.view("24h"), allow_nan=False))
    assert (len(view["timeline"]), len(view["curves"])) == (POINTS, MAX_CURVES)
    assert all(len(each._intervals) <= POINTS for each in record._timelines.values())
    assert [each[0] for each in view["curves"][0]["points"]] == list(range(1001 - MAX_VERSIONS, 1001))
    assert [each["source"] for each in view["samples"]] == ["policy@998", "policy@999", "policy@1000"]
    assert [(each["number"], each["seed"]) for each in record.view("5m", 999)["samples"]] == [(1000, str(2**63 - 1))]
