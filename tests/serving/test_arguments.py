"""No argument is ignored: on every path it changes the result, or it is refused.

The tests loop over the models' own fields, so a new field fails them until it has a case here.
"""

import httpx
import numpy as np
import pytest
from peft import get_peft_model_state_dict

import rlserve
from rlserve.client.keywords import PublishKeywords
from rlserve.diffusion.batch import from_bytes
from rlserve.diffusion.request import ImageRequest, RolloutRequest
from rlserve.errors import RLServeError
from rlserve.lora import LoRARequest
from rlserve.lora.formats import read_adapter
from rlserve.protocol.messages import Lora
from rlserve.serving.http.openai import ExtraParams, ImageBody
from rlserve.serving.http.routes import LoadBody, UnloadBody
from rlserve.serving.http.sampling import ImageBatchBody, RolloutBody
from tests.service import decoded
from tests.serving.arguments import BY_DESIGN, CHANGES, IMAGE_BODY, REFUSED, SAMPLING, outcome, same

TINY = {"prompts": "a", "n": 2, "seed": 0, "steps": 2, "max_sequence_length": 16}

# The full product is slow. By default one way to name an adapter stands for all, where the argument isn't about that.
WAYS = ["name", "Policy", "local_path", "LoRARequest"]
MOSTLY_SLOW_WAYS = [WAYS[0], *(pytest.param(way, marks=pytest.mark.slow) for way in WAYS[1:])]


def numbers(result):
    """What was computed, without the settings that a batch merely echoes."""
    if isinstance(result, list):
        return [np.asarray(image) for image in result]
    tensors = (result.images, result.final_latents, result.log_probs, result.means)
    return [result.metadata, *(None if each is None else each.numpy() for each in tensors)]


def with_option(field, value):
    return TINY | {field: value} | ({"seed": None} if field == "seeds" else {})


@pytest.fixture(scope="module")
def folders(references, lora_dir):
    for i in (0, 2):
        references[i].model.save_pretrained(lora_dir / f"arguments-{i}")
    return [str(lora_dir / f"arguments-{i}") for i in (0, 2)]


@pytest.fixture
def ways(client, folders, name):
    """Version 2 of an adapter, in each way that a request can name it. Version 1 has other weights, and is kept."""
    client.publish(name, folders[1], keep=2)
    yield {
        "name": {"name": name},
        "Policy": client.publish(name, folders[0]),
        "local_path": {"name": name, "local_path": folders[0]},
        "LoRARequest": LoRARequest(name, 9001, folders[0]),
    }
    client.remove(name)


@pytest.fixture(scope="module")
def post(service):
    def post(path, **options):
        reply = http.post(path, **options)
        if reply.is_error:
            raise RLServeError.from_json(reply.json())
        return reply

    with httpx.Client(base_url=service.url, timeout=120, trust_env=False) as http:
        yield post


@pytest.mark.slow
@pytest.mark.parametrize("way", MOSTLY_SLOW_WAYS)
@pytest.mark.parametrize(("kind", "method"), [(ImageRequest, "generate"), (RolloutRequest, "rollout")])
def test_every_sampling_argument(client, ways, way, kind, method):
    def sample(options):
        if way == "Policy":
            return numbers(getattr(ways[way], method)(**options))
        return numbers(getattr(client, method)(lora=ways[way], **options))

    usual = sample(TINY)
    assert same(sample(TINY), usual)
    found, expected = {}, {}
    for field in RolloutRequest.model_fields.keys() - BY_DESIGN.keys():
        options = with_option(field, SAMPLING[field][0])
        found[field] = outcome(field, usual, lambda options=options: sample(options))
        expected[field] = SAMPLING[field][1] if field in kind.model_fields else REFUSED
    assert found == expected


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_every_argument_that_chooses_the_adapter(client, ways, way, folders):
    """Inside `lora` where that is a dict, and beside it. No value fits the adapter as it is usually chosen."""
    values = {"name": "not a name", "version": 1, "min_version": 99, "digest": "0" * 32, "scale": 0.2}
    values |= {"local_path": folders[1]}  # last, since it publishes
    # int_id labels what a local_path publishes. Beside a name alone, which vLLM-Omni's clients send, the name decides.
    assert {*values, "int_id"} == set(Lora.model_fields)

    def sample(lora, **beside):
        return numbers(client.rollout(lora=lora, **TINY, **beside))

    lora = ways[way]
    usual = sample(lora)
    found = {}
    for field, value in values.items():
        found[f"{field} beside"] = outcome(field, usual, lambda given={field: value}: sample(lora, **given))
        if isinstance(lora, dict):
            found[f"{field} inside"] = outcome(field, usual, lambda given={field: value}: sample(lora | given))
    assert {key: value for key, value in found.items() if value not in (CHANGES, REFUSED)} == {}
    assert found["scale beside"] == CHANGES
    if way == "local_path":
        sample(lora | {"int_id": 9002})
        assert 9002 in client.list_loras()


SOURCES = {
    "PEFT model": lambda model, _: (model, {}),
    "diffusers model": lambda model, _: (model.get_base_model(), {}),
    "folder": lambda _, folder: (folder, {}),
    "file": lambda _, folder: (f"{folder}/adapter_model.safetensors", {}),
    "state dict": lambda model, _: (get_peft_model_state_dict(model), {"config": model.peft_config["default"]}),
    "Adapter": lambda model, _: (read_adapter(model), {}),
}


def record(client, name):
    [found] = [each for each in client.status()["adapters"] if each["name"] == name]
    return [found["digest"], found["step"], len(found["versions"]), found["int_id"]]


@pytest.mark.slow
@pytest.mark.parametrize("kind", SOURCES)
def test_every_argument_of_publish(client, references, folders, name, kind):
    model = references[0].model
    source, needed = SOURCES[kind](model, folders[0])
    takes_config = kind in ("folder", "file", "state dict")
    cases = {
        "keep": (2, CHANGES),
        "step": (5, CHANGES),
        "int_id": (9003, CHANGES),
        "if_version": (99, REFUSED),
        "adapter_name": ("absent", REFUSED),
        "timeout": (-1, REFUSED),
        # publisher/test_full_weights.py has sources that take these four.
        "full": ("yes", REFUSED),
        "frozen": (True, REFUSED),
        "durable": (False, REFUSED),
        "deltas": (False, REFUSED),
        "config": (model.peft_config["default"].to_dict() | {"lora_alpha": 1}, CHANGES if takes_config else REFUSED),
    }
    assert PublishKeywords.__annotations__.keys() - BY_DESIGN.keys() == cases.keys()

    def publish(**options):
        client.publish(name, source, **needed | options)
        return record(client, name)

    client.publish(name, folders[1])
    found = {}
    for field, (value, _) in cases.items():
        usual = publish()
        if field == "keep":  # it shows only once a second version comes
            client.publish(name, folders[1])
        found[field] = outcome(field, usual, lambda given={field: value}: publish(**given))
    client.remove(name)
    assert found == {field: expected for field, (_, expected) in cases.items()}


@pytest.mark.parametrize("client", ["service"], indirect=True)
@pytest.mark.parametrize("way", ["name", "local_path"])
@pytest.mark.parametrize(("kind", "path"), [(RolloutBody, "/v1/rollouts"), (ImageBatchBody, "/v1/images/batches")])
def test_every_field_that_a_batch_body_adds(post, ways, way, kind, path):
    cases = {"lora": None, "version": 1, "min_version": 99, "scale": 0.2, "timeout": 1e-6}
    assert kind.model_fields.keys() - RolloutRequest.model_fields.keys() == cases.keys()

    def sample(**fields):
        return numbers(from_bytes(post(path, json=TINY | {"lora": ways[way]} | fields).content))

    usual = sample()
    with pytest.raises(rlserve.errors.DeadlineError):
        sample(timeout=cases.pop("timeout"))
    found = {field: outcome(field, usual, lambda given={field: cases[field]}: sample(**given)) for field in cases}
    version = CHANGES if way == "name" else REFUSED
    assert found == {"lora": CHANGES, "version": version, "min_version": REFUSED, "scale": CHANGES}


@pytest.mark.parametrize("client", ["service"], indirect=True)
@pytest.mark.parametrize("way", ["name", pytest.param("local_path", marks=pytest.mark.slow)])
def test_every_field_of_an_openai_request(post, ways, way):
    def generate(**fields):
        body = {"prompt": "a", "n": 2, "seed": 0, "num_inference_steps": 2, "lora": ways[way]}
        reply = post("/v1/images/generations", json=body | fields)
        if reply.headers["content-type"] != "application/json":
            return [reply.headers["content-type"]]
        images = [decoded(each) for each in reply.json()["data"]]
        return [[image.format, np.asarray(image)] for image in images]

    usual = generate()
    found, expected = {}, {}
    for field in ImageBody.model_fields.keys() - BY_DESIGN.keys() - {"output_compression"}:
        value, expected[field] = IMAGE_BODY[field]
        found[field] = outcome(field, usual, lambda given={field: value}: generate(**given))
    assert found == expected
    assert not same(generate(output_format="jpeg", output_compression=0), generate(output_format="jpeg"))
    for field in ExtraParams.model_fields:
        assert not same(generate(extra_params={field: SAMPLING[field][0]}), usual), field


def test_every_field_of_vllms_routes(post, service, folders, name):
    assert LoadBody.model_fields.keys() == {"lora_name", "lora_path", "load_inplace"}
    assert UnloadBody.model_fields.keys() - BY_DESIGN.keys() == {"lora_name"}
    first = post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": folders[0]}).json()
    other = {"lora_name": name, "lora_path": folders[1]}
    with pytest.raises(RLServeError, match="load_inplace"):
        post("/v1/load_lora_adapter", json=other)
    post("/v1/load_lora_adapter", json=other | {"load_inplace": True})
    assert service.policy(name).digest != first["digest"]
    post("/v1/unload_lora_adapter", json={"lora_name": name})
    with pytest.raises(rlserve.errors.NotFoundError):
        service.policy(name)
