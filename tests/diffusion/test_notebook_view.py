"""What a notebook shows of a batch."""

import base64
import io
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from rlserve.diffusion.batch import Batch
from tests.checkout import ROOT


@pytest.fixture(scope="module")
def batch():
    stored = Batch.load(ROOT / "tests/release/stored/batch.safetensors")
    greys = 40 * torch.arange(len(stored), dtype=torch.uint8)
    return replace(stored, images=greys.view(-1, 1, 1, 1).expand(-1, 3, 8, 16))


def shown(batch):
    return ElementTree.fromstring(f"<div>{batch._repr_html_()}</div>")


def pictures(batch):
    sources = (each.get("src").removeprefix("data:image/webp;base64,") for each in shown(batch).iter("img"))
    return [Image.open(io.BytesIO(base64.b64decode(each))) for each in sources]


def test_each_sample_has_its_picture_and_seed(batch):
    found = pictures(batch)
    assert [each.size for each in found] == [(192, 96)] * len(batch)
    assert [np.mean(each) for each in found] == pytest.approx(batch.images[:, 0, 0, 0].tolist(), abs=2)
    assert [each.text for each in shown(batch).findall("div/pre")] == [f"seed {seed}" for seed in batch.seeds.tolist()]


@settings(max_examples=15)
@given(st.lists(st.sampled_from(["<script>", "</pre>", "&amp;", "$x$", '"', "狐"]), min_size=1).map("".join))
def test_users_text_stays_text(batch, text):
    view = shown(replace(batch[:1], prompts=[text], name=text, rewards={text: torch.tensor([0.5])}))
    heading, prompt, caption = (each.text for each in view.iter("pre"))
    assert text in heading and prompt == text and caption.endswith(f"\n{text} 0.5")
    assert {each.tag for each in view.iter()} == {"div", "pre", "img"}


def test_a_large_batch_and_a_long_video_are_cut(batch):
    assert len(pictures(many := batch[[0] * 40])) == 32 and "the first 32 shown" in many._repr_html_()
    frames = (3 * torch.arange(81, dtype=torch.uint8)).view(1, -1, 1, 1, 1).expand(-1, -1, 3, 8, 8)
    [video] = pictures(replace(batch[:1], images=None, videos=frames))
    assert video.n_frames == 14


def test_without_pictures_it_is_the_plain_line(batch):
    assert replace(batch, images=None)._repr_html_() is None
