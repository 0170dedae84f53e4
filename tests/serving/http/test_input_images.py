"""How input images travel: once, and decoded last. The routes run here without Ray or a model."""

import asyncio
import base64
import io
import json
import pickle
import threading
from dataclasses import replace
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile

from rlserve.client.client import read_request
from rlserve.client.over_http import HttpTransport
from rlserve.diffusion import pictures
from rlserve.diffusion.request import RolloutRequest, by_group
from rlserve.errors import BusyError, InvalidRequestError, TooLargeError
from rlserve.serving.http import sampling
from tests.diffusion.plans import PROFILE
from tests.media import saved
from tests.serving.http.planner import Planner
from tests.toys.case import picture

EDITS = replace(PROFILE, family="StableDiffusion3Pipeline", max_input_images=3)
PHOTOS = [picture(seed, 8 + seed, 8) for seed in range(3)]
LIMITS = {
    "max_pixels": 100 * 100,
    "max_input_pixels": 100 * 100,
    "max_input_images": 2,
    "max_trajectory_bytes": 80_000,
    "max_queued_bytes": 100_000,
}


@pytest.fixture(scope="module")
def planner():
    return Planner(EDITS, **LIMITS)


def request(prompts="a", max_input_pixels=None, **options):
    return asyncio.run(read_request(RolloutRequest, prompts, options, {"max_input_pixels": max_input_pixels}))


def send(planner, *requests):
    """Gives the bodies that went over the wire."""
    bodies = []

    async def note(sent):
        bodies.append(json.loads(sent.content))

    async def main():
        transport = HttpTransport("http://127.0.0.1", None)
        routes = httpx.ASGITransport(planner.app)
        transport._http = httpx.AsyncClient(transport=routes, base_url="http://127.0.0.1")
        transport._http.event_hooks["request"].append(note)
        for each in requests:
            with pytest.raises(BusyError, match="planned"):
                await transport.sample(each, (), "0" * 32, 60, "test", ())

    asyncio.run(main())
    return bodies


def file(side, colour=0):
    return base64.b64encode(saved(Image.new("L", (side, side), colour))).decode()


@pytest.mark.slow
@settings(max_examples=8)
@given(st.lists(st.lists(st.integers(0, 2), max_size=2), min_size=1, max_size=4))
def test_each_prompt_gets_its_images_and_each_image_travels_once(planner, chosen):
    given = request(["a"] * len(chosen), input_images=[[PHOTOS[i].copy() for i in row] for row in chosen])
    [body] = send(planner, given)
    distinct = len({i for row in chosen for i in row})
    assert sum(isinstance(entry, str) for row in body["input_images"] for entry in row) == distinct
    over_http = [sample.group.inputs.images for sample in planner.plan.samples]
    for arrived in (over_http, pickle.loads(pickle.dumps(given)).input_images):
        assert [[image.pil() for image in row] for row in arrived] == [[PHOTOS[i] for i in row] for row in chosen]
        assert len({id(image) for row in arrived for image in row}) == distinct


def test_an_image_is_converted_encoded_and_decoded_once_and_never_on_an_event_loop(planner, monkeypatch):
    calls = []

    def watch(module, name):
        def watched(*args, **options):
            calls.append((name, threading.current_thread() is threading.main_thread()))
            return real(*args, **options)

        real = getattr(module, name)
        monkeypatch.setattr(module, name, watched)

    watch(pictures, "as_array")
    watch(pictures, "encode")
    watch(sampling, "decode")
    given = request(["a", "b"], input_images=[PHOTOS[:1], PHOTOS[:1]])
    send(planner, given, *by_group(given))
    assert calls == [("as_array", False), ("encode", False), *[("decode", False)] * 3]


def test_a_request_has_no_field_that_its_caller_didnt_use(planner):
    [body] = send(planner, request(seed=0, window=[]))
    assert body == {"prompts": ["a"], "seed": 0, "window": [], "lora": None, "timeout": 60}


@pytest.mark.slow
def test_files_and_latents_may_be_longer_than_any_prompt():
    planner = Planner(EDITS, max_prompt_length=8)
    latents = torch.randn(1, 4, 32, 32).bfloat16()
    send(planner, request(input_images=[[picture(0, 64, 64)]], latents=latents))
    assert np.array_equal(planner.plan.samples[0].latent.array, latents[0].float())


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (PHOTOS[0], r"a list of images for each prompt, such as \[\[image\]\]"),
        (PHOTOS[:1], "a list of images for each prompt"),
        ([["photo.png"]], r"image 0 is a str, and rlserve reads no path and fetches no URL: give PIL.Image.open"),
        ([[Path("photo.png")]], "reads no path"),
        ([PHOTOS[:1], [PHOTOS[0], torch.zeros(3, 2, 2)]], r"image 1 of prompt 1 must be .* not torch.float32"),
        ([[torch.zeros(4, 4, 3, dtype=torch.uint8)]], r"uint8 tensor \[3, H, W\], not torch.uint8 \[4, 4, 3\]"),
        ([[Image.open(io.BytesIO(saved(PHOTOS[0])[:-100]))]], "image 0 can't be read.*truncated"),
    ],
)
def test_a_python_caller_is_told_which_image_is_wrong(value, message):
    with pytest.raises(InvalidRequestError, match=f"^input_images: .*{message}") as caught:
        request(input_images=value)
    assert caught.value.param == "input_images"


def test_the_client_refuses_an_oversized_file_that_is_only_opened(monkeypatch):
    opened = Image.open(io.BytesIO(saved(PHOTOS[0])))
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    with pytest.raises(TooLargeError, match="input_images: image 0 has 64 pixels; max_input_pixels is 63"):
        request(input_images=[[opened]], max_input_pixels=63)


@pytest.mark.parametrize(
    ("files", "status", "message"),
    [
        ([[file(1)], [0, file(101)]], 413, "image 1 of prompt 1 has 10,201 pixels; max_input_pixels is 10,000"),
        ([[file(1)] * 3], 413, "3 images; max_input_images is 2"),
        ([[file(1)] * 4], 400, "4 images, and StableDiffusion3Pipeline takes at most 3"),
        ([[file(100, 1), file(100, 2)], [file(100, 3)]], 413, "90,000 bytes; max_trajectory_bytes is 80,000"),
        ([[file(1)]] * 3, 400, "3 entries; give 1, or 2"),
        ([[file(1)], [file(50)[:80]]], 400, "image 0 of prompt 1 isn't a whole PNG"),
        ([["http://127.0.0.1/a.png"]], 400, "fetches no URL"),
        ([[file(1)], [1]], 400, "image 0 of prompt 1 must be a file in base64, or the number"),
        ([[file(1)], [False]], 400, "must be a file"),
        ([[[file(1)]]], 400, "must be a file"),
        ([file(1)], 400, "a list of images for each prompt"),
    ],
)
def test_files_are_refused_before_any_is_decoded(planner, monkeypatch, files, status, message):
    monkeypatch.delattr(sampling, "decode")
    reply = planner.post(json={"prompts": ["a", "b"], "input_images": files})
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (status, "input_images")
    assert error["message"].startswith("input_images") and message in error["message"]


@pytest.mark.slow
def test_images_count_as_queued_while_they_are_decoded_and_within_the_deadline(monkeypatch):
    planner = Planner(EDITS, **LIMITS)
    body = {"prompts": "a", "n": 2, "input_images": [[file(100, 1), file(100, 2)]]}
    began, release = threading.Event(), threading.Event()

    def held(_):
        began.set()
        release.wait(60)

    async def main():
        first = asyncio.create_task(planner.send("POST", "/v1/rollouts", json=body))
        await asyncio.to_thread(began.wait, 60)
        refused = await planner.send("POST", "/v1/rollouts", json=body)
        late = await planner.send("POST", "/v1/rollouts", json=body | {"input_images": [[file(1)]], "timeout": 0.01})
        first.cancel()
        release.set()
        return refused, late

    monkeypatch.setattr(sampling, "_input_image", held)
    refused, late = asyncio.run(main())
    assert refused.status_code == 429 and "60,000 bytes are queued" in refused.text
    assert late.status_code == 504 and "input_images to be decoded" in late.text
    assert (planner.admission.totals["refused"], planner.admission.queued["bytes"]) == (2, 0)
