"""What `client.reward`, its route and `--reward` take. The gateway and the routes run here without Ray."""

import base64
import io
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import rlserve
from rlserve.cli import main
from rlserve.client.loop import wait_for
from rlserve.diffusion.pictures import decode, encode
from rlserve.errors import InvalidRequestError, NotFoundError, TooLargeError
from rlserve.protocol.reward_inputs import RewardRequest, as_arrays, split_for_bodies
from rlserve.serving.ingress.http import rewards
from tests.serving.in_process import in_process


def file(picture, kind="PNG", **options):
    picture.save(data := io.BytesIO(), kind, **options)
    return base64.b64encode(data.getvalue()).decode()


def noise(height, width):
    return np.random.default_rng(0).integers(256, size=(3, height, width), dtype=np.uint8)


def test_an_image_means_what_it_shows():
    palette = Image.new("P", (1, 1), 1)
    palette.putpalette([0, 0, 0, 10, 20, 30])
    for text, colour in [
        (file(Image.new("L", (1, 1), 9)), [9, 9, 9]),
        (file(Image.fromarray(np.full((1, 1), 0x4040, np.uint16))), [64, 64, 64]),
        (file(palette), [10, 20, 30]),
        (file(palette, transparency=1), [255, 255, 255]),
        (file(Image.new("RGBA", (1, 1), (255, 0, 0, 51)), "WEBP", lossless=True), [255, 204, 204]),
    ]:
        assert decode(text, 0).flatten().tolist() == colour
    exif = Image.Exif()
    exif[0x0112] = 6  # turn it clockwise to view it
    text = file(Image.fromarray(noise(2, 5).transpose(1, 2, 0)), exif=exif)
    [given_as_pil] = as_arrays([Image.open(io.BytesIO(base64.b64decode(text)))])
    for upright in (decode(text, 0), given_as_pil):
        assert np.array_equal(upright, np.rot90(noise(2, 5), -1, axes=(1, 2)))


@pytest.mark.parametrize(
    "images", [torch.zeros(1, 3, 2, 2), torch.zeros(1, 2, 2, 3, dtype=torch.uint8), "a.png", [None]]
)
def test_other_images_are_refused(images):
    with pytest.raises(InvalidRequestError, match="uint8"):
        as_arrays(images)


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(1, 70), st.integers(1, 70)), min_size=1, max_size=12), st.integers(1, 50_000))
def test_split_bodies_fit_the_limit(sizes, limit):
    images = [noise(*size) for size in sizes]
    request = RewardRequest(prompts=["é" * 100] * len(images))
    runs = split_for_bodies(images, request, limit)
    assert [index for run in runs for index in run] == list(range(len(images)))
    for run in runs:
        prompts, metadata = request.rows(run)
        body = {"images": [encode(images[i]) for i in run], "prompts": prompts, "metadata": metadata, "timeout": 1e9}
        assert len(run) == 1 or len(json.dumps(body)) <= limit


class Widths:
    async def score(self, images, prompts, metadata):
        return [images.shape[-1] + len(prompt) for prompt in prompts]


@pytest.fixture
def post(tmp_path, monkeypatch):
    limits = {"max_pixels": 200 * 200, "max_samples": 3, "max_queued_bytes": 200_000}
    with in_process(tmp_path, monkeypatch, rewards={"red": "color:red"}, **limits) as service:
        service.gateway._rewards = {"red": Widths()}
        transport = service.connect(http=True)._inner

        def post(images, name="red", **fields):
            body = {"images": images, "prompts": ["a" * i for i in range(len(images))]} | fields
            return wait_for(transport._json("POST", f"/v1/rewards/{name}", json=body))

        yield post
        assert service.gateway.admission.queued == {"samples": 0, "bytes": 0}


def test_the_route_takes_files_longer_than_any_prompt(post):
    small = Image.new("RGB", (10, 10))
    images = [file(small, "JPEG"), encode(noise(200, 200)), file(small, "WEBP")]
    assert post(images) == {"name": "red", "rewards": [10, 201, 12]}
    for bad in ("http://127.0.0.1/a.png", file(small, "BMP"), images[1][:2000]):
        with pytest.raises(InvalidRequestError, match="image 1 isn't a whole PNG, JPEG or WebP"):
            post([images[0], bad])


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
    monkeypatch.delattr(rewards, "decode")
    with pytest.raises(error, match=message):
        post([file(Image.new("1", (side, side)))] * count, **fields)


def test_flags_add_to_the_files_rewards(tmp_path, monkeypatch):
    def launch(config, rewards, **_):
        assert rewards == {"a": "ocr", "b": {"spec": "color:blue", "replicas": 2}, "c": "http://127.0.0.1/#reward=x"}
        raise KeyboardInterrupt

    monkeypatch.setattr(rlserve, "launch", launch, raising=False)
    (tmp_path / "serve.yaml").write_text("rewards: {a: ocr, b: {spec: 'color:red', replicas: 2}}")
    flags = ["--reward", "b=color:blue", "--reward", "c=http://127.0.0.1/#reward=x"]
    assert main(["serve", "--config", str(tmp_path / "serve.yaml"), *flags]) == 130
