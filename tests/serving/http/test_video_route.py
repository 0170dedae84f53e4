"""Video models, through vLLM-Omni's route and our own client. They run here without Ray."""

import json
import sys

import numpy as np
import pytest
import torch

from rlserve.errors import ConfigError, InvalidRequestError
from rlserve.serving.http.openai import VideoBody
from rlserve.videos import to_mp4
from tests.media import data_url, played, saved
from tests.service import difference
from tests.serving.arguments import BY_DESIGN, CHANGES, IMAGE_BODY, REFUSED, outcome
from tests.serving.edits import PHOTOS
from tests.serving.toy_service import toy_service

PATH = "/v1/videos/sync"
SMALL = {"height": 16, "width": 32, "max_sequence_length": 16, "guidance_scale": 2.0}
FORM = {"prompt": "a", "seed": 3, "model": "tuned", "num_inference_steps": 3, "num_frames": 5, **SMALL}
THEIRS = {"prompt": "a", "num_inference_steps": 3, "frames": 5, **SMALL}


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    with toy_service("wan-i2v-a14b", tmp_path_factory.mktemp("wan")) as toy:
        yield toy


def video(toy, photos=PHOTOS[:1], **fields):
    data = {key: each if isinstance(each, str) else json.dumps(each) for key, each in (FORM | fields).items()}
    return toy.post(PATH, data=data, files=[("input_reference", saved(each)) for each in photos])


@pytest.mark.slow
def test_the_mp4_has_diffusers_video_and_its_stamp(toy):
    reply = video(toy, PHOTOS, guidance_scale_2=6, boundary_ratio=0.8, generate_sound=False)
    headers = [reply.headers[f"x-rlserve-{key}"] for key in ("seed", "lora", "version", "digest")]
    assert (reply.headers["content-type"], headers) == ("video/mp4", ["3", "tuned", "1", toy.policy.digest])

    def error_against(**guidance):
        frames = np.stack(toy.expected(3, input_images=[PHOTOS], **THEIRS | guidance))
        compressed = to_mp4(torch.tensor(frames).permute(0, 3, 1, 2))
        return np.abs(played(reply.content)[1] - played(compressed)[1].astype(int)).mean()

    # Compression magnifies a difference of one grey level, so the scales swapped give the measure.
    assert error_against(guidance_scale_2=6) < error_against(guidance_scale=6, guidance_scale_2=2) / 2


@pytest.mark.slow
def test_every_field_of_a_video(toy):
    cases = IMAGE_BODY | {
        "model": ("absent", REFUSED),
        "lora": ({"name": "tuned", "scale": 0.1}, CHANGES),
        "num_inference_steps": (2, CHANGES),
        "max_sequence_length": (1, CHANGES),
        "guidance_scale_2": (30, CHANGES),
        "size": ("16x16", CHANGES),
        "width": (16, CHANGES),
        "height": (32, CHANGES),
        "num_frames": (1, CHANGES),
        "frames": (1, CHANGES),
        "seconds": (1, CHANGES),
        "fps": (8, CHANGES),
        "input_reference": (data_url(PHOTOS[1]), CHANGES),
        "image_reference": ({"image_url": data_url(PHOTOS[1])}, CHANGES),
        "input_size": ("keep", CHANGES),
        "boundary_ratio": (0.5, REFUSED),
        "generate_sound": (True, REFUSED),
        "enable_frame_interpolation": (True, REFUSED),
    }
    beside = {
        "size": {"height": "", "width": ""},
        "frames": {"num_frames": ""},
        "seconds": {"num_frames": ""},
        "input_reference": {"photos": []},
        "image_reference": {"photos": []},
        "input_size": {"photos": [PHOTOS[0].resize((16, 16))], "height": "", "width": ""},
    }
    usual = played(video(toy).content)
    assert (usual[0], usual[1].shape) == (16, (5, 16, 32, 3))
    found, expected = {}, {}
    for field in VideoBody.model_fields.keys() - BY_DESIGN.keys() - {"vae_use_tiling"}:
        value, expected[field] = cases[field]
        given = {field: value, **beside.get(field, {})}
        found[field] = outcome(field, usual, lambda given=given: played(video(toy, **given).content))
    assert found == expected
    whole, tiled = (played(video(toy, width=320, vae_use_tiling=on).content)[1] for on in (False, True))
    assert not np.array_equal(whole, tiled)  # only a frame over 256 pixels has several tiles


@pytest.mark.slow
def test_a_phones_photo_is_shrunk_to_the_videos_size(toy):
    photo = PHOTOS[0].resize((6000, 4000))
    frames = np.stack(toy.expected(3, input_images=[[photo]], **THEIRS))
    expected = played(to_mp4(torch.tensor(frames).permute(0, 3, 1, 2)))[1].astype(int)
    errors = [np.abs(played(video(toy, [each]).content)[1] - expected).mean() for each in (photo, PHOTOS[1])]
    assert errors[0] < errors[1] / 2


def test_seconds_go_from_the_first_frame_to_the_last(toy):
    rate, frames = played(video(toy, seconds=2, fps=2, num_frames="").content)
    assert (rate, len(frames)) == (2, 5)


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"num_frames": 8}, "num_frames", "such as 5 or 9"),
        ({"num_frames": "", "seconds": 1, "fps": 30}, "seconds", "such as 29 or 33"),
        ({"seconds": 1}, "seconds", "seconds makes frames 17, but num_frames makes it 5"),
        ({"size": "16x16"}, "width", "width makes width 32, but size makes it 16"),
        ({"size": "0x16"}, "size", "greater than or equal to 1"),
        ({"width": 24}, "width", "such as 16 or 32"),
        ({"boundary_ratio": 0.9}, "boundary_ratio", "fixed boundary_ratio of 0.8"),
        ({"photos": []}, "input_reference", "starts from an image"),
        ({"photos": [], "input_reference": "/tmp/photo.png"}, "input_reference", "reads no path"),
        ({"photos": [], "image_reference": {"image_url": "http://127.0.0.1/a"}}, "image_reference", "fetches no URL"),
        ({"image_reference": {"image_url": data_url(PHOTOS[0])}}, "image_reference", "not both"),
        ({"video_reference": {"video_url": "data:"}}, "video_reference", "unknown"),
    ],
)
def test_a_refusal_names_the_callers_own_field(toy, fields, param, message):
    with pytest.raises(InvalidRequestError, match=message) as caught:
        video(toy, **fields)
    assert caught.value.param == param


def test_the_image_routes_and_a_missing_encoder_are_refused_before_any_work(toy, monkeypatch):
    monkeypatch.delattr(toy.service.gateway, "admission")
    for path in ("/v1/images/generations", "/v1/images/edits"):
        body = {"prompt": "a"} | ({"url": [data_url(PHOTOS[0])]} if "edits" in path else {})
        with pytest.raises(InvalidRequestError, match="makes videos: use POST /v1/videos/sync"):
            toy.post(path, json=body)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ConfigError, match=r"rlserve\[video\]"):
        video(toy)


def test_our_client_gives_a_list_of_frames_for_each_video(toy):
    options = {"input_images": [PHOTOS[:1]], "guidance_scale_2": 6.0}
    expected = toy.expected(4, **THEIRS, **options)
    for client in toy.clients.values():
        videos = client.generate("a", lora="tuned", n=2, seed=3, steps=3, frames=5, **SMALL, **options)
        assert [[frame.info["seed"] for frame in frames] for frames in videos] == [[3] * 5, [4] * 5]
        assert difference(np.stack(videos[1]), np.stack(expected)) <= 1
