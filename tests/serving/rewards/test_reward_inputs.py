"""What `client.reward`, its route and `--reward` take. The gateway and the routes run here without Ray."""

import base64
import io
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import rlserve
from rlserve.cli import main
from rlserve.client.connection import wait_for
from rlserve.diffusion.pictures import encode
from rlserve.errors import InvalidRequestError, NotFoundError, TooLargeError
from rlserve.protocol.reward_inputs import RewardRequest, as_arrays, split_for_bodies
from rlserve.serving.http import routes
from tests.serving.in_process import in_process


def file(picture, kind="PNG", **options):
    picture.save(data := io.BytesIO(), kind, **options)
    return base64.b64encode(data.getvalue()).decode()


def noise(height, width):
    return np.random.default_rng(0).integers(256, size=(3, height, width), dtype=np.uint8)


@pytest.mark.parametrize(
    "images", [torch.zeros(1, 3, 2, 2), torch.zeros(1, 2, 2, 3, dtype=torch.uint8), "a.png", [None], [[[]]]]
)
def test_other_images_are_refused(images):
    with pytest.raises(InvalidRequestError, match="uint8"):
        as_arrays(images)


@settings(max_examples=20)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(1, 70), st.integers(1, 70)), min_size=1, max_size=12),
    st.integers(1, 50_000),
)
def test_split_bodies_fit_the_limit(sizes, limit):
    images = [np.stack([noise(*size)] * frames) if frames else noise(*size) for frames, *size in sizes]
    files = [encode(image) if image.ndim == 3 else list(map(encode, image)) for image in images]
    request = RewardRequest(prompts=["é" * 100] * len(images))
    runs = split_for_bodies(images, request, limit)
    assert [index for run in runs for index in run] == list(range(len(images)))
    for run in runs:
        prompts, metadata = request.part(run).prompts, [{}] * len(run)
        body = {"images": [files[i] for i in run], "prompts": prompts, "metadata": metadata, "timeout": 1e9}
        assert len(run) == 1 or len(json.dumps(body)) <= limit


class Widths:
    async def score(self, images, rows, caller):
        return [{"red": images.shape[-1] + len(row.prompt)} for row in rows]


@pytest.fixture
def post(tmp_path, monkeypatch):
    limits = {"max_pixels": 200 * 200, "max_samples": 3, "max_queued_bytes": 200_000}
    with in_process(tmp_path, monkeypatch, rewards={"red": "color:red"}, **limits) as service:
        service.gateway._rewards = {"red": Widths()}
        transport = service.connect(http=True)._transport

        def post(images, name="red", **fields):
            body = {"images": images, "prompts": ["a" * i for i in range(len(images))]} | fields
            return wait_for(transport._json("POST", f"/v1/rewards/{name}", json=body))

        yield post
        assert service.gateway.admission.queued == {"samples": 0, "bytes": 0}


@pytest.mark.slow
def test_the_route_takes_files_longer_than_any_prompt(post):
    small = Image.new("RGB", (10, 10))
    images = [file(small, "JPEG"), encode(noise(200, 200)), file(small, "WEBP")]
    assert post(images) == {"name": "red", "rewards": [10, 201, 12]}
    for bad in ("http://127.0.0.1/a.png", file(small, "BMP"), images[1][:2000]):
        with pytest.raises(InvalidRequestError, match="image 1 isn't a whole PNG, JPEG or WebP"):
            post([images[0], bad])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("side", "count", "fields", "error", "message"),
    [
        (201, 1, {}, TooLargeError, "max_pixels"),
        (1, 4, {}, TooLargeError, "max_samples"),
        (200, 2, {}, TooLargeError, "max_queued_bytes"),
        (1, 1, {"prompts": ["a" * 40_000]}, TooLargeError, "max_prompt_length"),
        (1, 2, {"prompts": "a"}, InvalidRequestError, "prompts has 1 entries for 2 images"),
        (1, 2, {"metadata": [{}]}, InvalidRequestError, "metadata has 1 entries"),
        (1, 1, {"name": "os:system"}, NotFoundError, "It has red"),
    ],
)
def test_a_request_is_refused_before_an_image_is_decoded(post, monkeypatch, side, count, fields, error, message):
    monkeypatch.delattr(routes, "decode")
    with pytest.raises(error, match=message):
        post([file(Image.new("1", (side, side)))] * count, **fields)


@pytest.mark.slow
@pytest.mark.parametrize("http", [False, True])
def test_images_are_admitted_and_scored_as_their_callers(tmp_path, monkeypatch, http):
    seen = []

    async def score(images, rows, caller):
        seen.append((caller, list(service.gateway.admission.callers)))
        return [{"red": 0.0}]

    monkeypatch.setenv("RLSERVE_CALLER", "judge")
    with in_process(tmp_path, monkeypatch, rewards={"red": "color:red"}) as service:
        service.gateway._rewards = {"red": SimpleNamespace(score=score)}
        service.connect(http).reward("red", [Image.new("RGB", (4, 4))], ["a"])
    assert seen == [("judge", ["judge"])]


class Brightness:
    async def score(self, images, rows, caller):
        """It tells the order of a video's frames, and a video of one frame from an image."""
        weights = np.arange(2, 2 + images.shape[1])[:, None, None, None] if images.ndim == 5 else 1
        return [{"red": each} for each in (images * weights).reshape(len(images), -1).sum(1).tolist()]


@pytest.mark.slow
@pytest.mark.parametrize("http", [False, True])
def test_videos_are_scored_whole(tmp_path, monkeypatch, http):
    videos = torch.randint(256, (2, 3, 3, 4, 6), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    expected = (videos.sum((2, 3, 4)) * torch.tensor([2, 3, 4])).sum(1).tolist()
    frames = [Image.fromarray(frame.permute(1, 2, 0).numpy()) for frame in videos[1]]
    with in_process(tmp_path, monkeypatch, rewards={"red": "color:red"}, max_video_pixels=3 * 4 * 6) as service:
        service.gateway._rewards = {"red": Brightness()}
        client = service.connect(http)
        assert client.reward("red", videos, ["a", "b"]).tolist() == expected
        first = videos[1, 0].sum().item()
        mixed = [frames, frames[0], videos[0], frames[:1]]
        assert client.reward("red", mixed, ["a"] * 4).tolist() == [expected[1], first, expected[0], 2 * first]
        for video, error, message in [
            (frames * 2, TooLargeError, "144 pixels in one video; max_video_pixels is 72"),
            ([], InvalidRequestError, "video 0 has no frames"),
            ([frames[0], frames[1].resize((2, 2))], InvalidRequestError, "frames of video 0 differ in size"),
            ([frames[0], "b.png"], InvalidRequestError, "frame 1 of video 0 is a str"),
        ]:
            with pytest.raises(error, match=message):
                client.reward("red", [video], "a")


@pytest.mark.slow
def test_frames_count_against_the_queue_before_they_are_decoded(post, monkeypatch):
    frame = file(Image.new("1", (100, 100)))
    assert post([[frame] * 6])["rewards"] == [100]
    with pytest.raises(InvalidRequestError, match="differ in size"):
        post([[frame, file(Image.new("1", (1, 1)))]])
    monkeypatch.delattr(routes, "decode")
    with pytest.raises(TooLargeError, match="max_queued_bytes"):
        post([[frame] * 7])


def test_flags_add_to_the_files_rewards(tmp_path, monkeypatch):
    def launch(config, rewards, **_):
        assert rewards == {"a": "ocr", "b": {"spec": "color:blue", "replicas": 2}, "c": "http://127.0.0.1/#reward=x"}
        raise KeyboardInterrupt

    monkeypatch.setattr(rlserve, "launch", launch, raising=False)
    (tmp_path / "serve.yaml").write_text("rewards: {a: ocr, b: {spec: 'color:red', replicas: 2}}")
    flags = ["--reward", "b=color:blue", "--reward", "c=http://127.0.0.1/#reward=x"]
    assert main(["serve", "--config", str(tmp_path / "serve.yaml"), *flags]) == 130
