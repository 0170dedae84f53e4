"""Helpers for tests of a running service. Expected images come from diffusers with PEFT."""

import base64
import io
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import torch
from PIL import Image

from tests import toys

QUICK = {"steps": 3, "max_sequence_length": 16}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def return_to_base_weights(client):
    """Light work avoids a replica that last had other full weights, so this sends enough to reach both."""

    def samples():
        return sum(each["counts"]["samples"] for each in client.status()["replicas"])

    before = samples()
    client.rollout("a", lora=None, n=96, images=False, **QUICK | {"steps": 2, "height": 24, "width": 24})
    eventually(lambda: samples() >= before + 96)


def eventually(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.1)
    return result


class Reference:
    """The toy SD3 pipeline, with a PEFT adapter unless `seed` is None."""

    def __init__(self, seed=None, **lora):
        self.pipeline = toys.pipeline("sd3")
        self.model = (
            None if seed is None else toys.add_lora(self.pipeline.transformer, seed=seed, **{"alpha": 40} | lora)
        )

    def image(self, prompt, seed, steps=3, max_sequence_length=16, scale=1.0, **options):
        return self.pipeline(
            prompt,
            num_inference_steps=steps,
            max_sequence_length=max_sequence_length,
            generator=torch.Generator().manual_seed(seed),
            joint_attention_kwargs={"scale": scale},
            **options,
        ).images[0]


def difference(one, other):
    """The largest difference of two images, in grey levels."""
    return int(np.abs(np.asarray(one, dtype=int) - np.asarray(other, dtype=int)).max())


def decoded(item):
    return Image.open(io.BytesIO(base64.b64decode(item["b64_json"])))


def replicas(name, deployment):
    """Serve's own record of a deployment's running replicas."""
    from ray import serve

    details = serve.context._get_global_client().get_serve_details()["applications"][name]["deployments"][deployment]
    return [replica for replica in details["replicas"] if replica["state"] == "RUNNING"]


def store_stats():
    import ray
    from ray._private.internal_api import get_memory_info_reply, get_state_from_address

    return get_memory_info_reply(get_state_from_address(ray.get_runtime_context().gcs_address)).store_stats


def kill(name, deployment, index=0):
    """Kills one of the application's own processes, and gives its id."""
    pid = replicas(name, deployment)[index]["pid"]
    os.kill(pid, signal.SIGKILL)
    return pid


def further_ranks(client):
    """The processes of each loaded replica's further ranks, by the id of its first. Empty without `parallel`."""
    spread = [each for each in client.status()["replicas"] if "further_ranks" in each]
    return {each["pid"]: [psutil.Process(rank["pid"]) for rank in each["further_ranks"]] for each in spread}


def have_ended(processes):
    def has_ended(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


def whole(name, workers, dead=()):
    """Whether every deployment has its replicas, and none of them is one that was killed."""
    sizes = {"Worker": workers, "Publisher": 1, "Ingress": 1}
    return all(sum(each["pid"] not in dead for each in replicas(name, part)) == n for part, n in sizes.items())


def inside_worker(name, change, index=0):
    """Runs `change(engine)` in a worker's process."""
    import ray

    def run(_):
        return change(next(each for each in threading.enumerate() if each.name == "rlserve-engine")._target.__self__)

    actor = ray.get_actor(replicas(name, "Worker")[index]["actor_name"], "serve")
    return ray.get(actor.__ray_call__.remote(run), timeout=60)


class Traffic:
    """Threads that ask for images while the block runs, and check each against the version that it names."""

    def __init__(self, clients, name, references):
        self.name, self.acknowledged, self.replies = name, 0, []
        self._expected = [reference.image("a", 1) for reference in references]
        self._references, self._clients, self._published = references, clients, {}
        self._stop, self._pool = threading.Event(), ThreadPoolExecutor(len(clients))

    def publish(self, client):
        index = len(self._published) % len(self._references)
        policy = client.publish(self.name, self._references[index].model, step=len(self._published))
        self._published[policy.version], self.acknowledged = (policy.digest, index), policy.version
        return policy

    def _ask(self, client):
        while not self._stop.is_set():
            floor = self.acknowledged
            self.replies.append((floor, client.generate("a", lora=self.name, seed=0, n=2, **QUICK)[1]))

    def more(self, count):
        target = len(self.replies) + count
        eventually(lambda: len(self.replies) >= target or any(each.done() for each in self._futures))

    def __enter__(self):
        self.publish(self._clients[0])
        self._futures = [self._pool.submit(self._ask, client) for client in self._clients]
        return self

    def __exit__(self, kind, *_):
        self._stop.set()
        for future in self._futures:
            future.result()
        for floor, image in self.replies if kind is None else []:
            digest, index = self._published[image.info["version"]]
            assert image.info["version"] >= floor
            assert image.info["digest"] == digest
            assert difference(image, self._expected[index]) <= 1
