"""A model that edits, through OpenAI's client, vLLM-Omni's forms and our own client. It runs here without Ray."""

import io
import json
from dataclasses import replace

import numpy as np
import openai
import pytest
import torch
from PIL import Image

from rlserve.client.connection import wait_for
from rlserve.errors import InvalidRequestError, NotFoundError, RLServeError
from rlserve.protocol.messages import ModelInfo
from rlserve.serving.http.openai import EditBody
from tests.media import data_url, saved, turned
from tests.service import decoded, difference
from tests.serving.arguments import BY_DESIGN, CHANGES, IMAGE_BODY, REFUSED, outcome, same
from tests.serving.edits import FORM, PHOTOS, SMALL
from tests.serving.toy_service import toy_service
from tests.toys.case import picture

OURS = {"steps": 2, "height": 16, "width": 16, **SMALL}
THEIRS = {"num_inference_steps": 2, "height": 16, "width": 16, **SMALL}


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    with toy_service("kontext", tmp_path_factory.mktemp("kontext")) as toy:
        yield toy


def edit_with_openai(toy, extra=(), **arguments):
    async def edit():
        official = openai.AsyncOpenAI(base_url="http://127.0.0.1/v1", api_key="-", max_retries=0, http_client=toy.http)
        body = {"seed": 7, "num_inference_steps": 2, "max_sequence_length": 16, **dict(extra)}
        return await official.images.edit(prompt="a fox", size="16x16", extra_body=body, **arguments)

    return wait_for(edit())


@pytest.mark.slow
def test_openai_edits_a_rotated_jpeg_as_diffusers_edits_what_it_shows(toy):
    data = saved(PHOTOS[0], "JPEG", exif=turned(6))
    upright = Image.open(io.BytesIO(data)).transpose(Image.Transpose.ROTATE_270)
    neutral = {"stream": False, "partial_images": 0, "quality": "auto", "background": "opaque", "store": False}
    reply = edit_with_openai(toy, SMALL, image=("photo.jpg", data), model="tuned", n=2, **neutral)
    assert reply.lora == {"name": "tuned", "version": 1, "digest": toy.policy.digest}
    assert (reply.size, [each.seed for each in reply.data]) == ("16x16", [7, 8])
    for each in reply.data:
        expected = toy.expected(each.seed, prompt="a fox", input_images=[[upright]], **THEIRS)
        assert difference(decoded(each.model_dump()), expected) <= 1


def test_every_way_that_openai_sends_an_image_and_a_lora_gives_one_result(toy):
    expected = toy.expected(
        7, prompt="a fox", input_images=[PHOTOS[:1]], joint_attention_kwargs={"scale": 0.5}, **THEIRS
    )
    lora = {"name": "tuned", "scale": 0.5}
    for arguments, extra in [
        ({"image": [saved(PHOTOS[0])]}, {"lora": lora}),
        ({"image": saved(PHOTOS[0], "WEBP", lossless=True)}, {"lora": json.dumps(lora)}),
        ({"images": [{"image_url": data_url(PHOTOS[0])}]}, {"lora": lora}),
    ]:
        assert (
            difference(decoded(edit_with_openai(toy, SMALL | extra, **arguments).data[0].model_dump()), expected) <= 1
        )


@pytest.mark.slow
def test_openai_sends_several_images_in_their_order(tmp_path):
    with toy_service("klein_images", tmp_path) as toy:
        photos = [picture(0, 64, 64), picture(1, 64, 96)]
        reply = edit_with_openai(toy, image=[saved(each) for each in photos], model="tuned")
        arguments = {"prompt": "a fox", "num_inference_steps": 2, "height": 16, "width": 16, "max_sequence_length": 16}
        image = decoded(reply.data[0].model_dump())
        assert difference(image, toy.expected(7, input_images=[photos], **arguments)) <= 1
        assert difference(image, toy.expected(7, input_images=[photos[::-1]], **arguments)) > 1


@pytest.mark.parametrize(
    ("arguments", "param", "message"),
    [
        ({"image": saved(PHOTOS[0]), "mask": saved(PHOTOS[1])}, "mask", "no model here takes a mask"),
        ({"image": saved(PHOTOS[0]), "input_fidelity": "high"}, "input_fidelity", "unknown"),
        ({"image": saved(PHOTOS[0]), "response_format": "url"}, "response_format", "b64_json"),
        ({"image": [saved(each) for each in PHOTOS]}, "image", "has 2 images, and FluxKontextPipeline takes at most 1"),
        ({"image": saved(PHOTOS[0])[:-100]}, "image", "image 0 isn't a whole PNG, JPEG or WebP"),
        ({"images": [{"image_url": "http://127.0.0.1/a.png"}]}, "images", "fetches no URL"),
        ({"images": [{"file_id": "file-1"}]}, "images", "file_id: unknown"),
    ],
)
def test_openai_is_told_what_cant_be_honoured(toy, arguments, param, message):
    with pytest.raises(openai.BadRequestError, match=message) as caught:
        edit_with_openai(toy, **arguments)
    assert caught.value.param == param


@pytest.mark.slow
def test_every_field_of_an_edit(toy):
    def edit(**fields):
        fields = FORM | {"image": data_url(PHOTOS[0]), "lora": "tuned"} | fields
        parts = {key: (None, each if isinstance(each, str) else json.dumps(each)) for key, each in fields.items()}
        reply = toy.post("/v1/images/edits", files=parts)
        if reply.headers["content-type"] != "application/json":
            return [reply.headers["content-type"]]
        return [[image.format, np.asarray(image)] for image in map(decoded, reply.json()["data"])]

    cases = IMAGE_BODY | {
        "n": (2, CHANGES),
        "flow_shift": (3, REFUSED),  # Kontext has none
        "extra_params": ({"max_sequence_length": 2}, REFUSED),  # every edit here gives another
        "true_cfg_scale": (5, CHANGES),
        "image": (data_url(PHOTOS[1]), CHANGES),
        "url": (data_url(PHOTOS[1]), CHANGES),
        "images": ("a form has no list of objects", REFUSED),
        "input_size": ("stretch", REFUSED),  # every edit here has "keep"; "auto" makes it a million pixels
        "mask": (data_url(PHOTOS[1]), REFUSED),
        "mask_image": (data_url(PHOTOS[1]), REFUSED),
        "store": (True, REFUSED),
    }
    guided = {"negative_prompt": "dull", "true_cfg_scale": 3}
    usual = edit(**guided)
    found, expected = {}, {}
    for field in EditBody.model_fields.keys() - BY_DESIGN.keys() - {"output_compression"}:
        value, expected[field] = cases[field]
        given = guided | {field: value} | ({"image": ""} if field == "url" else {})
        found[field] = outcome(field, usual, lambda given=given: edit(**given))
    assert found == expected
    assert not same(edit(output_format="jpeg", output_compression=0), edit(output_format="jpeg"))


def test_the_other_routes_say_which_one_is_right(toy, monkeypatch):
    info = toy.service.model_info
    only_edits = ModelInfo(replace(info.profile, min_input_images=1), info.table)  # Kontext itself also takes no image
    monkeypatch.setattr(toy.service.gateway, "model_info", only_edits)
    for path, options, message in [
        ("/v1/images/generations", {"json": {"prompt": "a"}}, "edits an image: use POST /v1/images/edits"),
        ("/v1/videos/sync", {"data": {"prompt": "a"}}, "makes images: use POST /v1/images/edits"),
        ("/v1/images/edits", {"data": {"prompt": "a"}}, "image: give the file"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            toy.post(path, **options)
    with pytest.raises(NotFoundError, match="neither the base model"):
        toy.post("/v1/images/edits", data=FORM | {"model": "gpt-image-1"}, files={"image": saved(PHOTOS[0])})


@pytest.mark.parametrize("way", ["ray", "http"])
def test_our_client_edits_each_prompts_own_image(toy, way):
    policy = toy.clients[way].policy("tuned")
    tensor = torch.tensor(np.asarray(PHOTOS[1])).permute(2, 0, 1)
    images = policy.generate(["a"] * 3, input_images=[[PHOTOS[0]], [tensor], [PHOTOS[0]]], seeds=[1, 1, 2], **OURS)
    for image, photo, seed in zip(images, [*PHOTOS, PHOTOS[0]], [1, 1, 2], strict=True):
        assert difference(image, toy.expected(seed, prompt="a", input_images=[[photo]], **THEIRS)) <= 1
    assert difference(images[0], images[1]) > 1


def test_a_tree_from_given_latents_and_sigmas_is_the_same_on_every_path(toy):
    shape = toy.policy.rollout("a", input_images=[PHOTOS[:1]], **OURS).final_latents.shape[1:]
    latents = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    options = {"input_images": [[each] for each in PHOTOS], "latents": latents, "branches": [2], "window": [0]}
    options |= OURS | {"sigmas": [0.9, 0.4], "seed": 0}
    batches = []
    for client in toy.clients.values():
        policy = client.policy("tuned")
        streamed = sorted(policy.stream(["a", "a"], **options), key=lambda group: group.positions[0])
        batches += [policy.rollout(["a", "a"], **options), type(streamed[0]).concat(streamed)]
    for batch in batches:
        assert torch.equal(batch.latents[:, 0], latents.repeat_interleave(2, 0))
        assert batch.sigmas.tolist() == pytest.approx([0.9, 0.4, 0])
        assert (batch.group_ids, batch.nodes.tolist()) == (batches[0].group_ids, batches[0].nodes.tolist())
        assert torch.allclose(batch.final_latents, batches[0].final_latents, atol=1e-4)


@pytest.mark.parametrize(("timeout", "expected"), [(None, [1800, 3600, 5400]), (50, [50, 50, 50])])
def test_a_streams_default_deadline_allows_for_the_groups_ahead(toy, monkeypatch, timeout, expected):
    client = toy.service.connect()
    sample, given = client._transport.sample, {}

    def noted(request, lora, key, seconds, *more):
        given[request.prompts[0]] = seconds
        return sample(request, lora, key, seconds, *more)

    monkeypatch.setattr(client._transport, "sample", noted)
    list(client.policy("tuned").stream(["a", "b", "c"], timeout=timeout, **OURS))
    assert [given[prompt] for prompt in "abc"] == expected


@pytest.mark.parametrize("field", ["input_images", "latents"])
def test_the_reply_to_a_request_with_other_arrays_is_refused(toy, monkeypatch, field):
    client = toy.service.connect()
    options = OURS | {"input_images": [PHOTOS[:1]], "seed": 0}
    options["latents"] = client.rollout("a", **options).final_latents
    stale = client.rollout("a", **options)

    async def cached(*_):
        return stale

    monkeypatch.setattr(client._transport, "sample", cached)
    assert client.rollout("a", **options).final_latents is stale.final_latents
    other = {"input_images": [PHOTOS[1:]], "latents": -options["latents"]}[field]
    with pytest.raises(RLServeError, match=r"doesn't answer this request.*(input images|another latent)"):
        client.rollout("a", **options | {field: other})
