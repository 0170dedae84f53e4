"""Requests written for OpenAI and for vLLM-Omni."""

import io
import zipfile

import httpx
import openai
import pytest
from PIL import Image

from tests.service import decoded, difference

QUICK = {"seed": 7, "num_inference_steps": 3, "max_sequence_length": 16}


@pytest.fixture(scope="module")
def policy(service, tuned):
    yield service.publish("openai-style", tuned.model)
    service.remove("openai-style")


@pytest.fixture(scope="module")
def http(service):
    with httpx.Client(base_url=service.url, timeout=120, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def official(service, http):
    return openai.OpenAI(base_url=f"{service.url}/v1", api_key="unused", max_retries=0, http_client=http)


def post(http, **fields):
    return http.post("/v1/images/generations", json={"prompt": "a fox", **QUICK, **fields})


def test_openai_generates_from_the_adapter_that_model_names(official, policy, tuned, base):
    neutral = {"quality": "auto", "background": "opaque", "moderation": "low", "style": None, "user": "me"}
    reply = official.images.generate(model=policy.name, prompt="a fox", n=2, size="32x16", extra_body=QUICK, **neutral)
    assert reply.lora == {"name": policy.name, "version": policy.version, "digest": policy.digest}
    assert (reply.size, [each.seed for each in reply.data]) == ("32x16", [7, 8])
    for each in reply.data:
        image = decoded(each.model_dump())
        assert difference(image, tuned.image("a fox", each.seed, width=32, height=16)) <= 1
    assert difference(image, base.image("a fox", 8, width=32, height=16)) > 1


def test_openai_lists_models_and_raises_its_own_errors(official, service, policy):
    parents = {model.id: model.parent for model in official.models.list()}
    assert (parents[service.model], parents[policy.name]) == (None, service.model)
    assert official.models.retrieve(service.model).parent is None
    with pytest.raises(openai.NotFoundError, match="neither the base model"):
        official.images.generate(model="dall-e-3", prompt="a fox")
    with pytest.raises(openai.BadRequestError) as caught:
        official.images.generate(prompt="a fox", style="vivid")
    assert (caught.value.param, caught.value.type) == ("style", "invalid_request_error")


def test_an_adapter_wins_over_the_base_models_short_name(http, service, sd3, tuned):
    assert post(http, model=sd3.name).json()["lora"] is None
    service.publish(sd3.name, tuned.model)
    assert post(http, model=sd3.name).json()["lora"]["name"] == sd3.name
    service.remove(sd3.name)


def test_a_whole_vllm_omni_request_equals_diffusers(http, service, base):
    unset = dict.fromkeys(["bot_task", "layers", "system_prompt", "use_system_prompt", "true_cfg_scale", "lora"])
    idle = {"generator_device": "cpu", "vae_use_slicing": True, "vae_use_tiling": False, "return_stage_metrics": False}
    fields = {"seed": -3, "n": "1", "guidance_scale": "2.5", "negative_prompt": "blur", "max_sequence_length": None}
    reply = post(http, model=service.model, extra_params={"max_sequence_length": 8}, **fields, **unset, **idle).json()
    expected = base.image("a fox", -3, guidance_scale=2.5, negative_prompt="blur", max_sequence_length=8)
    assert difference(decoded(reply["data"][0]), expected) <= 1


def test_every_lora_spelling_gives_one_image(http, service, tuned, lora_dir, name):
    tuned.model.save_pretrained(path := str(lora_dir / name))
    expected = tuned.image("a fox", 7, scale=0.5)
    for lora in (
        {"name": name, "local_path": path, "scale": 0.5, "int_id": 8001},
        {"lora_name": name, "lora_path": path, "lora_scale": "0.5", "lora_int_id": "8001"},
        {"adapter": name, "path": path, "lora_scale": 0.5},
        {"name": name, "lora_local_path": path, "scale": 0.5},
    ):
        assert difference(decoded(post(http, lora=lora).json()["data"][0]), expected) <= 1
    service.remove(name)


@pytest.mark.parametrize(("asked", "kind"), [("png", "PNG"), ("jpg", "JPEG"), ("JPEG", "JPEG"), ("webp", "WEBP")])
def test_output_formats(http, asked, kind):
    reply = post(http, output_format=asked, output_compression=50).json()
    assert decoded(reply["data"][0]).format == kind == reply["output_format"].upper()


def test_files_come_as_an_image_or_a_zip(http, policy):
    one = post(http, response_format="file", output_format="jpeg", output_compression=10, model=policy.name)
    assert (one.headers["content-type"], one.headers["x-rlserve-digest"]) == ("image/jpeg", policy.digest)
    assert Image.open(io.BytesIO(one.content)).format == "JPEG"
    two = post(http, response_format="file", output_format="jpeg", n=2, model=policy.name)
    with zipfile.ZipFile(io.BytesIO(two.content)) as archive:
        assert archive.namelist() == ["image_0.jpeg", "image_1.jpeg"]
        assert len(archive.read("image_0.jpeg")) > len(one.content)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("quality", "hd"),
        ("background", "transparent"),
        ("response_format", "url"),
        ("output_format", "gif"),
        ("stream", True),
        ("generator_device", "cuda"),
        ("vae_use_tiling", True),
        ("layers", 4),
        ("system_prompt", "be vivid"),
        ("extra_params", {"eta": 1}),
        ("extra_params", {"max_sequence_length": 8}),
        ("true_cfg_scale", 4),
        ("n", 11),
        ("size", "large"),
        ("size", "33x32"),
        ("size", "0x32"),
        ("num_inference_steps", 201),
        ("lora", {"name": "a", "adapter": "b"}),
        ("lora", {"scale": 0.5}),
        ("lora", 3),
    ],
)
def test_what_cant_be_honoured_is_a_400_that_names_the_field(http, field, value):
    reply = post(http, **{field: value})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)


@pytest.mark.parametrize(
    ("content", "kind", "message"),
    [
        ('{"prompt": ', "application/json", "isn't JSON"),
        ('{"prompt": "a fox"}', "application/x-www-form-urlencoded", "Content-Type: application/json"),
        ('{"prompt": "\\ud800"}', "application/json", "prompt"),
    ],
)
def test_a_malformed_body_is_explained(http, content, kind, message):
    reply = http.post("/v1/images/generations", content=content, headers={"content-type": kind})
    assert reply.status_code == 400 and message in reply.json()["error"]["message"]


def test_the_openapi_page_describes_every_route(http):
    schema = http.get("/openapi.json").json()
    for path, methods in schema["paths"].items():
        for operation in methods.values():
            assert operation["description"] and operation["responses"]["200"]["content"], path
            if body := operation.get("requestBody", {}).get("content", {}).get("application/json"):
                assert "examples" in str(schema["components"]["schemas"][body["schema"]["$ref"].split("/")[-1]]), path
