"""Streams, async twins, paths and vLLM's names, against the running service."""

import asyncio
import inspect
import os
import subprocess
import sys

import httpx
import pytest
import torch

import rlserve
from rlserve import errors
from rlserve.lora import LoRARequest
from tests.service import QUICK, decoded, difference, eventually, free_port


def test_a_stream_gives_the_rollouts_groups_though_a_publish_passes(client, references, name):
    policy = client.publish(name, references[0].model)
    options = QUICK | {"n": 3, "seed": 1, "same_noise": True, "window": [[0], [1], [0]]}
    expected = {tuple(each.seeds.tolist()): each for each in policy.rollout(["a", "b", "a"], **options).groups()}
    for group in policy.stream(["a", "b", "a"], **options):
        client.publish(name, references[1].model)
        twin = expected.pop(tuple(group.seeds.tolist()))
        assert (group.prompts, group.version) == (twin.prompts, 1)
        torch.testing.assert_close(group.next_latents, twin.next_latents, atol=1e-4, rtol=0)
    assert not expected


@pytest.mark.slow
def test_leaving_a_stream_early_stops_it(service, references, name):
    def denoised():
        return sum(replica["counts"]["samples"] for replica in service.status()["replicas"])

    policy = service.publish(name, references[0].model)
    before, denoised_before = service.status()["samples"], denoised()
    for _ in policy.stream([f"prompt {i}" for i in range(32)], n=8, **QUICK | {"steps": 20}):
        break
    eventually(lambda: (status := service.status())["queued"]["samples"] == status["leases"] == 0)
    after = service.status()["samples"]
    assert after["failed"] > before["failed"]  # as which the ingress counts a request that its caller left
    assert after["answered"] - before["answered"] < 128
    service.publish(name, references[1].model)  # each replica confirms it with a fresh report
    assert denoised() - denoised_before < 128


@pytest.mark.slow
def test_a_script_that_leaves_a_stream_half_read_exits(service, references, name):
    service.publish(name, references[0].model)
    script = (
        f"import rlserve; s = rlserve.connect({service.url!r}).policy({name!r}).stream(['a', 'b'], steps=2); next(s)"
    )
    assert subprocess.run([sys.executable, "-c", script], timeout=120, check=False).returncode == 0


def test_a_wake_wins_over_a_sleep_that_is_still_draining(service):
    async def main():
        running = asyncio.ensure_future(service.rollout_async("a", n=64, window=[], **QUICK | {"steps": 1000}))
        await asyncio.to_thread(eventually, lambda: service.status()["queued"]["samples"])
        sleeping = asyncio.ensure_future(service.sleep_async())
        await asyncio.to_thread(eventually, lambda: service.status()["mode"] == "draining")
        await service.wake_async()
        running.cancel()
        await sleeping

    with pytest.raises(errors.ConflictError, match="woken"):
        asyncio.run(main())
    assert len(service.generate("a", **QUICK)) == 1


def test_every_call_takes_a_timeout_and_has_an_async_twin(client, references, name):
    for kind in (rlserve.Client, rlserve.Policy):
        calls = [each for each, _ in inspect.getmembers(kind, callable) if not each.startswith("_") and each != "hold"]
        assert all(f"{each}_async" in calls for each in calls if not each.endswith("_async"))

    async def main():
        policy = await client.publish_async(name, references[0].model, timeout=60)
        async with policy.hold(timeout=60):
            return await asyncio.gather(
                policy.generate_async("a", seed=1, timeout=60, **QUICK),
                client.generate_async("a", lora=name, scale=0.5, seed=1, timeout=60, **QUICK),
                anext(policy.stream_async("a", timeout=60, **QUICK)),
            )

    [full], [half], batch = asyncio.run(main())
    assert difference(full, references[0].image("a", 1)) <= 1
    assert difference(half, references[0].image("a", 1, scale=0.5)) <= 1
    assert batch.version == 1


def ask(service, **lora):
    body = {"prompt": "a", "seed": 1, "num_inference_steps": 3, "max_sequence_length": 16, "lora": lora}
    return httpx.post(f"{service.url}/v1/images/generations", json=body, timeout=60)


def test_changed_bytes_at_a_path_are_noticed(service, references, lora_dir, name):
    for version, reference in enumerate(references, 1):
        reference.model.save_pretrained(lora_dir / name)
        for _ in range(2):
            reply = ask(service, name=name, local_path=str(lora_dir / name)).json()
            assert reply["lora"]["version"] == version
            assert difference(decoded(reply["data"][0]), reference.image("a", 1)) <= 1
    service.publish(name, references[0].model)
    assert ask(service, name=name, local_path=str(lora_dir / name)).status_code == 409


def test_no_path_leads_out_of_lora_dirs(service, references, lora_dir, tmp_path, name):
    references[0].model.save_pretrained(tmp_path)
    (lora_dir / f"{name}-link").symlink_to(tmp_path)
    (lora_dir / name).mkdir()
    for file in ("adapter_model.safetensors", "adapter_config.json"):
        (lora_dir / name / file).symlink_to(tmp_path / file)
    outside = [tmp_path, tmp_path / "none", lora_dir / os.path.relpath(tmp_path, lora_dir), f"{name}-link", name, "a\0"]
    assert [ask(service, name="x", local_path=str(path)).status_code for path in outside] == [403] * 6
    assert ask(service, name="x", local_path="some/hub-id").status_code == 404
    torch.save({}, lora_dir / "weights.bin")
    assert "pickle" in ask(service, name="x", local_path="weights.bin").json()["error"]["message"]


def test_vllms_routes(service, references, lora_dir, name):
    def post(route, **fields):
        return httpx.post(f"{service.url}/v1/{route}_lora_adapter", json={"lora_name": name, **fields}, timeout=60)

    for reference, inplace, status in [(0, False, 200), (1, False, 400), (1, True, 200)]:
        references[reference].model.save_pretrained(lora_dir / name)
        assert post("load", lora_path=str(lora_dir / name), load_inplace=inplace).status_code == status
    assert difference(decoded(ask(service, name=name).json()["data"][0]), references[1].image("a", 1)) <= 1
    assert [post("unload").status_code for _ in range(2)] == [200, 404]


def test_vllms_engine_names(client, references, tmp_path, name):
    references[0].model.save_pretrained(tmp_path)
    request = LoRARequest(name, 77, str(tmp_path))
    assert client.add_lora(request)
    assert 77 in client.list_loras()
    assert client.pin_lora(77)
    references[1].model.save_pretrained(tmp_path)
    assert difference(client.generate("a", lora=request, seed=1, **QUICK)[0], references[1].image("a", 1)) <= 1
    assert [client.remove_lora(77), client.remove_lora(77), client.pin_lora(77)] == [True, False, False]


def test_connecting_to_nothing_fails_at_once(service):
    with pytest.raises(errors.UnavailableError, match="can't reach"):
        rlserve.connect(f"http://127.0.0.1:{free_port()}")
    with pytest.raises(errors.UnavailableError, match="no rlserve application named 'other'"):
        rlserve.connect(name="other")
    with pytest.raises(errors.ConfigError, match="is on the Ray cluster at"):
        rlserve.connect("127.0.0.1:1")
    with rlserve.connect() as second:
        assert second.url == service.url


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "rlserve"}, "is running"),
        ({"route_prefix": "/"}, "has the route_prefix"),
        ({"port": 1}, "already listens on"),
        ({"host": "localhost"}, "already listens on"),
        ({"replicas": 100}, "100 replicas need 25 CPU"),
        ({"gpus_per_replica": 1, "replicas": 99, "cpus_per_replica": 0}, "need 99 GPU"),
    ],
)
def test_a_launch_that_cant_work_says_why_and_harms_nothing(service, launch, sd3, monkeypatch, settings, message):
    monkeypatch.setattr("rlserve.serving.launch.launcher._RESOURCE_WAIT", 0.1)
    with pytest.raises(errors.ConfigError, match=message):
        launch(sd3, **settings)
    assert httpx.get(f"{service.url}/health").status_code == 200
