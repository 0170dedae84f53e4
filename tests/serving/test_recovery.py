"""Processes die, engines stick and the service restarts; no reply is lost, stale or wrong."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import ray
import torch

import rlserve
from rlserve import errors
from tests import toys
from tests.chaos import Chaos
from tests.service import QUICK, Reference, Traffic, difference, eventually, inside_worker, kill, whole


@pytest.mark.slow
@pytest.mark.not_in_ci  # which runs the short round of chaos
def test_every_kind_of_process_dies_under_load_and_in_a_publish(service, over_http, references, name):
    held = service.publish(f"{name}-held", references[0].model)
    with held.hold(), Traffic([service, over_http] * 2, name, references) as traffic, ThreadPoolExecutor(1) as pool:
        service.publish(held.name, references[1].model)
        traffic.more(4)
        dead = [kill("rlserve", "Worker")]
        traffic.more(8)
        publishing = pool.submit(lambda: [traffic.publish(service).version for _ in range(6)])
        eventually(lambda: traffic.acknowledged > 1)
        dead += [kill("rlserve", "Publisher"), kill("rlserve", "Ingress")]
        assert publishing.result() == [2, 3, 4, 5, 6, 7]
        eventually(lambda: whole("rlserve", 2, dead), 300)
        traffic.more(8)
        assert difference(held.generate("a", seed=1, **QUICK)[0], references[0].image("a", 1)) <= 1
    eventually(lambda: [each["pid"] in dead for each in service.status()["replicas"]] == [False, False])


@pytest.fixture(scope="module")
def settings(tmp_path_factory, references):
    folder = tmp_path_factory.mktemp("small")
    references[0].model.save_pretrained(folder / "static")
    return {
        **{"name": "small", "state_dir": folder / "state", "lora_path": folder / "static", "lora_scale": 0.5},
        **{"deterministic": True, "max_cpu_loras": 2, "max_queued_samples": 8, "stall_timeout": 4},
        "max_queued_bytes": 20_000_000,
    }


@pytest.fixture(scope="class")
def small(launch, sd3, settings):
    with launch(sd3, **settings) as client:
        yield client


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
class TestASmallService:
    def test_the_start_up_adapter_is_like_any_other(self, small, references):
        def shows(reference, lora_scale=1.0, **options):
            [image] = small.generate("a", seed=1, **QUICK, **options)
            return difference(image, reference.image("a", 1, scale=lora_scale)) <= 1

        assert shows(references[0], 0.5)
        assert shows(references[0], scale=1)
        assert shows(Reference(), lora=None)
        small.publish("default", references[1].model)
        assert shows(references[1], 0.5)
        small.remove("default")
        assert shows(Reference())

    def test_deterministic_log_probs_are_exact(self, small, references):
        batch = small.publish("exact", references[0].model).rollout(["a", "b"], n=3, seed=0, **QUICK)
        for j in range(2):
            assert torch.equal(rlserve.score(references[0].model, batch, j).log_prob, batch.log_probs[:, j])

    def test_an_evicted_adapter_comes_back_and_pins_can_fill_the_cache(self, small, references):
        policies = [small.publish(f"p{i}", each.model) for i, each in enumerate(references)]
        with ThreadPoolExecutor(6) as pool:  # more adapters in flight than the cache holds
            images = list(pool.map(lambda policy: policy.generate("a", seed=1, **QUICK)[0], policies * 2))
        assert all(
            difference(image, each.image("a", 1)) <= 1 for image, each in zip(images, references * 2, strict=True)
        )
        small.pin("p0")
        small.pin("p1")
        for refused in (lambda: small.pin("p2"), lambda: policies[2].generate("a", **QUICK)):
            with pytest.raises(errors.CacheFullError, match="pinned"):
                refused()
        with policies[0].hold():
            newer = small.publish("p0", references[2].model)
            for policy, reference in [(newer, references[2]), (policies[0], references[0])] * 2:
                assert difference(policy.generate("a", seed=1, **QUICK)[0], reference.image("a", 1)) <= 1
        small.pin("p0", False)
        small.pin("p1", False)

    def test_past_the_queue_comes_a_429_which_the_client_waits_out(self, small, references):
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(small.generate, "a", n=8, **QUICK | {"steps": 40})
            eventually(lambda: small.status()["queued"]["samples"] == 8)
            reply = httpx.post(f"{small.url}/v1/images/generations", json={"prompt": "a"})
            assert reply.status_code == 429 and int(reply.headers["Retry-After"]) >= 1
            small.publish("meanwhile", references[0].model)
            with rlserve.connect(small.url) as patient:
                assert len(patient.generate("a", **QUICK)) == 1
            assert len(running.result()) == 8
        with pytest.raises(errors.TooLargeError, match="max_queued_samples"):
            small.generate("a", n=9)

    @pytest.mark.parametrize("reads", [True, False])
    def test_an_unread_reply_keeps_its_room_until_it_is_read_or_dropped(self, small, reads):
        body = QUICK | {"prompts": "a", "n": 8, "height": 64, "width": 64, "steps": 100, "guidance_scale": 1}
        with httpx.Client(timeout=120) as http:
            with http.stream("POST", f"{small.url}/v1/rollouts", json=body) as reply:
                size = int(reply.raise_for_status().headers["Content-Length"])
                assert httpx.post(f"{small.url}/v1/rollouts", json=body, timeout=60).status_code == 429
                assert len(small.generate("a", **QUICK)) == 1
                assert small.status()["queued"] == {"samples": 0, "bytes": size}
                assert not reads or len(reply.read()) == size
            eventually(lambda: small.status()["queued"]["bytes"] == 0)

    def test_a_slow_engine_stays_and_a_stuck_one_is_replaced(self, small, tmp_path):
        def slow(engine):
            predict = engine.executor.family.predict
            engine.executor.family.predict = lambda *args: (time.sleep(0.5), predict(*args))[1]

        def stuck(engine):
            engine.executor.family.predict = lambda *args: threading.Event().wait()

        # A trainer that has exited takes its object with it, so the next replica needs the publisher's copy.
        reference = Reference(6, rank=256, alpha=300)
        reference.model.save_pretrained(tmp_path)
        trainer = ray.remote(num_cpus=0, max_calls=1)(lambda: rlserve.connect(name="small").publish("gone", tmp_path))
        policy = ray.get(trainer.remote(), timeout=120)

        [before] = small.status()["replicas"]
        inside_worker("small", slow)
        small.generate("a", **QUICK | {"steps": 14})
        assert [each["id"] for each in small.status()["replicas"]] == [before["id"]]
        inside_worker("small", stuck)
        assert difference(policy.generate("a", seed=1, timeout=300, **QUICK)[0], reference.image("a", 1)) <= 1
        eventually(lambda: before["id"] not in [each["id"] for each in small.status()["replicas"]])

    def test_sleep_waits_for_a_replica_that_is_slow_to_move_its_weights(self, small):
        def slow(engine):
            sleep = engine.sleep
            engine.sleep = lambda: (time.sleep(3), sleep())

        inside_worker("small", slow)
        small.sleep()
        assert [each["state"] for each in small.status()["replicas"]] == ["asleep"]
        small.wake()

    def test_a_full_restart_brings_everything_back_and_reports_damage(self, small, launch, sd3, settings, references):
        small.publish("default", references[2].model)
        for reference in references:
            small.publish("kept", reference.model, keep=2)
            small.publish("torn", reference.model, keep=2)
        small.pin("kept")
        small.publish("removed", references[0].model)
        small.remove("removed")
        small.sleep()
        small.close()  # so this test comes last

        state = settings["state_dir"]
        weights = state / "adapters/torn/v3/adapter_model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
        with launch(sd3, **settings) as client:
            records = {each["name"]: each for each in client.status()["adapters"]}
            assert (records["kept"]["versions"], records["kept"]["pinned"]) == ([2, 3], True)
            for version in (2, 3):
                [image] = client.generate("a", lora="kept", version=version, seed=1, **QUICK)
                assert difference(image, references[version - 1].image("a", 1)) <= 1
            assert difference(client.generate("a", seed=1, **QUICK)[0], references[2].image("a", 1, scale=0.5)) <= 1
            assert client.publish("removed", references[0].model).version == 2
            assert "damaged" in records["torn"]["error"]
            with pytest.raises(errors.StorageError, match="version 3 of torn is damaged"):
                client.generate("a", lora="torn", **QUICK)
            assert client.publish("torn", references[2].model).version == 4
            with pytest.raises(errors.ConfigError, match="another rlserve"):
                launch(sd3, state_dir=state)


@pytest.mark.slow
@pytest.mark.not_in_ci
def test_a_replica_that_cant_load_its_model_says_why(launch, sd3, tmp_path):
    shutil.copytree(sd3, broken := tmp_path / "broken")
    next((broken / "transformer").glob("*.safetensors")).write_bytes(b"torn")
    with pytest.raises(errors.ConfigError, match=r"the Worker failed to start: .*broken") as caught:
        launch(broken)
    assert "Traceback" not in str(caught.value)


@pytest.mark.slow
@pytest.mark.not_in_ci
def test_it_scales_from_zero_and_restarts_asleep(launch, tmp_path):
    pipeline = toys.pipeline("unet")
    with launch(toys.save("unet", tmp_path), name="zero", replicas=0, max_replicas=1) as client:
        policy = client.publish("policy", toys.add_lora(pipeline.unet))
        assert client.status()["replicas"] == []
        assert httpx.get(f"{client.url}/health").status_code == 200
        expected = pipeline(generator=torch.Generator().manual_seed(1), num_inference_steps=3).images[0]
        assert difference(policy.generate(seed=1, steps=3, timeout=300)[0], expected) <= 1
        client.sleep()
        dead = kill("zero", "Worker")
        eventually(
            lambda: [(r["pid"] == dead, r["state"]) for r in client.status()["replicas"]] == [(False, "asleep")], 300
        )
        client.wake()
        assert difference(policy.generate(seed=1, steps=3)[0], expected) <= 1


@pytest.mark.slow
def test_a_short_round_of_chaos(service):
    found = Chaos(service, "rlserve", seed=1).run(publishes=100, images=300, kills=2)
    assert found["publishes"] >= 141
    assert found["publishes of full weights"] >= 8
    assert found["replies from stacks"]
    assert sum(count for key, count in found.items() if key.endswith("kills")) == 2
    assert found["spilled bytes"] == 0
