"""The promises, on real Ray Serve with two replicas."""

import copy
import math
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import ray
import safetensors.torch
import torch
from peft import PeftModel, get_peft_model_state_dict

import rlserve
from rlserve import errors
from tests import toys
from tests.service import (
    QUICK,
    Reference,
    Traffic,
    decoded,
    difference,
    eventually,
    return_to_base_weights,
    store_stats,
)

ENDLESS = QUICK | {"steps": 1000, "n": 64}


def is_right(image, reference):
    return difference(image, reference.image("a", 1)) <= 1


def test_images_over_http_are_those_of_diffusers_with_peft(service, references, name):
    def post(**fields):
        body = {"prompt": "a fox", "n": 3, "seed": 7, "size": "48x32", "num_inference_steps": 4, **fields}
        return httpx.post(f"{service.url}/v1/images/generations", json=body, timeout=60)

    def check(reference, policy=None):
        reply = post(**{"lora": {"name": name}} if policy else {}).json()
        assert reply["lora"] == (policy and {"name": name, "version": policy.version, "digest": policy.digest})
        assert [item["seed"] for item in reply["data"]] == [7, 8, 9]
        for item in reply["data"]:
            expected = reference.image("a fox", item["seed"], 4, 256, width=48, height=32)
            assert difference(decoded(item), expected) <= 1

    check(base := Reference())
    for reference in (references[0], references[1], references[0]):
        check(reference, service.publish(name, reference.model))
    service.remove(name)
    check(base)
    assert post(lora={"name": name}).status_code == 404
    assert service.publish(name, references[0].model).version == 4


@pytest.mark.parametrize(("guidance", "window"), [(4.5, [0, 1]), (1.0, [2, 3])])
def test_log_probs_are_the_trainers(client, name, guidance, window):
    reference = Reference(4)
    pipe, prompts = reference.pipeline, ["a", "a longer one"]
    options = QUICK | {"steps": 5, "guidance_scale": guidance, "window": window, "noise_level": 0.6}
    batch = client.publish(name, reference.model).rollout(prompts, n=4, seed=3, **options)
    pipe.scheduler.set_timesteps(5)
    sigmas = pipe.scheduler.sigmas
    assert torch.equal(batch.sigmas, sigmas)
    with torch.no_grad():
        rows = [prompt for prompt in prompts for _ in range(4)]
        text, no_text, pooled, no_pooled = pipe.encode_prompt(rows, None, None, max_sequence_length=16)
    for j, i in enumerate(window):
        x, t = batch.latents[:, j], pipe.scheduler.timesteps[i].expand(8)
        with torch.no_grad():
            free, led = (pipe.transformer(x, e, p, t).sample for e, p in [(no_text, no_pooled), (text, pooled)])
        v, sigma, dt = free + guidance * (led - free), sigmas[i], sigmas[i + 1] - sigmas[i]
        g = 0.6 * math.sqrt(sigma / (1 - sigmas[max(i, 1)]))
        mean = x * (1 + g**2 * dt / (2 * sigma)) + v * (1 + g**2 * (1 - sigma) / (2 * sigma)) * dt
        expected = torch.distributions.Normal(mean, g * (-dt).sqrt()).log_prob(batch.next_latents[:, j]).mean((1, 2, 3))
        torch.testing.assert_close(batch.log_probs[:, j], expected, atol=1e-5, rtol=0)
        scored = rlserve.score(reference.model, batch, j)
        torch.testing.assert_close(scored.log_prob, expected, atol=1e-5, rtol=0)
    scored.log_prob.sum().backward()
    assert all(each.grad.abs().sum() > 0 for each in reference.model.parameters() if each.requires_grad)
    with reference.model.disable_adapter():
        assert (rlserve.score(reference.model, batch, 0).log_prob - batch.log_probs[:, 0]).abs().max() > 1e-3


def test_a_seed_means_one_sample_on_any_replica_and_over_either_transport(service, over_http):
    def samples():
        return [each["counts"]["samples"] for each in service.status()["replicas"]]

    return_to_base_weights(service)
    options = QUICK | {"steps": 7}  # new work, which the dispatcher splits evenly since it has measured no speeds
    before, together = samples(), service.rollout("a", n=8, seed=0, **options)
    eventually(lambda: all(now >= then + 4 for now, then in zip(samples(), before, strict=True)))
    assert len(together.final_latents.flatten(1).unique(dim=0)) == 8
    for i in (0, 7):
        one, other = (each.rollout("a", seeds=together.seeds[i : i + 1], **options) for each in (service, over_http))
        assert torch.equal(one.next_latents, other.next_latents)
        assert torch.equal(one.log_probs, other.log_probs)
        torch.testing.assert_close(one.next_latents[0], together.next_latents[i], atol=1e-4, rtol=0)


def test_every_setting_changes_the_output_and_is_echoed(over_http, references, name):
    policy, usual = over_http.publish(name, references[0].model), QUICK | {"n": 2, "seed": 0}
    plain = policy.rollout("a", **usual).final_latents
    changes = {"steps": 4, "height": 16, "width": 16, "guidance_scale": 2.0, "max_sequence_length": 8, "scale": -1.0}
    changes |= {"flow_shift": 1.5, "sampler": "cps", "noise_level": 0.2, "same_noise": True}
    for key, value in [*changes.items(), ("negative_prompt", "b"), ("window", [1]), ("seed", 1)]:
        batch = policy.rollout("a", **usual | {key: value})
        assert not torch.equal(batch.final_latents, plain), key
        assert key not in changes or getattr(batch.settings, "lora_scale" if key == "scale" else key) == value
    reply = httpx.post(f"{over_http.url}/v1/rollouts", json={"prompts": "a", "eta": 1})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "eta")


@pytest.mark.slow
def test_twenty_publishes_pass_sixteen_running_requests(service, over_http, references, name):
    with Traffic([service, over_http] * 8, name, references) as traffic:
        for i in range(20):
            traffic.publish((service, over_http)[i % 2])
            traffic.more(2)
    assert len({image.info["version"] for _, image in traffic.replies}) > 3


def test_a_refused_publish_changes_nothing(client, references, name):
    model = references[0].model
    client.publish(name, model)
    good, config = get_peft_model_state_dict(model), model.peft_config["default"]
    key = next(iter(good))
    misspelt = {each.replace("blocks.0.attn.to_q", "blocks.0.attn.to_qq"): tensor for each, tensor in good.items()}
    for weights, cause in [
        (misspelt, "to_qq"),
        (good | {key: good[key] * float("nan")}, "NaN"),
        (good | {key: good[key][:, :-1]}, "to_q"),
        ({each: tensor for each, tensor in good.items() if "to_v" not in each}, "to_v"),
    ]:
        with pytest.raises(errors.AdapterError, match=cause):
            client.publish(name, weights, config=config)
    with pytest.raises(errors.ConflictError, match="at version 1, not 3"):
        client.publish(name, references[1].model, if_version=3)
    for body in (b"not safetensors", pickle.dumps(good), safetensors.torch.save(good)[:-9]):
        assert httpx.post(f"{client.url}/v1/adapters/{name}", files={"weights": body}).status_code == 400
    [image] = client.generate("a", lora=name, seed=1, **QUICK)
    assert image.info["version"] == 1
    assert is_right(image, references[0])


def test_versions_are_the_services_and_steps_only_labels(client, references, name, caplog):
    a, b, c = (each.model for each in references)
    first = client.publish(name, a, step=5)
    assert client.publish(name, a, step=5) == first
    same = client.publish(name, a, step=6)
    assert (same.version, same.unchanged, same.digest) == (2, True, first.digest)
    assert "same weights" in caplog.text
    resumed = client.publish(name, b, step=4, keep=2)
    assert client.rollout("a", lora=name, min_version=3, **QUICK).step == 4
    client.publish(name, c, step=5)
    assert is_right(resumed.generate("a", seed=1, **QUICK)[0], references[1])
    for options, error in [
        ({"lora": same}, errors.GoneError),
        ({"lora": name, "min_version": 5}, errors.ConflictError),
        ({"lora": name, "version": 5}, errors.ConflictError),
        ({"lora": "nobody"}, errors.NotFoundError),
        ({"min_version": 1}, errors.InvalidRequestError),
        ({"height": 33}, errors.InvalidRequestError),
        ({"n": 5000}, errors.TooLargeError),
    ]:
        with pytest.raises(error) as caught:
            client.rollout("a", **QUICK | options)
        assert type(caught.value) is error


def test_a_held_version_outlives_publishes_and_removal_and_then_is_freed(client, references, name):
    policy = client.publish(name, references[0].model)
    [record] = [each for each in client.status()["adapters"] if each["name"] == name]
    reopened = Reference()
    PeftModel.from_pretrained(reopened.pipeline.transformer, record["path"])
    with policy.hold():
        client.publish(name, references[1].model)
        client.remove(name)
        assert is_right(policy.generate("a", seed=1, **QUICK)[0], reopened)
    with pytest.raises(errors.GoneError):
        policy.generate("a", **QUICK)
    eventually(lambda: not list(Path(record["path"]).parent.glob("v*")))


def test_every_rank_publishing_makes_one_version_and_racing_trainers_agree(service, over_http, references, name):
    with ThreadPoolExecutor(4) as pool:
        ranks = pool.map(lambda each: each.publish(name, references[0].model, step=1), [service, over_http] * 2)
        assert {policy.version for policy in ranks} == {1}
        racing = list(pool.map(lambda each: service.publish(name, each.model, step=2), references[1:]))
    assert sorted(policy.version for policy in racing) == [2, 3]
    winner = references[1 + (racing[1].version == 3)]
    assert all(is_right(image, winner) for image in service.generate("a", lora=name, seeds=[1, 1], **QUICK))


def test_publish_has_copied_when_it_returns_and_keeps_its_order(client, references, name):
    model = copy.deepcopy(references[0].model)
    futures = [client.publish(name, each, step=i, wait=False) for i, each in enumerate([references[1].model, model])]
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    assert is_right(client.generate("a", lora=name, seed=1, **QUICK)[0], references[0])
    assert [(each.result().version, each.result().step) for each in futures] == [(1, 0), (2, 1)]


def test_a_publish_is_resident_before_any_request_and_is_loaded_once(service, name):
    def loads():
        return sorted((each["id"], each["counts"]["adapter_loads"]) for each in service.status()["replicas"])

    policy = service.publish(name, Reference(5).model)
    wanted = {"name": name, "version": 1, "digest": policy.digest}
    eventually(lambda: [wanted in each["adapters"] for each in service.status()["replicas"]] == [True, True])
    before = loads()
    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(lambda _: policy.generate("a", **QUICK | {"steps": 1}), range(100)))) == 100
    service.pin(name, False)  # returns once every replica has reported again
    assert loads() == before


def test_nothing_is_left_of_replaced_versions(service, name):
    for each in service.status()["adapters"]:
        service.remove(each["name"])
    model = toys.add_lora(toys.pipeline("sd3").transformer, rank=256)
    parameter = next(each for each in model.parameters() if each.requires_grad)
    for step in range(40):
        parameter.data += 1
        service.publish(name, model, step=step)
    [record] = service.status()["adapters"]
    eventually(lambda: [each["adapter_bytes"] for each in service.status()["replicas"]] == [record["nbytes"]] * 2)
    eventually(lambda: [each.name for each in Path(record["path"]).parent.glob("v*")] == ["v40"])
    service.remove(name)  # replicas read an adapter this small in the object store itself
    eventually(lambda: store_stats().object_store_bytes_used < record["nbytes"])


def is_idle(service):
    status = service.status()
    return status["queued"] == {"samples": 0, "bytes": 0} and status["leases"] == 0


def has_stopped(service):
    def passes():
        service.pin(service.status()["adapters"][0]["name"], False)
        return [each["counts"]["forward_passes"] for each in service.status()["replicas"]]

    return passes() == passes()


def test_a_timeout_says_what_it_waited_for_and_stops_the_work(client, references, name):
    policy = client.publish(name, references[0].model)
    with pytest.raises(errors.DeadlineError, match=r"waited \S+ s for"):
        policy.rollout("a", timeout=0.5, **ENDLESS | {"window": []})
    eventually(lambda: is_idle(client) and has_stopped(client), 20)


def test_a_disconnect_stops_the_work_and_frees_its_lease(service, references, name):
    service.publish(name, references[0].model)
    url = httpx.URL(service.url)
    body = httpx.Request("POST", url, json={"prompts": "a", "lora": name, "window": [], **ENDLESS}).content
    with socket.create_connection((url.host, url.port)) as caller:
        head = f"POST /v1/rollouts HTTP/1.1\r\nHost: {url.host}\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(body)}"
        caller.sendall(head.encode() + b"\r\n\r\n" + body)
        eventually(lambda: service.status()["queued"]["samples"] == 64 and service.status()["leases"] == 1)
        assert len(service.generate("a", **QUICK)) == 1  # which doesn't wait behind it
        service.publish(name, references[1].model)  # nor does this
        service.remove(name)
        service.publish(name, references[1].model)
    eventually(lambda: is_idle(service) and has_stopped(service), 20)


def test_sleep_drains_and_wake_serves_what_was_published_meanwhile(client, references, name):
    policy = client.publish(name, references[0].model)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(policy.generate, "a", n=4, **QUICK | {"steps": 60})
        eventually(lambda: running.done() or ((now := client.status())["leases"] and now["queued"]["samples"]))
        try:
            client.sleep()
            assert len(running.result(10)) == 4
            assert [each["state"] for each in client.status()["replicas"]] == ["asleep"] * 2
            with pytest.raises(errors.AsleepError):
                client.generate("a")
            client.publish(name, references[1].model)
        finally:
            client.wake()
    assert is_right(client.generate("a", lora=name, seed=1, **QUICK)[0], references[1])


@pytest.mark.slow
def test_a_pickled_policy_samples_from_another_process(service, references, name):
    policy = service.publish(name, references[0].model)
    sample = ray.remote(num_cpus=0, max_calls=1)(lambda policy, options: policy.generate("a", seed=1, **options)[0])
    assert is_right(ray.get(sample.remote(policy, QUICK), timeout=120), references[0])
