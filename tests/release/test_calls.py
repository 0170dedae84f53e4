"""A running service still takes the calls that programs make to release 0.1.0, with each of their arguments."""

import asyncio
import json
import pickle
from pathlib import Path

import httpx
import pytest
from peft import get_peft_model_state_dict

import rlserve
from rlserve.cli import main
from rlserve.errors import AsleepError, ConflictError
from rlserve.lora import LoRARequest
from tests.release import replay
from tests.release.reference import QUICK, Reference, difference

SURFACE = Path(__file__).parent / "surface"
SAMPLING = QUICK | {"n": 1, "height": 16, "width": 24, "negative_prompt": "blurry", "flow_shift": 3.0, "timeout": 120}
SAMPLING["true_cfg_scale"] = None  # SD3 has none


@pytest.fixture(params=["ray", "http"])
def client(request, reopened):
    if request.param == "ray":
        address, name = None, reopened.status()["name"]
    else:
        address, name = reopened.url, "rlserve"
    with rlserve.connect(address, name=name, api_key=None, timeout=120) as client:
        yield client


def test_every_route_takes_its_fields_and_gives_its_keys(reopened, stored):
    with httpx.Client(base_url=reopened.url, timeout=120, trust_env=False) as http:
        for call in json.loads((SURFACE / "http.json").read_text()):
            reply, released = replay.send(http, call, stored / "adapters" / "policy-1"), call.pop("reply")
            assert reply.status_code == released["status"], (call, reply.text)
            assert reply.headers["content-type"].startswith(released["type"]), call
            assert set(released["headers"]) <= set(reply.headers), call
            if "keys" in released:
                assert set(released["keys"]) - replay.keys(reply.json()) == set(), call
        assert "/v1/rollouts" in http.get("/openapi.json").json()["paths"]


def test_every_metric_keeps_its_type_and_labels(reopened):
    reopened.generate("a", lora="style", **QUICK)
    series = replay.series(httpx.get(f"{reopened.url.rstrip('/')}/metrics", trust_env=False).text)
    for name, released in json.loads((SURFACE / "metrics.json").read_text()).items():
        assert series[name]["type"] == released["type"], name
        assert set(released["labels"]) <= set(series[name]["labels"]), name


def test_publishing(client, name, stored):
    model = Reference("policy-1").model
    options = {"keep": 2, "partial": False, "adapter_name": "default", "timeout": 120}
    first = client.publish(name, model, step=1, if_version=0, int_id=31, **options)
    with first.hold(timeout=120) as held:
        second = client.publish(name, get_peft_model_state_dict(model), config=model.peft_config, step=2, wait=False)
        assert (second.result().version, second.result().unchanged, held) == (2, True, first)
    third = asyncio.run(client.publish_async(name, stored / "adapters" / "policy-2", step=3))
    assert client.policy(name, version=3, timeout=120) == third
    with pytest.raises(ConflictError):
        client.publish(name, model, if_version=1)
    client.pin(name, pinned=False, timeout=120)
    client.remove(name, timeout=120)


def test_generating(client):
    policy = pickle.loads(pickle.dumps(client.policy("policy")))
    expected = Reference("policy-4").image("a", 3, scale=0.5, height=16, width=24, negative_prompt="blurry", **QUICK)
    for (image,) in (
        client.generate(prompts="a", lora="policy", version=4, min_version=4, scale=0.5, seed=3, **SAMPLING),
        client.generate(["a"], lora=policy, scale=0.5, seeds=[3], **SAMPLING),
        policy.generate(prompts="a", scale=0.5, seed=3, **SAMPLING),
        asyncio.run(policy.generate_async("a", scale=0.5, seed=3, **SAMPLING)),
    ):
        assert difference(image, expected) <= 1
        assert image.info.items() >= {"seed": 3, "lora": "policy", "version": 4, "digest": policy.digest}.items()


@pytest.mark.parametrize("sampler", ["sde", "cps", "dance_sde"])
def test_rolling_out(client, sampler):
    policy, model = client.policy("policy"), Reference("policy-4").model
    options = SAMPLING | {"n": 2, "sampler": sampler, "noise_level": 0.5, "window": range(2), "scale": 1.0}
    for batch in (
        client.rollout("a", lora="policy", version=4, min_version=4, seed=0, same_noise=True, **options),
        policy.rollout({"clip": [257, 64, 258], "t5": [64, 258]}, seeds=[1, 2], noise_seeds=[3, 4], **options),
        *policy.stream(["a"], seed=0, images=False, **options),
    ):
        assert batch.log_probs.shape == (2, 2)
        assert (batch.settings.sampler, batch.settings.noise_level) == (sampler, 0.5)
        scored = rlserve.score(model, batch, 1)
        assert (scored.log_prob - batch.log_probs[:, 1]).abs().max() <= 1e-5
        assert scored.prediction.allclose(rlserve.predict(model, batch, batch.latents[:, 1], batch.timesteps[:, 1]))


def test_a_seed_gives_the_samples_that_it_gave(reopened, stored):
    saved = rlserve.Batch.load(stored / "batch.safetensors")
    options = SAMPLING | {"n": 2, "steps": 6, "guidance_scale": 3.0, "window": [[0, 2, 3], [1, 2, 3]]}
    batch = reopened.rollout(saved.prompts, lora="policy", version=3, seeds=saved.seeds, **options)
    assert difference(batch.images, saved.images) <= 1
    assert (batch.log_probs - saved.log_probs).abs().max() <= 1e-5


def test_vllms_names(client, name, stored):
    request = LoRARequest(name, 41, str(stored / "adapters" / "policy-1"))
    assert client.add_lora(request, timeout=120)
    assert 41 in client.list_loras(timeout=120)
    assert client.generate("a", lora=request, **QUICK)[0].info["lora"] == name
    assert client.pin_lora(41, timeout=120)
    assert client.remove_lora(41, timeout=120)


def test_sleeping(client):
    client.sleep(timeout=120)
    try:
        with pytest.raises(AsleepError):
            client.generate("a", lora=None, **QUICK)
    finally:
        client.wake(timeout=120)
    assert client.status(timeout=120)["mode"] == "awake"
    assert client.url.startswith("http://")
    assert client.model.endswith("model")
    assert hasattr(client, "dashboard_url")


def test_the_commands_that_talk_to_a_service(reopened, name, stored, capsys):
    flags = ["--step", "1", "--keep", "2", "--if-version", "0", "--partial", "--url", reopened.url]
    assert main(["publish", name, str(stored / "adapters" / "style"), *flags]) == 0
    assert main(["status", "--url", reopened.url]) == 0
    assert name in capsys.readouterr().out
    assert main(["status", "--json", "--url", reopened.url]) == 0
    assert name in [each["name"] for each in json.loads(capsys.readouterr().out)["adapters"]]
