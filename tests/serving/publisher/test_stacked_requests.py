"""Stacks through the client and every route. Expected images come from PEFT with several active adapters."""

import json
from dataclasses import replace

import openai
import pytest
import torch
from peft import LoraConfig, get_peft_model_state_dict
from safetensors import safe_open

from rlserve import Batch
from rlserve.client.connection import wait_for
from rlserve.errors import ConflictError, InvalidRequestError
from tests.media import saved
from tests.service import QUICK, decoded, difference
from tests.serving.edits import FORM, PHOTOS
from tests.serving.publisher.conftest import Tuned
from tests.serving.toy_service import toy_service

STACK = ["full", {"name": "style", "scale": 0.5}, "policy"]
IMAGE = {"prompt": "a", "seed": 1, "num_inference_steps": 3, "max_sequence_length": 16}


@pytest.fixture(scope="module")
def expected(references):
    reference = Tuned(1)
    for name, each in zip(("style", "policy"), references, strict=False):
        config = each.model.peft_config["default"]
        config = LoraConfig(r=config.r, lora_alpha=config.lora_alpha, target_modules=config.target_modules)
        reference.model.add_adapter(config, name)
        state = get_peft_model_state_dict(each.model)
        state = {
            key.removeprefix("base_model.model.").replace(".weight", f".{name}.weight"): state[key] for key in state
        }
        assert not reference.model.load_state_dict(state, strict=False).unexpected_keys
    reference.model.set_adapters(["style", "policy"], [0.5, 1.0])
    return reference.image("a", 1)


@pytest.fixture
def stamps(served, tuned, references):
    policies = [
        served.publish("full", tuned[0].model, full=True),
        served.publish("style", references[0].model),
        served.publish("policy", references[1].model, step=7),
    ]
    fields = ("name", "version", "digest", "step", "full")
    return [
        {field: getattr(each, field) for field in fields} | {"scale": scale}
        for each, scale in zip(policies, (1, 0.5, 1), strict=True)
    ]


def test_an_image_is_pefts_and_names_every_member(either, stamps, expected):
    [image] = either.generate("a", lora=[either.policy("full"), *STACK[1:]], seed=1, **QUICK)
    assert difference(image, expected) <= 1
    assert (image.info["adapters"], image.info["lora"]) == (stamps, "policy")
    assert either.generate("a", lora=[], **QUICK)[0].info["adapters"] == []


def test_openais_reply_and_a_files_headers_name_every_member(call, stamps, expected):
    spelt = ["full", {"lora_name": "style", "lora_scale": 0.5, "version": None}, "policy"]
    reply = call("POST", "/v1/images/generations", json=IMAGE | {"lora": spelt, "model": "full"}).json()
    assert difference(decoded(reply["data"][0]), expected) <= 1
    assert (reply["adapters"], reply["lora"]["name"]) == (stamps, "policy")
    file = call("POST", "/v1/images/generations", json=IMAGE | {"lora": STACK, "response_format": "file"})
    assert json.loads(file.headers["X-Rlserve-Adapters"]) == stamps


@pytest.mark.slow
def test_a_wrong_stack_is_refused_with_its_place(call, stamps):
    for lora, message in [
        (["style", {"name": "policy", "scale": "x"}], "lora.1.scale"),
        (["style", ["policy"]], "lora.1"),
        (["style", None], "lora.1"),
        (["style", {}], "lora[1] needs a name"),
        (["style"] * 9, "at most 8"),
        (["style", "style"], "twice"),
        (["style", "absent"], "absent"),
    ]:
        for path, body in [("/v1/images/generations", IMAGE), ("/v1/rollouts", {"prompts": "a"})]:
            reply = call("POST", path, json=body | {"lora": lora})
            assert reply.status_code in (400, 404) and message in reply.json()["error"]["message"], reply.text


@pytest.mark.slow
def test_a_form_takes_a_stack_as_json_or_as_names(tmp_path):
    with toy_service("kontext", tmp_path) as toy:
        toy.service.publish("copy", toy.policy)

        def members(**form):
            reply = toy.post("/v1/images/edits", data=FORM | form, files={"image": saved(PHOTOS[0])}).json()
            return [(each["name"], each["scale"]) for each in reply["adapters"]]

        def with_openai(lora):
            async def edit():
                official = openai.AsyncOpenAI(base_url="http://127.0.0.1/v1", api_key="-", http_client=toy.http)
                extra = {key: value for key, value in FORM.items() if key != "prompt"} | {"lora": lora}
                return await official.images.edit(prompt="a", image=saved(PHOTOS[0]), extra_body=extra)

            return [each["name"] for each in wait_for(edit()).adapters]

        assert members(lora=json.dumps([{"name": "copy", "scale": 0.5}, "tuned"])) == [("copy", 0.5), ("tuned", 1)]
        assert with_openai(["tuned", "copy"]) == ["tuned", "copy"]
        with pytest.raises(openai.BadRequestError, match="as JSON"):
            with_openai([{"name": "tuned"}, {"name": "copy", "scale": 0.5}])
        with pytest.raises(InvalidRequestError, match="given twice"):
            members(lora="tuned", **{"lora[]": "copy"})


def test_a_stream_keeps_the_versions_that_it_began_with(either, stamps, references, monkeypatch):
    options = {"n": 2, "seed": 0, "lora": STACK, **QUICK}
    whole = either.rollout(["a", "b", "c"], **options)
    groups = either.stream(["a", "b", "c"], **options)
    first = next(groups)
    either.publish("style", references[2].model)
    joined = Batch.concat(sorted([first, *groups], key=lambda group: int(group.positions[0])))
    assert joined.adapters == whole.adapters
    torch.testing.assert_close(joined.log_probs, whole.log_probs)
    with pytest.raises(ConflictError, match="min_version"):
        next(either.stream("a", lora="style", min_version=3, **QUICK))


@pytest.mark.slow
def test_a_batch_keeps_its_stamps_and_is_saved_in_format_4(served, stamps, tmp_path):
    client = served.connect(http=True)
    for lora in (STACK, "full", "style", None):
        batch = client.rollout(["a", "b"], lora=lora, seed=0, **QUICK)
        batch.save(tmp_path / "batch")
        with safe_open(tmp_path / "batch", "pt") as file:
            assert json.loads(file.metadata()["rlserve.batch"])["format"] == 4
        again = Batch.concat(Batch.load(tmp_path / "batch")[[1, 0]].to("cpu").groups())
        assert (again.adapters, again.timings) == (batch.adapters, batch.timings)


def test_batches_of_different_stacks_dont_join_and_a_join_has_the_slowest_timings(served, stamps):
    client = served.connect()
    stacks = STACK, STACK[1:], ["full", "style", "policy"]
    batch, *others = (client.rollout("a", lora=lora, **QUICK) for lora in stacks)
    for other in others:
        with pytest.raises(InvalidRequestError, match="stack differs"):
            Batch.concat([batch, other])
    parts = [replace(batch, timings=each) for each in ({}, {"queue": 3, "denoise": 1}, {"queue": 1, "denoise": 2})]
    assert Batch.concat(parts).timings == {"queue": 3, "denoise": 1}
